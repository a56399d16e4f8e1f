"""The life of a request: allocate, read, write, fork, flush and free."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import numpy as np
import torch

from hybridstate.config import MAX_LENGTH, CacheConfig
from hybridstate.errors import CapacityError, StepError, whole_number
from hybridstate.kernels import Buffers, reset
from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import empty_buffer, resolve_device
from hybridstate.managers.requests import BROKEN, READY, UNPROMOTED, Requests
from hybridstate.managers.rows import ring_of
from hybridstate.managers.step import CONVOLVE, RECUR, capturing
from hybridstate.managers.steps import Steps
from hybridstate.memory import BufferSpec
from hybridstate.pools.checkpoints import Checkpoints
from hybridstate.pools.pages import PagePool
from hybridstate.pools.states import StatePool
from hybridstate.state import RequestState, origin_of, require_fit

Item = TypeVar("Item")


class RequestManager:
    """The half of a cache manager that holds requests. A request is named by any hashable id."""

    _paged = False

    def __init__(
        self,
        config: CacheConfig,
        device: torch.device | str | int | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        self.config, self.device = config, resolve_device(device)
        #: The tensors of `config.memory()`, by name.
        self.buffers = Buffers(config, self.device, backend=backend, make_buffer=self.make_buffer)
        self.backend = self.buffers.backend
        self._pool = StatePool(self.buffers)
        self._pages = PagePool(self.buffers, self._paged)
        self._checkpoints = Checkpoints(self._pool.slots, self._pages)
        self._max_length = config.max_length if self._paged else MAX_LENGTH
        self._requests = Requests(config.max_requests)
        self._steps = Steps(self.buffers, self._requests, self._stages())

    def make_buffer(self, spec: BufferSpec) -> torch.Tensor:
        """Hook: the tensor for one buffer of the plan, with any contents. Called by `__init__`."""
        return empty_buffer(spec, self.device)

    def choose_slot(self, request: Hashable) -> int:
        """Hook: a slot that no request holds, for one that was allocated without naming any."""
        if not (self._pool.slots or self._checkpoints.evict_oldest()):
            raise CapacityError(
                "every slot holds a request or a checkpoint; call free_checkpoint for named ones "
                "that are no longer needed, or raise num_checkpoints"
            )
        return self._pool.slots.next()

    def on_allocate(self, request: Hashable, slot: int) -> None:
        """Hook: `request` now holds `slot`, through `allocate` or `fork`."""

    def on_free(self, request: Hashable, slot: int) -> None:
        """Hook: `request` is gone and `slot` is free."""

    def __contains__(self, request: Hashable) -> bool:
        try:
            return request in self._requests.rings
        except TypeError:
            raise StepError(f"a request's id must be hashable, and {request!r} is not") from None

    @property
    def requests(self) -> tuple[Hashable, ...]:
        """The requests in the cache, oldest first."""
        return tuple(self._requests.rings)

    @property
    def free_slots(self) -> int:
        """Slots that are empty, or hold only a checkpoint that may be evicted."""
        return len(self._pool.slots) + self._checkpoints.num_evictable

    def slot(self, request: Hashable) -> int:
        return int(self._requests.slots[self._ring(request)])

    def length(self, request: Hashable) -> int:
        """The request's committed tokens. Waits for the device if only it has seen the counts."""
        self._refuse_capture("length")
        ring, lengths = self._ring(request), self._requests.lengths
        if lengths.lower[ring] == lengths.upper(ring):
            return int(lengths.lower[ring])
        return int(self._settle()[ring])

    def allocate(self, request: Hashable, slot: int | None = None, num_tokens: int = 0) -> int:
        """Add a request and return its slot.

        It starts from zero, or, if `num_tokens > 0`, from what the `ssm` and `conv` buffers hold at
        `slot`. A request leaves its state there only through `flush`.
        """
        num_tokens = whole_number("num_tokens", num_tokens, 0, MAX_LENGTH, StepError)
        if num_tokens and self._paged:
            raise StepError(
                "a slot holds no keys or values, so this cache cannot adopt one; use write, fork "
                "or allocate_from_prefix"
            )
        if num_tokens and slot is None:
            raise StepError("num_tokens > 0 adopts the contents of a slot; name it with slot=")
        slot = self._vet(request, slot)
        ring = self._claim(request, slot)
        reset(self.buffers, slot, ring=ring, num_tokens=num_tokens)
        self._start(ring, num_tokens, num_tokens)
        return self._announce(request, slot, ring)

    def fork(self, source: Hashable, request: Hashable, *, slot: int | None = None) -> int:
        """Add `request` as a copy of `source`, and return its slot."""
        origin, lengths = self._ring(source), self._requests.lengths
        self._requests.require_ready(np.array([origin]))
        slot = self._vet(request, slot)

        def inherited() -> tuple[np.ndarray, int]:
            pages = self._pages.of(origin)[: self._pages.pages_for(int(lengths.upper(origin)))]
            return pages, int(lengths.lower[origin])

        self._find_pages(lambda: self._pages.num_copied(*inherited()), "the fork")
        ring = self._claim(request, slot)
        reset(self.buffers, slot, ring=ring, num_tokens=1)
        self._pool.copy((self.slot(source), origin), (slot, ring))
        self._pages.inherit(ring, *inherited())
        self._start(ring, int(lengths.lower[origin]), int(lengths.upper(origin)))
        return self._announce(request, slot, ring)

    def free(self, request: Hashable) -> None:
        """Remove a request. An open step skips its row from here on."""
        self._refuse_capture("free")
        slot = self.slot(request)
        self._discard(self._ring(request))
        self.on_free(request, slot)

    def read(self, request: Hashable) -> RequestState:
        """A copy of the state after the request's committed tokens. Waits for the device."""
        self._refuse_capture("read")
        rings = np.array([self._ring(request)])
        self._requests.require_ready(rings, tolerate=UNPROMOTED)
        conv, ssm = self._pool.read(self._requests.slots[rings], rings)
        self._require_run(rings)
        length, origin = self.length(request), origin_of(self.config, self._paged)
        return RequestState(
            conv[:, 0], ssm[:, 0], length, origin=origin, **self._pages.read(rings[0], length)
        )

    def write(self, request: Hashable, state: RequestState) -> None:
        """Replace a request's state, converting dtype and device. An open step skips its row."""
        self._refuse_capture("write")
        ring = self._ring(request)
        self._check_fits(request, state)
        pages = self._pages
        needed = pages.pages_for(state.num_tokens)
        self._require_pages(lambda: needed - pages.num_private(ring), "the state")
        self._clear(ring)
        self._find_pages(lambda: needed, "the state")
        pages.resize(ring, state.num_tokens)
        pages.write(ring, state)
        self._pool.write(self.slot(request), ring, state)
        self._start(ring, state.num_tokens, state.num_tokens)

    def flush(self, requests: Iterable[Hashable] | None = None) -> None:
        """Bring the `ssm` and `conv` buffers up to date for these requests, by default all."""
        self._refuse_capture("flush")
        named = self.requests if requests is None else self._listed("flush", requests)
        rings = np.unique(np.fromiter(map(self._ring, named), np.int64))
        self._requests.require_ready(rings)
        self._pool.flush(self._requests.slots[rings], rings)

    def check(self) -> None:
        """Wait for the device, and raise `StepError` for any misuse that only it could see."""
        self._refuse_capture("check")
        self._settle()
        self._steps.check()

    def _stages(self) -> dict[int, int]:
        return dict.fromkeys(self.config.layers, CONVOLVE | RECUR)

    def _ring(self, request: Hashable) -> int:
        return ring_of(self._requests.rings, request)

    @staticmethod
    def _listed(call: str, items: Iterable[Item]) -> list[Item]:
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise StepError(f"{call} takes a list of requests, such as [{items!r}]")
        return list(items)

    def _refuse_capture(self, call: str) -> None:
        if capturing(self.buffers):
            raise StepError(f"{call} cannot be captured in a graph; call it between replays")

    def _check_length(self, request: Hashable, length: int) -> None:
        if length > self._max_length:
            raise CapacityError(
                f"request {request!r} would pass the limit of {self._max_length:,} tokens; free it"
                + (", or raise max_length" if self._paged else "")
            )

    def _check_fits(self, request: Hashable, state: RequestState) -> None:
        require_fit(state, self.config, self._paged)
        self._check_length(request, state.num_tokens)

    def _vet(self, request: Hashable, slot: int | None) -> int:
        """The slot that a new request may claim."""
        self._refuse_capture("allocate")
        self._require_new(request)
        pool, config = self._pool, self.config
        if not pool.rings:
            raise CapacityError(
                f"the cache holds max_requests={config.max_requests} requests already; free one, "
                "or raise max_requests"
            )
        slot = self.choose_slot(request) if slot is None else slot
        slot = whole_number("slot", slot, 0, config.num_slots - 1, StepError)
        self._require_vacant(slot)
        return slot

    def _require_new(self, request: Hashable) -> None:
        if request in self:
            raise StepError(f"request {request!r} is already in the cache; free it first")

    def _is_vacant(self, slot: int) -> bool:
        """Whether a caller may name a slot: it is free, or was named by a step that is over."""
        if slot not in self._checkpoints.named:
            return slot in self._pool.slots
        (ring, serial), requests = self._checkpoints.named[slot], self._requests
        return requests.step[ring] != serial or requests.status[ring] in (READY, BROKEN)

    def _require_vacant(self, slot: int) -> None:
        if slot in self._checkpoints.named and not self._is_vacant(slot):
            raise StepError(f"an open step may still write a checkpoint to slot {slot}; finish it")
        if not self._is_vacant(slot):
            holders = [repr(held) for held in self.requests if self.slot(held) == slot]
            raise StepError(
                f"slot {slot} is held by {(holders or ['a checkpoint'])[0]}; choose another"
            )

    def _require_run(self, rings: np.ndarray) -> None:
        """Wait for the device, and raise if a graph has yet to run some request's final tokens."""
        skipped = self.buffers["owed"].cpu().numpy()[rings] == table.OWES_RUN
        skipped |= self.buffers["faults"].cpu().numpy()[rings] & table.NOT_RUN != 0
        if skipped.any():
            request = self._requests.ids[int(rings[skipped][0])]
            raise StepError(f"request {request!r}: {table.FAULTS[table.NOT_RUN]}")

    def _claim(self, request: Hashable, slot: int) -> int:
        if self._checkpoints.named.pop(slot, None) is None:
            self._pool.slots.take(slot)
        ring = self._pool.rings.take()
        self._requests.add(request, ring, slot)
        return ring

    def _start(self, ring: int, lower: int, upper: int) -> None:
        """Note that a ring has a new state, with a length between these bounds."""
        self._requests.lengths.start(ring, lower, upper, self._steps.serial)
        self._checkpoints.start(ring, upper)

    def _clear(self, ring: int, num_tokens: int = 0) -> None:
        """Give up all that belongs to a ring's present state, but the pages of its first tokens."""
        self._steps.release(ring)
        self._checkpoints.release(ring)
        self._pages.resize(ring, num_tokens)

    def _announce(self, request: Hashable, slot: int, ring: int) -> int:
        try:
            self.on_allocate(request, slot)
        except BaseException:
            self._discard(ring)
            raise
        return slot

    def _discard(self, ring: int) -> None:
        self._clear(ring)
        self._requests.remove(ring)
        self._pool.rings.give(ring)
        self._pool.slots.give(int(self._requests.slots[ring]))

    def _require_pages(self, needed: Callable[[], int], what: str) -> None:
        """Raise unless `needed()` pages are unused. Waiting for the device comes last."""
        pages = self._pages
        if needed() > pages.num_empty:
            self._return_surplus()
            if needed() > pages.num_unused:
                self._learn_lengths()
            if needed() > pages.num_unused:
                raise CapacityError(
                    f"{what} needs {needed():,} more pages, and {pages.num_unused:,} of num_pages="
                    f"{self.config.num_pages:,} are free; free or offload a request, or raise "
                    "num_pages"
                )

    def _find_pages(self, needed: Callable[[], int], what: str) -> None:
        """Have `needed()` pages empty, or raise."""
        self._require_pages(needed, what)
        self._checkpoints.evict_for_pages(needed())

    def _learn_lengths(self) -> None:
        """Make the bounds as tight as they can be, waiting for the device if that could help."""
        requests = self._requests
        rings = np.fromiter(requests.ids, np.int64)
        loose = requests.lengths.lower[rings] < requests.lengths.upper(rings)
        if (loose & (requests.status[rings] != UNPROMOTED)).any():
            self._settle()
        self._return_surplus()

    def _return_surplus(self) -> None:
        """Give back the pages of drafts that are known to be rejected."""
        rings = np.flatnonzero(self._pages.held)
        self._pages.shrink(rings, self._pages.pages_for(self._requests.lengths.upper(rings)))

    def _settle(self) -> np.ndarray:
        """Wait for every ring's committed tokens, and make the host's bounds exact."""
        committed, requests = self.buffers["committed"].cpu().numpy(), self._requests
        owed = self.buffers["owed"].cpu().numpy()
        rings = np.flatnonzero((requests.status != UNPROMOTED) & (owed & table.OWES_PROMOTE == 0))
        lengths = requests.lengths
        lengths.learn(rings, lengths.offered[rings], committed[rings], self._steps.serial + 1)
        return committed
