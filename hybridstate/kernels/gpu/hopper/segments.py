"""A long prompt with few heads, cut into segments that run side by side.

The state after a segment is `S·passage + own`, for any state `S` before it. A first run finds each
segment's `own` by starting from zero, and its `passage` from the rows of an identity matrix, placed
below the state. These summaries are linked into each segment's first state, and the scan starts
from there. The cuts follow from the config and the prompt's length alone, and so do its bits. Two
segments need no passage and change no bit, so only that cut may also depend on the other rows.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridstate.kernels import rows as table
from hybridstate.kernels.gpu.arithmetic import split
from hybridstate.kernels.gpu.hopper.pipeline import in_rooms, product
from hybridstate.kernels.gpu.hopper.tiles import ROWS, own_tile
from hybridstate.kernels.gpu.hopper.workspace import (
    CHUNK,
    TOTAL,
    Chunk,
    Workspace,
    count_chunks,
    last_row,
    run_of_chunks,
    scalars_at,
)
from hybridstate.kernels.gpu.launch import kernel
from hybridstate.kernels.gpu.layouts import by_channel, column_numbers, full, line_numbers, products
from hybridstate.kernels.gpu.overlap import await_previous
from hybridstate.kernels.gpu.table import Row
from hybridstate.kernels.gpu.views import View, block


class Segment(NamedTuple):
    """Its number in the step, and which of how many it is in its prompt, if `index < count`."""

    number: Any
    index: Any
    count: Any


@triton.jit
def _count_segments(row: Row, CUT: tl.constexpr) -> tl.tensor:
    """Zero for a row that is not cut."""
    count = tl.minimum(row.width // CUT.tokens, CUT.most)
    return tl.where((row.kind == table.PROMPT) & (count >= CUT.fewest), count, 0)


@triton.jit
def find_segment(
    rows: View, count: tl.tensor, number: tl.tensor, C: tl.constexpr, CUT: tl.constexpr
) -> tl.tuple:
    """A segment and its row."""
    row, index = last_row(rows, count, number, CUT.tokens // C.chunk, 0, C)
    return Segment(number, index, _count_segments(row, CUT)), row


@triton.jit
def find_prompt(
    rows: View,
    count: tl.tensor,
    number: tl.tensor,
    step_has_cuts: tl.tensor,
    C: tl.constexpr,
    CUT: tl.constexpr,
) -> tl.tuple:
    """A prompt as its one segment, unless it is cut, and its row."""
    row, index = last_row(rows, count, number, 2**30, 1, C)
    is_whole = (row.kind == table.PROMPT) & (_count_segments(row, CUT) * step_has_cuts == 0)
    return Segment(number, index, is_whole.to(tl.int32)), row


@triton.jit
def first_chunk(row: Row, segment: Segment, C: tl.constexpr) -> Chunk:
    """With the tokens that are left in the segment."""
    chunks, index = count_chunks(row), segment.index
    return run_of_chunks(
        row, chunks * index // segment.count, chunks * (index + 1) // segment.count, C
    )


@triton.jit
def summary_at(
    work: Workspace,
    number: tl.tensor,
    head: tl.tensor,
    lane: tl.tensor,
    LINES: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Pointers to the summary of the segment before this one, and later to this one's state."""
    start = block(work.segments, number, head, tl.float32, True) + lane * C.K
    return start + (line_numbers(LINES, products(C)) * C.K + column_numbers(C.K, products(C)))


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def _decay_across(work: Workspace, head: tl.tensor, chunk: Chunk, C: tl.constexpr) -> tl.tensor:
    """Where nothing is erased, a passage is only the product of its chunks' decays."""
    decays = full((1, 128), 1, tl.float32, by_channel(C, 128))
    for done in range(0, chunk.left, 128 * CHUNK):
        token = done + column_numbers(128, by_channel(C, 128)) * CHUNK
        decays *= tl.load(
            scalars_at(work, head, TOTAL, chunk.first + token), token < chunk.left, 1.0
        )
    return tl.sum(tl.reduce(decays, 1, _times), 0)


@kernel
def link_segments(
    rows: View, count: tl.int32, work: Workspace, C: tl.constexpr, CUT: tl.constexpr
) -> None:
    """A prompt's first segment was run from its real state, so the second one's is known."""
    await_previous(C)
    number, head, lane = own_tile(C.V, C)
    first, row = find_segment(rows, count, number, C, CUT)
    if (first.index == 0) & (first.count > 0):
        state = tl.load(summary_at(work, first.number + 1, head, lane, ROWS, C))
        for index in range(1, first.count - 1):
            at = summary_at(work, first.number + index + 1, head, lane, ROWS, C)
            own = tl.load(at)
            if C.delta_rule:
                passage = tl.load(summary_at(work, first.number + index + 1, head, C.V, C.K, C))
                state = own + product(split(state, 2), in_rooms(split(passage, 2)), C)
            else:
                chunk = first_chunk(row, Segment(first.number, index, first.count), C)
                state = tl.fma(state, _decay_across(work, head, chunk, C), own)
            tl.store(at, state)
