"""The prefix cache: storing a request's checkpoints, and starting new requests from them."""

from collections.abc import Hashable

import numpy as np

from hybridstate.errors import ConfigError
from hybridstate.kernels.functions import resume
from hybridstate.managers.books import Books
from hybridstate.managers.keeping import SlotKeeper
from hybridstate.managers.lifecycle import Lifecycle
from hybridstate.managers.requests import Provenance
from hybridstate.pools.checkpoints import Checkpoint
from hybridstate.pools.prefixes import Prefix


class PrefixCache:
    def __init__(self, books: Books, keeper: SlotKeeper, lifecycle: Lifecycle) -> None:
        self._books, self._keeper, self._lifecycle = books, keeper, lifecycle
        self._requests, self._checkpoints = books.requests, books.checkpoints

    def written(self, request: Hashable) -> dict[int, Checkpoint]:
        """The request's checkpoints by position. It waits for the device to write them."""
        ring = self._requests.ready_ring(request)
        self._requests.require_replayed(np.array([ring]))
        return self._checkpoints.confirm(ring, self._requests.length(ring))

    def match(self, prefix: Prefix) -> int:
        matches = self._checkpoints.prefixes.matches(prefix)
        return matches[0].position if matches else 0

    def store(self, request: Hashable, prefix: Prefix) -> int:
        books, requests, checkpoints = self._books, self._requests, self._checkpoints
        if not books.buffers.config.num_checkpoints:
            raise ConfigError("prefixes are kept in checkpoints; set num_checkpoints above 0")
        written, ring = self.written(request), requests.ring(request)
        if requests.provenance[ring].generation != self._lifecycle.generation:
            return self.match(prefix)
        length = requests.length(ring)
        for position in sorted(written):
            if position <= prefix.length:
                checkpoints.store(written[position], prefix.cut(position))
        if 0 < length <= prefix.length and not checkpoints.touch(prefix.cut(length)):
            self._store_present(request, ring, prefix.cut(length))
        return self.match(prefix)

    def allocate(self, request: Hashable, prefix: Prefix) -> int:
        books, lifecycle = self._books, self._lifecycle
        self._requests.require_room(request)
        slot = self._keeper.find(request, None)
        matches = self._checkpoints.prefixes.matches(prefix)
        match = next((each for each in matches if each.slot != slot and self._fits(each)), None)
        if match is None:
            self._checkpoints.evict(slot)
            lifecycle.hooks.allocate(request, slot)
            return 0

        def fill(ring: int) -> None:
            self._checkpoints.pin(ring, match)
            self._checkpoints.evict_for_pages(books.pages.num_copied(match.pages, match.position))
            books.states.copy_slot(match.slot, slot)
            resume(books.buffers, slot, ring, match.position)
            books.pages.inherit(ring, match.pages, match.position)
            lifecycle.start(ring, match.position, match.position, Provenance(lifecycle.generation))

        lifecycle.add(request, slot, fill)
        return match.position

    def clear(self) -> None:
        """The next generation starts. Only the requests without tokens belong to it."""
        try:
            self._clear()
        except BaseException:  # Half a clear would leave stale prefixes to be found.
            self._books.guard.repair()
            self._clear()
            raise

    def _clear(self) -> None:
        requests = self._requests
        self._lifecycle.generation = generation = self._lifecycle.generation + 1
        self._checkpoints.clear()
        for ring in requests.ids:
            if not requests.lengths.upper(ring):
                requests.provenance[ring] = requests.provenance[ring]._replace(
                    generation=generation
                )

    def _store_present(self, request: Hashable, ring: int, prefix: Prefix) -> None:
        """Fold the request's present state into a new checkpoint, if a slot can be had."""
        checkpoints, slot = self._checkpoints, int(self._requests.slots[ring])
        if (target := checkpoints.take_slot(request, "prefix")) is not None:
            self._books.states.fold_into(target, slot, ring)
            checkpoints.store(checkpoints.add_written(target, ring, prefix.length), prefix)

    def _fits(self, match: Checkpoint) -> bool:
        """Whether there is a page for a copy of the prefix's last one, if that is not full."""
        pages = self._books.pages
        copied = pages.num_copied(match.pages, match.position)
        return not copied or self._books.room.has_pages(
            lambda: copied + pages.num_unused_among(match.pages)
        )
