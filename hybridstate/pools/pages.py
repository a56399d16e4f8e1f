"""Pages of keys and values, and which requests and stored prefixes hold each."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
import torch

from hybridstate.config import MAX_LENGTH
from hybridstate.kernels import Buffers
from hybridstate.memory import pages_per_request
from hybridstate.pools.free_list import FreeList
from hybridstate.pools.staging import scatter
from hybridstate.state import RequestState

Tensor = torch.Tensor
Counts = TypeVar("Counts", int, np.ndarray)


class PagePool:
    """A cache that is not `paged` has a pool too, in which any number of tokens needs no page.

    Requests share only pages that are full. The one exception is read-only: a stored prefix may end
    inside a page that its first owner goes on filling.
    """

    def __init__(self, buffers: Buffers, paged: bool) -> None:
        config = buffers.config
        self.buffers, self.paged, self.page_size = buffers, paged, config.page_size
        #: The most tokens that one request may have.
        self.max_length = config.max_length if paged else MAX_LENGTH
        #: The buffers in use, named like the fields of a `RequestState`.
        self.names = ("keys", "values") if paged else ()
        #: The number of pages of each ring.
        self.held = np.zeros(config.max_requests, np.int64)
        count, columns = (config.num_pages, pages_per_request(config)) if paged else (0, 0)
        self._table = np.zeros((config.max_requests, columns), np.int32)
        self._free = FreeList(count)
        # A page's users are requests and the prefixes that they started from. Its keepers are all
        # stored prefixes, so a page that has keepers and no users can be had by evicting.
        self._users, self._keepers = np.zeros((2, count), np.int32)
        #: Empty pages, and those that only evictable prefixes keep.
        self.num_unused = count

    @property
    def num_empty(self) -> int:
        return len(self._free)

    def pages_for(self, tokens: Counts) -> Counts:
        return -(-tokens // self.page_size) if self.paged else 0 * tokens

    def of(self, ring: int) -> np.ndarray:
        return self._table[ring, : self.held[ring]].copy()

    def num_private(self, ring: int) -> int:
        """Pages that become unused if this ring gives them up."""
        return int(np.count_nonzero(self._users[self.of(ring)] == 1))

    def num_unused_among(self, pages: np.ndarray) -> int:
        return len(pages) - int(np.count_nonzero(self._users[pages]))

    def is_shared(self, page: int) -> bool:
        return bool(self._users[page] + self._keepers[page] > 1)

    def hold(self, pages: np.ndarray, change: int, *, evictable: bool = False) -> None:
        """Add (1) or remove (-1) a holder of each of these distinct pages."""
        if not len(pages):
            return
        unused_before = self.num_unused_among(pages)
        (self._keepers if evictable else self._users)[pages] += change
        self.num_unused += self.num_unused_among(pages) - unused_before
        if change < 0:
            self._free += pages[self._users[pages] + self._keepers[pages] == 0][::-1].tolist()

    def grow(self, rings: np.ndarray, more: np.ndarray) -> None:
        """Give each ring this many more pages, from the empty ones, of which there are enough."""
        if len(rings) and (count := int(more.sum())):
            held, pages = self.held[rings], np.array(self._free[: -count - 1 : -1])
            del self._free[-count:]
            self._users[pages] = 1
            self.num_unused -= count
            self._assign(*_spans(rings, held, held + more), pages)
            self.held[rings] = held + more

    def shrink(self, rings: np.ndarray, counts: np.ndarray) -> None:
        """Bring each ring down to its count. No two of them may give up the same page."""
        self.hold(self._table[_spans(rings, counts, self.held[rings])], -1)
        self.held[rings] = np.minimum(self.held[rings], counts)

    def resize(self, ring: int, tokens: int) -> None:
        if self.paged:
            rings, counts = np.array([ring]), np.array([self.pages_for(tokens)])
            self.shrink(rings, counts)
            self.grow(rings, counts - self.held[rings])

    def num_copied(self, pages: np.ndarray, tokens: int) -> int:
        """The empty pages that `inherit` takes."""
        return len(pages[tokens // self.page_size :])

    def inherit(self, ring: int, pages: np.ndarray, tokens: int) -> None:
        """Give a ring with no pages these: shared where `tokens` fill them, and copied after."""
        if not len(pages):
            return
        shared = pages[: tokens // self.page_size]
        self.hold(shared, 1)
        self._assign(np.full(len(shared), ring), np.arange(len(shared)), shared)
        self.held[ring] = len(shared)
        self.append_copies(ring, pages[len(shared) :])

    def append_copies(self, ring: int, pages: np.ndarray) -> None:
        first = int(self.held[ring])
        self.grow(np.array([ring]), np.array([len(pages)]))
        for source, target in zip(pages.tolist(), self.of(ring)[first:].tolist(), strict=True):
            for name in self.names:
                self.buffers[name][:, target].copy_(self.buffers[name][:, source])

    def _places(self, ring: int, tokens: int) -> tuple[Tensor, Tensor]:
        """The page of each of a ring's first tokens, and its place in that page."""
        index = torch.arange(tokens, device=self.buffers.device)
        pages = self.buffers["page_table"][ring][index // self.page_size]
        return pages.long(), index % self.page_size

    def read(self, ring: int, tokens: int) -> dict[str, Tensor]:
        if not self.paged:
            return {}
        pages, places = self._places(ring, tokens)
        return {name: self.buffers[name][:, pages, places] for name in self.names}

    @torch.no_grad()
    def write(self, ring: int, state: RequestState) -> None:
        for name in self.names:
            pool, (pages, places) = self.buffers[name], self._places(ring, state.num_tokens)
            pool[:, pages, places] = getattr(state, name).to(pool)

    def pieces(
        self, ring: int, state: RequestState, size: int
    ) -> Iterator[tuple[Tensor, tuple[slice | Tensor, ...], Tensor]]:
        """`(pool, index, part)`: whole layers of `state`, about `size` bytes, and where they go."""
        places = self._places(ring, state.num_tokens) if self.names else ()
        for name in self.names if state.num_tokens else ():
            whole = getattr(state, name)
            count = max(size // whole[0].nbytes, 1)
            for first in range(0, len(whole), count):
                layers = slice(first, first + count)
                yield self.buffers[name], (layers, *places), whole[layers]

    def rebuild(self, rings: list[int], prefixes: Iterable[tuple[np.ndarray, int]]) -> None:
        """Count the holders anew, from the live rings and each prefix's pages and users."""
        self.held[np.setdiff1d(np.arange(len(self.held)), rings)] = 0
        self._users[:] = self._keepers[:] = 0
        for ring in rings:
            self._users[self.of(ring)] += 1
        for pages, num_users in prefixes:
            self._keepers[pages] += 1
            self._users[pages] += num_users
        self._free[:] = np.flatnonzero(self._users + self._keepers == 0)[::-1].tolist()
        self.num_unused = len(self._users) - int(np.count_nonzero(self._users))

    def _assign(self, rings: np.ndarray, columns: np.ndarray, pages: np.ndarray) -> None:
        self._table[rings, columns] = pages
        scatter(self.buffers["page_table"], rings * self._table.shape[1] + columns, pages)


def _spans(
    rings: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The index in the table of each ring's columns from its start to its stop."""
    sizes = np.maximum(stops - starts, 0)
    ends = sizes.cumsum()
    return rings.repeat(sizes), np.arange(sizes.sum()) + (starts + sizes - ends).repeat(sizes)
