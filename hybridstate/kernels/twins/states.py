"""Whole states: reading one through its ring, folding and rounding it, and what a commit moves.

A state is far larger than a step's tokens, so each is used where it lies, one row at a time.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from hybridstate.kernels import rounding
from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.integers import decode_state, encode_state
from hybridstate.kernels.rows import Rows
from hybridstate.kernels.twins.convolution import load_inputs, store_inputs
from hybridstate.kernels.twins.precision import in_full_precision
from hybridstate.kernels.twins.table import HostRow, checkpoints, entries, rows_of

Tensor = torch.Tensor
RINGS = ("ring_d", "ring_k", "ring_g")
ALIGNMENT = 64  # the last bits of a product may depend on its operands' alignment


class Change(NamedTuple):
    """What some tokens do to a state: `S·decay + dᵀ k`. Each is `[HV, tokens or 1, _]`."""

    decay: Tensor
    d: Tensor
    k: Tensor

    @classmethod
    def of(cls, d: Tensor, k: Tensor, g: Tensor) -> "Change":
        sums = F.pad(g, (0, 0, 0, 1)).flip(1).cumsum(1, dtype=torch.float64).flip(1)
        to_end = sums.exp_().float()
        decayed = k[:, None] * to_end[:, 1:].unflatten(0, (len(k), -1))
        return cls(to_end[:, :1], d.float(), decayed.flatten(0, 1))

    def apply(self, state: Tensor) -> Tensor:
        """A new float32 state."""
        return (state * self.decay).baddbmm_(self.d.mT, self.k)


def round_state(buffers: Buffers, layer: int, state: Tensor, position: int) -> Tensor:
    """`state` in the dtype that is stored. `position` seeds stochastic rounding."""
    dtype = buffers.config.state_dtype
    if not buffers.config.stochastic_rounding:
        return encode_state(state, dtype)
    element = torch.arange(state.numel(), device=state.device).view(state.shape)
    seed = position * rounding.POSITION_FACTOR + layer * rounding.LAYER_FACTOR
    noise = (element + seed) & 0xFFFFFFFF
    for factor in (rounding.FIRST_MIX, rounding.SECOND_MIX):
        noise = (noise ^ noise >> 16) * factor & 0xFFFFFFFF
    fraction_bits, least = rounding.SPACING[dtype]
    power = (state.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = (power * 2.0**-fraction_bits).clamp(min=least)
    return ((state / step + (noise >> 20) / 4096).floor() * step).to(dtype)


def num_unfolded(buffers: Buffers, layer: int, row: HostRow, position: int) -> int:
    return position - int(buffers["folded"][layer, row.ring, 0, 0]) if "folded" in buffers else 0


def _unfolded(buffers: Buffers, layer: int, row: HostRow, position: int) -> Change | None:
    """From the row's stored state to `position`."""
    count = num_unfolded(buffers, layer, row, position)
    if not 0 < count <= buffers.config.history:  # more means that a replay was missed
        return None
    return Change.of(
        *(
            ring.index_select(1, entries(position - count, count, ring.shape[1], ring.device))
            for ring in (buffers[name][layer, row.ring] for name in RINGS)
        )
    )


def extend_rings(buffers: Buffers, layer: int, row: HostRow, tokens: tuple[Tensor, ...]) -> None:
    """Store the row's `d`, `k` and `g`, each `[heads, width or more, _]`."""
    for name, values in zip(RINGS, tokens, strict=True):
        ring = buffers[name][layer, row.ring]
        index = entries(row.position, row.width, ring.shape[1], ring.device)
        ring.index_copy_(1, index, values[:, : row.width].to(ring.dtype))


def state_at(buffers: Buffers, layer: int, row: HostRow, position: int) -> Tensor:
    """A new float32 state: the stored one with its ring folded in as far as `position`."""
    stored = decode_state(buffers["ssm"][layer, row.slot])
    change = _unfolded(buffers, layer, row, position)
    return stored.to(torch.float32, copy=True) if change is None else change.apply(stored)


def read_state(buffers: Buffers, layer: int, row: HostRow, x: Tensor) -> Tensor:
    """`S x` where the row starts, for `x` of `[HV, n, K]`, without making that state."""
    stored = decode_state(buffers["ssm"][layer, row.slot])
    change = _unfolded(buffers, layer, row, row.position)
    state = stored.to(torch.float32, copy=stored.data_ptr() % ALIGNMENT != 0)
    if change is None:
        return x @ state.mT
    return (x @ change.k.mT @ change.d).add_((x * change.decay) @ state.mT)


def store_state(buffers: Buffers, layer: int, row: HostRow, state: Tensor, position: int) -> None:
    """Make `state` the row's stored one, with nothing left to fold."""
    buffers["ssm"][layer, row.slot] = round_state(buffers, layer, state, position)
    _mark_folded(buffers, layer, row, position)


def _mark_folded(buffers: Buffers, layer: int, row: HostRow, position: int) -> None:
    if "folded" in buffers:
        buffers["folded"][layer, row.ring] = position


@in_full_precision
def fold(buffers: Buffers, layers: range, rows: Rows, into: tuple[Tensor, Tensor] | None) -> None:
    for row in rows_of(rows, rows.kinds):
        for layer in layers:
            state = state_at(buffers, layer, row, row.position)
            window = load_inputs(buffers, layer, row, row.position).T
            if into is None:
                store_state(buffers, layer, row, state, row.position)
                buffers["conv"][layer, row.slot] = window
            else:
                into[0][layer, row.number] = window
                into[1][layer, row.number] = round_state(buffers, layer, state, row.position)


def adopt(buffers: Buffers, layer: int, rows: Rows) -> None:
    for row in rows_of(rows, rows.kinds):
        store_inputs(buffers, layer, row, buffers["conv"][layer, row.slot].T)
        _mark_folded(buffers, layer, row, row.position + row.width)


def gather_paths(buffers: Buffers, rows: Rows) -> None:
    rings = [buffers[name] for name in RINGS if name in buffers]
    for row in rows_of(rows, table.PROMOTED):
        path = row.path()
        if path == list(range(len(path))):
            continue
        for ring in (*rings, buffers["conv_ring"][:, :, None]):
            own = ring[:, row.ring]
            places = entries(row.position, row.width, own.shape[2], own.device)
            own[:, :, places[: len(path)]] = own[:, :, places[path]]


def restore_snapshots(buffers: Buffers, rows: Rows) -> None:
    for row in rows_of(rows, table.PROMOTED):
        if row.kept:
            buffers["ssm"][:, row.slot] = buffers["snapshots"][:, row.ring, row.path()[-1]]


def write_state(buffers: Buffers, layer: int, row: HostRow, position: int, slot: int) -> None:
    """Put the row's state and window at `position` in `slot`, which may be its own."""
    state = state_at(buffers, layer, row, position)
    buffers["ssm"][layer, slot] = round_state(buffers, layer, state, position)
    buffers["conv"][layer, slot] = load_inputs(buffers, layer, row, position).T


@in_full_precision
def checkpoint(buffers: Buffers, rows: Rows) -> None:
    for row in rows_of(rows, rows.kinds):
        for kept, slot in checkpoints(buffers, rows, row):
            for layer in range(len(buffers.config.layers)):
                write_state(buffers, layer, row, row.position + kept, slot)
                if "snapshots" in buffers and kept < row.kept:  # the stored state is past it
                    node = row.path()[kept - 1]
                    buffers["ssm"][layer, slot] = buffers["snapshots"][layer, row.ring, node]
