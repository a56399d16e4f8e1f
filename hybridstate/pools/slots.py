"""Which slots of the state pool are free, and the policy that chooses among them."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Container, Hashable, Iterator
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from hybridstate.errors import CapacityError, StepError, whole_number

#: What a slot is wanted for. A "kept" slot is one that `keep_slot` hands to the engine.
SlotUse = Literal["request", "checkpoint", "prefix", "kept"]


class SlotPolicy:
    """Decides every slot that the cache takes without being told which one.

    To replace it, return an instance of a subclass from the manager's `make_slot_policy`.
    """

    def choose(self, candidates: Collection[int], request: Hashable, use: SlotUse) -> int | None:
        """One of `candidates`, or None if there is no slot for this use.

        They are the free slots. If none is free, they are the slots of evictable checkpoints,
        least recently used first. The collection is a live view, so a slot that you release here
        joins it. The cache may not take the slot after all, so count it as taken only in `on_take`.
        """
        return next(iter(candidates), None)

    def on_take(self, slot: int) -> None:
        """A free slot has gone into use, whether it was chosen here or named by the caller."""

    def on_release(self, slot: int) -> None:
        """A slot is free again."""


class Promise(NamedTuple):
    """A row's order to write the state after `position` tokens to a slot that the engine keeps."""

    position: int
    ring: int
    #: The serial number of the row's step.
    serial: int


class Candidates(Collection[int]):
    """A live view of the `free` slots or, if there is none, of the `evictable` ones."""

    def __init__(
        self, free: list[Collection[int]], evictable: Collection[int], spared: int | None = None
    ) -> None:
        self._free, self._evictable, self._spared = free, evictable, spared

    def __iter__(self) -> Iterator[int]:
        return (slot for slot in chain(*self._groups()) if slot != self._spared)

    def __contains__(self, slot: object) -> bool:
        return slot != self._spared and any(slot in group for group in self._groups())

    def __len__(self) -> int:
        return sum(map(self._size, self._groups()))

    def _size(self, group: Collection[int]) -> int:
        return len(group) - (self._spared in group)

    def _groups(self) -> list[Collection[int]]:
        return self._free if any(map(self._size, self._free)) else [self._evictable]


class Slots:
    """A slot is free, kept by the engine, or held by a request or by one of our checkpoints.

    Every choice goes through `ask`, which is the manager's `choose_slot`. Unless a subclass has
    overridden that hook, it calls `ask_policy`.
    """

    def __init__(self, size: int, policy: SlotPolicy, ask: Callable[[Hashable], int]) -> None:
        self.size, self._policy, self._ask = size, policy, ask
        # Free slots are of two sorts. Where a flushed request has left its state, the engine may
        # come back for it, so no checkpoint goes there. Requests take those slots first.
        self._left: OrderedDict[int, None] = OrderedDict()
        self._blank = OrderedDict.fromkeys(range(size))
        #: The slots of checkpoints that may be evicted, least recently used first.
        self.evictable: OrderedDict[int, None] = OrderedDict()
        #: The engine's slots, each with the last row that was told to write there.
        self.kept: dict[int, Promise | None] = {}
        #: Slots whose request left without a flush, each with the lengths that it may have had.
        self.unflushed: dict[int, range] = {}
        #: The `Provenance.generation` of the state in each free or kept slot.
        self.generations = np.zeros(size, np.int64)
        self.for_checkpoints = Candidates([self._blank], self.evictable)
        self.for_replacing = Candidates([], self.evictable)
        self._question: tuple[Candidates, SlotUse] | None = None

    @property
    def num_available(self) -> int:
        return len(self._left) + len(self._blank) + len(self.evictable)

    def is_free(self, slot: int) -> bool:
        return slot in self._blank or slot in self._left

    def checked(self, name: str, slot: object) -> int:
        if type(slot) is int and 0 <= slot < self.size:
            return slot
        return whole_number(name, slot, 0, self.size - 1, StepError)

    def for_requests(self, spared: int | None = None) -> Candidates:
        return Candidates([self._left, self._blank], self.evictable, spared)

    def choose(self, candidates: Candidates, request: Hashable, use: SlotUse) -> int:
        """The slot that the hook names. It is in range, but the caller must see if it is vacant."""
        self._question = candidates, use
        try:
            return self.checked("the chosen slot", self._ask(request))
        finally:
            self._question = None

    def ask_policy(self, request: Hashable) -> int:
        candidates, use = self._question or (self.for_requests(), "request")
        if (slot := self._policy.choose(candidates, request, use)) is not None:
            return slot
        if candidates:
            raise CapacityError(
                f"{type(self._policy).__name__}.choose gave none of the {len(candidates):,} slots "
                "that it was offered; free a slot that it accepts"
            )
        raise self._shortage(1)

    def require_room(self, count: int) -> None:
        """Raise unless `count` more requests can have slots, or the policy may yet find some."""
        if count > self.num_available and type(self._policy) is SlotPolicy:
            raise self._shortage(count - self.num_available)

    def take(self, slot: int) -> None:
        """Hand a free or kept slot to a request or a checkpoint."""
        self.unflushed.pop(slot, None)
        if slot in self.kept:
            del self.kept[slot]
        else:
            del (self._blank if slot in self._blank else self._left)[slot]
            self._policy.on_take(slot)

    def keep(self, slot: int, promise: Promise | None = None) -> None:
        """Hand a free slot to the engine, or replace the promise of one that it has."""
        if slot not in self.kept:
            self.take(slot)
        self.unflushed.pop(slot, None)
        self.kept[slot] = promise

    def give(self, slot: int, *, left: bool = False, generation: int = 0) -> None:
        """Free a slot. If `left`, it holds a whole state of that `generation`."""
        self.kept.pop(slot, None)
        self.generations[slot] = generation
        free = self._left if left else self._blank
        free[slot] = None
        free.move_to_end(slot, last=False)
        self._policy.on_release(slot)

    def rebuild(self, held: Container[int]) -> None:
        """Free every slot that is neither kept nor `held` by a request or a checkpoint."""
        for slot in range(self.size):
            if not (self.is_free(slot) or slot in held or slot in self.kept):
                self.give(slot, left=True)

    def _shortage(self, needed: int) -> CapacityError:
        return CapacityError(
            f"the call needs {needed:,} more of num_slots={self.size:,} slots than can be had. "
            f"{len(self.kept):,} are kept or hold named checkpoints; give some back with "
            "release_slot or free_checkpoint, or raise num_slots"
        )
