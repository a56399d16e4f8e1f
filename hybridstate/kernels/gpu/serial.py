"""Verify on the ring, a token at a time, for shapes whose window does not fit in shared memory."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hybridstate import memory
from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.gpu.arithmetic import narrow, state_decay, widen
from hybridstate.kernels.gpu.history import (
    RingPointers,
    d_entries,
    g_entries,
    head_ring,
    head_state,
    is_full,
    k_entries,
    load_floats,
    load_folded,
    round_with_scales,
    store_folded,
    store_tile,
    tile_lanes,
    values_of,
)
from hybridstate.kernels.gpu.launch import Pool, kernel, launch_often, prepared
from hybridstate.kernels.gpu.mixer import (
    InputViews,
    key_lines,
    load_decay,
    load_keys,
    load_strength,
    one_token,
    query_gain,
)
from hybridstate.kernels.gpu.overlap import await_previous
from hybridstate.kernels.gpu.table import Row, ancestors, load_row, parent_of, zero_padding
from hybridstate.kernels.gpu.views import View, element, view
from hybridstate.kernels.rows import Rows

TILE = tl.constexpr(memory.CURSOR_ROWS)


class Entry(NamedTuple):
    """One token's part of a ring, for a tile of the state."""

    d: Any
    k: Any
    g: Any


@triton.jit
def run_token(
    state: tl.tensor,
    inputs: InputViews,
    out: View,
    place: tl.tensor,
    head: tl.tensor,
    lane: tl.tensor,
    D_DTYPE: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Write the output of the token at `place`. Returns the tile after it, and its entry."""
    token = tl.full((1, 1), place, tl.int32)
    lanes, inside = tile_lanes(lane, TILE, C)
    k = widen(load_keys(key_lines(inputs.k, token, head, C, False), True, C))
    q = widen(load_keys(key_lines(inputs.q, token, head, C, False), True, C))
    v = widen(tl.load(element(inputs.v, token, head, lanes, C.dtype, False), inside, 0.0))
    g, dt = load_decay(inputs, token, head, True, C)
    strength, skip = load_strength(inputs, token, head, True, dt, C)

    state, d = one_token(state, k, v, g, strength, C)
    d = widen(narrow(d, D_DTYPE))
    state = tl.fma(d, k, state)
    gain = query_gain(tl.sum(q * q, 1, keep_dims=True), C)
    result = gain * tl.sum(state * q, 1, keep_dims=True) + skip * v
    tl.store(element(out, token, head, lanes, C.dtype, False), narrow(result, C.dtype), inside)
    return state, Entry(d, k, g)


@triton.jit
def _entry_at(
    ring: RingPointers, position: tl.tensor, lane: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Pointers to the ring's entry for a position, and which of them exist."""
    first = tl.zeros((1, 1), tl.int32)
    pointers = Entry(
        d_entries(ring, position, first, tile_lanes(lane, TILE, C)[0], C),
        k_entries(ring, position, first, C),
        g_entries(ring, position, first, C),
    )
    channels = tl.arange(0, C.BK)[None, :] < C.K, tl.arange(0, C.BG)[None, :] < C.K
    return pointers, Entry(tile_lanes(lane, TILE, C)[1], channels[0], channels[1])


@triton.jit
def _replay(state: tl.tensor, d: tl.tensor, k: tl.tensor, g: tl.tensor) -> tl.tensor:
    return tl.fma(widen(d), widen(k), state * state_decay(g))


@triton.jit
def _replay_ancestors(
    state: tl.tensor,
    row: Row,
    ring: RingPointers,
    inputs: InputViews,
    node: tl.tensor,
    head: tl.tensor,
    lane: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """The tile before `node`, from the one before the window."""
    tl.debug_barrier()  # other warps wrote parts of each `d`
    lineage = ancestors(row.fields, node, True)
    for earlier in range(node):
        if lineage >> earlier & 1 != 0:
            # Another program puts k and g in the ring, and may not have done so yet.
            token = tl.full((1, 1), row.first + earlier, tl.int32)
            k = load_keys(key_lines(inputs.k, token, head, C, False), True, C)
            g, _ = load_decay(inputs, token, head, True, C)
            at, exists = _entry_at(ring, row.position + earlier, lane, C)
            state = _replay(state, tl.load(at.d, exists.d, 0.0), k, g)
    return state


@kernel
def _verify_serially(
    pool: Pool,
    layer: tl.int32,
    rows: View,
    kinds: tl.int32,
    inputs: InputViews,
    out: View,
    C: tl.constexpr,
) -> None:
    await_previous(C)
    row, head = load_row(rows, tl.program_id(0) // C.HV), tl.program_id(0) % C.HV
    lane = tl.program_id(1) * TILE
    if row.kind & kinds & (table.VERIFY | table.EXTEND) != 0:
        stored = head_state(pool.ssm, layer, row.slot, head, C)
        ring = head_ring(pool, layer, row.ring, head, C)
        before, folded = load_floats(stored, lane, TILE, C), load_folded(ring, lane)
        for index in range(tl.minimum(row.position - folded, C.history)):
            at, exists = _entry_at(ring, folded + index, lane, C)
            d, k = tl.load(at.d, exists.d, 0.0), tl.load(at.k, exists.k, 0.0)
            before = _replay(before, d, k, tl.load(at.g, exists.g, 0.0))
        if is_full(row.position - folded, row.width, C):
            rounded, scales = round_with_scales(before, layer, head, lane, row.position, C)
            store_tile(stored, lane, rounded, C)
            store_folded(ring, lane, lane + TILE, row.position, C)
            before = values_of(rounded, scales, C)

        state = before
        for node in range(row.width):
            if parent_of(ancestors(row.fields, node, True), tl.cast(node, tl.int32)) != node - 1:
                state = _replay_ancestors(before, row, ring, inputs, node, head, lane, C)
            state, entry = run_token(state, inputs, out, row.first + node, head, lane, C.d_dtype, C)
            to, room = _entry_at(ring, row.position + node, lane, C)
            tl.store(to.d, narrow(entry.d, C.d_dtype), room.d)
            if lane == 0:
                tl.store(to.g, entry.g, room.g)
                if head % (C.HV // C.H) == 0:  # one of the heads that share these keys
                    tl.store(to.k, narrow(entry.k, C.dtype), room.k)
    lanes, inside = tile_lanes(lane, TILE, C)
    zero_padding(row, out, head, lanes, inside, C.dtype)


def verify_serially(
    buffers: Buffers, layer: int, rows: Rows, inputs: InputViews, out: torch.Tensor
) -> None:
    C, pool, *_ = prepared(buffers)
    grid = rows.table.shape[0] * C.HV, C.cursors
    arguments = pool, layer, view(rows.table), rows.kinds, inputs, view(out), C
    launch_often(buffers, _verify_serially, grid, *arguments, overlap=C.overlap)
