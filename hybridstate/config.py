"""What a cache holds and how much of it."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, Literal

import torch

from hybridstate.errors import CapacityError, ConfigError, whole_number
from hybridstate.heads import check_rank, head_range, kv_head_range
from hybridstate.memory import MemoryPlan, plan_memory
from hybridstate.mixers import Attention, Mixer, layer_indices
from hybridstate.model_config import ModelSource, read_model

MAX_WIDTH = 32
MAX_HISTORY = 64
MAX_REQUESTS = 2**20
MAX_SLOTS = 2**24
MAX_PAGES = 2**26
MAX_PAGE_SIZE = 2**20
MAX_STEP_TOKENS = 2**25
MAX_LENGTH = 2**30
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
STATE_DTYPES = (*FLOAT_DTYPES, torch.int16, torch.int8)

_DERIVED: Any = None


class _Derived(int):
    """A size that was derived, which `replace` must not take for one that the caller chose."""


@dataclass(frozen=True)
class CacheConfig:
    """The layers of one cache on one rank, and its limits.

    Sizes left out are derived from the others, and `dataclasses.replace` derives them afresh.
    """

    mixer: Mixer | None
    #: The model's numbers of the recurrent layers.
    layers: Sequence[int]
    #: The most requests that are alive at once. Each has a ring.
    max_requests: int = 64
    #: The most tokens in a `Verify` row, the first included.
    max_width: int = 8
    #: The dtype of activations and of the convolution's window.
    dtype: torch.dtype = torch.bfloat16
    #: A float dtype, or `torch.int16` or `torch.int8` for integers with a scale in each row.
    state_dtype: torch.dtype = torch.float32
    rollback: Literal["ring", "snapshot"] = "ring"
    _: KW_ONLY
    #: With 16-bit activations, False trades exactness (to 5e-3) for bytes and speed.
    low_parts: bool = True
    #: Tokens that a ring holds between folds. By default it has room for a draft and for as many
    #: tokens again, up to 16, and holds at least 16: or 32 for int8, which every fold rounds.
    history: int = _DERIVED
    #: States in the pool: by default one per request and one per checkpoint.
    num_slots: int = _DERIVED
    #: Tokens in one step: by default 8,192, or a full-width row per request if that is more.
    max_step_tokens: int = _DERIVED
    #: The most steps that may be unfinished at once, not counting those in frames.
    max_open_steps: int = 4
    #: Round a 16-bit state up or down at random, seeded by position, so that it keeps decaying.
    stochastic_rounding: bool = False
    #: Keep the state at each multiple of this many tokens, in up to `num_checkpoints` slots.
    checkpoint_interval: int | None = None
    num_checkpoints: int = 0
    attention: Attention | None = None
    #: Pages of keys and values, for a `HybridCacheManager`. With none, they are kept elsewhere.
    num_pages: int = 0
    page_size: int = 64
    #: The most tokens in a request that has pages. It sizes the page table.
    max_length: int = 2**18
    # These sizes were derived, so `replace` derives them again unless it is given new ones.
    _derived: tuple[str, ...] = field(default=(), repr=False, compare=False)

    def __post_init__(self) -> None:
        self._set("layers", layer_indices("layers", self.layers))
        self._check_kinds()
        self._set_size("max_requests", 1, MAX_REQUESTS)
        self._set_size("max_width", 1, MAX_WIDTH)
        self._set_size("max_open_steps", 1, 64)
        self._set_size("num_checkpoints", 0, MAX_SLOTS - MAX_REQUESTS)
        self._set_size("num_pages", 0, MAX_PAGES)
        self._set_size("page_size", 1, MAX_PAGE_SIZE)
        self._set_size("max_length", 1, MAX_LENGTH)
        if self.checkpoint_interval is not None:
            self._set_size("checkpoint_interval", self.max_width, MAX_LENGTH)
        self._derive(
            history=max(
                32 if self.state_dtype == torch.int8 else 16,
                self.max_width + min(self.max_width, 16),
            ),
            num_slots=self.max_requests + self.num_checkpoints,
            max_step_tokens=max(8192, self.max_requests * self.max_width),
        )
        self._set_size("history", self.max_width, MAX_HISTORY)
        self._set_size("num_slots", self.max_requests + self.num_checkpoints, MAX_SLOTS)
        self._set_size("max_step_tokens", self.max_width, MAX_STEP_TOKENS)
        for name in self._derived:
            self._set(name, _Derived(getattr(self, name)))

    @classmethod
    def from_model(cls, source: ModelSource, **options: Any) -> "CacheConfig":
        """The config for a model's config.json, its folder, a dict or a transformers config.

        `options` are fields of this class. They may choose other dtypes, or a part of the model's
        layers or heads, but one that describes another model is a `ConfigError`.
        """
        check_options(options)
        return cls(**read_model(source, options))

    def shard(self, rank: int, ranks: int) -> "CacheConfig":
        """This config with only the heads that `rank` holds, of `ranks` tensor-parallel ranks."""
        check_rank(rank, ranks)
        mixer, attention = self.mixer, self.attention
        if mixer is not None:
            heads = head_range(mixer, rank, ranks)
            mixer = mixer.with_heads(len(heads.keys), len(heads.values))
        if attention is not None:
            kv_heads = kv_head_range(attention.kv_heads, rank, ranks)
            attention = replace(attention, kv_heads=len(kv_heads))
        return replace(self, mixer=mixer, attention=attention)

    def memory(self) -> MemoryPlan:
        """The plan of every tensor that a cache of this config holds."""
        return plan_memory(self)

    def fit(self, budget_bytes: int) -> "CacheConfig":
        """This config with the most requests whose plan fits in `budget_bytes`.

        A `num_slots` that was chosen stays as it is, and bounds the requests.
        """
        if isinstance(budget_bytes, float) and 0 <= budget_bytes < 2**63:
            budget_bytes = int(budget_bytes)
        budget = whole_number("budget_bytes", budget_bytes, 0, 2**63)
        least = replace(self, max_requests=1).memory().total_bytes
        if least > budget:
            raise CapacityError(
                f"a cache for one request needs {least:,} bytes and the budget is {budget:,}; "
                "raise the budget, or lower max_step_tokens or max_width"
            )
        low, high = 1, MAX_REQUESTS
        if "num_slots" not in self._derived:
            high = min(high, self.num_slots - self.num_checkpoints)
        while low < high:
            middle = (low + high + 1) // 2
            fits = replace(self, max_requests=middle).memory().total_bytes <= budget
            low, high = (middle, high) if fits else (low, middle - 1)
        return replace(self, max_requests=low)

    def _check_kinds(self) -> None:
        if not isinstance(self.mixer, Mixer | None):
            raise ConfigError(
                f"mixer must be a GatedDelta, Mamba2, KimiDelta or None, not {self.mixer!r}"
            )
        if (self.mixer is None) != (not self.layers):
            raise ConfigError("give a mixer and at least one layer, or mixer=None and layers=[]")
        if not isinstance(self.attention, Attention | None):
            raise ConfigError(f"attention must be an Attention or None, not {self.attention!r}")
        for name, (*others, last) in (("dtype", FLOAT_DTYPES), ("state_dtype", STATE_DTYPES)):
            if getattr(self, name) not in (*others, last):
                raise ConfigError(
                    f"{name} must be {', '.join(map(str, others))} or {last}, "
                    f"not {getattr(self, name)!r}"
                )
        if self.rollback not in ("ring", "snapshot"):
            raise ConfigError(f"rollback must be 'ring' or 'snapshot', not {self.rollback!r}")
        for name in ("low_parts", "stochastic_rounding"):
            if not isinstance(getattr(self, name), bool):
                raise ConfigError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if not self.low_parts and self.mixer and self.mixer.gates.overshoots:
            raise ConfigError(
                f"with {self.mixer}, a ring's rounding errors do not die out; leave low_parts on"
            )
        if self.stochastic_rounding and self.state_dtype not in (torch.bfloat16, torch.float16):
            raise ConfigError(
                "stochastic_rounding is for 16-bit states of floats; turn it off or change "
                "state_dtype"
            )
        if self.rollback == "snapshot" and not self.state_dtype.is_floating_point:
            raise ConfigError(
                f"snapshots would round a state of {self.state_dtype} after every token, which "
                "loses its accuracy; use rollback='ring', or a float state_dtype"
            )

    def _derive(self, **defaults: int) -> None:
        derived = tuple(
            name
            for name in defaults
            if (size := getattr(self, name)) is None
            or (name in self._derived and isinstance(size, _Derived))
        )
        for name in derived:
            self._set(name, defaults[name])
        self._set("_derived", derived)

    def _set_size(self, name: str, low: int, high: int) -> None:
        self._set(name, whole_number(name, getattr(self, name), low, high))

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def check_options(names: Iterable[str]) -> None:
    known = [entry.name for entry in fields(CacheConfig) if not entry.name.startswith("_")]
    for name in names:
        if name not in known:
            raise ConfigError(f"{name!r} is not an option; the cache's are {', '.join(known)}")
