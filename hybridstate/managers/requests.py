"""What the host knows of each request, in arrays indexed by its ring."""

from collections.abc import Hashable

import numpy as np

from hybridstate.errors import StepError

# Why a request cannot be used.
READY = 0
UNPROMOTED = 1
UNFINISHED = 2
BROKEN = 3

_REASONS = {
    UNPROMOTED: "has a Verify row that is not promoted; call promote or abort on that step first",
    UNFINISHED: "has final tokens that some layers have not run; finish that step, or write or "
    "free the request",
    BROKEN: "lost its state when a step with its final tokens was aborted; write or free it",
}


class Requests:
    def __init__(self, size: int) -> None:
        self.rings: dict[Hashable, int] = {}
        self.ids: dict[int, Hashable] = {}
        self.slots = np.zeros(size, np.int64)
        self.status = np.zeros(size, np.int8)
        #: The serial number of the last step that each request entered.
        self.step = np.zeros(size, np.int64)
        self.lengths = Lengths(size)

    def add(self, request: Hashable, ring: int, slot: int) -> None:
        self.rings[request], self.ids[ring], self.slots[ring] = ring, request, slot

    def remove(self, ring: int) -> None:
        del self.rings[self.ids.pop(ring)]

    def require_ready(self, rings: np.ndarray, *, tolerate: int = READY) -> None:
        status = self.status[rings]
        if np.count_nonzero(status):
            for ring, reason in zip(rings.tolist(), status.tolist(), strict=True):
                if reason not in (READY, tolerate):
                    raise StepError(f"request {self.ids[ring]!r} {_REASONS[reason]}")


class Lengths:
    """Bounds on each request's committed tokens, which only the device knows exactly.

    The upper bound is every token that was ever offered, less those known to be rejected.
    """

    def __init__(self, size: int) -> None:
        self.lower = np.zeros(size, np.int64)
        self.offered = np.zeros(size, np.int64)
        self._rejected = np.zeros(size, np.int64)
        self._since, self._last_start = np.zeros(size, np.int64), 0

    def upper(self, rings: np.ndarray | int) -> np.ndarray:
        return self.offered[rings] - self._rejected[rings]

    def start(self, ring: int, lower: int, upper: int, serial: int) -> None:
        """Set a request's bounds. Reports of steps up to `serial` are about its past."""
        self.lower[ring], self.offered[ring], self._rejected[ring] = lower, upper, 0
        self._since[ring] = self._last_start = serial

    def offer(self, rings: np.ndarray, widths: np.ndarray, finals: np.ndarray) -> np.ndarray:
        """Count a step's tokens. Returns what had been offered before it, for `learn`."""
        before = self.offered[rings]
        self.offered[rings] = before + widths
        if np.count_nonzero(finals):
            self.lower[rings] += finals
        return before

    def decide(self, rings: np.ndarray, widths: np.ndarray, kept: np.ndarray | int) -> None:
        """Count what these requests kept of their latest step."""
        self.offered[rings] -= widths - kept
        self.lower[rings] += kept

    def learn(self, rings: np.ndarray, offered: np.ndarray, exact: np.ndarray, serial: int) -> None:
        """Take in the `exact` lengths before step `serial`, when `offered` had been offered."""
        if self._last_start >= serial:
            current = self._since[rings] < serial
            rings, offered, exact = rings[current], offered[current], exact[current]
        self._rejected[rings] = np.maximum(self._rejected[rings], offered - exact)
        self.lower[rings] = np.maximum(self.lower[rings], exact)
