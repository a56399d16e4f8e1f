"""What the host knows of each request, in arrays that are indexed by the request's ring."""

from collections.abc import Hashable, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from hybridstate.errors import CapacityError, StepError
from hybridstate.kernels import Buffers
from hybridstate.kernels import rows as table
from hybridstate.pools.free_list import FreeList


class Status(IntEnum):
    """Whether a request can be used, and if not, why."""

    READY = 0
    UNPROMOTED = 1
    UNFINISHED = 2
    LOST = 3


_REASONS = {
    Status.UNPROMOTED: "has a Verify row that is not promoted; call promote or abort on that step "
    "first",
    Status.UNFINISHED: "has final tokens that some layers have not run; finish that step, or write "
    "or free the request",
    Status.LOST: "lost its state when a step or a call that was changing it was aborted or "
    "interrupted; write or free it",
}


class Provenance(NamedTuple):
    """Where a request's state comes from."""

    #: How often `clear_prefixes` had been called when its first token ran.
    generation: int
    #: The `origin` of the state that was written into it.
    origin: Mapping[str, str] = {}


class Requests:
    """`rings` is the record: a request exists from the moment that it is entered there."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers, size = buffers, buffers.config.max_requests
        self.rings: dict[Hashable, int] = {}
        self.ids: dict[int, Hashable] = {}
        self.free_rings = FreeList(size)
        self.slots = np.zeros(size, np.int64)
        self.status = np.zeros(size, np.int8)
        #: The serial number of the last step that each request entered.
        self.last_step = np.zeros(size, np.int64)
        #: What `last_step` was at each request's latest flush, or -1 if it has had none.
        self.flushed_after = np.full(size, -1, np.int64)
        self.provenance = [Provenance(0)] * size
        self.lengths = Lengths(size)

    def __contains__(self, request: Hashable) -> bool:
        try:
            return request in self.rings
        except TypeError:
            raise StepError(f"a request's id must be hashable, and {request!r} is not") from None

    def ring(self, request: Hashable) -> int:
        if request not in self:
            raise StepError(f"request {request!r} is not in the cache; allocate it first")
        return self.rings[request]

    def ready_ring(self, request: Hashable) -> int:
        self.require_ready(np.array([ring := self.ring(request)]))
        return ring

    def holder_of(self, slot: int) -> int | None:
        """The ring of the request that holds a slot."""
        rings = np.flatnonzero(self.slots == slot).tolist()
        return next((ring for ring in rings if ring in self.ids), None)

    def require_room(self, *new: Hashable) -> None:
        """Raise unless all these requests can be added."""
        for request in new:
            if request in self:
                raise StepError(f"request {request!r} is already in the cache; free it first")
        if len(new) > len(self.free_rings):
            raise CapacityError(
                f"the cache holds {len(self.rings):,} of max_requests={len(self.slots):,} "
                f"requests, and has no room for {len(new):,} more; free some, or raise max_requests"
            )

    def add(self, request: Hashable, ring: int, slot: int) -> None:
        self.slots[ring], self.flushed_after[ring], self.ids[ring] = slot, -1, request
        self.rings[request] = ring

    def remove(self, ring: int) -> None:
        del self.rings[self.ids.pop(ring)]
        self.status[ring] = Status.READY
        self.free_rings.append(ring)

    def rebuild(self) -> None:
        self.ids = {ring: request for request, ring in self.rings.items()}
        self.free_rings = FreeList(len(self.slots), self.ids)
        self.status[self.free_rings] = Status.READY

    def require_ready(self, rings: np.ndarray, *, tolerate: Status = Status.READY) -> None:
        status = self.status[rings]
        if np.count_nonzero(status):
            for ring, reason in zip(rings.tolist(), status.tolist(), strict=True):
                if reason not in (Status.READY, tolerate):
                    raise StepError(f"request {self.ids[ring]!r} {_REASONS[reason]}")

    def require_replayed(self, rings: np.ndarray) -> None:
        """Wait for the device, and raise if a graph has yet to run some request's final tokens."""
        skipped = self._buffers["owed"].cpu().numpy()[rings] == table.OWES_RUN
        skipped |= self._buffers["faults"].cpu().numpy()[rings] & table.NOT_RUN != 0
        if skipped.any():
            request = self.ids[int(rings[skipped][0])]
            raise StepError(f"request {request!r}: {table.FAULTS[table.NOT_RUN]}")

    def length(self, ring: int) -> int:
        """The committed tokens. It waits for the device if the host's bounds differ."""
        if self.lengths.lower[ring] == self.lengths.upper(ring):
            return int(self.lengths.lower[ring])
        return int(self.settle()[ring])

    def settle(self) -> np.ndarray:
        """Wait for every ring's committed tokens, and make the bounds exact where they can be."""
        committed, owed = (self._buffers[name].cpu().numpy() for name in ("committed", "owed"))
        awaits_promote = (self.status == Status.UNPROMOTED) | (owed & table.OWES_PROMOTE != 0)
        rings = np.flatnonzero(~awaits_promote)
        self.lengths.learn(rings, self.lengths.offered[rings], committed[rings])
        return committed


class Lengths:
    """Bounds on each request's committed tokens, which only the device knows exactly.

    The upper bound is every token that was ever offered, less those known to be rejected.
    """

    def __init__(self, size: int) -> None:
        self.lower = np.zeros(size, np.int64)
        self.offered = np.zeros(size, np.int64)
        self._rejected = np.zeros(size, np.int64)
        #: No request is longer than this, which spares most steps a look at each one.
        self.ceiling = 0
        #: The number of steps so far, which is also the serial number of the newest one.
        self.serial = 0
        self._since, self._last_start = np.zeros(size, np.int64), 0

    def upper(self, rings: np.ndarray | int) -> np.ndarray:
        return self.offered[rings] - self._rejected[rings]

    def start(self, ring: int, lower: int, upper: int) -> None:
        """Set a request's bounds. The reports of the steps so far are about the ring's past."""
        self.lower[ring], self.offered[ring], self._rejected[ring] = lower, upper, 0
        self._since[ring] = self._last_start = self.serial
        self.ceiling = max(self.ceiling, upper)

    def offer(
        self, rings: np.ndarray, widths: np.ndarray, widest: int, finals: np.ndarray | None
    ) -> np.ndarray:
        """Count a new step's tokens. Returns what had been offered before it, for `learn`."""
        self.serial += 1
        self.ceiling += widest
        before = self.offered[rings]
        self.offered[rings] = before + widths
        if finals is not None:
            self.lower[rings] += finals
        return before

    def decide(self, rings: np.ndarray, widths: np.ndarray, kept: np.ndarray | int) -> None:
        """Count what these requests kept of their latest step."""
        self.offered[rings] -= widths - kept
        self.lower[rings] += kept

    def learn(
        self, rings: np.ndarray, offered: np.ndarray, exact: np.ndarray, serial: int | None = None
    ) -> None:
        """Take in the `exact` lengths, now or before step `serial`, with `offered` at that time."""
        if serial is not None and self._last_start >= serial:
            current = self._since[rings] < serial
            rings, offered, exact = rings[current], offered[current], exact[current]
        self._rejected[rings] = np.maximum(self._rejected[rings], offered - exact)
        self.lower[rings] = np.maximum(self.lower[rings], exact)
