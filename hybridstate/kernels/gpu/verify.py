"""Verify on the ring: one pass over the state for a whole window.

A program takes one head of one row. The window's keys, then its queries, are the columns of X.
With S the stored state and D the ring's history, the new entries and the outputs are

    z = (S X)·from_state + D·from_history + v·from_values,        [d | out] = z·solution

It finds those factors once, keeps them in registers, and streams the state through them.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.gpu import tuning
from hybridstate.kernels.gpu.arithmetic import (
    dot,
    finite,
    halves,
    high_part,
    is_finite,
    narrow,
    ones_where,
    split,
    transposed,
    twice,
    widen,
)
from hybridstate.kernels.gpu.history import (
    Foldable,
    RingPointers,
    d_entries,
    fold_stored,
    g_entries,
    head_ring,
    head_state,
    k_entries,
    load_folded,
    load_history,
    load_history_d,
    load_scales,
    load_tile,
    prefetch_history_d,
    round_with_scales,
    store_folded,
    store_in_pieces,
    tile_lanes,
    to_fold,
)
from hybridstate.kernels.gpu.integers import scaled_dot
from hybridstate.kernels.gpu.launch import Pool, kernel, launch_often, prepared
from hybridstate.kernels.gpu.mixer import (
    InputViews,
    input_views,
    key_factors,
    key_lines,
    load_decay,
    load_keys,
    load_strength,
    load_values,
    prefetch_inputs,
    query_gain,
)
from hybridstate.kernels.gpu.overlap import await_previous, prefetch
from hybridstate.kernels.gpu.serial import verify_serially
from hybridstate.kernels.gpu.snapshots import verify_with_snapshots
from hybridstate.kernels.gpu.table import Row, ancestors, load_row, zero_padding
from hybridstate.kernels.gpu.views import View, aligned, element, view
from hybridstate.kernels.gpu.window import (
    couple_by_channel,
    decay_between,
    squared_norms,
    substitute,
)
from hybridstate.kernels.rows import LayerInputs, Rows
from hybridstate.mixers import MixerWeights

#: Only a key whose squared norm overflows couples more strongly, and its `d` is zero. Left in the
#: system, it could overflow in the solve, and so reach tokens that do not descend from it.
LARGEST_COUPLING = tl.constexpr(1e28)


class WindowFactors(NamedTuple):
    x: Any
    from_state: Any
    from_history: Any
    from_values: Any
    solution: Any
    descendants: Any  # ones from each column to itself and to the columns that its NaN must reach


class WindowGates(NamedTuple):
    masks: Any
    g: Any
    strength: Any
    skip: Any


@triton.jit
def _load_gates(row: Row, inputs: InputViews, head: tl.tensor, C: tl.constexpr) -> WindowGates:
    """Columns with a line for each of X. A decay per channel is not repeated for the queries."""
    node = tl.arange(0, 2 * C.BT)[:, None] % C.BT
    decaying = tl.arange(0, C.BW)[:, None] if C.channel_decay else node
    g, dt = load_decay(inputs, row.first + decaying, head, decaying < row.width, C)
    strength, skip = load_strength(inputs, row.first + node, head, node < row.width, dt, C)
    return WindowGates(ancestors(row.fields, node, node < row.width), g, strength, skip)


@triton.jit
def _extend_ring(
    row: Row, ring: RingPointers, lines: tl.tensor, g: tl.tensor, head: tl.tensor, C: tl.constexpr
) -> None:
    node = tl.arange(0, g.shape[0])[:, None]
    tl.store(
        g_entries(ring, row.position, node, C),
        g,
        (node < row.width) & (tl.arange(0, C.BG)[None, :] < C.K),
    )
    if head % (C.HV // C.H) == 0:  # one of the heads that share these keys
        line = tl.arange(0, 2 * C.BT)[:, None]
        mask = (line < row.width) & (tl.arange(0, C.BK)[None, :] < C.K)
        entries = k_entries(ring, row.position, line, C)
        tl.store(tl.trans(entries), tl.trans(lines), tl.trans(mask))  # as `load_keys` does


@triton.jit
def _solve_window(
    row: Row,
    ring: RingPointers,
    history: Foldable,
    gates: WindowGates,
    inputs: InputViews,
    head: tl.tensor,
    leads: tl.tensor,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> WindowFactors:
    """The window's factors. If this program `leads` its head, it also adds k and g to the ring."""
    line = tl.arange(0, 2 * C.BT)[:, None]
    source, node, is_key = tl.arange(0, 2 * C.BT)[None, :], line % C.BT, line < C.BT
    token, exists = row.first + node, node < row.width
    lineage = (gates.masks >> source % C.BT & 1 != 0) & (source < C.BT) & exists
    if not C.channel_decay:
        between, from_start = decay_between(gates.g, lineage, C)
    await_previous(C)  # all that came before overlaps the convolution

    keys = key_lines(inputs.k, token, head, C, ALIGNED)
    queries = key_lines(inputs.q, token, head, C, ALIGNED)
    lines = load_keys(tl.where(is_key, keys, queries), exists, C)
    if leads:
        _extend_ring(row, ring, lines, gates.g, head, C)
    x = split(lines, 3)
    squared_norm = squared_norms(x)
    write, erase = key_factors(gates.strength, squared_norm, C)
    gain = tl.where(is_key, -erase, query_gain(squared_norm, C))
    if C.channel_decay:
        earlier = tl.arange(0, C.BW)[:, None]
        sources = load_keys(
            key_lines(inputs.k, row.first + earlier, head, C, ALIGNED), earlier < row.width, C
        )
        weights, decayed = couple_by_channel(lines, gates.masks, sources, gates.g, row.width)
        from_history = dot(split(decayed, C.fine_parts), transposed(history.keys)) * gain
        x, from_state = split(decayed * history.total, C.parts), gain
    else:
        weights = dot(x, transposed(x)) * between
        from_history = dot(x, transposed(history.keys)) * history.to_end * (gain * from_start)
        from_state = gain * from_start * history.total

    system = tl.where(lineage & (line != source), weights * gain, 0.0)
    if C.delta_rule:
        solution = substitute(tl.where(tl.abs(system) < LARGEST_COUPLING, system, 0.0), C.width, C)
    else:
        solution = tl.where(line == source, 1.0, finite(system))
    return WindowFactors(
        transposed(x),
        tl.trans(from_state),
        transposed(split(from_history, C.fine_parts)),
        tl.trans(tl.where(is_key, write, gates.skip)),
        transposed(split(solution, C.fine_parts)),
        transposed(ones_where(lineage | (line == source))),
    )


@triton.jit
def _read_tile(
    stored: tl.tensor, scales: tl.tensor, window: WindowFactors, C: tl.constexpr
) -> tl.tensor:
    """The stored state's share of `z`."""
    if C.scaled:
        return scaled_dot(stored, scales, window.x) * window.from_state
    else:
        return dot(split(stored, C.parts), window.x) * window.from_state


@triton.jit
def _absorb_roundings(result: tl.tensor, window: WindowFactors, C: tl.constexpr) -> tl.tensor:
    """Let later tokens see each `d` as the ring rounds it, or errors add up along one key."""
    column, solution = tl.arange(0, 2 * C.BT)[None, :], high_part(window.solution)
    for node in tl.static_range(C.width - 1):  # a loop would stop the tiles being copied ahead
        change = tl.where(column == node, widen(narrow(result, C.d_dtype)) - result, 0.0)
        result = dot(split(finite(change), 1), solution, result)
    return result


@triton.jit
def _apply_window(
    z: tl.tensor,
    window: WindowFactors,
    row: Row,
    ring: RingPointers,
    v: View,
    out: View,
    head: tl.tensor,
    lane: tl.tensor,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Finish `z` for the state's rows from `lane`, and write their `d` and outputs."""
    TILE: tl.constexpr = z.shape[0]
    z = tl.fma(twice(load_values(v, row, head, lane, TILE, C, ALIGNED)), window.from_values, z)
    result = dot(split(finite(z), C.mix_parts), window.solution)
    if C.delta_rule and C.d_dtype.is_bf16():
        result = _absorb_roundings(result, window, C)
    spoiled = dot(ones_where(is_finite(z) == 0), window.descendants) > 0
    result = tl.where(spoiled, float("nan"), result)

    d, outputs = halves(result)
    lanes, inside = tile_lanes(lane, TILE, C)
    node = tl.arange(0, C.BT)[None, :]
    mask = (node < row.width) & inside
    tl.store(d_entries(ring, row.position, node, lane, TILE, C), narrow(d, C.d_dtype), mask)
    tl.store(
        element(out, row.first + node, head, lanes, C.dtype, ALIGNED),
        narrow(outputs, C.dtype),
        mask,
    )


@kernel
def _verify(
    pool: Pool,
    layer: tl.int32,
    rows: View,
    kinds: tl.int32,
    inputs: InputViews,
    out: View,
    tiles: tl.int32,
    after_convolve: tl.int32,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
    T: tl.constexpr,
) -> None:
    # Our own convolution writes only q, k and v. Any other kernel might write anything.
    if after_convolve == 0:
        await_previous(C)
    row = load_row(rows, tl.program_id(0) // C.HV)
    head, share, span = tl.program_id(0) % C.HV, tl.program_id(1), tiles * T.tile
    first_lane, end_lane = share * span, tl.minimum(share * span + span, C.V)
    if row.kind & kinds & (table.VERIFY | table.EXTEND) != 0:
        state = head_state(pool.ssm, layer, row.slot, head, C)
        ring = head_ring(pool, layer, row.ring, head, C)
        folded = load_folded(ring, first_lane)
        prefetch_inputs(inputs, row, head, C, ALIGNED)
        gates = _load_gates(row, inputs, head, C)
        length = row.position - folded
        full = length + row.width > C.history
        keys, g = load_history(ring, folded, length, C)
        prefetch(state + first_lane * C.K, tl.minimum(end_lane - first_lane, T.prefetch) * C.K, C)
        prefetch_history_d(ring, folded, tl.where(share == 0, length, 0), C)
        history = to_fold(keys, g, C)
        # A full ring is folded into each tile before the window reads it, so it decays no more.
        unfolded = Foldable(history.keys, history.to_end, tl.where(full, 1.0, history.total))
        window = _solve_window(row, ring, unfolded, gates, inputs, head, share == 0, C, ALIGNED)
        if full:
            for lane in tl.range(first_lane, end_lane, T.tile, num_stages=T.stages):
                d = load_history_d(ring, folded, length, lane, T.tile, C)
                tile = fold_stored(state, lane, d, history, C)
                stored, scales = round_with_scales(tile, layer, head, lane, row.position, C)
                store_in_pieces(state, lane, stored, C)
                z = _read_tile(stored, scales, window, C)
                _apply_window(z, window, row, ring, inputs.v, out, head, lane, C, ALIGNED)
            store_folded(ring, first_lane, end_lane, row.position, C)
        else:
            for lane in tl.range(first_lane, end_lane, T.tile, num_stages=T.stages):
                stored = load_tile(state, lane, T.tile, C)
                z = _read_tile(stored, load_scales(state, lane, T.tile, C), window, C)
                d = load_history_d(ring, folded, length, lane, T.tile, C)
                z += dot(split(d, C.fine_parts), window.from_history)
                _apply_window(z, window, row, ring, inputs.v, out, head, lane, C, ALIGNED)
    else:
        await_previous(C)
    if share == 0:
        every = tl.arange(0, 256)  # the largest head
        zero_padding(row, out, head, every, every < C.V, C.dtype)


def verify(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    inputs: LayerInputs,
    out: torch.Tensor,
    after_convolve: bool,
) -> None:
    C, pool, _, _, processors = prepared(buffers)
    views = input_views(inputs, weights)
    if C.snapshots:
        return verify_with_snapshots(buffers, layer, rows, views, out)
    if not tuning.window_fits(C):
        return verify_serially(buffers, layer, rows, views, out)
    heads = rows.table.shape[0] * C.HV
    T = tuning.verify(C, heads, processors)
    tiles = tuning.tiles_per_program(C, T, heads, processors)
    is_aligned = aligned(*inputs[:3], out)
    launch_often(
        buffers,
        _verify,
        (heads, -(-C.V // (tiles * T.tile))),
        pool,
        layer,
        view(rows.table),
        rows.kinds,
        views,
        view(out),
        tiles,
        int(after_convolve),
        C,
        is_aligned,
        T,
        overlap=C.overlap,
        num_warps=T.warps,
        **({"maxnreg": T.registers} if T.registers else {}),
    )
