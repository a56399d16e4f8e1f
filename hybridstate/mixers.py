"""The geometry and options of each kind of layer.

Every mixer runs one recurrence per value head, `S ← S·exp(g) + d kᵀ` with output `S q`, on a state
of shape `[value_dim, key_dim]`. They differ in where `g` and `d` come from. Only the classes here
know their options by name: other code asks for `Mixer.gates` or `Mixer.options`.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import torch

from hybridstate.errors import ConfigError, whole_number

MAX_HEADS = 4096
MAX_LAYERS = 4096
HEAD_SIZES = (16, 256)
CONV_WIDTHS = (2, 8)
SIZE_NAMES = ("key_heads", "value_heads", "key_dim", "value_dim")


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


class Gates(NamedTuple):
    """What a mixer's options do to the recurrence. The defaults change nothing."""

    #: Beta is this times `sigmoid(b)`.
    beta_scale: float = 1.0
    #: `dt` is clamped to this range.
    dt_limit: tuple[float, float] = (0.0, math.inf)
    #: If set, `g = lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`, not `-exp(A_log) * dt`.
    lower_bound: float | None = None

    @property
    def overshoots(self) -> bool:
        """Whether beta can pass 1. Rounding errors then alternate in sign and do not die out."""
        return self.beta_scale > 1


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
    #: The fields that count the key heads and the value heads.
    _head_fields: ClassVar[tuple[str, str]]
    #: The fields that change the recurrence, though no shape shows them.
    _option_fields: ClassVar[tuple[str, ...]]

    @property
    def gates(self) -> Gates:
        raise NotImplementedError

    @property
    def options(self) -> dict[str, Any]:
        """The options by name, as a state's `origin` records them."""
        return {name: getattr(self, name) for name in self._option_fields}

    @property
    def conv_dim(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def decay_dim(self) -> int:
        return self.key_dim if self.channel_decay else 1

    def split(self, mixed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Split a convolved `[..., conv_dim]` into views `q, k, v`, each `[..., heads, dim]`."""
        keys, values = (self.key_heads, self.key_dim), (self.value_heads, self.value_dim)
        shapes = [values if name == "v" else keys for name in self.sections]
        parts = mixed.split([heads * dim for heads, dim in shapes], dim=-1)
        q, k, v = (self.sections.index(name) for name in "qkv")
        return (
            parts[q].unflatten(-1, keys),
            parts[k].unflatten(-1, keys),
            parts[v].unflatten(-1, values),
        )

    def with_heads(self, key_heads: int, value_heads: int) -> "Mixer":
        """The same mixer with other numbers of heads, such as one rank's."""
        counts = dict(zip(self._head_fields, (key_heads, value_heads), strict=True))
        return replace(self, **counts)  # type: ignore[type-var]

    def _set_geometry(self, key_dim_field: str, value_dim_field: str) -> None:
        """Check the subclass's sizes, and set them under the names that all mixers share."""
        fields = (*self._head_fields, key_dim_field, value_dim_field)
        _set_sizes(self, (1, MAX_HEADS), *self._head_fields)
        _set_sizes(self, HEAD_SIZES, key_dim_field, value_dim_field)
        _set_sizes(self, CONV_WIDTHS, "conv_width")
        for name, field in zip(SIZE_NAMES, fields, strict=True):
            object.__setattr__(self, name, getattr(self, field))
        if self.value_heads % self.key_heads:
            raise ConfigError(
                f"{type(self).__name__}.{fields[1]} ({self.value_heads}) must be a whole "
                f"multiple of {fields[0]} ({self.key_heads})"
            )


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

    _head_fields = ("key_heads", "value_heads")
    _option_fields = ("double_beta",)

    @property
    def gates(self) -> Gates:
        return Gates(beta_scale=2.0 if self.double_beta else 1.0)

    def __post_init__(self) -> None:
        self._set_geometry("key_dim", "value_dim")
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

    delta_rule = False
    sections = "vkq"
    _head_fields = ("groups", "heads")
    _option_fields = ("dt_limit",)

    @property
    def gates(self) -> Gates:
        return Gates(dt_limit=self.dt_limit)

    def __post_init__(self) -> None:
        self._set_geometry("state_size", "head_dim")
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

    channel_decay = True
    _head_fields = ("heads", "heads")
    _option_fields = ("gate_lower_bound",)

    @property
    def gates(self) -> Gates:
        return Gates(lower_bound=self.gate_lower_bound)

    def __post_init__(self) -> None:
        self._set_geometry("key_dim", "value_dim")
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
