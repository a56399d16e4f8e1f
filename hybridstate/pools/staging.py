"""Host memory that kernels read and write directly, which spares a copy in each direction."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from hybridstate.kernels.hardware import capturing
from hybridstate.memory import BufferSpec


class Staging:
    """Pinned buffers that are used in turn, each only once the device is done with it.

    They are the slices of `spec` along its first dimension.
    """

    def __init__(self, spec: BufferSpec, device: torch.device) -> None:
        self._device, on_gpu = device, device.type == "cuda"
        with torch.inference_mode(False):
            memory = torch.zeros(spec.shape, dtype=spec.dtype, device="cpu", pin_memory=on_gpu)
        self._buffers = [(tensor, tensor.numpy()) for tensor in memory]
        self._first_rows = [first_rows_of(tensor) for tensor in memory]
        self._events = [torch.Event(device) for _ in self._buffers] if on_gpu else []
        self.turn = 0

    def __del__(self) -> None:
        # torch's allocator does not know that a kernel may still be using this memory.
        for event in getattr(self, "_events", ()):
            if not (torch.cuda.is_current_stream_capturing() or capturing(self._device)):
                event.synchronize()

    def acquire(self) -> tuple[torch.Tensor, np.ndarray]:
        """This turn's buffer, as a tensor and as an array, holding what the device last wrote."""
        if self._events:
            self._events[self.turn].synchronize()
        return self._buffers[self.turn]

    def first_rows(self, count: int) -> torch.Tensor:
        """The start of this turn's buffer, which must have been acquired."""
        return self._first_rows[self.turn](count)

    def release(self) -> None:
        """End the turn, after launching whatever uses its buffer."""
        if self._events:
            self._events[self.turn].record(current_stream(self._device))
        self.turn = (self.turn + 1) % len(self._buffers)


def first_rows_of(tensor: torch.Tensor) -> Callable[[int], torch.Tensor]:
    """`tensor[:count]` as a function. Batch sizes recur, and torch takes long to make a view."""
    return lru_cache(maxsize=16)(lambda count: tensor[:count])


def current_stream(device: torch.device) -> torch.Stream:
    """`torch.cuda.current_stream` does the same, several times more slowly."""
    return torch.accelerator.current_stream(device.index)


def upload(values: Sequence[Any] | np.ndarray, device: torch.device) -> torch.Tensor:
    """`values` as an int64 tensor on `device`, without waiting for it."""
    host = torch.tensor(values, dtype=torch.int64, device="cpu")
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)


def scatter(
    table: torch.Tensor, cells: Sequence[int] | np.ndarray, values: Sequence[int] | np.ndarray
) -> None:
    """Set these cells of an int32 table on the device, counted as if it were flat."""
    index, new = upload(np.array([cells, values]), table.device)
    table.view(-1).index_copy_(0, index, new.int())
