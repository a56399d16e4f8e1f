"""What the scan keeps in shared memory, and the warps that fill and empty it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import Parts
from hybridstate.kernels.gpu.hopper.pipeline import (
    fetch,
    indexed,
    room,
    rooms,
)
from hybridstate.kernels.gpu.hopper.relay import Relay, await_empty, hand_over, make_relay
from hybridstate.kernels.gpu.hopper.tiles import (
    ROWS,
    fetch_lines,
    lines_at,
    prefetch_tokens,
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
    chunks_left,
    decayed_start,
    fetch_triangle,
    following,
    in_lines,
    leaving,
    prefetch_run,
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
from hybridstate.kernels.gpu.pieces import line_of
from hybridstate.kernels.gpu.views import View


class Readers(NamedTuple):
    """The rooms that are read at the start of a chunk."""

    erasers: Any
    queries: Any
    v: Any


class Writers(NamedTuple):
    """The rooms that are needed until its end. They go back with the chunk's output in `out`."""

    keys: Any
    mix: Any
    solution: Any
    scalars: Any
    totals: Any
    out: Any


class Feed(NamedTuple):
    """Sets of each kind of room, and their relays."""

    readers: Readers
    for_readers: Relay
    writers: Writers
    for_writers: Relay


class Sources(NamedTuple):
    q: View
    k: View
    v: View
    work: Workspace
    head: Any
    lane: Any


@triton.jit
def make_feed(HAS_OUTPUT: tl.constexpr, FORM: tl.constexpr, C: tl.constexpr) -> Feed:
    """The rooms that a mixer never uses take no memory."""
    KEY_PARTS: tl.constexpr = C.parts if C.channel_decay else 1
    SOLUTION_PARTS: tl.constexpr = C.fine_parts if C.delta_rule and not C.channel_decay else 0
    SETS: tl.constexpr = FORM.reader_sets
    readers = Readers(
        rooms(CHUNK, C.K, KEY_PARTS * C.channel_decay, SETS),
        rooms(CHUNK, C.K, KEY_PARTS * HAS_OUTPUT, SETS),
        room(CHUNK, ROWS, SETS),
    )
    writers = Writers(
        rooms(CHUNK, C.K, KEY_PARTS, FORM.writer_sets),
        rooms(CHUNK, CHUNK, C.parts * HAS_OUTPUT, FORM.writer_sets),
        rooms(CHUNK, CHUNK, SOLUTION_PARTS, FORM.writer_sets),
        room(4, CHUNK, FORM.writer_sets, tl.float32),
        room(1, C.K, FORM.writer_sets, tl.float32),
        room(CHUNK, ROWS, FORM.writer_sets),
    )
    return Feed(readers, make_relay(SETS), writers, make_relay(FORM.writer_sets))


@triton.jit
def readers_in(feed: Feed, index: tl.tensor) -> Readers:
    erasers, queries, v = feed.readers
    return Readers(indexed(erasers, index), indexed(queries, index), v.index(index))


@triton.jit
def writers_in(feed: Feed, index: tl.tensor) -> Writers:
    keys, mix, solution, scalars, totals, out = feed.writers
    return Writers(
        indexed(keys, index),
        indexed(mix, index),
        indexed(solution, index),
        scalars.index(index),
        totals.index(index),
        out.index(index),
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
def _fetch_writers(
    into: Writers, sources: Sources, chunk: Chunk, C: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    work, head = sources.work, sources.head
    _fetch_keys(into.keys, sources.k, WRITERS, sources, chunk, C, ALIGNED)
    fetch_triangle(work, head, chunk, SOLUTION, into.solution, C)
    fetch_triangle(work, head, chunk, MIX, into.mix, C)
    LAYOUT: tl.constexpr = in_memory(C, 2, CHUNK, tl.float32)
    token = column_numbers(CHUNK, LAYOUT)
    at = scalars_at(work, head, line_numbers(4, LAYOUT), chunk.first + token)
    fetch(into.scalars, at, token < chunk.size)
    if C.channel_decay:
        channel = column_numbers(C.K, by_channel(C, C.K))
        fetch(into.totals, totals_at(work, head, chunk, channel), channel < C.K)


@triton.jit
def _with_values(chunk: Chunk, lane: tl.tensor, C: tl.constexpr) -> Chunk:
    """The rows that `segments.py` adds below the state get zeros."""
    return Chunk(chunk.number, chunk.first, tl.where(lane < C.V, chunk.size, 0), chunk.left)


@triton.jit
def _fetch_readers(
    into: Readers, sources: Sources, chunk: Chunk, C: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    head, lane = sources.head, sources.lane
    _fetch_keys(into.erasers, sources.k, ERASERS, sources, chunk, C, ALIGNED)
    _fetch_keys(into.queries, sources.q, QUERIES, sources, chunk, C, ALIGNED)
    fetch_lines(into.v, sources.v, _with_values(chunk, lane, C), head, lane, C, ALIGNED)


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
            prefetch_run(start, chunk.size * C.K, C)
        else:
            prefetch_tokens(given, chunk, sources.head // (C.HV // C.H), 0, C.K, C, ALIGNED)


@triton.jit
def _prefetch_chunk(
    feed: Feed, sources: Sources, chunk: Chunk, C: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """A lone set comes back too shortly before its use to wait for anything but the L2 cache."""
    readers, writers, head, lane = feed.readers, feed.writers, sources.head, sources.lane
    _prefetch_keys(writers.keys, sources.k, WRITERS, sources, chunk, C, ALIGNED)
    _prefetch_keys(readers.erasers, sources.k, ERASERS, sources, chunk, C, ALIGNED)
    _prefetch_keys(readers.queries, sources.q, QUERIES, sources, chunk, C, ALIGNED)
    values = _with_values(chunk, lane, C)
    prefetch_tokens(sources.v, values, head, lane, ROWS, C, ALIGNED)
    prefetch_triangle(sources.work, head, chunk, MIX, len(writers.mix.terms), C)
    prefetch_triangle(sources.work, head, chunk, SOLUTION, len(writers.solution.terms), C)


@triton.jit
def _store_output(
    held: Writers, out: View, sources: Sources, chunk: Chunk, C: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    at, exists = lines_at(out, chunk, sources.head, sources.lane, ROWS, C, ALIGNED)
    tl.store(at, leaving(held.out, C), exists)


@triton.jit
def feed_chunks(
    feed: Feed, sources: Sources, chunk: Chunk, out: View, C: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """All that the fetching warps do. Where there is no output, `out` is empty."""
    SETS: tl.constexpr = feed.writers.out.shape[0]
    turns, finished = chunks_left(chunk), chunk
    # To keep the addresses from one chunk to the next would take more registers than they have.
    for turn in tl.range(turns + SETS * (len(out) > 0), disable_licm=True):
        late = await_empty(feed.for_writers, turn)
        if len(out) > 0 and turn >= SETS:
            _store_output(writers_in(feed, late), out, sources, finished, C, ALIGNED)
            finished = following(finished)
        if turn < turns:
            _fetch_writers(writers_in(feed, late), sources, chunk, C, ALIGNED)
            hand_over(feed.for_writers, late)
            early = await_empty(feed.for_readers, turn)
            _fetch_readers(readers_in(feed, early), sources, chunk, C, ALIGNED)
            hand_over(feed.for_readers, early)
            chunk = following(chunk)
            if feed.readers.v.shape[0] == 1:
                _prefetch_chunk(feed, sources, chunk, C, ALIGNED)


@triton.jit
def scalar_line(scalars: tl.tensor, WHICH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    if C.warps:
        return scalars.slice(WHICH, 1).load(products(C))
    else:
        return line_of(scalars.load(), WHICH)


@triton.jit
def total_decay(writers: Writers, C: tl.constexpr) -> tl.tensor:
    if C.channel_decay:
        return writers.totals.load(products(C))
    elif C.warps:
        return writers.scalars.slice(TOTAL, 1).slice(0, 1, 1).load(products(C))
    else:
        return line_of(tl.trans(line_of(writers.scalars.load(), TOTAL)), 0)
