"""The recurrent state of every request: a slot for the state itself, and a ring beside it."""

import numpy as np
import torch

from hybridstate.kernels import Buffers, Rows
from hybridstate.kernels import rows as table
from hybridstate.kernels.backend import backend_of
from hybridstate.kernels.functions import resume
from hybridstate.kernels.integers import decode_state, encode_state, value_dtype
from hybridstate.memory import staging_buffers
from hybridstate.pools.staging import Staging
from hybridstate.state import RequestState, shapes_of

Tensor = torch.Tensor


class StatePool:
    """Reads, writes and copies states on the device. It does not know who holds them."""

    def __init__(self, buffers: Buffers) -> None:
        config = buffers.config
        self.buffers, self._kernels = buffers, backend_of(buffers)
        self._layers = range(len(config.layers))
        self._table = buffers["step_rows"][-1]
        self._staging = Staging(staging_buffers(config)["read_staging"], buffers.device)

    def read(self, slots: np.ndarray, rings: np.ndarray) -> tuple[Tensor, Tensor]:
        """New `conv` and `ssm` tensors, `[layers, requests, ...]`. The requests are unchanged."""
        conv, ssm = self._read_stored(slots, rings)
        return conv, decode_state(ssm) if self._layers else ssm.to(value_dtype(ssm.dtype))

    def _read_stored(self, slots: np.ndarray, rings: np.ndarray) -> tuple[Tensor, Tensor]:
        config, device = self.buffers.config, self.buffers.device
        shapes = shapes_of(config, 0, paged=False)
        conv, ssm = (
            torch.empty(
                (shapes[name][0], len(slots), *shapes[name][1:]), dtype=dtype, device=device
            )
            for name, dtype in (("conv", config.dtype), ("ssm", config.state_dtype))
        )
        self._fold(self._describe(slots, rings, -1), (conv, ssm))
        return conv, ssm

    def flush(self, slots: np.ndarray, rings: np.ndarray) -> None:
        self._fold(self._describe(slots, rings, rings), None)

    @torch.no_grad()
    def write(self, slot: int, ring: int, state: RequestState) -> None:
        if self._layers:
            self.buffers["conv"][:, slot].copy_(state.conv)
            stored, ssm = self.buffers["ssm"][:, slot], state.ssm
            if not stored.is_floating_point():
                ssm = encode_state(ssm.to(stored.device), stored.dtype)
            stored.copy_(ssm)
        resume(self.buffers, slot, ring, int(state.num_tokens))

    def copy(self, source: tuple[int, int], target: tuple[int, int]) -> None:
        """Copy a `(slot, ring)` with its unfolded tokens, so that both go on with the same bits."""
        self._describe(np.array([source[0]]), np.array([source[1]]), target[1])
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
            conv, ssm = self._read_stored(np.array([slot]), np.array([ring]))
            self.buffers["conv"][:, target], self.buffers["ssm"][:, target] = conv[:, 0], ssm[:, 0]

    def _describe(self, slots: np.ndarray, rings: np.ndarray, receivers: np.ndarray | int) -> Rows:
        """Rows without tokens, at the requests' lengths.

        If a request still awaits a graph's replay, its state is incomplete, and the device flags
        the ring in `receivers` that gets this state.
        """
        count = len(slots)
        staged, fields = self._staging.acquire()
        fields[:count] = 0
        fields[:count, table.KIND], fields[:count, table.RECEIVER_RING] = table.FLUSH, receivers
        fields[:count, table.SLOT], fields[:count, table.RING] = slots, rings
        rows = Rows(self._table[:count], 0, table.FLUSH)
        self._kernels.begin(self.buffers, staged[: count + 1], rows, False)
        self._staging.release()
        return rows

    def _fold(self, rows: Rows, into: tuple[Tensor, Tensor] | None) -> None:
        if len(rows.table) and self._layers:
            self._kernels.fold(self.buffers, self._layers, rows, into)
