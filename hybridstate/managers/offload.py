"""Preemption: requests go to pinned host memory and come back."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch

from hybridstate.errors import CapacityError, StepError
from hybridstate.managers.base import RequestManager
from hybridstate.pools.transfer import PIECE_BYTES, Job, Link
from hybridstate.state import RequestState, origin_of, shapes_of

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


class OffloadManager(RequestManager):
    @cached_property
    def _link(self) -> Link:
        return Link(self.device)

    @cached_property
    def _origin(self) -> dict[str, str]:
        return origin_of(self.config, self._paged)

    def offload(self, requests: Iterable[Hashable], *, keep: bool = False) -> list[Offloaded]:
        """Start copying these requests to the host as they are now, and free them unless `keep`.

        It waits for steps already queued, but not for the copy, which later steps overlap.
        """
        self._refuse_capture("offload")
        named = self._listed("offload", requests)
        rings = np.fromiter(map(self._ring, named), np.int64)
        if len(set(named)) < len(named):
            raise StepError("offload was given a request twice; name each once")
        self._requests.require_ready(rings)
        self._require_run(rings)
        states = [self._host_state(self.length(request)) for request in named]
        pairs = zip(rings.tolist(), states, strict=True)
        copied = self._link.send(job for pair in pairs for job in self._sending(*pair))
        for request in () if keep else named:
            self.free(request)
        return [Offloaded(*pair, copied) for pair in zip(named, states, strict=True)]

    def restore(self, offloaded: Iterable[Offloaded]) -> None:
        """Bring back all these requests under their ids, or none. It does not wait for the copy."""
        self._refuse_capture("restore")
        entries = self._listed("restore", offloaded)
        for entry in entries:
            if not isinstance(entry, Offloaded):
                raise StepError(f"restore takes what offload returned, not {entry!r}")
            self._require_new(entry.request)
            self._check_fits(entry.request, entry._state)
        if len({entry.request for entry in entries}) < len(entries):
            raise StepError("restore was given a request twice; name each once")
        if len(entries) > len(self._pool.rings):
            raise CapacityError(
                f"there is room for {len(self._pool.rings)} more requests, not {len(entries)}; "
                "restore fewer, or raise max_requests"
            )
        needed = sum(self._pages.pages_for(entry.num_tokens) for entry in entries)
        self._find_pages(lambda: needed, "restoring")
        try:
            for entry in entries:
                ring = self._claim(entry.request, self._vet(entry.request, None))
                self._start(ring, entry.num_tokens, entry.num_tokens)
                self._pages.resize(ring, entry.num_tokens)
                self._announce(entry.request, self.slot(entry.request), ring)
            jobs = (self._receiving(self._ring(entry.request), entry._state) for entry in entries)
            events = {entry._copied for entry in entries if entry._copied is not None}
            self._link.receive((job for own in jobs for job in own), events)
        except BaseException:
            for entry in entries:
                if entry.request in self:
                    self.free(entry.request)
            raise

    def _host_state(self, num_tokens: int) -> RequestState:
        config = self.config
        tensors = {
            name: self._link.host_tensor(
                shape, config.state_dtype if name == "ssm" else config.dtype
            )
            for name, shape in shapes_of(config, num_tokens, self._paged).items()
        }
        return RequestState(num_tokens=num_tokens, origin=dict(self._origin), **tensors)

    def _sending(self, ring: int, state: RequestState) -> Iterator[Job]:
        rings = np.array([ring])

        def deliver(hosts: tuple[Tensor, ...], *pieces: Tensor) -> None:
            for host, piece in zip(hosts, pieces, strict=True):
                host.copy_(piece.view(host.shape), non_blocking=True)

        def gather(pool: Tensor, index: tuple[slice | Tensor, ...]) -> tuple[Tensor]:
            return (pool[index].contiguous(),)

        def fold() -> tuple[Tensor, Tensor]:
            conv, ssm = self._pool.read(self._requests.slots[rings], rings)
            return ssm, conv  # the long copy first, so that the host's work overlaps it

        yield fold, partial(deliver, (state.ssm, state.conv))
        for pool, index, host in self._pages.pieces(ring, state, PIECE_BYTES):
            yield partial(gather, pool, index), partial(deliver, (host,))

    def _receiving(self, ring: int, state: RequestState) -> Iterator[Job]:
        def fetch(*hosts: Tensor) -> list[Tensor]:
            return [host.to(self.device, non_blocking=True) for host in hosts]

        def write(conv: Tensor, ssm: Tensor) -> None:
            slot = int(self._requests.slots[ring])
            self._pool.write(slot, ring, RequestState(conv, ssm, state.num_tokens))

        def spread(pool: Tensor, index: tuple[slice | Tensor, ...], piece: Tensor) -> None:
            pool[index] = piece.to(pool.dtype)

        yield partial(fetch, state.conv, state.ssm), write
        for pool, index, host in self._pages.pieces(ring, state, PIECE_BYTES):
            yield partial(fetch, host), partial(spread, pool, index)
