"""How the tokens of one window or chunk bear on each other.

Matrices are `[target, source]`: a target is a key or a query, a source an earlier token's `d`.
`lineage` is true where the source is the target's own token or one of its ancestors.
"""

import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import (
    Parts,
    dot,
    ones_where,
    split,
    steady_sum,
    transposed,
    widen,
)
from hybridstate.kernels.gpu.layouts import columns_in, full, layout_of
from hybridstate.kernels.gpu.pieces import column_of, diagonal, line_of, listed, listed_line


@triton.jit
def squared_norms(x: Parts) -> tl.tensor:
    """Of each line of `x`, as a column. Unlike a sum, a product has one order for any layout."""
    return diagonal(dot(x, transposed(x)))


@triton.jit
def decay_between(g: tl.tensor, lineage: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """From one decay per token: the decay from each source to each target, and from the start.

    Each is the sum of just the tokens in between; a difference of running sums would cancel.
    """
    token = tl.arange(0, g.shape[0])
    along = tl.where(lineage, tl.trans(g), 0.0)
    between = dot(split(along, 3), ones_where(token[:, None] > token[None, :]))
    totals = dot(split(along, 3), ones_where(tl.full(along.shape, True, tl.int1)))
    from_start = tl.sum(tl.where(token[None, :] == 0, totals, 0.0), 1, keep_dims=True)
    # With beta near 2 and equal keys, float32's rounding of the system is amplified too much.
    return tl.exp(between.to(tl.float64 if C.beta_scale == 2 else tl.float32)), tl.exp(from_start)


@triton.jit
def couple_by_channel(
    x: tl.tensor, masks: tl.tensor, keys: tl.tensor, g: tl.tensor, count: tl.tensor
) -> tl.tuple:
    """With a decay per key channel: each source's weight for each line of `x`, and `x` decayed.

    Walks back through the first `count` lines of `keys` and `g`, so that it only ever multiplies by
    decays. `masks` is a column of ancestor masks.
    """
    LAYOUT: tl.constexpr = layout_of(x.type)
    weights = full((x.shape[0], max(8, keys.shape[0])), 0, tl.float32, LAYOUT)
    x, keys, decays = widen(x), listed(widen(keys)), listed(tl.exp(g))
    for back in range(count):
        node = count - 1 - back
        key, decay = listed_line(keys, node, LAYOUT), listed_line(decays, node, LAYOUT)
        weights = tl.where(columns_in(weights) == node, steady_sum(x * key, 1), weights)
        x = tl.where(masks >> node & 1 != 0, x * decay, x)
    return weights, x


@triton.jit
def substitute(system: tl.tensor, TOKENS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """`(I − system)⁻¹`, for a strictly lower triangular `system` of `TOKENS` sources.

    Repeated squaring would blow up on equal keys.
    """
    line, source = tl.arange(0, system.shape[0])[:, None], tl.arange(0, system.shape[0])[None, :]
    if system.dtype == tl.float64:
        return tl.where(line == source, 1.0, _substitute_tokens(system, TOKENS))
    else:
        return _substitute_blocks(system, TOKENS, C.fine_parts)


@triton.jit
def _substitute_tokens(system: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """One token at a time, off the tensor cores. Leaves out the diagonal."""
    solved = system
    for node in range(1, TOKENS):
        solved = tl.fma(column_of(system, node), line_of(solved, node), solved)
    return solved.to(tl.float32)


@triton.jit
def _substitute_blocks(system: tl.tensor, TOKENS: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """Doubles the solved blocks."""
    line, source = tl.arange(0, system.shape[0])[:, None], tl.arange(0, system.shape[0])[None, :]
    apart = line ^ source
    inverse = tl.where(line == source, 1.0, tl.where(apart == 1, system, 0.0))
    for level in tl.static_range(1, 6):
        if 1 << level < TOKENS:
            solved = split(inverse, PARTS)
            links = split(tl.where(apart >> level == 1, system, 0.0), PARTS)
            inverse = dot(split(dot(solved, links), PARTS), solved, inverse)
    return inverse
