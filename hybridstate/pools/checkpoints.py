"""The slots in which the cache keeps past states of its own accord, and evicts them again.

A checkpoint is first *armed*: the device will write it if the request reaches its position. Once
the host learns that it has, it is *written*, and may be evicted. Given the request's tokens, it is
*stored* as a prefix, and outlives the request.
"""

import warnings
from collections import defaultdict
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from hybridstate.errors import CapacityError
from hybridstate.kernels import Buffers
from hybridstate.pools.pages import PagePool
from hybridstate.pools.prefixes import Prefix, PrefixTree
from hybridstate.pools.slots import Slots, SlotUse
from hybridstate.pools.staging import scatter

NEVER = 2**62
NO_PAGES = np.zeros(0, np.int32)


@dataclass(eq=False, slots=True)
class Checkpoint:
    slot: int
    position: int
    #: The ring of the request that it belongs to until it is stored.
    ring: int
    is_written: bool = False
    #: Whether a row of a step names it. Otherwise the device finds it in `checkpoint_slots`.
    is_in_row: bool = False
    prefix: Prefix | None = None
    pages: np.ndarray = field(default_factory=lambda: NO_PAGES)
    #: The rings of the live requests that started from it.
    users: tuple[int, ...] = ()


class Checkpoints:
    """`by_slot` is the record. Everything else here is an index, which `rebuild` makes from it."""

    def __init__(self, buffers: Buffers, slots: Slots, pages: PagePool) -> None:
        config = buffers.config
        self._slots, self._pages, self._marks = slots, pages, buffers["checkpoint_slots"]
        self._limit = config.num_checkpoints
        self.interval = (config.checkpoint_interval or 0) if config.num_checkpoints else 0
        self.by_slot: dict[int, Checkpoint] = {}
        self.prefixes: PrefixTree[Checkpoint] = PrefixTree()
        # These two go from a ring, through a position, to a checkpoint that is not stored.
        self._armed: defaultdict[int, dict[int, Checkpoint]] = defaultdict(dict)
        self._written: defaultdict[int, dict[int, Checkpoint]] = defaultdict(dict)
        self._started_from: dict[int, Checkpoint] = {}
        # These are per ring, so that a step looks only at the rows that have something to do.
        self._first_armed, self._next_mark = np.full((2, config.max_requests), NEVER)

    def start(self, ring: int, longest: int) -> None:
        """Begin with a request that has at most `longest` tokens."""
        if self.interval:
            self._next_mark[ring] = (longest // self.interval + 1) * self.interval

    def release(self, ring: int) -> None:
        """Give back what a request holds. Its stored prefixes stay."""
        for checkpoint in [*self._armed[ring].values(), *self._written[ring].values()]:
            self._drop(checkpoint)
        self._first_armed[ring] = NEVER
        self.unpin(ring)

    def arm(
        self, ids: Mapping[int, Hashable], rings: np.ndarray, lower: np.ndarray, ends: np.ndarray
    ) -> None:
        """Arm the interval's checkpoints for a step that takes requests from `lower` to `ends`."""
        for row in (lower >= self._first_armed[rings]).nonzero()[0].tolist():
            self.confirm(int(rings[row]), int(lower[row]))
        interval, marks = self.interval, {}
        for row in (ends >= self._next_mark[rings]).nonzero()[0].tolist():
            ring, end = int(rings[row]), int(ends[row])
            armed = self._armed[ring]
            # The latest come first, since long prefixes are worth the most when slots are few.
            for position in range(end - end % interval, int(self._next_mark[ring]) - 1, -interval):
                if same_cell := armed.get(position - self._marks.shape[1] * interval):
                    self._drop(same_cell)
                checkpoint = self.add(ids[ring], ring, position)
                marks[self._cell(ring, position)] = checkpoint.slot if checkpoint else -1
            self.start(ring, end)
        if marks:
            scatter(self._marks, list(marks), list(marks.values()))

    def add(
        self, request: Hashable, ring: int, position: int, *, is_in_row: bool = False
    ) -> Checkpoint | None:
        """The armed checkpoint at this position, if there is one or a slot can be had for it."""
        armed = self._armed[ring]
        if position not in armed and (slot := self.take_slot(request, "checkpoint")) is not None:
            new = Checkpoint(slot, position, ring, is_in_row=is_in_row)
            self.by_slot[slot] = armed[position] = new
            self._first_armed[ring] = min(self._first_armed[ring], position)
        if checkpoint := armed.get(position):
            checkpoint.is_in_row |= is_in_row
        return checkpoint

    def take_slot(self, request: Hashable, use: SlotUse) -> int | None:
        """A slot for one more checkpoint, if one can be had within `num_checkpoints`."""
        slots = self._slots
        is_full = len(self.by_slot) >= self._limit
        if is_full and not slots.evictable:
            return None
        candidates = slots.for_replacing if is_full else slots.for_checkpoints
        try:
            slot = slots.choose(candidates, request, use)
        except CapacityError:
            return None
        if slot in slots.evictable:
            self.evict(slot)
        elif not slots.is_free(slot):
            warnings.warn(
                "a checkpoint was skipped, since the slot that was chosen for it is in use; "
                "protect your own states with keep_slot, or choose among a SlotPolicy's candidates",
                RuntimeWarning,
                stacklevel=2,
            )
            return None
        elif is_full:
            self.evict(next(iter(slots.evictable)))
        slots.take(slot)
        return slot

    def add_written(self, slot: int, ring: int, position: int) -> Checkpoint:
        """Enter a slot from `take_slot`, to which the caller has written a state."""
        checkpoint = Checkpoint(slot, position, ring, is_written=True)
        self.by_slot[slot] = self._written[ring][position] = checkpoint
        self._slots.evictable[slot] = None
        return checkpoint

    def confirm(self, ring: int, length: int) -> dict[int, Checkpoint]:
        """The written checkpoints, by position, of a request that has run `length` tokens."""
        armed, written = self._armed[ring], self._written[ring]
        for position in sorted(armed):
            if position <= length:
                checkpoint = written[position] = armed.pop(position)
                checkpoint.is_written = True
                self._slots.evictable[checkpoint.slot] = None
        self._first_armed[ring] = min(armed, default=NEVER)
        return written

    def store(self, checkpoint: Checkpoint, prefix: Prefix) -> None:
        """Make a written checkpoint the state of `prefix`, unless that has one already."""
        if self.touch(prefix):
            return self._drop(checkpoint)
        del self._written[checkpoint.ring][checkpoint.position]
        checkpoint.pages = self._pages.of(checkpoint.ring)[: self._pages.pages_for(prefix.length)]
        checkpoint.prefix = prefix
        self._pages.hold(checkpoint.pages, 1, evictable=True)
        self.prefixes.add(prefix, checkpoint)
        self._slots.evictable.move_to_end(checkpoint.slot)

    def touch(self, prefix: Prefix) -> bool:
        """Whether this prefix is stored. If so, it becomes the most recently used."""
        checkpoint = self.prefixes.get(prefix)
        if checkpoint and not checkpoint.users:
            self._slots.evictable.move_to_end(checkpoint.slot)
        return checkpoint is not None

    def pin(self, ring: int, checkpoint: Checkpoint) -> None:
        """Spare a stored prefix from eviction for as long as this ring's request lives."""
        checkpoint.users += (ring,)
        self._started_from[ring] = checkpoint
        self._slots.evictable.pop(checkpoint.slot, None)
        self._pages.hold(checkpoint.pages, 1)

    def unpin(self, ring: int) -> None:
        if checkpoint := self._started_from.pop(ring, None):
            checkpoint.users = tuple(user for user in checkpoint.users if user != ring)
            self._pages.hold(checkpoint.pages, -1)
            if not checkpoint.users:
                self._slots.evictable[checkpoint.slot] = None

    def can_evict(self, slot: int) -> bool:
        """Whether a checkpoint holds the slot, and no row of a step may still write there."""
        checkpoint = self.by_slot.get(slot)
        return checkpoint is not None and (checkpoint.is_written or not checkpoint.is_in_row)

    def evict(self, slot: int) -> None:
        """Drop the checkpoint in this slot, if there is one."""
        if checkpoint := self.by_slot.get(slot):
            if not checkpoint.is_written:
                scatter(self._marks, [self._cell(checkpoint.ring, checkpoint.position)], [-1])
            self._drop(checkpoint)

    def evict_for_pages(self, count: int) -> None:
        """Evict prefixes until `count` pages are empty. That many must be unused."""
        evictable = self._slots.evictable
        for _ in range(len(evictable)):
            if self._pages.num_empty >= count:
                return
            oldest = self.by_slot[next(iter(evictable))]
            if self._pages.num_unused_among(oldest.pages):
                self._drop(oldest)
            else:  # Live requests use all its pages, so it counts as used, and is not met again.
                evictable.move_to_end(oldest.slot)

    def clear(self) -> None:
        """Drop every stored prefix. A request that started from one has its own copy."""
        for checkpoint in [each for each in self.by_slot.values() if each.prefix]:
            self._drop(checkpoint)

    def rebuild(self, rings: Container[int], lower: np.ndarray) -> None:
        """Index the checkpoints anew, given the live rings and the least length of each."""
        self.prefixes, self._started_from = PrefixTree(), {}
        self._armed, self._written = defaultdict(dict), defaultdict(dict)
        self._first_armed[:] = NEVER
        marks = {}
        for checkpoint in list(self.by_slot.values()):
            ring, position = checkpoint.ring, checkpoint.position
            never_begun = checkpoint.is_in_row and position > lower[ring]
            if checkpoint.prefix:
                self.prefixes.add(checkpoint.prefix, checkpoint)
                checkpoint.users = tuple(user for user in checkpoint.users if user in rings)
                self._started_from |= dict.fromkeys(checkpoint.users, checkpoint)
            elif ring not in rings or never_begun:
                del self.by_slot[checkpoint.slot]
            elif checkpoint.is_written:
                checkpoint.pages, self._written[ring][position] = NO_PAGES, checkpoint
            else:
                self._armed[ring][position] = checkpoint
                self._first_armed[ring] = min(self._first_armed[ring], position)
                if not checkpoint.is_in_row:
                    marks[self._cell(ring, position)] = checkpoint.slot
        self._marks.fill_(-1)
        if marks:
            scatter(self._marks, list(marks), list(marks.values()))
        evictable = self._slots.evictable
        for slot in dict.fromkeys([*evictable, *self.by_slot]):
            if (found := self.by_slot.get(slot)) and found.is_written and not found.users:
                evictable[slot] = None
            else:
                evictable.pop(slot, None)

    def _cell(self, ring: int, position: int) -> int:
        """Where the device looks for the slot of a multiple of the interval."""
        columns = self._marks.shape[1]
        return ring * columns + position // self.interval % columns

    def _drop(self, checkpoint: Checkpoint) -> None:
        del self.by_slot[checkpoint.slot]
        if checkpoint.prefix:
            for ring in checkpoint.users:
                self.unpin(ring)
            self.prefixes.remove(checkpoint.prefix)
            self._pages.hold(checkpoint.pages, -1, evictable=True)
        else:
            index = self._written if checkpoint.is_written else self._armed
            del index[checkpoint.ring][checkpoint.position]
        self._slots.evictable.pop(checkpoint.slot, None)
        self._slots.give(checkpoint.slot)
