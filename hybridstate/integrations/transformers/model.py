"""A transformers model whose state lives in our cache."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hybridstate.config import CacheConfig
from hybridstate.errors import ConfigError, StepError
from hybridstate.integrations.transformers.layers import ATTENTION, STAND_INS, StepContext
from hybridstate.integrations.transformers.mirror import mirror
from hybridstate.integrations.transformers.regions import compile_decoder
from hybridstate.integrations.transformers.taps import outputs_of
from hybridstate.integrations.transformers.windows import layer_windows, mixed_attention
from hybridstate.kernels.hardware import capturing
from hybridstate.kernels.paged import MAX_HEAD_DIM
from hybridstate.managers import Step
from hybridstate.mixers import Attention, Mamba2
from hybridstate.model_config import why_no_attention
from hybridstate.spec.ambient import autocast_for
from hybridstate.spec.watch import ModelWatch

_NO_MASKS = dict.fromkeys(("full_attention", "linear_attention", "sliding_attention"))
#: What the paged kernels lack for these families.
_LACKING = {"gemma2": "its attention caps its scores", "gpt_oss": "its attention has sinks"}
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


class CachedModel:
    """A `hybridstate.spec.Model` that runs `model` as it is at each call, and never changes it.

    `model` may be a `PeftModel`, or compiled. It runs in evaluation mode, and uncompiled unless
    `compile` is True: then `torch.compile` fuses the elementwise work in each kind of layer.
    """

    def __init__(self, model: Any, *, compile: bool = False) -> None:
        self._compile = flag("compile", compile)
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
        context, positions = StepContext(cache, step, self._windows), cache.positions(step)
        if self._compile:
            tokens, positions = context.at_least_two(tokens, positions)
        with autocast_for(cache):
            output = self._model(
                input_ids=tokens[None],
                position_ids=positions[None],
                attention_mask=context if self._drops_keywords else _NO_MASKS,
                use_cache=False,
                return_dict=True,
                logits_to_keep=keep,
                hybridstate=context,
            )
        return output.logits[0], context.hidden

    def tap(self, layers: Sequence[int]) -> AbstractContextManager[list[torch.Tensor]]:
        """A list that a call within fills with these layers' outputs, each `[tokens, hidden]`."""
        if not capturing(self.device):
            self._follow_source()  # The hooks must be on the mirror that the call will run.
        return outputs_of(self._model.get_decoder().layers, layers)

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
        self._windows = layer_windows(family(model), self._text_config)
        self._drops_keywords = family(model) == "mamba2"
        if self._drops_keywords:
            decoder.register_forward_pre_hook(_take_context_from_mask, with_kwargs=True)
        for layer, path in _mixer_paths(decoder).items():
            stand_in = STAND_INS[family(model)](decoder.layers.get_submodule(path), layer)
            decoder.layers.set_submodule(path.removesuffix("._orig_mod"), stand_in)
        for layer, block in enumerate(decoder.layers):
            if hasattr(block, "shared_transformer"):  # Zamba2 numbers all its attention -1.
                block.shared_transformer.self_attn.layer_idx = layer
        if self._compile:
            compile_decoder(decoder)
        self._model, self._layout = model, self.watch.layout


def _mixer_paths(decoder: Any) -> dict[int, str]:
    """The recurrent layers' mixers within `decoder.layers`. In every family they hold a conv1d."""
    names = (name for name, _ in decoder.layers.named_modules(remove_duplicate=False))
    paths = [name.removesuffix(".conv1d") for name in names if name.endswith(".conv1d")]
    return {int(path.split(".")[0]): path for path in paths}


def _take_context_from_mask(decoder: object, args: object, kwargs: dict[str, Any]) -> None:
    """Mamba2 hands its decoder the mask, but in transformers 5.17 no keyword of ours."""
    kwargs.update(hybridstate=kwargs["attention_mask"], attention_mask=None)


def _keep_hidden(decoder: object, args: object, kwargs: dict[str, Any], output: Any) -> None:
    context = kwargs["hybridstate"]
    context.hidden = output[0][0, : context.step.num_tokens]


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be True or False, not {value!r}")
    return value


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
    config = CacheConfig.from_model(model.config, dtype=dtype)
    config = replace(config, attention=_paged_attention(model, config))
    _require_the_configs_mixers(model, config)
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    # Where layers differ in their window, each kind has parameters of its own.
    kinds = {own.get("rope_type") for own in (rope, *rope.values()) if isinstance(own, dict)}
    for kind in filter(kinds.__contains__, ("dynamic", "longrope")):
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


def _paged_attention(model: Any, config: CacheConfig) -> Attention | None:
    """The attention as pages hold it. None if the model has no such layer."""
    attention, name = config.attention, family(model)
    if attention is None:
        if not (reason := why_no_attention(model.config)):
            return None
        if (attention := mixed_attention(name, model.config.get_text_config())) is None:
            raise ConfigError(
                f"this {name} model cannot run on the paged cache, because "
                f"{_LACKING.get(name, reason)}; use the model's own generate"
            )
    if attention.latent:  # The pages hold every head's expanded keys and values.
        size = max(attention.head_dim, model.config.get_text_config().v_head_dim)
        attention = replace(attention, head_dim=size, latent=False)
    if attention.head_dim > MAX_HEAD_DIM:
        raise ConfigError(
            f"this {name} model's attention has heads of {attention.head_dim}, and the paged cache "
            f"takes up to {MAX_HEAD_DIM}; use the model's own generate"
        )
    return attention


def _require_the_configs_mixers(model: Any, config: CacheConfig) -> None:
    """Where transformers departs from a model's makers, neither's tokens would be right."""
    name, decoder = family(model), model.get_decoder()
    paths = _mixer_paths(decoder)
    if tuple(paths) != config.layers:
        raise ConfigError(
            f"transformers has made layers {list(paths)} of this {name} model recurrent, and its "
            f"config says {list(config.layers)}; load it with layer_types that agree with the rest"
        )
    if config.mixer is None:
        return
    if name == "kimi_linear" and config.mixer.gates.lower_bound is not None:
        raise ConfigError(
            "this model has a gate_lower_bound, as Kimi K3 does, and transformers' Kimi Linear "
            "class leaves it out; serve the model with an engine that supports it"
        )
    # Nemotron-H's limit was wrong in transformers 5.17, and is the config's in later releases.
    if isinstance(config.mixer, Mamba2) and name != "nemotron_h":
        limit = decoder.layers.get_submodule(paths[config.layers[0]]).time_step_limit
        if replace(config.mixer, dt_limit=limit or (0, math.inf)) != config.mixer:
            raise ConfigError(
                f"transformers limits this model's dt to {limit}, and its config to "
                f"{config.mixer.dt_limit}; load it with that as time_step_limit"
            )
