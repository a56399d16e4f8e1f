"""One request's recurrent state, as a value that belongs to no cache."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from hybridstate import state_file
from hybridstate.config import MAX_LENGTH, CacheConfig
from hybridstate.errors import ConfigError, StepError, whole_number

_LAYOUTS = {
    "conv": "[layers, conv_dim, conv_width - 1]",
    "ssm": "[layers, value_heads, value_dim, key_dim]",
    **dict.fromkeys(("keys", "values"), "[attention layers, num_tokens, kv_heads, head_dim]"),
}


@dataclass(frozen=True, eq=False)
class RequestState:
    """The state after `num_tokens` tokens, with layers in the order of `config.layers`."""

    #: The convolution's last inputs, oldest first: `[layers, conv_dim, conv_width - 1]`.
    conv: torch.Tensor
    #: `[layers, value_heads, value_dim, key_dim]`. A cache of integers gives float32.
    ssm: torch.Tensor
    num_tokens: int
    _: KW_ONLY
    #: Only from a hybrid cache. Each is `[attention layers, tokens, kv_heads, head_dim]`.
    keys: torch.Tensor | None = None
    values: torch.Tensor | None = None
    #: What the shapes do not say of the model: its mixer, that mixer's options and its layers.
    #: Files and transfers keep any entries that you add.
    origin: Mapping[str, str] | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. It replaces any file at `path` whole, or not at all."""
        state_file.write(path, tensors_of(self), self.num_tokens, self.origin)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "RequestState":
        """Read a state onto the CPU. A damaged, foreign or newer file is a `StateFileError`."""
        tensors, num_tokens, origin = state_file.read(path)
        return cls(num_tokens=num_tokens, origin=origin, **tensors)


def tensors_of(state: RequestState) -> dict[str, torch.Tensor]:
    return {name: tensor for name in _LAYOUTS if (tensor := getattr(state, name)) is not None}


def origin_of(config: CacheConfig, paged: bool) -> dict[str, str]:
    """The `origin` of a state from this config, with attention's keys and values if `paged`."""
    mixer = config.mixer
    facts = {**(mixer.options if mixer else {}), "layers": config.layers}
    if paged and config.attention is not None:
        facts["attention_layers"] = config.attention.layers
    kind = type(mixer).__name__ if mixer else "none"
    return {"mixer": kind, **{name: json.dumps(value) for name, value in facts.items()}}


def joined_origin(
    config: CacheConfig, origins: Sequence[Mapping[str, str] | None]
) -> dict[str, str] | None:
    """Every entry of the origins of a state's parts. Parts of different models are refused."""
    joined: dict[str, str] = {}
    for index, origin in enumerate(origins):
        for name, value in (origin or {}).items():
            if joined.setdefault(name, value) == value:
                continue
            conflict = (
                f"origin[{name!r}] is {joined[name]!r} in one part and {value!r} in part {index}"
            )
            if name in origin_of(config, paged=True):
                raise ConfigError(f"{conflict}; the parts come from different models or stages")
            warnings.warn(
                f"{conflict}; the first is kept, but are they of one state?", stacklevel=3
            )
    return joined or None


def _require_origin(state: RequestState, config: CacheConfig, paged: bool) -> None:
    """Raise if the state is known to come from another model. Only shared entries are compared."""
    origin = state.origin
    if not isinstance(origin, Mapping | None):
        raise StepError(f"state.origin must be a dict of strings, or None, not {origin!r}")
    differences = [
        f"its {name} is {origin[name]}, not {own}"
        for name, own in origin_of(config, paged).items()
        if origin and origin.get(name, own) != own
    ]
    if differences:
        raise StepError(
            f"the state comes from another model or stage: {'; '.join(differences)}. If that is "
            "meant, pass dataclasses.replace(state, origin=None)"
        )


def shapes_of(config: CacheConfig, num_tokens: int, paged: bool) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor in a state of this config, with keys and values if `paged`."""
    mixer, attention, layers = config.mixer, config.attention, len(config.layers)
    shapes: dict[str, tuple[int, ...]] = {"conv": (0, 0, 0), "ssm": (0, 0, 0, 0)}
    if mixer is not None:
        shapes["conv"] = (layers, mixer.conv_dim, mixer.conv_width - 1)
        shapes["ssm"] = (layers, mixer.value_heads, mixer.value_dim, mixer.key_dim)
    if paged and attention is not None:
        shape = (len(attention.layers), num_tokens, attention.kv_heads, attention.head_dim)
        shapes |= {"keys": shape, "values": shape}
    return shapes


def require_fit(state: object, config: CacheConfig, paged: bool) -> None:
    """Raise unless `state` is one of this config, with keys and values if `paged`."""
    if not isinstance(state, RequestState):
        raise StepError(f"state must be a RequestState, not {type(state).__name__}")
    _require_origin(state, config, paged)
    num_tokens = whole_number("state.num_tokens", state.num_tokens, 0, MAX_LENGTH, StepError)
    for name, shape in shapes_of(config, num_tokens, paged).items():
        tensor = getattr(state, name)
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            cures = {"conv": "", "ssm": "; kernels.decode_state gives one for a slot of integers"}
            cure = cures.get(name, "; read the state from a HybridCacheManager")
            raise StepError(f"state.{name} must be a floating-point tensor{cure}")
        if tensor.shape != shape:
            raise StepError(
                f"state.{name} has shape {list(tensor.shape)}, but this cache's {_LAYOUTS[name]} "
                f"is {list(shape)}; the state comes from another model, rank or layout"
            )
