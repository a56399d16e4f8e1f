"""How the tokens of one window or chunk bear on each other.

Matrices are `[target, source]`: a target is a key or a query, a source an earlier token's `d`.
`lineage` is true where the source is the target's own token or one of its ancestors.
"""

import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import (
    Parts,
    dot,
    halves,
    ones_where,
    split,
    steady_sum,
    transposed,
    twice,
    widen,
)


@triton.jit
def squared_norms(x: Parts) -> tl.tensor:
    """Of each line of `x`, as a column. Unlike a sum, a product has one order for any layout."""
    line = tl.arange(0, x.terms[0].shape[0])
    gram = dot(x, transposed(x))
    return tl.sum(tl.where(line[:, None] == line[None, :], gram, 0.0), 1, keep_dims=True)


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
    x, keys, decays = widen(x), widen(keys), tl.exp(g)
    source, weights = (
        tl.arange(0, x.shape[0])[None, :],
        tl.zeros((x.shape[0], x.shape[0]), tl.float32),
    )
    for back in range(count):
        node = count - 1 - back
        weights = tl.where(source == node, steady_sum(x * line_of(keys, node), 1), weights)
        x = tl.where(masks >> node & 1 != 0, x * line_of(decays, node), x)
    return weights, x


@triton.jit
def line_of(lines: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(
        tl.where(tl.arange(0, lines.shape[0])[:, None] == index, lines, 0.0), 0, keep_dims=True
    )


@triton.jit
def substitute(system: tl.tensor, TOKENS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """`(I − system)⁻¹`, for a strictly lower triangular `system` of `TOKENS` sources.

    Repeated squaring would blow up on equal keys.
    """
    line, source = tl.arange(0, system.shape[0])[:, None], tl.arange(0, system.shape[0])[None, :]
    if system.shape[0] == 16 and TOKENS <= 8:
        inverse = twice(_substitute_tokens(halves(system)[0], TOKENS))
        return tl.where(line == source, 1.0, tl.where(source < 8, inverse, 0.0))
    elif system.dtype == tl.float64:
        return tl.where(line == source, 1.0, _substitute_tokens(system, TOKENS))
    else:
        return _substitute_blocks(system, TOKENS, C.fine_parts)


@triton.jit
def _substitute_tokens(system: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """One token at a time, off the tensor cores. Leaves out the diagonal."""
    source, solved = tl.arange(0, system.shape[1])[None, :], system
    UNROLLED: tl.constexpr = TOKENS if TOKENS <= 8 else 1
    for node in tl.range(1, TOKENS, loop_unroll_factor=UNROLLED):
        weights = tl.sum(tl.where(source == node, system, 0.0), 1, keep_dims=True)
        solved = tl.fma(weights, line_of(solved, node), solved)
    return solved.to(tl.float32)


@triton.jit
def _substitute_blocks(system: tl.tensor, TOKENS: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """Doubles the solved blocks. The lines past the sources, a window's queries, come last."""
    line, source = tl.arange(0, system.shape[0])[:, None], tl.arange(0, system.shape[0])[None, :]
    apart = tl.where(line < TOKENS, line ^ source, 2 * TOKENS)
    inverse = tl.where(line == source, 1.0, tl.where(apart == 1, system, 0.0))
    for level in tl.static_range(1, 6):
        if 1 << level < TOKENS:
            solved = split(inverse, PARTS)
            links = split(tl.where(apart >> level == 1, system, 0.0), PARTS)
            inverse = dot(split(dot(solved, links), PARTS), solved, inverse)
    if system.shape[0] > TOKENS:
        followers = split(tl.where(line < TOKENS, 0.0, system), PARTS)
        inverse = dot(followers, split(inverse, PARTS), inverse)
    return inverse
