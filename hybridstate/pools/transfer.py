"""Copies between the device and pinned host memory, on a stream of their own."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch

from hybridstate.pools.staging import current_stream

Tensor = torch.Tensor
#: Makes some contiguous tensors on the device, and then uses them up.
Job = tuple[Callable[[], Sequence[Tensor]], Callable[..., object]]

#: Large enough for a copy to run at full speed.
PIECE_BYTES = 32 * 2**20
#: Device memory for pieces on their way, beside the newest one.
IN_FLIGHT_BYTES = 128 * 2**20


class Link:
    """Runs jobs whose two halves are on different streams of one device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"

    @cached_property
    def _side(self) -> torch.Stream:
        return torch.Stream(self._device)

    def host_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """torch keeps freed pinned memory for reuse, once the copies that touch it are done."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._on_gpu)

    def send(self, jobs: Iterable[Job]) -> torch.Event | None:
        """Make on the current stream and use on the side. The event marks the end."""
        if not self._on_gpu:
            _run(jobs)
            return None
        _relay(jobs, current_stream(self._device), self._side)
        return self._side.record_event()

    def receive(self, jobs: Iterable[Job], after: Iterable[torch.Event]) -> None:
        """Make on the side, once these events have passed, and use on the current stream."""
        if not self._on_gpu:
            for event in after:
                event.synchronize()
            return _run(jobs)
        for event in after:
            self._side.wait_event(event)
        _relay(jobs, self._side, current_stream(self._device))


def _run(jobs: Iterable[Job]) -> None:
    for make, use in jobs:
        use(*make())


def _bytes(piece: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in piece)


def _relay(jobs: Iterable[Job], maker: torch.Stream, user: torch.Stream) -> None:
    flying: deque[tuple[Sequence[Tensor], torch.Event]] = deque()
    size = 0
    try:
        for make, use in jobs:
            with maker:
                piece = make()
            user.wait_stream(maker)
            with user:
                use(*piece)
            flying.append((piece, user.record_event()))
            size += _bytes(piece)
            # A freed piece's memory goes back to the maker's stream, which must then wait for it.
            while size - _bytes(piece) > IN_FLIGHT_BYTES:
                maker.wait_event(flying[0][1])
                size -= _bytes(flying.popleft()[0])
    except BaseException:
        maker.wait_stream(user)
        raise
    for piece, _ in flying:
        for tensor in piece:
            tensor.record_stream(user)
