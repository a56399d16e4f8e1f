"""A transformers model whose state lives in our cache."""

import copy
from itertools import chain
from typing import Any

import torch
from transformers import PreTrainedModel

from hybridstate.config import CacheConfig
from hybridstate.errors import ConfigError
from hybridstate.integrations.transformers.layers import ATTENTION, FAMILIES, Call
from hybridstate.managers import Step

_NO_MASKS = dict.fromkeys(("full_attention", "linear_attention", "sliding_attention"))


class CachedModel:
    """A `hybridstate.spec.Model` that shares `model`'s weights and leaves `model` as it is."""

    def __init__(self, model: Any) -> None:
        self._source, self.cache_config = model, describe(model)
        self.device: torch.device = model.device
        self.vocab_size: int = model.config.get_text_config().vocab_size

        shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
        self._model = copy.deepcopy(model, shared).eval()
        self._model.set_attn_implementation(ATTENTION)
        decoder = self._model.get_decoder()
        decoder.config.output_router_logits = False
        decoder.register_forward_hook(_keep_hidden, with_kwargs=True)
        for layer in self.cache_config.layers:
            name, stand_in = FAMILIES[family(model)]
            block = decoder.layers[layer]
            setattr(block, name, stand_in(getattr(block, name), layer))

    def __call__(
        self, cache: Any, step: Step, tokens: torch.Tensor, keep: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        call = Call(cache, step)
        output = self._model(
            input_ids=tokens[None],
            position_ids=cache.positions(step)[None],
            attention_mask=_NO_MASKS,
            use_cache=False,
            return_dict=True,
            logits_to_keep=keep,
            hybridstate=call,
        )
        return output.logits[0], call.hidden


def _keep_hidden(decoder: object, args: object, kwargs: dict[str, Any], output: Any) -> None:
    kwargs["hybridstate"].hidden = output[0][0]


def family(model: Any) -> str:
    return model.config.get_text_config().model_type.removesuffix("_text")


def describe(model: Any) -> CacheConfig:
    """The layers that `model` needs of a cache, or the reason why it cannot run on one."""
    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        raise ConfigError(
            f"model must be a transformers model with a language-model head, not a "
            f"{type(model).__name__}; load it with AutoModelForCausalLM"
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
