"""Preemption: requests go to pinned host memory and come back."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from hybridstate.errors import StepError
from hybridstate.managers.books import Books
from hybridstate.managers.keeping import SlotKeeper
from hybridstate.managers.lifecycle import Lifecycle, listed
from hybridstate.managers.requests import Status
from hybridstate.pools.transfer import PIECE_BYTES, Job
from hybridstate.state import RequestState, shapes_of

Tensor = torch.Tensor


@dataclass(frozen=True, eq=False)
class Offloaded:
    """A request in host memory, or on its way there. Dropping this frees that memory."""

    request: Hashable
    _state: RequestState = field(repr=False)
    _copied: torch.Event | None = field(repr=False)

    @property
    def num_tokens(self) -> int:
        return self._state.num_tokens

    def wait(self) -> RequestState:
        """The state on the host, once it has arrived."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._state


class _Parcel(Offloaded):
    """What `offload` really returns, which shows this module the state before it has arrived."""

    def contents(self) -> tuple[RequestState, torch.Event | None]:
        return self._state, self._copied

    def __repr__(self) -> str:
        return f"Offloaded(request={self.request!r})"


class Offloader:
    def __init__(self, books: Books, keeper: SlotKeeper, lifecycle: Lifecycle) -> None:
        self._books, self._keeper, self._lifecycle = books, keeper, lifecycle
        self._requests, self._pages, self._link = books.requests, books.pages, books.link

    def offload(self, given: Iterable[Hashable], keep: bool) -> list[Offloaded]:
        requests, named = self._requests, listed("offload", given)
        rings = np.fromiter(map(requests.ring, named), np.int64)
        if len(set(named)) < len(named):
            raise StepError("offload was given a request twice; name each once")
        requests.require_ready(rings)
        requests.require_replayed(rings)
        states = {ring: self._host_state(ring) for ring in rings.tolist()}
        copied = self._link.send(job for pair in states.items() for job in self._sending(*pair))
        for request in () if keep else named:
            self._lifecycle.hooks.free(request)
        return [_Parcel(*pair, copied) for pair in zip(named, states.values(), strict=True)]

    def restore(self, given: Iterable[Offloaded]) -> None:
        requests, lifecycle = self._requests, self._lifecycle
        states, events = self._unpack(listed("restore", given, "what offload returned"))
        requests.require_room(*states)
        needed = sum(self._pages.pages_for(state.num_tokens) for state in states.values())
        self._books.room.require_pages(lambda: needed, "restoring")

        def fill(state: RequestState, ring: int) -> None:
            length = state.num_tokens
            self._books.room.make_pages(lambda: self._pages.pages_for(length), "restoring")
            self._pages.resize(ring, length)
            lifecycle.start(ring, length, length, lifecycle.provenance_of(state))
            requests.status[ring] = Status.LOST  # It is, until its copy has been queued.

        # If the slots would run out halfway, nothing is evicted for the requests before that.
        self._books.slots.require_room(len(states))
        try:
            for request, state in states.items():
                lifecycle.add(request, self._keeper.find(request, None), partial(fill, state))
            by_ring = {requests.ring(request): state for request, state in states.items()}
            jobs = (job for pair in by_ring.items() for job in self._receiving(*pair))
            self._link.receive(jobs, events)
            requests.status[list(by_ring)] = Status.READY
        except BaseException:
            self._books.guard.repair()
            for request in filter(requests.__contains__, states):
                lifecycle.hooks.free(request)
            raise

    def _unpack(
        self, entries: list[Offloaded]
    ) -> tuple[dict[Hashable, RequestState], set[torch.Event]]:
        """Each request's state, checked, and the events after which they are all on the host."""
        states, events, dtypes = {}, set(), self._lifecycle.stored_dtypes()
        for entry in entries:
            if not isinstance(entry, _Parcel):
                raise StepError(
                    f"restore takes what offload returned, not a {type(entry).__name__}; "
                    "a RequestState goes in through allocate and write"
                )
            if entry.request in states:
                raise StepError("restore was given a request twice; name each once")
            state, copied = entry.contents()
            self._lifecycle.require_fit(entry.request, state)
            if any(getattr(state, name).dtype != dtype for name, dtype in dtypes.items()):
                self._lifecycle.require_finite(entry.wait())
            states[entry.request] = state
            if copied is not None:
                events.add(copied)
        return states, events

    def _host_state(self, ring: int) -> RequestState:
        length, dtypes = self._requests.length(ring), self._lifecycle.stored_dtypes()
        shapes = shapes_of(self._books.buffers.config, length, self._pages.paged)
        tensors = {name: self._link.host_tensor(shapes[name], dtypes[name]) for name in shapes}
        return self._lifecycle.hand_out(ring, length, tensors)

    def _sending(self, ring: int, state: RequestState) -> Iterator[Job]:
        rings = np.array([ring])

        def deliver(hosts: tuple[Tensor, ...], *pieces: Tensor) -> None:
            for host, piece in zip(hosts, pieces, strict=True):
                host.copy_(piece.view(host.shape), non_blocking=True)

        def gather(pool: Tensor, index: tuple[slice | Tensor, ...]) -> tuple[Tensor]:
            return (pool[index].contiguous(),)

        def fold() -> tuple[Tensor, Tensor]:
            conv, ssm = self._books.states.read(self._requests.slots[rings], rings)
            return ssm, conv  # The long copy goes first, so that the host's work overlaps it.

        yield fold, partial(deliver, (state.ssm, state.conv))
        for pool, index, host in self._pages.pieces(ring, state, PIECE_BYTES):
            yield partial(gather, pool, index), partial(deliver, (host,))

    def _receiving(self, ring: int, state: RequestState) -> Iterator[Job]:
        def fetch(*hosts: Tensor) -> list[Tensor]:
            return [host.to(self._books.buffers.device, non_blocking=True) for host in hosts]

        def write(conv: Tensor, ssm: Tensor) -> None:
            slot = int(self._requests.slots[ring])
            self._books.states.write(slot, ring, RequestState(conv, ssm, state.num_tokens))

        def spread(pool: Tensor, index: tuple[slice | Tensor, ...], piece: Tensor) -> None:
            pool[index] = piece.to(pool.dtype)

        yield partial(fetch, state.conv, state.ssm), write
        for pool, index, host in self._pages.pieces(ring, state, PIECE_BYTES):
            yield partial(fetch, host), partial(spread, pool, index)
