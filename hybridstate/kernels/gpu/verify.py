"""Verify on the ring: one pass over the state for a whole window.

A program takes one head of one row. It finds the window's factors once, while the state travels to
shared memory, and passes the state through them. A full ring is folded at some time before that.
"""

import torch
import triton
import triton.language as tl

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.gpu.arithmetic import transposed
from hybridstate.kernels.gpu.convolution import Operands, are_aligned, convolve, operands_of
from hybridstate.kernels.gpu.factors import kept, load_gates, solve_window
from hybridstate.kernels.gpu.history import (
    Foldable,
    head_ring,
    head_state,
    is_full,
    load_folded,
    load_history_d,
)
from hybridstate.kernels.gpu.launch import Pool, kernel, launch_often, prepared, with_named_layouts
from hybridstate.kernels.gpu.layouts import await_fetches, by_channel, column_numbers, parked
from hybridstate.kernels.gpu.mixer import (
    InputViews,
    in_whole_lines,
    input_views,
    load_window,
    prefetch_inputs,
)
from hybridstate.kernels.gpu.overlap import await_previous, prefetch
from hybridstate.kernels.gpu.own_channels import (
    convolve_channels,
    load_inputs,
    prefetch_channels,
    recall_inputs,
)
from hybridstate.kernels.gpu.pieces import stacked
from hybridstate.kernels.gpu.results import pass_over_state
from hybridstate.kernels.gpu.ring import (
    Share,
    extend_ring,
    fetch_history_d,
    fetch_state,
    fold_ring,
    prefetch_history,
    prefetch_history_d,
    weigh_history,
)
from hybridstate.kernels.gpu.serial import verify_serially
from hybridstate.kernels.gpu.snapshots import verify_with_snapshots
from hybridstate.kernels.gpu.table import load_row, zero_padding
from hybridstate.kernels.gpu.verify_forms import CONVOLVED_WIDTH, Load, choose_form, window_fits
from hybridstate.kernels.gpu.views import NOTHING, View, aligned, view
from hybridstate.kernels.hardware import capturing
from hybridstate.kernels.rows import LayerInputs, Rows
from hybridstate.mixers import MixerWeights


@triton.jit
def _prefetch_later_state(
    states: View, layer: tl.tensor, rows: View, C: tl.constexpr, T: tl.constexpr
) -> None:
    """Keep the memory busy while programs compute, with the state that a later one will read."""
    later, first_lane = tl.program_id(0) + T.ahead, tl.program_id(1) * T.rows
    if T.ahead and later < tl.num_programs(0):
        row = load_row(rows, later // C.HV)
        if row.kind & (table.VERIFY | table.EXTEND) != 0:
            state = head_state(states, layer, row.slot, later % C.HV, C) + first_lane * C.K
            prefetch(state, tl.minimum(T.rows, C.V - first_lane) * C.K, C)


@kernel
def _verify(
    pool: Pool,
    layer: tl.int32,
    rows: View,
    kinds: tl.int32,
    conv: Operands,
    inputs: InputViews,
    out: View,
    is_settled: tl.int32,
    C: tl.constexpr,
    CONVOLVES: tl.constexpr,
    ALIGNED: tl.constexpr,
    T: tl.constexpr,
) -> None:
    if is_settled == 0:
        await_previous(C)
    row = load_row(rows, tl.program_id(0) // C.HV)
    head, first_lane = tl.program_id(0) % C.HV, tl.program_id(1) * T.rows
    if row.kind & kinds & (table.VERIFY | table.EXTEND) != 0:
        # What the cache itself holds.
        state = head_state(pool.ssm, layer, row.slot, head, C)
        ring = head_ring(pool, layer, row.ring, head, C)
        share, folded = Share(layer, head, first_lane, state, ring), load_folded(ring, first_lane)
        if CONVOLVES:
            prefetch_channels(pool.conv_ring, layer, row, conv.x, head, C)
        else:
            prefetch_inputs(inputs, row, head, C, ALIGNED)
        tiles, length = fetch_state(state, first_lane, C, T), row.position - folded
        must_fold = is_full(length, row.width, C)
        if must_fold:
            if T.folds_late:
                prefetch_history(ring, folded, length, C)
            else:
                tiles, folded = fold_ring(tiles, share, folded, row.position, C), row.position
            length = 0
        if CONVOLVES:
            own = recall_inputs(pool.conv_ring, layer, row, head, first_lane, T.rows, C)
        if T.parks_d:
            d = fetch_history_d(ring, folded, length, first_lane, C, T)
        else:
            prefetch_history_d(ring, folded, length, C)
        history = weigh_history(ring, folded, length, C.BR, C)
        history = Foldable(kept(transposed(history.keys), C), history.to_end, history.total)

        # The step's inputs.
        await_previous(C)
        if CONVOLVES:
            own, gates = load_inputs(own, row, conv, C), load_gates(row, inputs, head, C, ALIGNED)
            _prefetch_later_state(pool.ssm, layer, rows, C, T)
            tl.debug_barrier()  # so that no load is put off behind arithmetic that waits
            owns_keys = (first_lane == 0) & (head % (C.HV // C.H) == 0)
            keys, queries, values = convolve_channels(
                own, pool.conv_ring, layer, row, conv.out, owns_keys, C
            )
        else:
            keys, queries, values = load_window(inputs, row, head, first_lane, T.rows, C, ALIGNED)
            gates = load_gates(row, inputs, head, C, ALIGNED)
            _prefetch_later_state(pool.ssm, layer, rows, C, T)
        if first_lane == 0:
            extend_ring(row, ring, keys, gates.g, head, C)
        if not T.parks_d:
            d = load_history_d(ring, folded, length, first_lane, T.rows, C.BR, C)
        window = solve_window(keys, queries, gates, row, history, CONVOLVES, C)

        # The results. A product has at least 8 columns, so fewer values go in twice.
        values = parked(tl.trans(values if C.BT >= 8 else stacked((values, values))), 0)
        if T.folds_late and must_fold:
            tiles = fold_ring(tiles, share, folded, row.position, C)
        await_fetches(C)
        pass_over_state(tiles, d, values, window, row, share, out, C, ALIGNED)
    else:
        await_previous(C)
    if first_lane == 0:
        every = column_numbers(C.BV, by_channel(C, C.BV))
        zero_padding(row, out, head, every, every < C.V, C.dtype)


_verify_on_nvidia = with_named_layouts(_verify)


def _launch(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    conv: Operands | None,
    inputs: InputViews,
    out: torch.Tensor,
    is_aligned: bool,
    is_settled: bool,
) -> None:
    """`is_settled` says that the kernel before this one leaves the layer's state and ring alone."""
    C, pool, _, _, processors = prepared(buffers)
    heads = rows.table.shape[0] * C.HV
    # Odd strides are rare, and get one form for all steps.
    step = (rows.widest, Load.of(heads, processors)) if is_aligned else (C.width, Load.FULL)
    C, T = choose_form(C, *step, processors)
    # A graph fixes its kernels' order, and another layer's verify has waited for all before it.
    stream = torch.cuda.current_stream(buffers.device) if capturing(buffers.device) else None
    if stream and (last := buffers.notes.captured_verify):
        is_settled = last[0] == stream and last[1] != layer
    launch_often(
        buffers,
        _verify_on_nvidia if C.warps else _verify,
        (heads, -(-C.V // T.rows)),
        pool,
        layer,
        view(rows.table),
        rows.kinds,
        conv or Operands(NOTHING, NOTHING, NOTHING, NOTHING),
        inputs,
        view(out),
        int(is_settled),
        C,
        conv is not None,
        is_aligned,
        T,
        overlap=C.overlap,
        num_warps=T.warps,
        **({"maxnreg": T.registers} if T.registers else {}),
    )
    buffers.notes.captured_verify = (stream, layer) if stream else None


def verify(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    inputs: LayerInputs,
    out: torch.Tensor,
    x: torch.Tensor | None,
) -> None:
    C, views = prepared(buffers).shape, input_views(inputs, weights)
    has_own_kernel = C.snapshots or not window_fits(C)
    is_aligned = aligned(*in_whole_lines(inputs, out, C))
    if x is not None:
        mixed = buffers["convolved"]
        are_short_chains = not rows.trees and min(rows.widest, C.width) <= CONVOLVED_WIDTH
        if are_short_chains and not has_own_kernel and is_aligned and are_aligned(weights, x, out):
            conv = operands_of(weights, x, mixed if buffers.notes.shows_convolved else None)
            return _launch(buffers, layer, rows, conv, views, out, True, False)
        convolve(buffers, layer, rows.only(table.WINDOWS), weights, x, mixed[: len(x)])
    if C.snapshots:
        return verify_with_snapshots(buffers, layer, rows, views, out)
    if has_own_kernel:
        return verify_serially(buffers, layer, rows, views, out)
    _launch(buffers, layer, rows, None, views, out, is_aligned, x is not None)
