"""The geometry and options of each kind of layer.

Every mixer runs one recurrence per value head, `S ← S·exp(g) + d kᵀ` with output `S q`, on a state
of shape `[value_dim, key_dim]`. They differ in where `g` and `d` come from.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import ClassVar

import torch

from hybridstate.errors import ConfigError, whole_number

MAX_HEADS = 4096
MAX_LAYERS = 4096
HEAD_SIZES = (16, 256)
CONV_WIDTHS = (2, 8)


def layer_indices(name: str, layers: object) -> tuple[int, ...]:
    """`layers` as a tuple of distinct layer numbers, in the order given."""
    if not isinstance(layers, Iterable) or isinstance(layers, str | bytes):
        raise ConfigError(f"{name} must list layer numbers, such as [0, 1, 2], not {layers!r}")
    found: dict[int, None] = {}
    for layer in layers:
        number = whole_number(f"each of {name}", layer, 0, MAX_LAYERS - 1)
        if number in found:
            raise ConfigError(f"{name} lists layer {number} twice; name each layer once")
        found[number] = None
    return tuple(found)


def _set_sizes(owner: object, limits: tuple[int, int], *names: str) -> None:
    for name in names:
        label = f"{type(owner).__name__}.{name}"
        object.__setattr__(owner, name, whole_number(label, getattr(owner, name), *limits))


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


class Mixer:
    """What the cache needs to know of any recurrent layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    #: `d` subtracts what the state already holds for `k`; q and k are then normalised too.
    delta_rule: ClassVar[bool] = True
    #: `g` has one value per key channel instead of one per head.
    channel_decay: ClassVar[bool] = False
    #: The order of q, k and v along the convolution's channels.
    sections: ClassVar[str] = "qkv"

    @property
    def conv_dim(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def decay_dim(self) -> int:
        return self.key_dim if self.channel_decay else 1

    def split(self, mixed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Views `q, k, v`, each `[..., heads, dim]`, of a convolved `[..., conv_dim]`."""
        keys, values = (self.key_heads, self.key_dim), (self.value_heads, self.value_dim)
        shapes = [values if name == "v" else keys for name in self.sections]
        parts = mixed.split([heads * dim for heads, dim in shapes], dim=-1)
        q, k, v = (self.sections.index(name) for name in "qkv")
        return (
            parts[q].unflatten(-1, keys),
            parts[k].unflatten(-1, keys),
            parts[v].unflatten(-1, values),
        )

    def _check_geometry(self, heads: Sequence[str], dims: Sequence[str]) -> None:
        _set_sizes(self, (1, MAX_HEADS), *heads)
        _set_sizes(self, HEAD_SIZES, *dims)
        _set_sizes(self, CONV_WIDTHS, "conv_width")
        if getattr(self, heads[-1]) % getattr(self, heads[0]):
            raise ConfigError(
                f"{type(self).__name__}.{heads[-1]} ({getattr(self, heads[-1])}) must be a whole "
                f"multiple of {heads[0]} ({getattr(self, heads[0])})"
            )

    def _alias(self, **sizes: int) -> None:
        for name, size in sizes.items():
            object.__setattr__(self, name, size)


@dataclass(frozen=True)
class GatedDelta(Mixer):
    """Gated DeltaNet, as in Qwen3.5. `double_beta` lets beta reach 2 instead of 1."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int = 4
    _: KW_ONLY
    double_beta: bool = False

    def __post_init__(self) -> None:
        self._check_geometry(("key_heads", "value_heads"), ("key_dim", "value_dim"))
        if not isinstance(self.double_beta, bool):
            raise ConfigError(f"double_beta must be True or False, not {self.double_beta!r}")


@dataclass(frozen=True)
class Mamba2(Mixer):
    """Mamba2, with `C`, `B` and `x` in the places of q, k and v. `dt_limit` clamps every `dt`."""

    heads: int
    head_dim: int
    state_size: int
    groups: int = 1
    conv_width: int = 4
    dt_limit: tuple[float, float] = (0.0, math.inf)

    delta_rule: ClassVar[bool] = False
    sections: ClassVar[str] = "vkq"

    def __post_init__(self) -> None:
        self._check_geometry(("groups", "heads"), ("head_dim", "state_size"))
        self._alias(
            key_heads=self.groups,
            value_heads=self.heads,
            key_dim=self.state_size,
            value_dim=self.head_dim,
        )
        limit = self.dt_limit
        if not (
            isinstance(limit, Sequence)
            and len(limit) == 2
            and all(_is_number(bound) for bound in limit)
            and 0 <= limit[0] <= limit[1]
            and limit[0] < 1e38
        ):
            raise ConfigError(f"dt_limit must be (low, high) with 0 <= low <= high, not {limit!r}")
        high = float(limit[1]) if limit[1] < 1e38 else math.inf
        object.__setattr__(self, "dt_limit", (float(limit[0]), high))


@dataclass(frozen=True)
class KimiDelta(Mixer):
    """Kimi Delta Attention. A `gate_lower_bound` selects the bounded gate."""

    heads: int
    key_dim: int
    value_dim: int
    conv_width: int = 4
    gate_lower_bound: float | None = None

    channel_decay: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._check_geometry(("heads",), ("key_dim", "value_dim"))
        self._alias(key_heads=self.heads, value_heads=self.heads)
        bound = self.gate_lower_bound
        if bound is not None:
            if not (_is_number(bound) and -1e38 < bound < 0):
                raise ConfigError(f"gate_lower_bound must be negative, or None, not {bound!r}")
            object.__setattr__(self, "gate_lower_bound", float(bound))


@dataclass(frozen=True)
class Attention:
    """A model's attention layers. `scale` defaults to `head_dim ** -0.5`."""

    layers: Sequence[int]
    kv_heads: int
    head_dim: int
    _: KW_ONLY
    scale: float | None = None
    sliding_window: int | None = None
    latent: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", layer_indices("Attention.layers", self.layers))
        _set_sizes(self, (1, MAX_HEADS), "kv_heads", "head_dim")
        if self.sliding_window is not None:
            _set_sizes(self, (1, 2**30), "sliding_window")
        if self.scale is not None and not (_is_number(self.scale) and 0 < self.scale < 1e38):
            raise ConfigError(f"Attention.scale must be positive, or None, not {self.scale!r}")


@dataclass(frozen=True, eq=False)
class MixerWeights:
    """One layer's parameters, each in float32 or the cache's `dtype`. They are never copied.

    `conv_weight` is `[conv_dim, conv_width]` and `conv_bias` is `[conv_dim]`. `A_log`, `dt_bias`
    and Mamba2's `D` have one value per value head; KDA's `dt_bias` has one per key channel too.
    """

    conv_weight: torch.Tensor
    A_log: torch.Tensor
    dt_bias: torch.Tensor
    conv_bias: torch.Tensor | None = None
    D: torch.Tensor | None = None
