"""A transformers model whose state lives in our cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hybridstate.config import CacheConfig
from hybridstate.errors import ConfigError, StepError
from hybridstate.integrations.transformers.layers import ATTENTION, FAMILIES, StepContext
from hybridstate.integrations.transformers.mirror import mirror
from hybridstate.managers import Step
from hybridstate.pools.staging import capturing
from hybridstate.spec.ambient import autocast_for
from hybridstate.spec.watch import ModelWatch

_NO_MASKS = dict.fromkeys(("full_attention", "linear_attention", "sliding_attention"))
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


class CachedModel:
    """A `hybridstate.spec.Model` that runs `model` as it is at each call, and never changes it.

    `model` may be a `PeftModel`, or compiled. It runs in evaluation mode, and uncompiled.
    """

    def __init__(self, model: Any) -> None:
        #: The transformers model itself, without any wrapper.
        self.source = unwrap(model)
        self.cache_config = self._described = describe(self.source)
        self.device: torch.device = self.source.device
        self._text_config = self.source.config.get_text_config()
        self.watch = ModelWatch(self.source, [self.source.config, self._text_config])
        self._checked_config: CacheConfig | None = None
        self._vocab_size: int | None = None
        self._build()

    @property
    def vocab_size(self) -> int:
        """It follows `resize_token_embeddings`, unless it has been set."""
        return self._vocab_size or self._text_config.vocab_size

    @vocab_size.setter
    def vocab_size(self, size: int) -> None:
        self._vocab_size = size

    def check_prompt(self, tokens: Sequence[int]) -> None:
        """Raise `StepError` if a prompt holds a placeholder for an image, a video or a sound."""
        for name in _PLACEHOLDERS:
            if (token := getattr(self.source.config, name, None)) is not None and token in tokens:
                raise StepError(
                    f"a prompt holds the model's {name}, {token}, but only text can run here; "
                    "use the model's own generate for that prompt"
                )

    def __call__(
        self, cache: Any, step: Step, tokens: torch.Tensor, keep: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        # Looking at the model may wait for the device. A capture comes just after an eager call.
        if not (torch.compiler.is_compiling() or capturing(self.device)):
            self._follow_source()
            if cache.config is not self._checked_config:
                require_same_layers(cache.config, self.cache_config)
                self._checked_config = cache.config
        context = StepContext(cache, step)
        with autocast_for(cache):
            output = self._model(
                input_ids=tokens[None],
                position_ids=cache.positions(step)[None],
                attention_mask=_NO_MASKS,
                use_cache=False,
                return_dict=True,
                logits_to_keep=keep,
                hybridstate=context,
            )
        return output.logits[0], context.hidden

    def _follow_source(self) -> None:
        self.watch.look()
        if self.watch.layout == self._layout:
            return
        config, device = describe(unwrap(self.source)), self.source.device
        if (config, device) != (self._described, self.device):
            raise ConfigError(
                f"the model's shape, dtype or device has changed (it was {self.cache_config.dtype}"
                f" on {self.device}, and is {config.dtype} on {device}); make a new worker for it"
            )
        self._build()

    def _build(self) -> None:
        """Mirror the model, and put the stand-ins in the mirror."""
        model = mirror(self.source)
        model.set_attn_implementation(ATTENTION)
        decoder = model.get_decoder()
        decoder.config.output_router_logits = False
        decoder.register_forward_hook(_keep_hidden, with_kwargs=True)
        for layer in self.cache_config.layers:
            name, stand_in = FAMILIES[family(model)]
            block = decoder.layers[layer]
            block = getattr(block, "_orig_mod", block)
            mixer = getattr(block, name)
            setattr(block, name, stand_in(getattr(mixer, "_orig_mod", mixer), layer))
        self._model, self._layout = model, self.watch.layout


def _keep_hidden(decoder: object, args: object, kwargs: dict[str, Any], output: Any) -> None:
    kwargs["hybridstate"].hidden = output[0][0]


def family(model: Any) -> str:
    return model.config.get_text_config().model_type.removesuffix("_text")


def require_same_layers(given: CacheConfig, own: CacheConfig) -> None:
    """Raise unless a cache of the config `given` computes what the model of `own` does."""
    attention = given.attention
    if attention is not None and own.attention is not None:
        attention = replace(attention, scale=own.attention.scale)  # Each layer passes its own.
    for name in ("mixer", "layers", "attention"):
        value = attention if name == "attention" else getattr(given, name)
        if value != getattr(own, name):
            raise ConfigError(
                f"{name}={getattr(given, name)!r} contradicts the model, which has "
                f"{getattr(own, name)!r}; leave {name} out"
            )


def unwrap(model: Any) -> Any:
    """The transformers model inside any wrappers from `torch.compile`, peft or DDP."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    for adapter in getattr(model, "peft_config", {}).values():
        # These work in peft's own forward. The others work inside the layers that they change.
        whole_prompt = adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", 0)
        if whole_prompt or adapter.peft_type in ("XLORA", "POLY", "ADAPTION_PROMPT"):
            raise ConfigError(
                f"this {type(adapter).__name__} adapter adds to the prompt or reads all of it, "
                "which a step cannot do; use the model's own generate, or a plain LoRA adapter"
            )
    if isinstance(model, PreTrainedModel) and model.get_output_embeddings() is not None:
        return model
    if type(model).__module__.startswith("peft."):
        return unwrap(next(model.children()))
    raise ConfigError(
        f"model must be a transformers model with a language-model head, not a "
        f"{type(model).__name__}; load it with AutoModelForCausalLM"
    )


def describe(model: Any) -> CacheConfig:
    """The layers that an unwrapped model needs of a cache, or the reason why it cannot use one."""
    if (model.tp_size or 1) > 1 or any(hasattr(p, "device_mesh") for p in model.parameters()):
        raise ConfigError(
            "the model is sharded across ranks, by tensor parallelism or FSDP, and a worker runs "
            "on one; load the whole model on one device"
        )
    dtype = model.get_input_embeddings().weight.dtype
    config, name = CacheConfig.from_model(model.config, dtype=dtype), family(model)
    if config.attention is not None and config.attention.latent:
        raise ConfigError(
            f"{name} has latent attention, which the paged cache does not hold; "
            "run its recurrent layers on a RecurrentCacheManager beside your own attention"
        )
    if config.attention is None or (config.mixer is not None and name not in FAMILIES):
        raise ConfigError(
            f"this {name} model cannot run on the cache; use one of {', '.join(FAMILIES)} with "
            "at least one attention layer, or an attention-only model. Attention must be causal, "
            "and the same in every layer"
        )
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if (kind := rope.get("rope_type")) in ("dynamic", "longrope"):
        raise ConfigError(
            f"{kind} rotary embeddings change with the longest sequence in a step, so neighbours "
            "and rejected drafts would change a request's tokens; load the model with a fixed "
            "rope_type, such as default or yarn"
        )
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) > 1 or "meta" in devices:
        raise ConfigError(
            f"the model's weights are on {', '.join(sorted(devices))}; load them on one device"
        )
    return config
