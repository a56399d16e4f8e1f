"""The state's run through a prompt's chunks. Four warps compute, and four more feed them."""

import triton
import triton.language as tl

from hybridstate.kernels.gpu.hopper.checkpoints import NEVER, next_checkpoint, seed_checkpoints
from hybridstate.kernels.gpu.hopper.feed import Feed, Sources, feed_chunks, make_feed
from hybridstate.kernels.gpu.hopper.relay import FETCHING_WARPS, side_by_side
from hybridstate.kernels.gpu.hopper.scan_steps import fold_chunk, run_chunk
from hybridstate.kernels.gpu.hopper.segments import (
    Segment,
    find_prompt,
    find_segment,
    first_chunk,
    summary_at,
)
from hybridstate.kernels.gpu.hopper.tiles import ROWS, first_state, own_tile, store_state
from hybridstate.kernels.gpu.hopper.workspace import CHUNK, Workspace, chunks_left
from hybridstate.kernels.gpu.launch import Marks, Pool, kernel
from hybridstate.kernels.gpu.layouts import column_numbers, line_numbers, products
from hybridstate.kernels.gpu.mixer import InputViews
from hybridstate.kernels.gpu.overlap import await_previous
from hybridstate.kernels.gpu.table import Row
from hybridstate.kernels.gpu.views import View


@triton.jit
def _summarize(
    pool: Pool,
    layer: tl.tensor,
    row: Row,
    segment: Segment,
    feed: Feed,
    sources: Sources,
    C: tl.constexpr,
) -> None:
    work, head, lane = sources.work, sources.head, sources.lane
    if segment.index == 0:
        state = first_state(pool, layer, row, head, lane, C)
        tl.store(summary_at(work, segment.number, head, lane, ROWS, C), state)
    else:
        channel = lane - C.V + line_numbers(ROWS, products(C))
        state = tl.where(channel == column_numbers(C.K, products(C)), 1.0, 0.0)
    for turn in tl.range(chunks_left(first_chunk(row, segment, C)), disable_licm=True):
        state = fold_chunk(state, feed, turn, C)
    tl.store(summary_at(work, segment.number + 1, head, lane, ROWS, C), state)


@kernel
def summarize_segments(
    pool: Pool,
    layer: tl.int32,
    rows: View,
    count: tl.int32,
    inputs: InputViews,
    work: Workspace,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
    CUT: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    await_previous(C)
    number, head, lane = own_tile(C.V + C.K * C.delta_rule, C)
    segment, row = find_segment(rows, count, number, C, CUT)
    if (segment.index < segment.count - 1) & ((segment.index > 0) | (lane < C.V)):
        feed, chunk = make_feed(False, FORM, C), first_chunk(row, segment, C)
        sources = Sources(inputs.q, inputs.k, inputs.v, work, head, lane)
        side_by_side(
            [
                (_summarize, (pool, layer, row, segment, feed, sources, C)),
                (feed_chunks, (feed, sources, chunk, (), C, ALIGNED)),
            ],
            [FETCHING_WARPS],
            [FORM.fetching_registers],
        )


@triton.jit
def _scan(
    pool: Pool,
    marks: Marks,
    layer: tl.tensor,
    row: Row,
    segment: Segment,
    checkpoints: tl.tensor,
    feed: Feed,
    sources: Sources,
    C: tl.constexpr,
) -> None:
    head, lane, chunk = sources.head, sources.lane, first_chunk(row, segment, C)
    start, turns = row.position + chunk.first - row.first, chunks_left(chunk)
    due = next_checkpoint(marks, row, tl.maximum(start - 1, row.position))
    due, end = tl.where(checkpoints != 0, due, NEVER), start + chunk.left
    if segment.count > 1:
        state = tl.load(summary_at(sources.work, segment.number, head, lane, ROWS, C))
    else:
        state = first_state(pool, layer, row, head, lane, C)

    # The inner loop has no registers to spare for positions, so it runs up to the next checkpoint.
    done = turns * 0
    while done < turns:
        pause = tl.where(due < end, due // CHUNK - start // CHUNK, turns)
        for turn in tl.range(done, pause, disable_licm=True):
            state = run_chunk(state, feed, turn, C)
        if due < end:
            position = tl.maximum(due // CHUNK * CHUNK, start)
            due = seed_checkpoints(state, pool, marks, layer, row, head, lane, position, C)
        done = pause

    if end == row.position + row.width:
        if due == end:
            seed_checkpoints(state, pool, marks, layer, row, head, lane, end, C)
        store_state(state, pool, layer, row.slot, head, lane, end, C)


@kernel
def scan_wide_chunks(
    pool: Pool,
    marks: Marks,
    layer: tl.int32,
    rows: View,
    count: tl.int32,
    prompts: tl.int32,
    segments: tl.int32,
    checkpoints: tl.int32,
    inputs: InputViews,
    work: Workspace,
    out: View,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
    CUT: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """The first programs take whole `prompts`, and the rest take the `segments` of cut ones."""
    await_previous(C)
    number, head, lane = own_tile(C.V, C)
    if number < prompts:
        segment, row = find_prompt(rows, count, number, segments > 0, C, CUT)
    else:
        segment, row = find_segment(rows, count, number - prompts, C, CUT)
    if segment.index < segment.count:
        feed, chunk = make_feed(True, FORM, C), first_chunk(row, segment, C)
        sources = Sources(inputs.q, inputs.k, inputs.v, work, head, lane)
        side_by_side(
            [
                (_scan, (pool, marks, layer, row, segment, checkpoints, feed, sources, C)),
                (feed_chunks, (feed, sources, chunk, out, C, ALIGNED)),
            ],
            [FETCHING_WARPS],
            [FORM.fetching_registers],
        )
