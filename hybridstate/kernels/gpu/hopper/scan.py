"""The state's run through a prompt's chunks. A program keeps 64 rows of it in registers.

Most rooms are refilled as soon as they have been read, while the tensor cores work on the next
product. That leaves shared memory for a second program, which fills this one's waits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridstate.kernels import rows as table
from hybridstate.kernels.gpu.arithmetic import Parts, dot, narrow, parked_parts, split, widen
from hybridstate.kernels.gpu.history import (
    head_ring,
    head_state,
    load_folded,
    load_history_d,
    store_folded,
)
from hybridstate.kernels.gpu.hopper.checkpoints import next_checkpoint, seed_checkpoints
from hybridstate.kernels.gpu.hopper.pipeline import (
    await_batches,
    end_batch,
    fetch,
    finish,
    indexed,
    room,
    rooms,
    start_product,
    turned_rooms,
)
from hybridstate.kernels.gpu.hopper.tiles import (
    ROWS,
    fetch_lines,
    lines_at,
    load_state,
    prefetch_tokens,
    store_state,
)
from hybridstate.kernels.gpu.hopper.workspace import (
    CHUNK,
    ERASERS,
    FROM_KEYS,
    FROM_QUERIES,
    MIX,
    QUERIES,
    SOLUTION,
    TO_END,
    TOTAL,
    WRITERS,
    Chunk,
    Workspace,
    chunks_before,
    decayed_start,
    fetch_triangle,
    following,
    in_lines,
    leaving,
    prefetch_triangle,
    scalars_at,
    totals_at,
)
from hybridstate.kernels.gpu.launch import Marks, Pool, kernel
from hybridstate.kernels.gpu.layouts import (
    arranged,
    by_channel,
    column_numbers,
    in_memory,
    line_numbers,
    operand,
    products,
)
from hybridstate.kernels.gpu.mixer import InputViews
from hybridstate.kernels.gpu.overlap import prefetch
from hybridstate.kernels.gpu.pieces import line_of
from hybridstate.kernels.gpu.ring import weigh_history
from hybridstate.kernels.gpu.table import Row, load_row, row_fields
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
def _make_rooms(C: tl.constexpr) -> Rooms:
    KEY_PARTS: tl.constexpr = C.parts if C.channel_decay else 1
    return Rooms(
        rooms(CHUNK, C.K, KEY_PARTS, 2),
        room(4, CHUNK, 2, tl.float32),
        room(1, C.K, 2, tl.float32),
        rooms(CHUNK, C.K, KEY_PARTS),
        rooms(CHUNK, C.K, KEY_PARTS),
        room(CHUNK, ROWS),
        rooms(CHUNK, CHUNK, C.parts),
        rooms(CHUNK, CHUNK, C.fine_parts),
        room(CHUNK, ROWS),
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
    if C.channel_decay:
        LAYOUT: tl.constexpr = in_lines(C)
        token = line_numbers(CHUNK, LAYOUT)
        for i in tl.static_range(tl.constexpr(C.parts)):
            start = decayed_start(sources.work, sources.head, chunk, WHICH, i, C)
            at = start + (token * C.K + column_numbers(C.K, LAYOUT))
            fetch(into.terms[i], at, token < chunk.left)
    else:
        fetch_lines(into.terms[0], given, chunk, sources.head // (C.HV // C.H), 0, C, ALIGNED)


@triton.jit
def _fetch_writers(
    into: Rooms, sources: Sources, chunk: Chunk, C: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """With the chunk's numbers per token and per channel."""
    inputs, work, head, _ = sources
    turn = chunk.number & 1
    _fetch_keys(indexed(into.writers, turn), inputs.k, WRITERS, sources, chunk, C, ALIGNED)
    LAYOUT: tl.constexpr = in_memory(C, 2, CHUNK, tl.float32)
    token = column_numbers(CHUNK, LAYOUT)
    at = scalars_at(work, head, line_numbers(4, LAYOUT), chunk.first + token)
    fetch(into.scalars.index(turn), at, token < chunk.left)
    if C.channel_decay:
        channel = column_numbers(C.K, by_channel(C, C.K))
        fetch(
            into.totals.index(turn),
            totals_at(work, head, chunk, channel),
            channel < chunk.left * C.K,
        )
    end_batch()


@triton.jit
def _fetch_readers(
    into: Rooms, sources: Sources, chunk: Chunk, C: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """What reads the state, and the values."""
    inputs, _, head, lane = sources
    if C.channel_decay:
        _fetch_keys(into.erasers, inputs.k, ERASERS, sources, chunk, C, ALIGNED)
    _fetch_keys(into.queries, inputs.q, QUERIES, sources, chunk, C, ALIGNED)
    fetch_lines(into.v, inputs.v, chunk, head, lane, C, ALIGNED)
    end_batch()


@triton.jit
def _fetch_triangles(into: Rooms, sources: Sources, chunk: Chunk, C: tl.constexpr) -> None:
    if C.delta_rule and not C.channel_decay:
        fetch_triangle(sources.work, sources.head, chunk, SOLUTION, into.solution, C)
    fetch_triangle(sources.work, sources.head, chunk, MIX, into.mix, C)
    end_batch()


@triton.jit
def _prefetch_chunk(sources: Sources, chunk: Chunk, C: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    """A room is refilled too shortly before its use to wait for anything but the L2 cache."""
    inputs, work, head, lane = sources
    prefetch_tokens(inputs.v, chunk, head, lane, ROWS, C, ALIGNED)
    prefetch_triangle(work, head, chunk, MIX, C.parts, C)
    if C.channel_decay:
        for i in tl.static_range(tl.constexpr(3 * C.parts)):
            start = decayed_start(work, head, chunk, 0, i, C)
            prefetch(start, tl.minimum(chunk.left, CHUNK) * C.K, C)
    else:
        prefetch_tokens(inputs.q, chunk, head // (C.HV // C.H), 0, C.K, C, ALIGNED)
        prefetch_tokens(inputs.k, chunk, head // (C.HV // C.H), 0, C.K, C, ALIGNED)
        if C.delta_rule:
            prefetch_triangle(work, head, chunk, SOLUTION, C.fine_parts, C)


@triton.jit
def _scalar_line(scalars: tl.tensor, WHICH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    if C.warps:
        return scalars.slice(WHICH, 1).load(products(C))
    else:
        return line_of(scalars.load(), WHICH)


@triton.jit
def _total_decay(held: Rooms, turn: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.channel_decay:
        return held.totals.index(turn).load(products(C))
    elif C.warps:
        return held.scalars.index(turn).slice(TOTAL, 1).slice(0, 1, 1).load(products(C))
    else:
        totals = line_of(held.scalars.index(turn).load(), TOTAL)
        return line_of(tl.trans(totals), 0)


@triton.jit
def _run_chunk(
    state: tl.tensor,
    held: Rooms,
    sources: Sources,
    out: View,
    chunk: Chunk,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The state after a chunk, whose rooms are being filled. The next one's are when it returns."""
    HAS_SOLUTION: tl.constexpr = C.delta_rule and not C.channel_decay
    turn, upcoming = chunk.number & 1, following(chunk)
    writers, scalars = indexed(held.writers, turn), held.scalars.index(turn)

    # Read the state.
    before = split(state, C.parts)
    await_batches(1)
    if C.delta_rule:
        erasing = start_product(before, turned_rooms(held.erasers if C.channel_decay else writers))
    reading = start_product(before, turned_rooms(held.queries))
    _fetch_writers(held, sources, upcoming, C, ALIGNED)
    _prefetch_chunk(sources, following(upcoming), C, ALIGNED)
    values = held.v.permute((1, 0)).load(products(C))
    if C.delta_rule:
        from_keys = _scalar_line(scalars, FROM_KEYS, C)
        news = split(tl.fma(finish(erasing, C, reading), from_keys, widen(values)), C.parts)
    else:
        news = split(values, 1)
    result = finish(reading, C) * _scalar_line(scalars, FROM_QUERIES, C)

    # Let the chunk's tokens bear on each other.
    await_batches(1)
    if HAS_SOLUTION:
        solving = start_product(news, turned_rooms(held.solution))
    mixing = start_product(news, turned_rooms(held.mix), result)
    _fetch_readers(held, sources, upcoming, C, ALIGNED)
    if HAS_SOLUTION:
        to_end = _scalar_line(scalars, TO_END, C)
        news = split(finish(solving, C, mixing) * to_end, C.fine_parts)
    elif not C.delta_rule:
        news = split(widen(values) * _scalar_line(scalars, TO_END, C), C.parts)
    result = narrow(finish(mixing, C), tl.bfloat16)

    # Fold them into the state. The old one is added last, since tensor cores truncate.
    folding = start_product(news, writers)
    held.out.permute((1, 0)).store(result)
    tl.debug_barrier()
    _fetch_triangles(held, sources, upcoming, C)
    at, exists = lines_at(out, chunk, sources.head, sources.lane, ROWS, C, ALIGNED)
    tl.store(at, leaving(held.out, C), exists)
    total = _total_decay(held, turn, C)
    return tl.fma(state, total, finish(folding, C))


@triton.jit
def _first_state(
    pool: Pool, layer: tl.tensor, row: Row, head: tl.tensor, lane: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """These rows of the state, with the ring's tokens, which the ring then gives up."""
    state = load_state(head_state(pool.ssm, layer, row.slot, head, C), lane, C)
    if not C.snapshots:
        ring = head_ring(pool, layer, row.ring, head, C)
        folded = load_folded(ring, lane)
        for offset in range(0, row.position - folded, 16):
            done = folded + offset
            d = load_history_d(ring, done, row.position - done, lane, ROWS, 16, C)
            history = weigh_history(ring, done, row.position - done, 16, C)
            to_end = 1.0 if C.channel_decay else arranged(history.to_end, operand(C, 0))
            update = dot(split(widen(d) * to_end, C.fine_parts), parked_parts(history.keys, 1))
            state = tl.fma(state, arranged(history.total, products(C)), update)
        store_folded(ring, lane, lane + ROWS, row.position + row.width, C)
    return state


@triton.jit
def _find_prompt(rows: View, count: tl.tensor, number: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The row of a prompt, and whether the step has that many."""
    found = -1
    for base in range(0, count, 128):
        index = base + column_numbers(128, by_channel(C, 128))
        before = tl.load(row_fields(rows, index) + table.PROMPTS_BEFORE, index < count, number + 1)
        found += tl.sum(tl.sum((before <= number).to(tl.int32), 1), 0)
    row = load_row(rows, found)
    return row, (row.kind == table.PROMPT) & (tl.load(row.fields + table.PROMPTS_BEFORE) == number)


@kernel
def scan_wide_chunks(
    pool: Pool,
    marks: Marks,
    layer: tl.int32,
    rows: View,
    count: tl.int32,
    checkpoints: tl.int32,
    inputs: InputViews,
    work: Workspace,
    out: View,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    TILES: tl.constexpr = C.V // ROWS
    head, lane = tl.program_id(0) // TILES % C.HV, tl.program_id(0) % TILES * ROWS
    row, exists = _find_prompt(rows, count, tl.program_id(0) // (TILES * C.HV), C)
    if exists:
        held, sources = _make_rooms(C), Sources(inputs, work, head, lane)
        chunk = Chunk(chunks_before(row.fields, True, C), row.first, row.width)
        _fetch_writers(held, sources, chunk, C, ALIGNED)
        _fetch_readers(held, sources, chunk, C, ALIGNED)
        _fetch_triangles(held, sources, chunk, C)
        _prefetch_chunk(sources, following(chunk), C, ALIGNED)
        state, end = _first_state(pool, layer, row, head, lane, C), row.position + row.width
        due = tl.where(checkpoints != 0, next_checkpoint(marks, row, row.position), 2**31 - 1)
        # To keep the addresses from one chunk to the next would take more registers than are left.
        for _ in tl.range(0, row.width, CHUNK, disable_licm=True):
            position = end - chunk.left
            if due < tl.minimum(position + CHUNK, end):
                due = seed_checkpoints(state, pool, marks, layer, row, head, lane, position, C)
            state = _run_chunk(state, held, sources, out, chunk, C, ALIGNED)
            chunk = following(chunk)
        await_batches(0)
        if due == end:
            seed_checkpoints(state, pool, marks, layer, row, head, lane, end, C)
        store_state(state, pool, layer, row.slot, head, lane, end, C)
