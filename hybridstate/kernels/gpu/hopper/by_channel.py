"""The solve of every chunk at once, for a decay per key channel.

A product can take such a decay only in two factors: from each source to some point, and from there
to each target. A program takes one chunk of one head, and its channels a slab at a time.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import ones_where, split, state_decay, widen
from hybridstate.kernels.gpu.hopper.chunks import gram, in_bits, solve_system
from hybridstate.kernels.gpu.hopper.pipeline import (
    await_copies,
    in_rooms,
    indexed,
    product,
    publish,
    room,
    rooms,
    staged,
    turned_rooms,
)
from hybridstate.kernels.gpu.hopper.tiles import fetch_lines
from hybridstate.kernels.gpu.hopper.workspace import (
    CHUNK,
    ERASERS,
    FROM_KEYS,
    FROM_QUERIES,
    QUERIES,
    WRITERS,
    Chunk,
    Workspace,
    decayed_start,
    find_chunk,
    leaving,
    scalars_at,
    totals_at,
)
from hybridstate.kernels.gpu.launch import kernel
from hybridstate.kernels.gpu.layouts import (
    arranged,
    column_numbers,
    full,
    in_memory,
    line_numbers,
    products,
)
from hybridstate.kernels.gpu.mixer import (
    InputViews,
    decay_at,
    key_factors,
    load_strength,
    query_gain,
)
from hybridstate.kernels.gpu.overlap import await_previous
from hybridstate.kernels.gpu.pieces import diagonal
from hybridstate.kernels.gpu.views import View

SLAB = tl.constexpr(64)
#: A key may be scaled by two to this power, up or down, and stay well within float32.
SAFE_BITS = tl.constexpr(64)


class Slabs(NamedTuple):
    """Rooms `[slab, token, channel]`. `decays` are logarithms to the base of 2, in parts."""

    keys: Any
    queries: Any
    decays: Any


@triton.jit
def _load_slabs(
    inputs: InputViews,
    work: Workspace,
    head: tl.tensor,
    chunk: Chunk,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Slabs:
    """It also stores the decay of the whole chunk."""
    SLABS: tl.constexpr = C.K // SLAB
    slabs = Slabs(room(CHUNK, SLAB, SLABS), room(CHUNK, SLAB, SLABS), rooms(CHUNK, SLAB, 2, SLABS))
    for slab in tl.static_range(C.K // SLAB):
        fetch_lines(slabs.keys.index(slab), inputs.k, chunk, head, slab * SLAB, C, ALIGNED)
        fetch_lines(slabs.queries.index(slab), inputs.q, chunk, head, slab * SLAB, C, ALIGNED)
    LAYOUT: tl.constexpr = in_memory(C, CHUNK, SLAB, tl.bfloat16)
    token = line_numbers(CHUNK, LAYOUT)
    for slab in tl.range(C.K // SLAB, disable_licm=True):
        channel = slab * SLAB + column_numbers(SLAB, LAYOUT)
        g, _ = decay_at(
            inputs, chunk.first + token, head, channel, token < chunk.size, C, ALIGNED, True
        )
        total = state_decay(tl.sum(g, 0, keep_dims=True))
        tl.store(totals_at(work, head, chunk, channel), total)
        parts = split(in_bits(g), 2)
        for i in tl.static_range(2):
            slabs.decays.terms[i].index(slab).store(parts.terms[i])
    await_copies(C)
    publish()
    return slabs


@triton.jit
def _squared_norms(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    total = gram(x.index(0), x.index(0), C)
    for slab in tl.static_range(1, C.K // SLAB):
        total = gram(x.index(slab), x.index(slab), C, total)
    return diagonal(total)


@triton.jit
def _floats(x: tl.tensor, slab: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return widen(x.index(slab).load(products(C)))


@triton.jit
def _couple_through_middles(slabs: Slabs, size: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Each source's weight for each key and query, by way of the middles of blocks of this size.

    Also the largest log decay between a token and its middle.
    """
    target, source = line_numbers(CHUNK, products(C)), column_numbers(CHUNK, products(C))
    middle = (target & -size) + (size - 1) // 2
    signs = tl.where(source <= target, 1.0, 0.0) - tl.where(source <= middle, 1.0, 0.0)
    signs = split(signs, 1)
    to_keys = full((CHUNK, CHUNK), 0, tl.float32, products(C))
    to_queries, reach = to_keys, full((CHUNK, 1), 0, tl.float32, products(C))
    for slab in tl.range(C.K // SLAB, disable_licm=True):
        from_middle = product(signs, indexed(slabs.decays, slab), C)
        reach = tl.maximum(reach, tl.max(tl.abs(from_middle), 1, keep_dims=True))
        keys = _floats(slabs.keys, slab, C)
        sources = turned_rooms(in_rooms(split(keys * tl.exp2(-from_middle), 2)))
        onward = tl.exp2(from_middle)
        to_keys = product(split(keys * onward, 2), sources, C, to_keys)
        queries = _floats(slabs.queries, slab, C)
        to_queries = product(split(queries * onward, 2), sources, C, to_queries)
    return to_keys, to_queries, tl.max(tl.max(reach, 1), 0)


@triton.jit
def _couple(slabs: Slabs, C: tl.constexpr) -> tl.tuple:
    """Each source's weight for each key and query, with the decay between the two.

    For two tokens on either side of a block's middle, both factors are at most one. Other pairs
    are right too unless a factor is too large, and then they are left to blocks of half the size.
    """
    target, source = line_numbers(CHUNK, products(C)), column_numbers(CHUNK, products(C))
    to_keys = full((CHUNK, CHUNK), 0, tl.float32, products(C))
    to_queries, size = to_keys, tl.program_id(0) * 0 + CHUNK
    while size > 0:
        for_keys, for_queries, reach = _couple_through_middles(slabs, size, C)
        is_inside = (source <= target) & (source >= (target & -size))
        to_keys = tl.where(is_inside, for_keys, to_keys)
        to_queries = tl.where(is_inside, for_queries, to_queries)
        size = tl.where(reach <= SAFE_BITS, 0, size // 2)
    return to_keys, to_queries


@triton.jit
def _store_decayed(
    x: tl.tensor,
    WHICH: tl.constexpr,
    work: Workspace,
    head: tl.tensor,
    chunk: Chunk,
    slab: tl.tensor,
    C: tl.constexpr,
) -> None:
    LAYOUT: tl.constexpr = in_memory(C, CHUNK, SLAB, tl.bfloat16)
    token, channel = line_numbers(CHUNK, LAYOUT), slab * SLAB + column_numbers(SLAB, LAYOUT)
    parts = staged(split(x, C.parts))
    for i in tl.static_range(tl.constexpr(C.parts)):
        at = decayed_start(work, head, chunk, WHICH, i, C) + (token * C.K + channel)
        tl.store(at, leaving(parts.terms[i], C), token < chunk.size)


@kernel
def solve_by_channel(
    rows: View,
    count: tl.int32,
    inputs: InputViews,
    work: Workspace,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    await_previous(C)
    head = tl.program_id(0) % C.HV
    chunk = find_chunk(rows, count, tl.program_id(0) // C.HV, C)
    if chunk.size > 0:
        target, source = line_numbers(CHUNK, products(C)), column_numbers(CHUNK, products(C))
        place, exists = chunk.first + target, target < chunk.size
        strength, _ = load_strength(inputs, place, head, exists, 0.0, C)
        slabs = _load_slabs(inputs, work, head, chunk, C, ALIGNED)
        norm = key_factors(1.0, _squared_norms(slabs.keys, C), C)[0]
        gain, write = query_gain(_squared_norms(slabs.queries, C), C), strength * norm
        tl.store(scalars_at(work, head, FROM_KEYS, place), -norm, exists)
        tl.store(scalars_at(work, head, FROM_QUERIES, place), gain, exists)

        for slab in tl.range(C.K // SLAB, disable_licm=True):
            decays = indexed(slabs.decays, slab)
            from_start = tl.exp2(product(ones_where(source <= target), decays, C))
            erasers = _floats(slabs.keys, slab, C) * from_start
            _store_decayed(erasers, ERASERS, work, head, chunk, slab, C)
            queries = _floats(slabs.queries, slab, C) * from_start
            _store_decayed(queries, QUERIES, work, head, chunk, slab, C)

        to_keys, to_queries = _couple(slabs, C)
        written = arranged(tl.trans(write), products(C))
        solution = solve_system(
            to_keys * -norm * written, to_queries * gain * written, work, head, chunk, C
        )

        for slab in tl.range(C.K // SLAB, disable_licm=True):
            decays = indexed(slabs.decays, slab)
            to_end = tl.exp2(product(ones_where(source > target), decays, C))
            keys = in_rooms(split(_floats(slabs.keys, slab, C) * to_end * write, C.fine_parts))
            writers = product(turned_rooms(solution), keys, C)
            _store_decayed(writers, WRITERS, work, head, chunk, slab, C)
