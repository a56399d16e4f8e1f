"""The factors through which verify streams a head's state.

The window's keys, then its queries, are the lines of X. With S the stored state and D the ring's
history, the new entries and the outputs are

    [z_keys | z_queries] = (S·reader·total + D·from_history)·gain
    [d | out] = (z_keys + write·v)·solution + [0 | z_queries + skip·v]

A token has the same place in every sum however large the matrices are, and the rest is zeros. So a
row has the same bits in the forms for narrow steps and for wide ones.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import (
    Parts,
    as_factor,
    deepened,
    dot,
    finite,
    parked_parts,
    split,
    steady_sum,
    transposed,
    widen,
)
from hybridstate.kernels.gpu.history import Foldable
from hybridstate.kernels.gpu.layouts import (
    arranged,
    by_channel,
    by_eighths,
    by_line,
    column_numbers,
    columns_in,
    everywhere,
    full_like,
    line_numbers,
    moved,
    operand,
    products,
    state_operand,
)
from hybridstate.kernels.gpu.mixer import (
    InputViews,
    key_factors,
    load_decay,
    load_strength,
    query_gain,
)
from hybridstate.kernels.gpu.pieces import column_of, diagonal, resized, stacked, unstacked
from hybridstate.kernels.gpu.table import Row, ancestors
from hybridstate.kernels.gpu.window import couple_by_channel

#: Only a key whose squared norm overflows couples more strongly, and its `d` is zero. Left in the
#: system, it could overflow in the solve, and so reach tokens that do not descend from it.
LARGEST_COUPLING = tl.constexpr(1e28)


class WindowFactors(NamedTuple):
    reader: Any
    total: Any
    from_history: Any
    gain: Any
    from_values: Any
    solution: Any
    descendants: Any  # ones from each token to the lines that its NaN must reach


class Couplings(NamedTuple):
    """What each line of X has in common with the window's keys, itself and the ring's history."""

    to_sources: Any
    squared_norms: Any
    from_start: Any  # the decay from the window's start
    to_history: Any
    total: Any  # the decay over the history
    x: Any


class WindowGates(NamedTuple):
    g: Any  # for each line of X, or with a decay per channel for each token
    strength: Any
    skip: Any


@triton.jit
def load_gates(
    row: Row, inputs: InputViews, head: tl.tensor, C: tl.constexpr, ALIGNED: tl.constexpr
) -> WindowGates:
    node = line_numbers(2 * C.BT, by_line(C)) % C.BT
    decaying = line_numbers(C.BT, by_channel(C, C.BK)) if C.channel_decay else node
    g, dt = load_decay(inputs, row.first + decaying, head, decaying < row.width, C, ALIGNED)
    strength, skip = load_strength(inputs, row.first + node, head, node < row.width, dt, C)
    return WindowGates(g, strength, skip)


@triton.jit
def _ancestors(row: Row, CHAIN: tl.constexpr, LAYOUT: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """For each line of X, a bit for its token and for each ancestor."""
    node = line_numbers(2 * C.BT, LAYOUT) % C.BT
    masks = (2 << node) - 1 if CHAIN else ancestors(row.fields, node, node < row.width)
    return tl.where(node < row.width, masks, 0)


@triton.jit
def _decays(g: tl.tensor, lineage: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """From one decay per token: the decay from each source to each line, and from the start.

    Each is the sum of just the tokens in between; a difference of running sums would cancel.
    """
    along = tl.where(lineage, resized(arranged(tl.trans(g), by_line(C)), lineage.shape[1]), 0.0)
    between, total = full_like(along, 0.0), full_like(g, 0.0)
    for node in tl.static_range(C.tokens - 1, -1, -1):
        between = tl.where(columns_in(along) == node, total, between)
        total += column_of(along, node)
    # With beta near 2 and equal keys, float32's rounding of the system is amplified too much.
    return tl.exp(between.to(tl.float64 if C.beta_scale == 2 else tl.float32)), tl.exp(total)


@triton.jit
def _substitute(system: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`system·(I − A)⁻¹`, where the strictly lower triangular A is the keys' lines of `system`.

    Each line is solved alone, from its last source back. Squaring A would blow up on equal keys.
    """
    keys, solved = unstacked(moved(system, everywhere(C))), system
    for node in tl.static_range(C.tokens - 1, 0, -1):
        through = tl.fma(column_of(solved, node), arranged(keys[node], by_line(C)), solved)
        solved = tl.where(columns_in(system) < node, through, solved)
    return solved.to(tl.float32)


@triton.jit
def kept(right: Parts, C: tl.constexpr) -> Parts:
    """A right factor for later: in registers if there is room for it, or else in shared memory."""
    return parked_parts(right, 0) if C.parks else as_factor(right, operand(C, 1))


@triton.jit
def _as_right_factor(matrix: tl.tensor, PARTS: tl.constexpr, C: tl.constexpr) -> Parts:
    """A matrix with a line for each of X, ready to multiply tiles by."""
    return kept(transposed(deepened(split(matrix, PARTS))), C)


@triton.jit
def _couple_by_token(
    lines: tl.tensor, g: tl.tensor, lineage: tl.tensor, history: Foldable, C: tl.constexpr
) -> Couplings:
    x = parked_parts(split(lines, 3), 1)
    left = as_factor(x, operand(C, 0))
    gram = moved(dot(left, transposed(x)), by_line(C))
    between, from_start = _decays(g, lineage, C)
    return Couplings(
        resized(gram, lineage.shape[1]) * between,
        diagonal(gram),
        from_start,
        dot(left, history.keys) * arranged(history.to_end, products(C)),
        arranged(history.total, products(C)),
        x,
    )


@triton.jit
def _couple_by_channel(
    lines: tl.tensor,
    keys: tl.tensor,
    g: tl.tensor,
    row: Row,
    history: Foldable,
    CHAIN: tl.constexpr,
    C: tl.constexpr,
) -> Couplings:
    """X itself takes the decays in."""
    x, masks = widen(moved(lines, by_eighths(C))), _ancestors(row, CHAIN, by_eighths(C), C)
    weights, decayed = couple_by_channel(x, masks, keys, g, row.width)
    left = as_factor(parked_parts(split(decayed, C.fine_parts), 1), operand(C, 0))
    return Couplings(
        moved(weights, by_line(C)),
        arranged(steady_sum(x * x, 1), by_line(C)),
        1.0,
        dot(left, history.keys),
        1.0,
        parked_parts(split(decayed * arranged(history.total, by_eighths(C)), C.parts), 1),
    )


@triton.jit
def solve_window(
    keys: tl.tensor,
    queries: tl.tensor,
    gates: WindowGates,
    row: Row,
    history: Foldable,
    CHAIN: tl.constexpr,
    C: tl.constexpr,
) -> WindowFactors:
    SOURCES: tl.constexpr = max(8, C.BT)
    line, source = line_numbers(2 * C.BT, by_line(C)), column_numbers(SOURCES, by_line(C))
    lineage = _ancestors(row, CHAIN, by_line(C), C) >> source & 1 != 0
    lines = stacked((keys, queries))
    if C.channel_decay:
        found = _couple_by_channel(lines, keys, gates.g, row, history, CHAIN, C)
    else:
        found = _couple_by_token(lines, gates.g, lineage, history, C)
    from_history = _as_right_factor(found.to_history, C.fine_parts, C)

    write, erase = key_factors(gates.strength, found.squared_norms, C)
    gain = tl.where(line < C.BT, -erase, query_gain(found.squared_norms, C))
    is_own = (line == source) & (line < C.BT)
    system = tl.where(lineage & (is_own == 0), found.to_sources * gain, 0.0)
    if C.delta_rule:
        solution = _substitute(tl.where(tl.abs(system) < LARGEST_COUPLING, system, 0.0), C)
    else:
        solution = finite(system)

    masks = _ancestors(row, CHAIN, products(C), C)
    descendants = tl.where(masks >> column_numbers(SOURCES, products(C)) & 1 != 0, 1.0, 0.0)
    return WindowFactors(
        transposed(found.x) if C.parks else as_factor(transposed(found.x), state_operand(C, 1)),
        found.total,
        from_history,
        arranged(tl.trans(gain * found.from_start), products(C)),
        arranged(tl.trans(tl.where(line < C.BT, write, gates.skip)), products(C)),
        _as_right_factor(moved(tl.where(is_own, 1.0, solution), products(C)), C.fine_parts, C),
        _as_right_factor(descendants, 1, C),
    )
