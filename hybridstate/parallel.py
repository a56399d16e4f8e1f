"""Tensor and pipeline parallelism: slicing a model's tensors for its ranks, and joining them.

Heads never talk to each other, so a rank runs an ordinary cache on its own heads.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from hybridstate.config import CacheConfig
from hybridstate.errors import ConfigError
from hybridstate.heads import HeadRange, check_rank, conv_channels, head_range, kv_head_range
from hybridstate.mixers import Mixer, MixerWeights, layer_indices
from hybridstate.state import RequestState, joined_origin

__all__ = [
    "HeadRange",
    "conv_channels",
    "head_range",
    "join_inputs",
    "join_outputs",
    "join_states",
    "join_weights",
    "kv_head_range",
    "pipeline_stage",
    "slice_inputs",
    "slice_state",
    "slice_weights",
]

#: A layer's `x`, `a` and `b`.
Projections = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


def pipeline_stage(config: CacheConfig, layers: Iterable[int]) -> CacheConfig:
    """`config` with only those of its recurrent and attention layers that are among `layers`."""
    kept = set(layer_indices("layers", layers))
    recurrent, attention = [layer for layer in config.layers if layer in kept], config.attention
    if attention is not None:
        attending = [layer for layer in attention.layers if layer in kept]
        attention = replace(attention, layers=attending) if attending else None
    mixer = config.mixer if recurrent else None
    return replace(config, mixer=mixer, layers=recurrent, attention=attention)


def slice_weights(mixer: Mixer, weights: MixerWeights, heads: HeadRange) -> MixerWeights:
    """Copies of the parameters of `heads`, from those of the whole `mixer`."""
    sliced = {
        name: _slice(mixer, axis, tensor, heads)
        for name, axis in _WEIGHT_AXES.items()
        if (tensor := getattr(weights, name)) is not None
    }
    return replace(weights, **sliced)


def join_weights(mixer: Mixer, parts: Sequence[MixerWeights]) -> MixerWeights:
    """The parameters of the whole `mixer`, from those of every rank in rank order."""
    _count_ranks(parts)
    joined = {
        name: _join(mixer, axis, tensors)
        for name, axis in _WEIGHT_AXES.items()
        if _any_given(tensors := [getattr(part, name) for part in parts])
    }
    return replace(parts[0], **joined)


def slice_inputs(
    mixer: Mixer, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor | None, heads: HeadRange
) -> Projections:
    """Copies of the `x, a, b` of `heads`, from those of the whole `mixer`."""
    sliced_b = None if b is None else _slice(mixer, _B, b, heads)
    return _slice(mixer, _X, x, heads), _slice(mixer, _A, a, heads), sliced_b


def join_inputs(mixer: Mixer, parts: Sequence[Projections]) -> Projections:
    """The `x, a, b` of the whole `mixer`, from those of every rank in rank order."""
    x, a, b = ([part[index] for part in parts] for index in range(3))
    return _join(mixer, _X, x), _join(mixer, _A, a), _join(mixer, _B, b) if _any_given(b) else None


def join_outputs(mixer: Mixer, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """`[tokens, value_heads, value_dim]`, from the output of every rank in rank order."""
    return _join(mixer, _OUTPUT, parts)


def slice_state(config: CacheConfig, state: RequestState, rank: int, ranks: int) -> RequestState:
    """A copy of what `config.shard(rank, ranks)` holds of a state of the whole `config`."""
    check_rank(rank, ranks)
    sliced: dict[str, Any] = {}
    if config.mixer is not None:
        heads = head_range(config.mixer, rank, ranks)
        for axis in _STATE_AXES:
            sliced[axis.name] = _slice(config.mixer, axis, getattr(state, axis.name), heads)
    for name in _KV_FIELDS:
        if (tensor := getattr(state, name)) is not None:
            total = _kv_heads(config)
            _check_size(f"{name} of the whole model", tensor, _KV_DIM, [range(total)])
            sliced[name] = _take(tensor, _KV_DIM, [kv_head_range(total, rank, ranks)])
    return replace(state, **sliced)


def join_states(config: CacheConfig, parts: Sequence[RequestState]) -> RequestState:
    """The state of the whole `config`, from that of every rank in rank order."""
    ranks, lengths = _count_ranks(parts), [part.num_tokens for part in parts]
    if len(set(lengths)) > 1:
        raise ConfigError(
            f"the ranks' states hold {lengths} tokens; read them all at the same point"
        )
    joined: dict[str, Any] = {}
    if config.mixer is not None:
        for axis in _STATE_AXES:
            joined[axis.name] = _join(config.mixer, axis, [getattr(p, axis.name) for p in parts])
    for name in _KV_FIELDS:
        if _any_given(tensors := [getattr(part, name) for part in parts]):
            held = [[kv_head_range(_kv_heads(config), rank, ranks)] for rank in range(ranks)]
            joined[name] = _merge(name, tensors, _KV_DIM, held)
    origin = joined_origin(config, [part.origin for part in parts])
    return replace(parts[0], origin=origin, **joined)


def _value_heads(mixer: Mixer, heads: HeadRange) -> list[range]:
    return [heads.values]


def _decay_channels(mixer: Mixer, heads: HeadRange) -> list[range]:
    return [range(heads.values.start * mixer.decay_dim, heads.values.stop * mixer.decay_dim)]


@dataclass(frozen=True)
class _Axis:
    """The dimension along which a tensor is split, and the runs of it that some heads own."""

    name: str
    dim: int
    runs: Callable[[Mixer, HeadRange], list[range]]

    def runs_in(self, tensor: object, mixer: Mixer, heads: HeadRange) -> list[range]:
        # Per-channel decay comes flat, or with its channels in a dimension of their own.
        if self.runs is _decay_channels and getattr(tensor, "ndim", 0) > self.dim + 1:
            return _value_heads(mixer, heads)
        return self.runs(mixer, heads)


_X = _Axis("x", 1, conv_channels)
_A = _Axis("a", 1, _decay_channels)
_B = _Axis("b", 1, _value_heads)
_OUTPUT = _Axis("the output", 1, _value_heads)
_STATE_AXES = _Axis("conv", 1, conv_channels), _Axis("ssm", 1, _value_heads)
_KV_FIELDS, _KV_DIM = ("keys", "values"), 2
_WEIGHT_AXES = {
    name: _Axis(name, 0, runs)
    for name, runs in (
        ("conv_weight", conv_channels),
        ("conv_bias", conv_channels),
        ("A_log", _value_heads),
        ("dt_bias", _decay_channels),
        ("D", _value_heads),
    )
}


def _slice(mixer: Mixer, axis: _Axis, tensor: torch.Tensor, heads: HeadRange) -> torch.Tensor:
    whole = head_range(mixer, 0, 1)
    if not _is_part(heads, whole):
        raise ConfigError(f"heads must come from head_range() for this mixer, not be {heads!r}")
    label = f"{axis.name} of the whole mixer"
    _check_size(label, tensor, axis.dim, axis.runs_in(tensor, mixer, whole))
    return _take(tensor, axis.dim, axis.runs_in(tensor, mixer, heads))


def _join(mixer: Mixer, axis: _Axis, parts: Sequence[torch.Tensor | None]) -> torch.Tensor:
    ranks = _count_ranks(parts)
    held = [axis.runs_in(parts[0], mixer, head_range(mixer, rank, ranks)) for rank in range(ranks)]
    return _merge(axis.name, parts, axis.dim, held)


def _take(tensor: torch.Tensor, dim: int, runs: list[range]) -> torch.Tensor:
    return _concatenate([tensor.narrow(dim, run.start, len(run)) for run in runs], dim)


def _concatenate(pieces: list[torch.Tensor], dim: int) -> torch.Tensor:
    with torch.autocast("cpu", enabled=False):  # It refuses to join the other 16-bit dtype.
        return torch.cat(pieces, dim)


def _merge(name: str, parts: Sequence[object], dim: int, held: list[list[range]]) -> torch.Tensor:
    # The pieces are keyed by where they start, so that a repeated head is taken once.
    pieces: dict[int, torch.Tensor] = {}
    forms = []
    for rank, (part, runs) in enumerate(zip(parts, held, strict=True)):
        tensor = _check_size(f"{name} of rank {rank} of {len(parts)}", part, dim, runs)
        forms.append((tensor.select(dim, 0).shape, tensor.dtype, tensor.device))
        if forms[rank] != forms[0]:
            raise ConfigError(
                f"{name} must have the same other dimensions, dtype and device on every rank, "
                f"but rank 0 has {forms[0]} and rank {rank} has {forms[rank]}"
            )
        for run, piece in zip(runs, tensor.split(list(map(len, runs)), dim), strict=True):
            pieces.setdefault(run.start, piece)
    return _concatenate([pieces[start] for start in sorted(pieces)], dim)


def _check_size(label: str, tensor: object, dim: int, runs: list[range]) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise ConfigError(f"{label} must be a tensor, not {type(tensor).__name__}")
    size = sum(map(len, runs))
    if tensor.ndim <= dim or tensor.shape[dim] != size:
        raise ConfigError(
            f"{label} must have size {size} in dimension {dim}, but its shape is "
            f"{list(tensor.shape)}; pass the whole model's geometry, and ranks in order"
        )
    return tensor


def _count_ranks(parts: Sequence[object]) -> int:
    if not parts:
        raise ConfigError("there is nothing to join; pass one part for each rank")
    return len(parts)


def _kv_heads(config: CacheConfig) -> int:
    if config.attention is None:
        raise ConfigError("the state has keys and values; pass a config that has their attention")
    return config.attention.kv_heads


def _any_given(tensors: Sequence[torch.Tensor | None]) -> bool:
    return any(tensor is not None for tensor in tensors)


def _is_part(heads: object, whole: HeadRange) -> bool:
    """Whether `heads` is a run of value heads, with just the key heads that they use."""
    if not (isinstance(heads, HeadRange) and isinstance(heads.values, range) and heads.values):
        return False
    first, last, group = heads.values[0], heads.values[-1], len(whole.values) // len(whole.keys)
    keys = range(first // group, last // group + 1)
    return heads == HeadRange(keys, whole.values[first : last + 1])
