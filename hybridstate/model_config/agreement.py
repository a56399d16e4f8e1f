"""Options may choose a part of a model, such as one rank's heads, but not describe another."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from hybridstate.errors import ConfigError
from hybridstate.mixers import Attention, Mixer, layer_indices
from hybridstate.model_config.families import Geometry
from hybridstate.model_config.layers import Kind


def require_agreement(model: Geometry, options: Mapping[str, Any]) -> None:
    """Raise if an option contradicts `model`. One of the wrong type is left to `CacheConfig`."""
    mixer, attention = options.get("mixer"), options.get("attention")
    if isinstance(mixer, Mixer) and not (model.mixer and _is_part_of_mixer(mixer, model.mixer)):
        raise _contradiction("mixer", f"its mixer is {model.mixer}")
    if "layers" in options:
        _require_kind(model, "layers", layer_indices("layers", options["layers"]), Kind.RECURRENT)
    if isinstance(attention, Attention):
        _require_kind(model, "attention", attention.layers, ~Kind.RECURRENT)
        if model.attention and not _is_part_of_attention(attention, model.attention):
            raise _contradiction("attention", f"its attention is {model.attention}")


def _is_part_of_mixer(part: Mixer, whole: Mixer) -> bool:
    return (
        part.with_heads(whole.key_heads, whole.value_heads) == whole
        and part.key_heads <= whole.key_heads
        and part.value_heads // part.key_heads <= whole.value_heads // whole.key_heads
    )


def _is_part_of_attention(part: Attention, whole: Attention) -> bool:
    def one_head(attention: Attention) -> Attention:
        scale = attention.scale or attention.head_dim**-0.5
        return replace(attention, layers=(), kv_heads=1, scale=float(f"{scale:.6g}"))

    return part.kv_heads <= whole.kv_heads and one_head(part) == one_head(whole)


def _require_kind(model: Geometry, option: str, layers: Iterable[int], kind: Kind) -> None:
    """Layers past the model's last are an engine's own, such as those of an MTP head."""
    for layer in layers:
        if layer < len(model.kinds) and not model.kinds[layer] & kind:
            raise _contradiction(option, f"its layer {layer} is of another kind")


def _contradiction(option: str, fact: str) -> ConfigError:
    return ConfigError(
        f"{option}= contradicts the model, since {fact}; leave it out, or change the config on "
        "purpose with dataclasses.replace"
    )
