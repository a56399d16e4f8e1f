"""Whether there is room for more tokens: within `max_length`, and in the pool of pages."""

from collections.abc import Callable, Hashable

import numpy as np

from hybridstate.errors import CapacityError
from hybridstate.managers.packing import PackedRows
from hybridstate.managers.requests import Requests, Status
from hybridstate.pools.checkpoints import Checkpoints
from hybridstate.pools.pages import PagePool


class Room:
    """Needs are functions, since they shrink when the host learns which drafts were rejected."""

    def __init__(self, requests: Requests, pages: PagePool, checkpoints: Checkpoints) -> None:
        self._requests, self._lengths = requests, requests.lengths
        self._pages, self._checkpoints = pages, checkpoints

    @property
    def free_pages(self) -> int:
        """The unused pages, and those of drafts that are known to be rejected."""
        held = self._pages.held
        needed = self._pages.pages_for(self._lengths.upper(np.arange(len(held))))
        return self._pages.num_unused + int((held - needed).clip(0).sum())

    def require_length(self, request: Hashable, length: int) -> None:
        if length > self._pages.max_length:
            raise CapacityError(
                f"request {request!r} would have {length:,} tokens, past the limit of "
                f"{self._pages.max_length:,}; free it"
                + (", or raise max_length" if self._pages.paged else "")
            )

    def require_pages(self, needed: Callable[[], int], purpose: str) -> None:
        """Raise unless `needed()` pages can be had. Waiting for the device comes last."""
        if not self.has_pages(needed):
            raise CapacityError(
                f"{purpose} needs {needed():,} more pages, and {self._pages.num_unused:,} of "
                f"num_pages={self._pages.buffers.config.num_pages:,} are free; free or offload a "
                "request, or raise num_pages"
            )

    def has_pages(self, needed: Callable[[], int]) -> bool:
        if needed() > self._pages.num_empty:
            self._return_surplus()
            if needed() > self._pages.num_unused:
                self._learn_lengths()
        return needed() <= self._pages.num_unused

    def make_pages(self, needed: Callable[[], int], purpose: str) -> None:
        """Evict prefixes until `needed()` pages are empty, or raise and evict none."""
        self.require_pages(needed, purpose)
        self._checkpoints.evict_for_pages(needed())

    def require_lengths(self, packed: PackedRows) -> None:
        """Raise if a row could take its request past `max_length`."""
        lengths, limit = self._lengths, self._pages.max_length
        if lengths.ceiling + packed.sizes.widest <= limit:
            return
        if np.count_nonzero(lengths.upper(packed.rings) + packed.sizes.widths > limit):
            self._learn_lengths()
            ends = lengths.upper(packed.rings) + packed.sizes.widths
            self.require_length(packed.rows[int(ends.argmax())].request, int(ends.max()))
        lengths.ceiling = int(lengths.upper(self._live_rings()).max(initial=0))

    def reserve_pages(self, packed: PackedRows) -> None:
        """Give each row the pages for its longest outcome, or raise."""
        pages, rings = self._pages, packed.rings
        if not pages.paged:
            return

        def missing() -> np.ndarray:
            ends = self._lengths.upper(rings) + packed.sizes.widths
            return np.maximum(pages.pages_for(ends) - pages.held[rings], 0)

        more = missing()
        if not np.count_nonzero(more):
            return
        if more.sum() > pages.num_empty:
            self.make_pages(lambda: int(missing().sum()), "the step")
            more = missing()
        short = more.nonzero()[0]
        pages.grow(rings[short], more[short])

    def _live_rings(self) -> np.ndarray:
        return np.fromiter(self._requests.ids, np.int64)

    def _learn_lengths(self) -> None:
        """Make the bounds as tight as they can be, waiting for the device if that could help."""
        rings = self._live_rings()
        loose = self._lengths.lower[rings] < self._lengths.upper(rings)
        if (loose & (self._requests.status[rings] != Status.UNPROMOTED)).any():
            self._requests.settle()
        self._return_surplus()

    def _return_surplus(self) -> None:
        """Give back the pages of drafts that are known to be rejected."""
        rings = np.flatnonzero(self._pages.held)
        self._pages.shrink(rings, self._pages.pages_for(self._lengths.upper(rings)))
