"""What the scan keeps in shared memory, and how each chunk gets there.

Most rooms are refilled as soon as they have been read, while the tensor cores work on the next
product. That leaves shared memory for a second program, which fills this one's waits. So a chunk
comes in three batches: its writers, its readers and its triangles.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import Parts
from hybridstate.kernels.gpu.hopper.pipeline import (
    end_batch,
    fetch,
    indexed,
    room,
    rooms,
)
from hybridstate.kernels.gpu.hopper.tiles import (
    fetch_lines,
    prefetch_tokens,
    state_rows,
)
from hybridstate.kernels.gpu.hopper.workspace import (
    CHUNK,
    ERASERS,
    MIX,
    QUERIES,
    SOLUTION,
    TOTAL,
    WRITERS,
    Chunk,
    Workspace,
    decayed_start,
    fetch_triangle,
    following,
    in_lines,
    prefetch_triangle,
    scalars_at,
    totals_at,
)
from hybridstate.kernels.gpu.layouts import (
    by_channel,
    column_numbers,
    in_memory,
    line_numbers,
    products,
)
from hybridstate.kernels.gpu.mixer import InputViews
from hybridstate.kernels.gpu.overlap import prefetch
from hybridstate.kernels.gpu.pieces import line_of
from hybridstate.kernels.gpu.views import View


class Rooms(NamedTuple):
    """The first three are needed all through a chunk, so there are two of each."""

    writers: Any
    scalars: Any
    totals: Any
    erasers: Any
    queries: Any
    v: Any
    mix: Any
    solution: Any
    out: Any


class Sources(NamedTuple):
    inputs: InputViews
    work: Workspace
    head: Any
    lane: Any


@triton.jit
def make_rooms(HAS_OUTPUT: tl.constexpr, C: tl.constexpr) -> Rooms:
    """Those that a mixer never uses take no memory."""
    KEY_PARTS: tl.constexpr = C.parts if C.channel_decay else 1
    return Rooms(
        rooms(CHUNK, C.K, KEY_PARTS, 2),
        room(4, CHUNK, 2, tl.float32),
        room(1, C.K, 2, tl.float32),
        rooms(CHUNK, C.K, KEY_PARTS),
        rooms(CHUNK, C.K, KEY_PARTS * HAS_OUTPUT),
        room(CHUNK, state_rows(C)),
        rooms(CHUNK, CHUNK, C.parts * HAS_OUTPUT),
        rooms(CHUNK, CHUNK, C.fine_parts),
        room(CHUNK, state_rows(C)),
    )


@triton.jit
def _fetch_keys(
    into: Parts,
    given: View,
    WHICH: tl.constexpr,
    sources: Sources,
    chunk: Chunk,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Keys or queries: as they were `given`, or as the solve has decayed them."""
    token, channel = line_numbers(CHUNK, in_lines(C)), column_numbers(C.K, in_lines(C))
    for i in tl.static_range(len(into.terms)):
        if C.channel_decay:
            start = decayed_start(sources.work, sources.head, chunk, WHICH, i, C)
            fetch(into.terms[i], start + (token * C.K + channel), token < chunk.size)
        else:
            fetch_lines(into.terms[i], given, chunk, sources.head // (C.HV // C.H), 0, C, ALIGNED)


@triton.jit
def fetch_writers(
    into: Rooms, sources: Sources, chunk: Chunk, C: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """With the chunk's numbers per token and per channel."""
    inputs, work, head, _ = sources
    turn = chunk.number & 1
    _fetch_keys(indexed(into.writers, turn), inputs.k, WRITERS, sources, chunk, C, ALIGNED)
    LAYOUT: tl.constexpr = in_memory(C, 2, CHUNK, tl.float32)
    token = column_numbers(CHUNK, LAYOUT)
    at = scalars_at(work, head, line_numbers(4, LAYOUT), chunk.first + token)
    fetch(into.scalars.index(turn), at, token < chunk.size)
    if C.channel_decay:
        channel = column_numbers(C.K, by_channel(C, C.K))
        exists = channel < tl.where(chunk.size > 0, C.K, 0)
        fetch(into.totals.index(turn), totals_at(work, head, chunk, channel), exists)
    end_batch()


@triton.jit
def _with_values(chunk: Chunk, lane: tl.tensor, C: tl.constexpr) -> Chunk:
    """The rows that `segments.py` adds below the state get zeros."""
    return Chunk(chunk.number, chunk.first, tl.where(lane < C.V, chunk.size, 0), chunk.left)


@triton.jit
def fetch_readers(
    into: Rooms, sources: Sources, chunk: Chunk, C: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """What reads the state, and the values."""
    inputs, _, head, lane = sources
    if C.channel_decay:
        _fetch_keys(into.erasers, inputs.k, ERASERS, sources, chunk, C, ALIGNED)
    _fetch_keys(into.queries, inputs.q, QUERIES, sources, chunk, C, ALIGNED)
    fetch_lines(into.v, inputs.v, _with_values(chunk, lane, C), head, lane, C, ALIGNED)
    end_batch()


@triton.jit
def fetch_triangles(into: Rooms, sources: Sources, chunk: Chunk, C: tl.constexpr) -> None:
    if C.delta_rule and not C.channel_decay:
        fetch_triangle(sources.work, sources.head, chunk, SOLUTION, into.solution, C)
    fetch_triangle(sources.work, sources.head, chunk, MIX, into.mix, C)
    end_batch()


@triton.jit
def _prefetch_keys(
    held: Parts,
    given: View,
    WHICH: tl.constexpr,
    sources: Sources,
    chunk: Chunk,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    for i in tl.static_range(len(held.terms)):
        if C.channel_decay:
            start = decayed_start(sources.work, sources.head, chunk, WHICH, i, C)
            prefetch(start, chunk.size * C.K, C)
        else:
            prefetch_tokens(given, chunk, sources.head // (C.HV // C.H), 0, C.K, C, ALIGNED)


@triton.jit
def prefetch_chunk(
    held: Rooms, sources: Sources, chunk: Chunk, C: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """A room is refilled too shortly before its use to wait for anything but the L2 cache."""
    inputs, work, head, lane = sources
    _prefetch_keys(held.writers, inputs.k, WRITERS, sources, chunk, C, ALIGNED)
    _prefetch_keys(held.queries, inputs.q, QUERIES, sources, chunk, C, ALIGNED)
    prefetch_tokens(inputs.v, _with_values(chunk, lane, C), head, lane, state_rows(C), C, ALIGNED)
    prefetch_triangle(work, head, chunk, MIX, len(held.mix.terms), C)
    if C.channel_decay:
        _prefetch_keys(held.erasers, inputs.k, ERASERS, sources, chunk, C, ALIGNED)
    elif C.delta_rule:
        prefetch_triangle(work, head, chunk, SOLUTION, C.fine_parts, C)


@triton.jit
def fetch_first(
    into: Rooms, sources: Sources, chunk: Chunk, C: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    fetch_writers(into, sources, chunk, C, ALIGNED)
    fetch_readers(into, sources, chunk, C, ALIGNED)
    fetch_triangles(into, sources, chunk, C)
    prefetch_chunk(into, sources, following(chunk), C, ALIGNED)


@triton.jit
def scalar_line(scalars: tl.tensor, WHICH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    if C.warps:
        return scalars.slice(WHICH, 1).load(products(C))
    else:
        return line_of(scalars.load(), WHICH)


@triton.jit
def total_decay(held: Rooms, turn: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.channel_decay:
        return held.totals.index(turn).load(products(C))
    elif C.warps:
        return held.scalars.index(turn).slice(TOTAL, 1).slice(0, 1, 1).load(products(C))
    else:
        totals = line_of(held.scalars.index(turn).load(), TOTAL)
        return line_of(tl.trans(totals), 0)
