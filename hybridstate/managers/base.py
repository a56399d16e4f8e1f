"""The life of a request: allocate, read, write, fork, flush and free."""

from collections.abc import Hashable, Iterable

import numpy as np
import torch

from hybridstate.config import MAX_LENGTH, CacheConfig
from hybridstate.errors import CapacityError, StepError, whole_number
from hybridstate.kernels import Buffers, reset
from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import empty_buffer, resolve_device
from hybridstate.managers.requests import UNPROMOTED, Requests
from hybridstate.managers.rows import ring_of
from hybridstate.managers.step import CONVOLVE, RECUR, capturing
from hybridstate.managers.steps import Steps
from hybridstate.memory import BufferSpec
from hybridstate.pools.states import StatePool
from hybridstate.state import RequestState


class RequestManager:
    """The half of a cache manager that holds requests. A request is named by any hashable id."""

    def __init__(
        self,
        config: CacheConfig,
        device: torch.device | str | int | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        default = "cuda" if torch.cuda.is_available() else "cpu"
        self.config, self.device = config, resolve_device(default if device is None else device)
        #: The tensors of `config.memory()`, by name.
        self.buffers = Buffers(config, self.device, backend=backend, make_buffer=self.make_buffer)
        self.backend = self.buffers.backend
        self._pool = StatePool(self.buffers)
        self._requests = Requests(config.max_requests)
        self._steps = Steps(self.buffers, self._requests, self._stages())

    def make_buffer(self, spec: BufferSpec) -> torch.Tensor:
        """Hook: the tensor for one buffer of the plan, with any contents. Called by `__init__`."""
        return empty_buffer(spec, self.device)

    def choose_slot(self, request: Hashable) -> int:
        """Hook: a slot that no request holds, for one that was allocated without naming any."""
        return self._pool.slots.next()

    def on_allocate(self, request: Hashable, slot: int) -> None:
        """Hook: `request` now holds `slot`, through `allocate` or `fork`."""

    def on_free(self, request: Hashable, slot: int) -> None:
        """Hook: `request` is gone and `slot` is free."""

    def __contains__(self, request: Hashable) -> bool:
        return request in self._requests.rings

    @property
    def requests(self) -> tuple[Hashable, ...]:
        """The requests in the cache, oldest first."""
        return tuple(self._requests.rings)

    @property
    def free_slots(self) -> int:
        return len(self._pool.slots)

    def slot(self, request: Hashable) -> int:
        return int(self._requests.slots[self._ring(request)])

    def length(self, request: Hashable) -> int:
        """The request's committed tokens. Waits for the device if only it has seen the counts."""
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
        if num_tokens and slot is None:
            raise StepError("num_tokens > 0 adopts the contents of a slot; name it with slot=")
        slot, ring = self._claim(request, slot)
        reset(self.buffers, slot, ring=ring, num_tokens=num_tokens)
        self._requests.lengths.start(ring, num_tokens, num_tokens, self._steps.serial)
        return self._announce(request, slot, ring)

    def fork(self, source: Hashable, request: Hashable, *, slot: int | None = None) -> int:
        """Add `request` as a copy of `source`, and return its slot."""
        origin, lengths = self._ring(source), self._requests.lengths
        self._requests.require_ready(np.array([origin]))
        slot, ring = self._claim(request, slot)
        reset(self.buffers, slot, ring=ring, num_tokens=1)
        self._pool.copy((self.slot(source), origin), (slot, ring))
        bounds = int(lengths.lower[origin]), int(lengths.upper(origin))
        lengths.start(ring, *bounds, self._steps.serial)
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
        if int(self.buffers["owed"][rings[0]]) == table.OWES_RUN:
            raise StepError(f"request {request!r}: {table.FAULTS[table.NOT_RUN]}")
        return RequestState(conv[:, 0], ssm[:, 0], self.length(request))

    def write(self, request: Hashable, state: RequestState) -> None:
        """Replace a request's state, converting dtype and device. An open step skips its row."""
        self._refuse_capture("write")
        ring = self._ring(request)
        self._pool.check_fits(state)
        self._steps.release(ring)
        self._pool.write(self.slot(request), ring, state)
        self._requests.lengths.start(ring, state.num_tokens, state.num_tokens, self._steps.serial)

    def flush(self, requests: Iterable[Hashable] | None = None) -> None:
        """Bring the `ssm` and `conv` buffers up to date for these requests, by default all."""
        self._refuse_capture("flush")
        if isinstance(requests, str | bytes) or not isinstance(requests, Iterable | None):
            raise StepError(f"flush takes a list of requests, such as [{requests!r}]")
        named = self.requests if requests is None else requests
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

    def _refuse_capture(self, call: str) -> None:
        if capturing(self.buffers):
            raise StepError(f"{call} cannot be captured in a graph; call it between replays")

    def _claim(self, request: Hashable, slot: int | None) -> tuple[int, int]:
        self._refuse_capture("allocate")
        try:
            if request in self:
                raise StepError(f"request {request!r} is already in the cache; free it first")
        except TypeError:
            raise StepError(f"a request's id must be hashable, and {request!r} is not") from None
        pool, config = self._pool, self.config
        if not pool.rings:
            raise CapacityError(
                f"the cache holds max_requests={config.max_requests} requests already; free one, "
                "or raise max_requests"
            )
        slot = self.choose_slot(request) if slot is None else slot
        slot = whole_number("slot", slot, 0, config.num_slots - 1, StepError)
        if slot not in pool.slots:
            holders = [repr(held) for held in self.requests if self.slot(held) == slot]
            raise StepError(
                f"slot {slot} is held by {(holders or ['a checkpoint'])[0]}; choose another"
            )
        ring = pool.rings.take()
        self._requests.add(request, ring, pool.slots.take(slot))
        return slot, ring

    def _announce(self, request: Hashable, slot: int, ring: int) -> int:
        try:
            self.on_allocate(request, slot)
        except BaseException:
            self._discard(ring)
            raise
        return slot

    def _discard(self, ring: int) -> None:
        self._steps.release(ring)
        self._requests.remove(ring)
        self._pool.rings.give(ring)
        self._pool.slots.give(int(self._requests.slots[ring]))

    def _settle(self) -> np.ndarray:
        """Wait for every ring's committed tokens, and make the host's bounds exact."""
        committed, requests = self.buffers["committed"].cpu().numpy(), self._requests
        owed = self.buffers["owed"].cpu().numpy()
        rings = np.flatnonzero((requests.status != UNPROMOTED) & (owed & table.OWES_PROMOTE == 0))
        lengths = requests.lengths
        lengths.learn(rings, lengths.offered[rings], committed[rings], self._steps.serial + 1)
        return committed
