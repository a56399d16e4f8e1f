"""The solve of every chunk at once, for a decay per token.

A program takes one chunk of a few heads that share their keys, and so their products of q and k.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from hybridstate.kernels.gpu.arithmetic import split, state_decay
from hybridstate.kernels.gpu.hopper.chunks import by_head, gram, in_bits, solve_system
from hybridstate.kernels.gpu.hopper.pipeline import await_copies, room, staged
from hybridstate.kernels.gpu.hopper.tiles import fetch_lines
from hybridstate.kernels.gpu.hopper.workspace import (
    CHUNK,
    FROM_KEYS,
    FROM_QUERIES,
    MIX,
    SOLUTION,
    TO_END,
    TOTAL,
    Chunk,
    Workspace,
    find_chunk,
    scalars_at,
    store_triangle,
)
from hybridstate.kernels.gpu.launch import kernel
from hybridstate.kernels.gpu.layouts import (
    arranged,
    column_numbers,
    line_numbers,
    products,
    turned,
)
from hybridstate.kernels.gpu.mixer import (
    InputViews,
    key_factors,
    load_decay,
    load_strength,
    query_gain,
)
from hybridstate.kernels.gpu.overlap import await_previous
from hybridstate.kernels.gpu.pieces import diagonal, line_of
from hybridstate.kernels.gpu.views import View, load_float

#: To add this and take it away rounds a log decay so coarsely that a chunk's sums are exact.
COARSE = tl.constexpr(1.5 * 2**13)
# Triton renamed this after 3.6.
_methods = vars(gl.shared_memory_descriptor)
_reinterpret = _methods.get("reinterpret") or _methods["_reinterpret"]


class Gates(NamedTuple):
    """`[head, token]`. The log decay since the chunk's start is the sum of `coarse` and `fine`.

    In one number, the difference between two tokens would lose its digits to earlier decays.
    """

    coarse: Any
    fine: Any
    strength: Any


@triton.jit
def _load_gates(inputs: InputViews, heads: tl.tensor, chunk: Chunk, C: tl.constexpr) -> tl.tuple:
    """The gates, each token's decay from the start and to the end, and the chunk's own."""
    token = column_numbers(CHUNK, by_head(C))
    g, dt = load_decay(inputs, chunk.first + token, heads, token < chunk.size, C)
    strength, _ = load_strength(inputs, chunk.first + token, heads, token < chunk.size, dt, C)
    rounded = (in_bits(g) + COARSE) - COARSE
    rest = in_bits(g) - rounded
    coarse, fine = tl.cumsum(rounded, 1), tl.cumsum(rest, 1)
    to_end = tl.sum(rounded, 1, keep_dims=True) - coarse
    to_end += tl.sum(rest, 1, keep_dims=True) - fine
    total = state_decay(tl.sum(g, 1, keep_dims=True))
    return Gates(coarse, fine, strength), tl.exp2(coarse + fine), tl.exp2(to_end), total


@triton.jit
def _listed(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`x` in shared memory, where a loop can take one head's line from it."""
    if C.warps:
        PLAIN: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        lines = gl.allocate_shared_memory(x.dtype, x.shape, PLAIN, x)
        return _reinterpret(lines, x.dtype, (x.shape[0], 1, CHUNK), PLAIN)
    else:
        return x


@triton.jit
def _own_line(listed: tl.tensor, index: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return listed.index(index) if C.warps else line_of(listed, index)


@triton.jit
def _differences(line: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`[target, source]`"""
    return arranged(turned(line), products(C)) - arranged(line, products(C))


@triton.jit
def _weights(gates: Gates, index: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For one head, how strongly each source writes, times its decay up to each target."""
    between = _differences(_own_line(gates.coarse, index, C), C)
    between += _differences(_own_line(gates.fine, index, C), C)
    strength = arranged(_own_line(gates.strength, index, C), products(C))
    is_earlier = column_numbers(CHUNK, products(C)) <= line_numbers(CHUNK, products(C))
    return tl.where(is_earlier, tl.exp2(between) * strength, 0.0)


@kernel
def solve_by_token(
    rows: View,
    count: tl.int32,
    inputs: InputViews,
    work: Workspace,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    await_previous(C)
    first_head = tl.program_id(0) % (C.HV // HEADS) * HEADS
    chunk = find_chunk(rows, count, tl.program_id(0) // (C.HV // HEADS), C)
    if chunk.size > 0:
        keys, queries = room(CHUNK, C.K), room(CHUNK, C.K)
        fetch_lines(keys, inputs.k, chunk, first_head // (C.HV // C.H), 0, C, ALIGNED)
        fetch_lines(queries, inputs.q, chunk, first_head // (C.HV // C.H), 0, C, ALIGNED)
        heads = first_head + line_numbers(HEADS, by_head(C))
        gates, from_start, to_end, total = _load_gates(inputs, heads, chunk, C)
        listed = Gates(_listed(gates.coarse, C), _listed(gates.fine, C), _listed(gates.strength, C))
        await_copies(C)

        token = column_numbers(CHUNK, by_head(C))
        place, exists = chunk.first + token, token < chunk.size
        to_queries, to_end = gram(queries, keys, C), to_end * gates.strength
        if C.delta_rule:
            gain = query_gain(diagonal(gram(queries, queries, C)), C)
            to_keys = gram(keys, keys, C)
            norm = key_factors(1.0, diagonal(to_keys), C)[0]
            source_norm = arranged(tl.trans(norm), products(C))
            to_keys, to_queries = to_keys * -norm * source_norm, to_queries * gain * source_norm
            norm, gain = arranged(tl.trans(norm), by_head(C)), arranged(tl.trans(gain), by_head(C))
            tl.store(scalars_at(work, heads, FROM_KEYS, place), -norm * from_start, exists)
            from_start, to_end = from_start * gain, to_end * norm
        tl.store(scalars_at(work, heads, FROM_QUERIES, place), from_start, exists)
        tl.store(scalars_at(work, heads, TO_END, place), to_end, exists)
        tl.store(scalars_at(work, heads, TOTAL, place), total, exists)

        for index in tl.range(HEADS, disable_licm=True):
            head, weights = first_head + index, _weights(listed, index, C)
            if C.delta_rule:
                for_keys, for_queries = to_keys * weights, to_queries * weights
                solution = solve_system(for_keys, for_queries, work, head, chunk, C)
                store_triangle(work, head, chunk, SOLUTION, solution, C)
            else:
                skip = load_float(inputs.D, head, 0, 0, True, C.dtype)
                is_own = column_numbers(CHUNK, products(C)) == line_numbers(CHUNK, products(C))
                mix = tl.fma(to_queries, weights, tl.where(is_own, skip, 0.0))
                store_triangle(work, head, chunk, MIX, staged(split(mix, C.parts)), C)
