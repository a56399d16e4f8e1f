"""The buffers of a cache whose states lie in an engine's pools, and its kernels' arguments.

While a ring holds a request's newest tokens, the window in the request's slot is out of date and
nobody reads it. Its first three channels then hold a *seal*: a NaN that no computation produces,
and the ring's number. The slot itself so tells whether it can be read as it is. An engine that
clears the slot or loads a state into it removes the seal without knowing, and one that copies a
sealed slot copies the seal, which gives the mistake away.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from hybridstate.config import MAX_SLOTS, CacheConfig
from hybridstate.errors import ConfigError, whole_number
from hybridstate.kernels.buffers import Buffers, overlaps_itself
from hybridstate.memory import FAULT_ALARM, BufferSpec, MemoryPlan, plan_slot_memory

Tensor = torch.Tensor

MAX_GROUPS = 32
#: The top 16 bits of a seal's first channel: a quiet NaN in bfloat16, float16 and float32 alike.
SEAL_MARK = 0x7FE5
#: The other two channels each hold this many bits of the ring's number.
SEAL_BITS = 15
#: What a slot without a seal reads as, in place of a ring.
UNSEALED = -1
#: The owner of a ring that no slot has used. A fold of slot `s` leaves the owner `FOLDED - s`.
NO_OWNER, FOLDED = -1, -2
# The columns of `layer_places`.
SSM_ADDRESS, CONV_ADDRESS, GROUP = range(3)


class SlotBatch(NamedTuple):
    """An engine's description of a step. Slots are `[groups, rows]`."""

    slots: Tensor
    rings: Tensor
    lengths: Tensor
    #: Each row's tokens; with `offsets`, the most that a row may have.
    width: int
    offsets: Tensor | None
    num_tokens: int
    final: Tensor | bool
    #: A tree per row, as its parents or as its links.
    parents: Tensor | None
    first_children: Tensor | None
    next_siblings: Tensor | None
    checkpoint_slots: Tensor | None
    checkpoint_positions: Tensor | None


class Verdicts(NamedTuple):
    """What a commit keeps of each row. All are optional, but for one of `counts` and `leaves`."""

    counts: Tensor | None
    leaves: Tensor | None
    #: Checked against the rows' own slots in the first group.
    slots: Tensor | None = None
    checkpoint_slots: Tensor | None = None
    checkpoint_nodes: Tensor | None = None


class Tables(NamedTuple):
    """Some rows of a step's tables, `[groups, rows, columns]`. Groups differ only in slots."""

    fields: Tensor
    #: Each row of the cache's tables has a ticket, counting from 1. A ring's `owed` is the ticket
    #: of the row whose promote it awaits, so any other row of that ring is stale.
    first_ticket: int


def check_slot_config(config: CacheConfig, max_groups: int) -> int:
    """Raise unless a cache on an engine's pools can have this config. Returns `max_groups`."""
    if not isinstance(config, CacheConfig):
        raise ConfigError(f"config must be a CacheConfig, not {config!r}")
    if config.mixer is None:
        raise ConfigError("this config has no recurrent layer, so there is no state to manage")
    if config.rollback != "ring":
        raise ConfigError("a SlotCacheManager keeps no snapshots; leave rollback as 'ring'")
    if config.checkpoint_interval is not None:
        raise ConfigError(
            "the engine names each checkpoint's slot; leave checkpoint_interval out, and pass "
            "checkpoint_slots to begin_step or promote"
        )
    return whole_number("max_groups", max_groups, 1, MAX_GROUPS)


class SlotBuffers(Buffers):
    """Rings, cursors and workspace. The `ssm` and `conv` pools are the engine's, and come later."""

    def __init__(
        self,
        config: CacheConfig,
        device: torch.device,
        backend: str | None,
        make_buffer: Callable[[BufferSpec], Tensor],
        max_groups: int,
        first_slot: int,
    ) -> None:
        self.max_groups = check_slot_config(config, max_groups)
        self.first_slot = whole_number("first_slot", first_slot, 0, MAX_SLOTS - 1)
        super().__init__(config, device, backend=backend, make_buffer=make_buffer)
        #: Set by a kernel that finds a fault, in memory that the host can read without waiting.
        with torch.inference_mode(False):
            self.alarm = torch.zeros(
                FAULT_ALARM.shape,
                dtype=FAULT_ALARM.dtype,
                device="cpu",
                pin_memory=self.device.type == "cuda",
            )
        self.num_slots = self.num_groups = 0
        #: Per layer: its group, and these buffers with that layer's pools as `ssm` and `conv`.
        self.groups: Sequence[int] = ()
        self.by_layer: Sequence[Buffers] = ()
        #: What the back end worked out once about the cursors and the pools.
        self.books: Any = None

    def bind(
        self, conv: Iterable[Tensor], ssm: Iterable[Tensor], groups: Iterable[int] | None
    ) -> None:
        mixer, config = self.mixer, self.config
        windows = self._pools("conv", conv, (mixer.conv_dim, mixer.conv_width - 1), config.dtype)
        state = (mixer.value_heads, mixer.value_dim, mixer.key_dim)
        states = self._pools("ssm", ssm, state, config.state_dtype)
        if not states[0][0].is_contiguous():
            raise ConfigError(
                f"ssm has the strides {states[0].stride()}; only its slot stride is free, and each "
                "slot's [value_heads, value_dim, key_dim] must be contiguous"
            )
        if len({pool.data_ptr() % 16 for pool in states}) > 1:
            raise ConfigError("the layers of ssm must lie a multiple of 16 bytes apart")
        if len(windows[0]) != len(states[0]):
            raise ConfigError(f"conv has {len(windows[0])} slots, but ssm has {len(states[0])}")
        groups = self._groups(groups, states)

        self._clear()
        self.num_slots, self.num_groups, self.groups = len(states[0]), max(groups) + 1, groups
        places = [
            (state.data_ptr(), window.data_ptr(), group)
            for state, window, group in zip(states, windows, groups, strict=True)
        ]
        seals = [windows[groups.index(group)].data_ptr() for group in range(self.num_groups)]
        self["layer_places"].copy_(torch.tensor(places, device="cpu"))
        self["seal_places"][: len(seals)].copy_(torch.tensor(seals, device="cpu"))
        self.by_layer, self.books = (), None
        self.by_layer = list(map(self._with_pools, windows, states))

    def _plan(self) -> MemoryPlan:
        return plan_slot_memory(self.config, self.max_groups)

    def _clear(self) -> None:
        for name in ("committed", "earliest", "owed", "arrivals", "step_rows", "faults"):
            self[name].zero_()
        self["owners"].fill_(NO_OWNER)

    def _with_pools(self, window: Tensor, state: Tensor) -> Buffers:
        """Repeating one layer's pools for all lets a layer's kernels index them as any others."""
        layers = len(self.config.layers)
        return self.replacing(
            {
                name: pool.as_strided((layers, *pool.shape), (0, *pool.stride()))
                for name, pool in (("conv", window), ("ssm", state))
            }
        )

    def _pools(
        self, name: str, given: Iterable[Tensor], slot: tuple[int, ...], dtype: torch.dtype
    ) -> list[Tensor]:
        layers = len(self.config.layers)
        pools = list(given) if isinstance(given, Iterable) else []
        if len(pools) != layers or not all(isinstance(pool, Tensor) for pool in pools):
            raise ConfigError(
                f"{name} must be a tensor [layers, slots, ...], or a list with a tensor for each "
                f"of the {layers} layers in config.layers"
            )
        first = pools[0]
        for pool in pools:
            found = (tuple(pool.shape[1:]), pool.dtype, pool.device)
            if found != (slot, dtype, self.device):
                raise ConfigError(
                    f"each slot of {name} must be {(slot, dtype, self.device)}, not {found}; "
                    "pass a view of that shape, or correct the config"
                )
            if (pool.shape, pool.stride()) != (first.shape, first.stride()):
                raise ConfigError(f"every layer of {name} must have the same slots and strides")
        whole_number(f"the number of slots in {name}", len(first), self.first_slot + 1, MAX_SLOTS)
        if overlaps_itself(first):
            raise ConfigError(f"{name} has the strides {first.stride()}, so its elements overlap")
        return [pool.detach() for pool in pools]

    def _groups(self, given: Iterable[int] | None, states: list[Tensor]) -> list[int]:
        if not isinstance(given, Iterable | None):
            raise ConfigError(f"groups must list a group for each layer, not {given!r}")
        groups = [
            whole_number("each of groups (see max_groups)", group, 0, self.max_groups - 1)
            for group in ([0] * len(states) if given is None else given)
        ]
        if len(groups) != len(states) or len(set(groups)) != max(groups) + 1:
            raise ConfigError(
                f"groups must give each of the {len(states)} layers a group, numbered from 0 "
                f"without gaps, not {groups}"
            )
        if len(set(zip(groups, map(Tensor.data_ptr, states), strict=True))) < len(states):
            raise ConfigError(
                "two layers of one group have the same memory; put layers whose pools overlay "
                "each other in different groups"
            )
        return groups
