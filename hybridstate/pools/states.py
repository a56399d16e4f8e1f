"""The recurrent state of every request: a slot for the state itself, and a ring beside it."""

import numpy as np
import torch

from hybridstate.config import MAX_LENGTH
from hybridstate.errors import StepError, whole_number
from hybridstate.kernels import Buffers, Rows
from hybridstate.kernels import rows as table
from hybridstate.kernels.functions import resume
from hybridstate.pools.free_list import FreeList
from hybridstate.pools.staging import Staging
from hybridstate.state import RequestState

Tensor = torch.Tensor
LOOKS_IN_FLIGHT = 4


class StatePool:
    def __init__(self, buffers: Buffers) -> None:
        config = buffers.config
        self.buffers = buffers
        self.slots, self.rings = FreeList(config.num_slots), FreeList(config.max_requests)
        self._layers = range(len(config.layers))
        self._table = buffers["step_rows"][-1]
        shape = (config.max_requests + 1, self._table.shape[1])
        self._staging = Staging(LOOKS_IN_FLIGHT, shape, buffers.device)

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of one request's `conv` and `ssm`."""
        if not self._layers:
            return (0, 0, 0), (0, 0, 0, 0)
        conv, ssm = ((len(self._layers), *self.buffers[name].shape[2:]) for name in ("conv", "ssm"))
        return conv, ssm

    def read(self, slots: np.ndarray, rings: np.ndarray) -> tuple[Tensor, Tensor]:
        """New `conv` and `ssm` tensors, `[layers, requests, ...]`. The requests are unchanged."""
        config, device = self.buffers.config, self.buffers.device
        conv, ssm = (
            torch.empty((shape[0], len(slots), *shape[1:]), dtype=dtype, device=device)
            for shape, dtype in zip(self.shapes(), (config.dtype, config.state_dtype), strict=True)
        )
        self._fold(slots, rings, (conv, ssm))
        return conv, ssm

    def flush(self, slots: np.ndarray, rings: np.ndarray) -> None:
        self._fold(slots, rings, None)

    def check_fits(self, state: RequestState) -> None:
        if not isinstance(state, RequestState):
            raise StepError(f"state must be a RequestState, not {type(state).__name__}")
        whole_number("state.num_tokens", state.num_tokens, 0, MAX_LENGTH, StepError)
        layouts = "[layers, conv_dim, conv_width - 1]", "[layers, value_heads, value_dim, key_dim]"
        for name, shape, layout in zip(("conv", "ssm"), self.shapes(), layouts, strict=True):
            tensor = getattr(state, name)
            if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
                raise StepError(f"state.{name} must be a floating-point tensor")
            if tensor.shape != shape:
                raise StepError(
                    f"state.{name} has shape {list(tensor.shape)}, but this cache's {layout} is "
                    f"{list(shape)}; the state comes from another model, rank or layout"
                )

    @torch.no_grad()
    def write(self, slot: int, ring: int, state: RequestState) -> None:
        if self._layers:
            self.buffers["conv"][:, slot].copy_(state.conv)
            self.buffers["ssm"][:, slot].copy_(state.ssm)
        resume(self.buffers, slot, ring, int(state.num_tokens))

    def copy(self, source: tuple[int, int], target: tuple[int, int]) -> None:
        """Copy a `(slot, ring)` with its unfolded tokens, so that both go on with the same bits."""
        self.copy_slot(source[0], target[0])
        for name in ("conv_ring", "ring_d", "ring_k", "ring_g", "folded"):
            if name in self.buffers:
                self.buffers[name][:, target[1]].copy_(self.buffers[name][:, source[1]])
        self.buffers["committed"][target[1]].copy_(self.buffers["committed"][source[1]])

    def copy_slot(self, source: int, target: int) -> None:
        for name in ("ssm", "conv") if self._layers else ():
            self.buffers[name][:, target].copy_(self.buffers[name][:, source])

    def fold_into(self, target: int, slot: int, ring: int) -> None:
        """Put a request's present state in another slot."""
        if self._layers:
            conv, ssm = self.read(np.array([slot]), np.array([ring]))
            self.buffers["conv"][:, target], self.buffers["ssm"][:, target] = conv[:, 0], ssm[:, 0]

    def _fold(
        self, slots: np.ndarray, rings: np.ndarray, into: tuple[Tensor, Tensor] | None
    ) -> None:
        count, backend = len(slots), self.buffers._module
        if not (count and self._layers):
            return
        staged, fields = self._staging.acquire()
        fields[:count] = 0
        fields[:count, table.KIND] = table.LOOK
        fields[:count, table.SLOT], fields[:count, table.RING] = slots, rings
        rows = Rows(self._table[:count], 0, table.LOOK)
        backend.begin(self.buffers, staged[: count + 1], rows, False)
        self._staging.release()
        backend.fold(self.buffers, self._layers, rows, into)
