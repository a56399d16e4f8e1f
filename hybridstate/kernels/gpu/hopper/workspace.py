"""What the solve of each chunk leaves for the scan, and where.

With `r = v + from_keys·(S erasersᵀ)`, a chunk's output is `from_queries·(S queriesᵀ) + r mixᵀ`, and
the state after it is `S·total + (to_end·(r solutionᵀ)) writers`.

With a decay per token, erasers and writers are the keys as they came. With one per channel, the
solve stores the queries and both of these with their decays, and the writers take in the solution.
Mamba2 has neither erasers nor a solution.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridstate import memory
from hybridstate.kernels import rows as table
from hybridstate.kernels.gpu.arithmetic import Parts, narrow, widen
from hybridstate.kernels.gpu.hopper.pipeline import fetch
from hybridstate.kernels.gpu.layouts import by_channel, column_numbers, in_memory, line_numbers
from hybridstate.kernels.gpu.overlap import prefetch_addresses
from hybridstate.kernels.gpu.table import Row, load_row, row_fields
from hybridstate.kernels.gpu.views import View, block

CHUNK = tl.constexpr(memory.WIDE_CHUNK)
#: A triangle is solved and stored in square blocks of this size.
BLOCK = tl.constexpr(16)
TRIANGLE_WIDTH = tl.constexpr(memory.TRIANGLE_WIDTH)

MIX, SOLUTION = tl.constexpr(0), tl.constexpr(1)
ERASERS, QUERIES, WRITERS = map(tl.constexpr, range(3))
FROM_KEYS, FROM_QUERIES, TO_END, TOTAL = map(tl.constexpr, range(memory.PROMPT_SCALARS))


class Workspace(NamedTuple):
    matrices: View
    scalars: View
    keys: View  # these two are only for a decay per channel
    totals: View
    segments: View


class Chunk(NamedTuple):
    """`first` is its place in the packed tokens. `left` counts its tokens and those to follow."""

    number: Any
    first: Any
    size: Any
    left: Any


@triton.constexpr_function
def in_lines(C: Any) -> Any:
    """Of a chunk's tokens in memory. Whatever their width, a thread has the same four."""
    return in_memory(C, CHUNK.value, 64, tl.bfloat16)


@triton.jit
def _first_number(
    fields: tl.tensor, exists: tl.tensor, span: tl.tensor, SPARE: tl.constexpr
) -> tl.tensor:
    number = tl.load(fields + table.CHUNKS_BEFORE, exists, 0) // span
    return number + SPARE * tl.load(fields + table.PROMPTS_BEFORE, exists, 0)


@triton.jit
def last_row(
    rows: View,
    count: tl.tensor,
    number: tl.tensor,
    span: tl.tensor,
    SPARE: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The last row whose numbers start at or before this one, and how far before.

    A step has a number for every `span` of the narrow chunks that its table counts, and `SPARE`
    more for each prompt. Some go unused.
    """
    found = -1
    for base in range(0, count, 128):
        index = base + column_numbers(128, by_channel(C, 128))
        first = _first_number(row_fields(rows, index), index < count, span, SPARE)
        found += tl.sum(tl.sum(((first <= number) & (index < count)).to(tl.int32), 1), 0)
    row = load_row(rows, found)
    return row, number - _first_number(row.fields, True, span, SPARE)


@triton.jit
def count_chunks(row: Row) -> tl.tensor:
    return (row.position % CHUNK + row.width + CHUNK - 1) // CHUNK


@triton.jit
def run_of_chunks(row: Row, index: tl.tensor, end_index: tl.tensor, C: tl.constexpr) -> Chunk:
    """The first of these chunks of a prompt. They end at multiples of `CHUNK` in its request."""
    skew = row.position & CHUNK - 1  # never negative, whatever a row of padding holds
    start, end = (
        tl.maximum(index * CHUNK - skew, 0),
        tl.minimum(end_index * CHUNK - skew, row.width),
    )
    number = _first_number(row.fields, True, CHUNK // C.chunk, 2) + index
    size = tl.minimum((index + 1) * CHUNK - skew, end) - start
    return Chunk(number, row.first + start, size, end - start)


@triton.jit
def find_chunk(rows: View, count: tl.tensor, number: tl.tensor, C: tl.constexpr) -> Chunk:
    """Its size is not positive if the number is unused."""
    row, index = last_row(rows, count, number, CHUNK // C.chunk, 2, C)
    return run_of_chunks(row, index, tl.where(row.kind == table.PROMPT, count_chunks(row), 0), C)


@triton.jit
def chunks_left(chunk: Chunk) -> tl.tensor:
    return 1 + (chunk.left - chunk.size + CHUNK - 1) // CHUNK


@triton.jit
def following(chunk: Chunk) -> Chunk:
    left = chunk.left - chunk.size
    return Chunk(chunk.number + 1, chunk.first + chunk.size, tl.minimum(left, CHUNK), left)


@triton.jit
def _triangle_start(
    work: Workspace,
    head: tl.tensor,
    chunk: Chunk,
    WHICH: tl.constexpr,
    PART: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    lines = block(work.matrices, head, WHICH * C.parts + PART, tl.bfloat16, True)
    return lines + chunk.first.to(tl.int64) * TRIANGLE_WIDTH


@triton.jit
def _triangle(chunk: Chunk, C: tl.constexpr) -> tl.tuple:
    """Offsets `[target, source]` that leave out the blocks above the diagonal, and a mask.

    Short lines come first, so a chunk that is cut short stays within its own tokens' share.
    """
    LAYOUT: tl.constexpr = in_lines(C)
    target, source = line_numbers(CHUNK, LAYOUT), column_numbers(CHUNK, LAYOUT)
    above = target // BLOCK
    width = (above + 1) * BLOCK
    offset = (above * (BLOCK // 2) + target % BLOCK) * (above + 1) * BLOCK + source
    return offset, (source < width) & (target < chunk.size)


@triton.jit
def store_triangle(
    work: Workspace,
    head: tl.tensor,
    chunk: Chunk,
    WHICH: tl.constexpr,
    parts: Parts,
    C: tl.constexpr,
) -> None:
    """From rooms."""
    offset, kept = _triangle(chunk, C)
    for i in tl.static_range(len(parts.terms)):
        at = _triangle_start(work, head, chunk, WHICH, i, C) + offset
        tl.store(at, leaving(parts.terms[i], C), kept)


@triton.jit
def fetch_triangle(
    work: Workspace,
    head: tl.tensor,
    chunk: Chunk,
    WHICH: tl.constexpr,
    into: Parts,
    C: tl.constexpr,
) -> None:
    offset, kept = _triangle(chunk, C)
    for i in tl.static_range(len(into.terms)):
        fetch(into.terms[i], _triangle_start(work, head, chunk, WHICH, i, C) + offset, kept)


@triton.jit
def prefetch_run(start: tl.tensor, count: tl.tensor, C: tl.constexpr) -> None:
    """`prefetch` for the fetching warps, which lack thread 0. Each thread asks for 128 bytes."""
    if C.warps:
        offset = column_numbers(128, by_channel(C, 128)) * 64
        prefetch_addresses(start + offset, offset < count)


@triton.jit
def prefetch_triangle(
    work: Workspace,
    head: tl.tensor,
    chunk: Chunk,
    WHICH: tl.constexpr,
    PARTS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    size = chunk.size * TRIANGLE_WIDTH
    for i in tl.static_range(PARTS):
        prefetch_run(_triangle_start(work, head, chunk, WHICH, i, C), size, C)


@triton.jit
def leaving(part: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """What a room holds, as it is best stored to memory."""
    x = part.load(in_lines(C))
    return x if x.dtype == tl.bfloat16 else narrow(widen(x), tl.bfloat16)


@triton.jit
def decayed_start(
    work: Workspace,
    head: tl.tensor,
    chunk: Chunk,
    WHICH: tl.constexpr,
    PART: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Of one part of a chunk's erasers, queries or writers, with a line for each token."""
    lines = block(work.keys, head, WHICH * C.parts + PART, tl.bfloat16, True)
    return lines + chunk.first.to(tl.int64) * C.K


@triton.jit
def scalars_at(work: Workspace, head: tl.tensor, which: tl.tensor, token: tl.tensor) -> tl.tensor:
    return block(work.scalars, head, which, tl.float32, False) + token


@triton.jit
def totals_at(work: Workspace, head: tl.tensor, chunk: Chunk, channel: tl.tensor) -> tl.tensor:
    return block(work.totals, head, chunk.number, tl.float32, True) + channel
