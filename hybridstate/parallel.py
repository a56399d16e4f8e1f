"""Tensor and pipeline parallelism as plain values: who holds which heads, and their tensors.

Heads never talk to each other, so a rank runs an ordinary cache on its own heads.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from hybridstate.errors import ConfigError, whole_number
from hybridstate.mixers import MAX_HEADS, KimiDelta, Mamba2, Mixer, MixerWeights, layer_indices

if TYPE_CHECKING:
    from hybridstate.config import CacheConfig
    from hybridstate.state import RequestState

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

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


@dataclass(frozen=True)
class HeadRange:
    """Some of a mixer's heads, by their numbers in the whole mixer."""

    keys: range
    values: range


def head_range(mixer: Mixer, rank: int, ranks: int) -> HeadRange:
    """The heads that `rank` holds of the whole `mixer`. Earlier ranks take any extra ones.

    With more ranks than key heads, several ranks repeat a key head and share its value heads.
    """
    ranks = whole_number("ranks", ranks, 1, MAX_HEADS)
    if ranks > _checked(mixer).value_heads:
        raise ConfigError(
            f"{ranks} ranks cannot share {mixer.value_heads} value heads; use at most that many"
        )
    keys, group = kv_head_range(mixer.key_heads, rank, ranks), mixer.value_heads // mixer.key_heads
    values = range(keys.start * group, keys.stop * group)
    if ranks > mixer.key_heads:
        sharers = _share(range(ranks), keys.start, mixer.key_heads)
        values = _share(values, sharers.index(rank), len(sharers))
    return HeadRange(keys, values)


def kv_head_range(kv_heads: int, rank: int, ranks: int) -> range:
    """The KV heads that `rank` holds: its share, or one that it repeats if there are too few."""
    kv_heads = whole_number("kv_heads", kv_heads, 1, MAX_HEADS)
    ranks = whole_number("ranks", ranks, 1, MAX_HEADS)
    rank = whole_number("rank", rank, 0, ranks - 1)
    if ranks <= kv_heads:
        return _share(range(kv_heads), rank, ranks)
    head = next(head for head in range(kv_heads) if rank in _share(range(ranks), head, kv_heads))
    return range(head, head + 1)


def shard_config(config: "CacheConfig", rank: int, ranks: int) -> "CacheConfig":
    whole_number("rank", rank, 0, whole_number("ranks", ranks, 1, MAX_HEADS) - 1)
    mixer, attention = config.mixer, config.attention
    if mixer is not None:
        mixer = _resized(mixer, head_range(mixer, rank, ranks))
    if attention is not None:
        attention = replace(attention, kv_heads=len(kv_head_range(attention.kv_heads, rank, ranks)))
    return replace(config, mixer=mixer, attention=attention)


def pipeline_stage(config: "CacheConfig", layers: Iterable[int]) -> "CacheConfig":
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
    _ranges(mixer, parts)
    joined = {
        name: _join(mixer, axis, tensors)
        for name, axis in _WEIGHT_AXES.items()
        if _any(tensors := [getattr(part, name) for part in parts])
    }
    return replace(parts[0], **joined)


def slice_inputs(
    mixer: Mixer, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor | None, heads: HeadRange
) -> Inputs:
    """Copies of the `x, a, b` of `heads`, from those of the whole `mixer`."""
    sliced_b = None if b is None else _slice(mixer, _B, b, heads)
    return _slice(mixer, _X, x, heads), _slice(mixer, _A, a, heads), sliced_b


def join_inputs(mixer: Mixer, parts: Sequence[Inputs]) -> Inputs:
    """The `x, a, b` of the whole `mixer`, from those of every rank in rank order."""
    x, a, b = ([part[index] for part in parts] for index in range(3))
    return _join(mixer, _X, x), _join(mixer, _A, a), _join(mixer, _B, b) if _any(b) else None


def join_outputs(mixer: Mixer, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """`[tokens, value_heads, value_dim]`, from the output of every rank in rank order."""
    return _join(mixer, _OUTPUT, parts)


def slice_state(mixer: Mixer, state: "RequestState", heads: HeadRange) -> "RequestState":
    """A copy of the state of `heads`, from that of the whole `mixer`."""
    conv, ssm = _slice(mixer, _CONV, state.conv, heads), _slice(mixer, _SSM, state.ssm, heads)
    return replace(state, conv=conv, ssm=ssm)


def join_states(mixer: Mixer, parts: Sequence["RequestState"]) -> "RequestState":
    """The state of the whole `mixer`, from that of every rank in rank order."""
    conv = _join(mixer, _CONV, [part.conv for part in parts])
    ssm = _join(mixer, _SSM, [part.ssm for part in parts])
    lengths = [part.num_tokens for part in parts]
    if len(set(lengths)) > 1:
        raise ConfigError(
            f"the ranks' states hold {lengths} tokens; read them all at the same point"
        )
    return replace(parts[0], conv=conv, ssm=ssm)


def conv_channels(mixer: Mixer, heads: HeadRange) -> list[range]:
    """The channels of `heads` in the whole `mixer`'s convolution: one run in each section."""
    runs, start = [], 0
    for section in mixer.sections:
        if section == "v":
            held, total, width = heads.values, mixer.value_heads, mixer.value_dim
        else:
            held, total, width = heads.keys, mixer.key_heads, mixer.key_dim
        runs.append(range(start + held.start * width, start + held.stop * width))
        start += total * width
    return runs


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

    def runs_in(self, tensor: torch.Tensor, mixer: Mixer, heads: HeadRange) -> list[range]:
        # Per-channel decay comes flat, or with its channels in a dimension of their own.
        if self.runs is _decay_channels and tensor.ndim > self.dim + 1:
            return _value_heads(mixer, heads)
        return self.runs(mixer, heads)

    def check(self, tensor: object, mixer: Mixer, heads: HeadRange, owner: str) -> torch.Tensor:
        if not isinstance(tensor, torch.Tensor):
            raise ConfigError(
                f"{self.name} of {owner} must be a tensor, not {type(tensor).__name__}"
            )
        size = sum(map(len, self.runs_in(tensor, mixer, heads)))
        if tensor.ndim <= self.dim or tensor.shape[self.dim] != size:
            raise ConfigError(
                f"{self.name} of {owner} must have size {size} in dimension {self.dim}, but its "
                f"shape is {list(tensor.shape)}; pass the whole model's mixer, and ranks in order"
            )
        return tensor


_X = _Axis("x", 1, conv_channels)
_A = _Axis("a", 1, _decay_channels)
_B = _Axis("b", 1, _value_heads)
_OUTPUT = _Axis("the output", 1, _value_heads)
_CONV = _Axis("conv", 1, conv_channels)
_SSM = _Axis("ssm", 1, _value_heads)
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
    axis.check(tensor, mixer, whole, "the whole mixer")
    runs = axis.runs_in(tensor, mixer, heads)
    return torch.cat([tensor.narrow(axis.dim, run.start, len(run)) for run in runs], axis.dim)


def _join(mixer: Mixer, axis: _Axis, parts: Sequence[torch.Tensor | None]) -> torch.Tensor:
    # Keyed by where each piece starts, so that a repeated key head is taken once.
    pieces: dict[int, torch.Tensor] = {}
    forms = []
    for rank, (part, heads) in enumerate(zip(parts, _ranges(mixer, parts), strict=True)):
        tensor = axis.check(part, mixer, heads, f"rank {rank} of {len(parts)}")
        forms.append((tensor.select(axis.dim, 0).shape, tensor.dtype, tensor.device))
        if forms[rank] != forms[0]:
            raise ConfigError(
                f"{axis.name} must have the same other dimensions, dtype and device on every "
                f"rank, but rank 0 has {forms[0]} and rank {rank} has {forms[rank]}"
            )
        runs = axis.runs_in(tensor, mixer, heads)
        for run, piece in zip(runs, tensor.split(list(map(len, runs)), axis.dim), strict=True):
            pieces.setdefault(run.start, piece)
    return torch.cat([pieces[start] for start in sorted(pieces)], axis.dim)


def _ranges(mixer: Mixer, parts: Sequence[object]) -> list[HeadRange]:
    if not parts:
        raise ConfigError("there is nothing to join; pass one part for each rank")
    return [head_range(mixer, rank, len(parts)) for rank in range(len(parts))]


def _any(tensors: Sequence[torch.Tensor | None]) -> bool:
    return any(tensor is not None for tensor in tensors)


def _is_part(heads: object, whole: HeadRange) -> bool:
    """Whether `heads` is a run of value heads, with just the key heads that they use."""
    if not (isinstance(heads, HeadRange) and isinstance(heads.values, range) and heads.values):
        return False
    first, last, group = heads.values[0], heads.values[-1], len(whole.values) // len(whole.keys)
    keys = range(first // group, last // group + 1)
    return heads == HeadRange(keys, whole.values[first : last + 1])


def _share(items: range, index: int, count: int) -> range:
    size, extra = divmod(len(items), count)
    start = index * size + min(index, extra)
    return items[start : start + size + (index < extra)]


def _checked(mixer: Mixer) -> Mixer:
    if not isinstance(mixer, Mixer):
        raise ConfigError(f"mixer must be a GatedDelta, Mamba2 or KimiDelta, not {mixer!r}")
    return mixer


def _resized(mixer: Mixer, heads: HeadRange) -> Mixer:
    keys, values = len(heads.keys), len(heads.values)
    if isinstance(mixer, Mamba2):
        return replace(mixer, groups=keys, heads=values)
    if isinstance(mixer, KimiDelta):
        return replace(mixer, heads=values)
    return replace(mixer, key_heads=keys, value_heads=values)  # type: ignore[type-var]
