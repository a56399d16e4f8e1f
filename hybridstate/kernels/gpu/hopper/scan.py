"""The state's run through a prompt's chunks. Each warpgroup keeps 64 rows of it in registers."""

import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import narrow, split, widen
from hybridstate.kernels.gpu.hopper.checkpoints import NEVER, next_checkpoint, seed_checkpoints
from hybridstate.kernels.gpu.hopper.feed import (
    Rooms,
    Sources,
    fetch_first,
    fetch_readers,
    fetch_triangles,
    fetch_writers,
    make_rooms,
    prefetch_chunk,
    scalar_line,
    total_decay,
)
from hybridstate.kernels.gpu.hopper.pipeline import (
    await_batches,
    finish,
    indexed,
    product,
    start_product,
    turned_rooms,
)
from hybridstate.kernels.gpu.hopper.segments import (
    find_prompt,
    find_segment,
    first_chunk,
    summary_at,
)
from hybridstate.kernels.gpu.hopper.tiles import (
    first_state,
    lines_at,
    state_rows,
    store_state,
)
from hybridstate.kernels.gpu.hopper.workspace import (
    FROM_KEYS,
    FROM_QUERIES,
    TO_END,
    Chunk,
    Workspace,
    chunks_left,
    following,
    leaving,
)
from hybridstate.kernels.gpu.launch import Marks, Pool, kernel
from hybridstate.kernels.gpu.layouts import (
    column_numbers,
    line_numbers,
    products,
)
from hybridstate.kernels.gpu.mixer import InputViews
from hybridstate.kernels.gpu.views import View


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
    fetch_writers(held, sources, upcoming, C, ALIGNED)
    prefetch_chunk(held, sources, following(upcoming), C, ALIGNED)
    values = held.v.permute((1, 0)).load(products(C))
    if C.delta_rule:
        from_keys = scalar_line(scalars, FROM_KEYS, C)
        news = split(tl.fma(finish(erasing, C, reading), from_keys, widen(values)), C.parts)
    else:
        news = split(values, 1)
    result = finish(reading, C) * scalar_line(scalars, FROM_QUERIES, C)

    # Let the chunk's tokens bear on each other.
    await_batches(1)
    if HAS_SOLUTION:
        solving = start_product(news, turned_rooms(held.solution))
    mixing = start_product(news, turned_rooms(held.mix), result)
    fetch_readers(held, sources, upcoming, C, ALIGNED)
    if HAS_SOLUTION:
        to_end = scalar_line(scalars, TO_END, C)
        news = split(finish(solving, C, mixing) * to_end, C.fine_parts)
    elif not C.delta_rule:
        news = split(widen(values) * scalar_line(scalars, TO_END, C), C.parts)
    result = narrow(finish(mixing, C), tl.bfloat16)

    # Fold them into the state. The old one is added last, since tensor cores truncate.
    folding = start_product(news, writers)
    held.out.permute((1, 0)).store(result)
    tl.debug_barrier()
    fetch_triangles(held, sources, upcoming, C)
    at, exists = lines_at(out, chunk, sources.head, sources.lane, state_rows(C), C, ALIGNED)
    tl.store(at, leaving(held.out, C), exists)
    total = total_decay(held, turn, C)
    return tl.fma(state, total, finish(folding, C))


@triton.jit
def _fold_chunk(
    state: tl.tensor,
    held: Rooms,
    sources: Sources,
    chunk: Chunk,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """`_run_chunk` without the output."""
    turn, upcoming = chunk.number & 1, following(chunk)
    writers, scalars = indexed(held.writers, turn), held.scalars.index(turn)

    before = split(state, C.parts)
    await_batches(1)
    if C.delta_rule:
        erasing = start_product(before, turned_rooms(held.erasers if C.channel_decay else writers))
    fetch_writers(held, sources, upcoming, C, ALIGNED)
    prefetch_chunk(held, sources, following(upcoming), C, ALIGNED)
    news = widen(held.v.permute((1, 0)).load(products(C)))
    if C.delta_rule:
        news = tl.fma(finish(erasing, C), scalar_line(scalars, FROM_KEYS, C), news)

    await_batches(1)
    fetch_readers(held, sources, upcoming, C, ALIGNED)
    if C.channel_decay:
        parts = split(news, C.parts)
    elif C.delta_rule:
        news = product(split(news, C.parts), turned_rooms(held.solution), C)
        parts = split(news * scalar_line(scalars, TO_END, C), C.fine_parts)
    else:
        parts = split(news * scalar_line(scalars, TO_END, C), C.parts)

    folding = start_product(parts, writers)
    tl.debug_barrier()
    fetch_triangles(held, sources, upcoming, C)
    total = total_decay(held, turn, C)
    return tl.fma(state, total, finish(folding, C))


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
) -> None:
    TILES: tl.constexpr = (C.V + C.K * C.delta_rule) // state_rows(C)
    head, lane = tl.program_id(0) // TILES % C.HV, tl.program_id(0) % TILES * state_rows(C)
    segment, row = find_segment(rows, count, tl.program_id(0) // (TILES * C.HV), C, CUT)
    if (segment.index < segment.count - 1) & ((segment.index > 0) | (lane < C.V)):
        held, sources = make_rooms(False, C), Sources(inputs, work, head, lane)
        chunk = first_chunk(row, segment, C)
        fetch_first(held, sources, chunk, C, ALIGNED)
        if segment.index == 0:
            state = first_state(pool, layer, row, head, lane, C)
            tl.store(summary_at(work, segment.number, head, lane, state_rows(C), C), state)
        else:
            channel = lane - C.V + line_numbers(state_rows(C), products(C))
            state = tl.where(channel == column_numbers(C.K, products(C)), 1.0, 0.0)
        for _ in tl.range(chunks_left(chunk), disable_licm=True):
            state = _fold_chunk(state, held, sources, chunk, C, ALIGNED)
            chunk = following(chunk)
        await_batches(0)
        tl.store(summary_at(work, segment.number + 1, head, lane, state_rows(C), C), state)


@kernel
def scan_wide_chunks(
    pool: Pool,
    marks: Marks,
    layer: tl.int32,
    rows: View,
    count: tl.int32,
    prompts: tl.int32,
    checkpoints: tl.int32,
    inputs: InputViews,
    work: Workspace,
    out: View,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
    CUT: tl.constexpr,
) -> None:
    """The first programs take whole `prompts`, and the rest take the segments of cut ones."""
    TILES: tl.constexpr = C.V // state_rows(C)
    head, lane = tl.program_id(0) // TILES % C.HV, tl.program_id(0) % TILES * state_rows(C)
    number = tl.program_id(0) // (TILES * C.HV)
    if number < prompts:
        segment, row = find_prompt(rows, count, number, C, CUT)
    else:
        segment, row = find_segment(rows, count, number - prompts, C, CUT)
    if segment.index < segment.count:
        held, sources = make_rooms(True, C), Sources(inputs, work, head, lane)
        chunk = first_chunk(row, segment, C)
        fetch_first(held, sources, chunk, C, ALIGNED)
        if segment.count > 1:
            state = tl.load(summary_at(work, segment.number, head, lane, state_rows(C), C))
        else:
            state = first_state(pool, layer, row, head, lane, C)
        start = row.position + chunk.first - row.first
        due = next_checkpoint(marks, row, tl.maximum(start - 1, row.position))
        due, end = tl.where(checkpoints != 0, due, NEVER), start + chunk.left
        # To keep the addresses from one chunk to the next would take more registers than are left.
        for _ in tl.range(chunks_left(chunk), disable_licm=True):
            position = end - chunk.left
            if due < position + chunk.size:
                due = seed_checkpoints(state, pool, marks, layer, row, head, lane, position, C)
            state = _run_chunk(state, held, sources, out, chunk, C, ALIGNED)
            chunk = following(chunk)
        await_batches(0)
        if end == row.position + row.width:
            if due == end:
                seed_checkpoints(state, pool, marks, layer, row, head, lane, end, C)
            store_state(state, pool, layer, row.slot, head, lane, end, C)
