"""Slots that hold past states: those that callers name, and those that the cache evicts itself.

One of the cache's own is first *armed*: the device will write it if the request reaches its
position. Once the host learns that it has, it is *written*, and may be evicted. Given the tokens,
it is *stored* as a prefix, and outlives its request.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from hybridstate.pools.free_list import FreeList
from hybridstate.pools.pages import PagePool
from hybridstate.pools.prefixes import Key, Prefixes
from hybridstate.pools.staging import scatter

NEVER = 2**62


@dataclass(eq=False, slots=True)
class Checkpoint:
    slot: int
    position: int
    #: Whose it is until it is stored.
    ring: int
    key: Key | None = None
    pages: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    #: Live requests that started from it.
    users: int = 0


class Checkpoints:
    def __init__(self, slots: FreeList, pages: PagePool) -> None:
        config = pages.buffers.config
        self._slots, self._pages, self._marks = slots, pages, pages.buffers["checkpoint_slots"]
        self._spare = config.num_checkpoints
        self.interval = (config.checkpoint_interval or 0) if config.num_checkpoints else 0
        #: Each slot that a row has named, with that row's ring and its step's serial number.
        self.named: dict[int, tuple[int, int]] = {}
        self._armed: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self._written: defaultdict[int, dict[int, Checkpoint]] = defaultdict(dict)
        self._stored: dict[Key, Checkpoint] = {}
        self._in_use: dict[int, Checkpoint] = {}
        #: Least recently used first.
        self._evictable: dict[Checkpoint, None] = {}
        # Per ring, so that a step looks only at the rows that have something to do.
        self._first_armed, self._next_mark = np.full((2, config.max_requests), NEVER)

    @property
    def num_evictable(self) -> int:
        return len(self._evictable)

    def start(self, ring: int, longest: int) -> None:
        """Begin with a request that has at most `longest` tokens."""
        if self.interval:
            self._next_mark[ring] = (longest // self.interval + 1) * self.interval

    def release(self, ring: int) -> None:
        """Give back what a request holds. Its stored prefixes stay."""
        for slot in self._armed.pop(ring, {}).values():
            self._give(slot)
        self._first_armed[ring] = NEVER
        for checkpoint in list(self._written[ring].values()):
            self._drop(checkpoint)
        if ring in self._in_use:
            self.unpin(self._in_use.pop(ring))

    def arm(self, rings: np.ndarray, lower: np.ndarray, ends: np.ndarray) -> None:
        """Before a step: its requests have at least `lower` tokens, and may come to `ends`."""
        passed = lower >= self._first_armed[rings]
        for ring, length in zip(rings[passed].tolist(), lower[passed].tolist(), strict=True):
            self.confirm(ring, length)
        due, interval, columns = ends >= self._next_mark[rings], self.interval, self._marks.shape[1]
        cells, slots = [], []
        for ring, end in zip(rings[due].tolist(), ends[due].tolist(), strict=True):
            armed = self._armed[ring]
            # Latest first: where slots are too few, long prefixes are worth the most.
            for position in range(end - end % interval, self._next_mark[ring] - 1, -interval):
                if (overwritten := armed.pop(position - columns * interval, None)) is not None:
                    self._give(overwritten)
                if (slot := self._take()) >= 0:
                    armed[position] = slot
                cells.append(ring * columns + position // interval % columns)
                slots.append(slot)
            self._first_armed[ring] = min(armed, default=NEVER)
            self.start(ring, end)
        if cells:
            scatter(self._marks, cells, slots)

    def confirm(self, ring: int, length: int) -> dict[int, Checkpoint]:
        """The written checkpoints, by position, of a request that has run `length` tokens."""
        armed = self._armed[ring]
        for position in sorted(armed):
            if position <= length:
                self._add(Checkpoint(armed.pop(position), position, ring))
        self._first_armed[ring] = min(armed, default=NEVER)
        return self._written[ring]

    def reserve(self, ring: int, position: int) -> Checkpoint | None:
        """A checkpoint for the caller to write now, if there is room."""
        return None if (slot := self._take()) < 0 else self._add(Checkpoint(slot, position, ring))

    def store(self, checkpoint: Checkpoint, key: Key) -> None:
        if self.touch(key):
            return self._drop(checkpoint)
        del self._written[checkpoint.ring][checkpoint.position]
        pages = self._pages.of(checkpoint.ring)[: self._pages.pages_for(checkpoint.position)]
        checkpoint.key, checkpoint.pages, self._stored[key] = key, pages, checkpoint
        self._pages.hold(pages, 1, evictable=True)
        self.touch(key)

    def touch(self, key: Key) -> bool:
        """Whether this prefix is stored. If so, it becomes the most recently used."""
        if (checkpoint := self._stored.get(key)) in self._evictable:
            self._evictable[checkpoint] = self._evictable.pop(checkpoint)
        return checkpoint is not None

    def matches(self, prefixes: Prefixes) -> list[Checkpoint]:
        """The stored prefixes of these tokens, longest first."""
        keys = prefixes.keys(checkpoint.position for checkpoint in self._stored.values())
        return [self._stored[key] for _, key in keys if key in self._stored][::-1]

    def pin(self, checkpoint: Checkpoint) -> None:
        checkpoint.users += 1
        self._evictable.pop(checkpoint, None)
        self._pages.hold(checkpoint.pages, 1)

    def unpin(self, checkpoint: Checkpoint) -> None:
        checkpoint.users -= 1
        self._pages.hold(checkpoint.pages, -1)
        if not checkpoint.users:
            self._evictable[checkpoint] = None
            if checkpoint.key not in self._stored or self._stored[checkpoint.key] is not checkpoint:
                self._free(checkpoint)

    def lend(self, checkpoint: Checkpoint, ring: int) -> None:
        """Leave a pin with a request, until it is released."""
        self._in_use[ring] = checkpoint

    def evict_oldest(self) -> bool:
        oldest = next(iter(self._evictable), None)
        if oldest is not None:
            self._drop(oldest)
        return oldest is not None

    def evict_for_pages(self, count: int) -> None:
        """Evict until `count` pages are empty, sparing prefixes whose pages requests use anyway."""
        for checkpoint in list(self._evictable) if self._pages.num_empty < count else ():
            if self._pages.any_unused(checkpoint.pages):
                self._drop(checkpoint)
                if self._pages.num_empty >= count:
                    return

    def clear(self) -> None:
        """Forget every stored prefix. One that is in use goes when its last user does."""
        stored, self._stored = self._stored, {}
        for checkpoint in stored.values():
            if not checkpoint.users:
                self._free(checkpoint)

    def _add(self, checkpoint: Checkpoint) -> Checkpoint:
        self._written[checkpoint.ring][checkpoint.position] = checkpoint
        self._evictable[checkpoint] = None
        return checkpoint

    def _drop(self, checkpoint: Checkpoint) -> None:
        if checkpoint.key is None:
            del self._written[checkpoint.ring][checkpoint.position]
        else:
            del self._stored[checkpoint.key]
        self._free(checkpoint)

    def _free(self, checkpoint: Checkpoint) -> None:
        del self._evictable[checkpoint]
        if len(checkpoint.pages):
            self._pages.hold(checkpoint.pages, -1, evictable=True)
        self._give(checkpoint.slot)

    def _take(self) -> int:
        """A slot within `num_checkpoints`, or -1."""
        if not (self._spare and self._slots) and not self.evict_oldest():
            return -1
        self._spare -= 1
        return self._slots.take()

    def _give(self, slot: int) -> None:
        self._spare += 1
        self._slots.give(slot)
