"""Verify's pass over the state, through the factors of `factors.py`, to `d` and the outputs."""

import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import (
    Parts,
    as_factor,
    deepened,
    dot,
    finite,
    high_part,
    is_finite,
    narrow,
    split,
    widen,
)
from hybridstate.kernels.gpu.factors import WindowFactors
from hybridstate.kernels.gpu.history import d_entries
from hybridstate.kernels.gpu.integers import scaled_dot
from hybridstate.kernels.gpu.layouts import (
    arranged,
    columns_in,
    in_memory,
    lines_in,
    moved,
    operand,
    products,
    state_operand,
)
from hybridstate.kernels.gpu.pieces import beside, resized, stacked, unstacked
from hybridstate.kernels.gpu.ring import Share
from hybridstate.kernels.gpu.table import Row
from hybridstate.kernels.gpu.views import View, element


@triton.jit
def _read_state(tiles: tl.tuple, d: tl.tensor, window: WindowFactors, C: tl.constexpr) -> tl.tensor:
    """`z` without the values, from the stored state and the ring's history."""
    held: tl.tuple = ()
    for index in tl.static_range(len(tiles)):
        stored = arranged(tiles[index], state_operand(C, 0))
        if C.scaled:
            held += (scaled_dot(stored, window.reader),)
        else:
            held += (dot(split(stored, C.parts), window.reader),)
    pending = dot(split(d, C.fine_parts), window.from_history)
    return tl.fma(stacked(held), window.total, pending) * window.gain


@triton.jit
def _through(x: tl.tensor, PARTS: tl.constexpr, right: Parts, C: tl.constexpr) -> tl.tensor:
    """`x @ right`, for an `x` that is itself laid out as a product."""
    return dot(as_factor(deepened(split(x, PARTS)), operand(C, 0)), right)


@triton.jit
def _absorb_roundings(
    result: tl.tensor, window: WindowFactors, width: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Let later tokens see each `d` as the ring rounds it, or errors add up along one key."""
    for node in range(width - 1):
        d = resized(result, max(8, C.BT))
        change = tl.where(columns_in(d) == node, widen(narrow(d, C.d_dtype)) - d, 0.0)
        result += _through(finite(change), 1, high_part(window.solution), C)
    return result


@triton.jit
def _apply_window(
    z: tl.tensor, window: WindowFactors, width: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """`d` and the outputs, side by side."""
    z_keys = resized(z, max(8, C.BT))
    result = _through(finite(z_keys), C.mix_parts, window.solution, C)
    if C.delta_rule and C.d_dtype.is_bf16():
        result = _absorb_roundings(result, window, width, C)
    result = tl.where(columns_in(z) < C.BT, result, result + z)
    spoiled = _through(tl.where(is_finite(z_keys), 0.0, 1.0), 1, window.descendants, C) > 0
    return tl.where(spoiled, float("nan"), result)


@triton.jit
def _store_results(
    results: tl.tensor,
    row: Row,
    share: Share,
    offset: tl.constexpr,
    out: View,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    LAYOUT: tl.constexpr = in_memory(C, C.BT, results.shape[0], tl.float32)
    d, outputs = unstacked(moved(tl.trans(results), LAYOUT), C.BT)
    node, lanes = lines_in(d), share.first_lane + offset + columns_in(d)
    exists = (node < row.width) & ((lanes < C.V) | (tl.constexpr(C.V) == C.BV))
    tl.store(d_entries(share.ring, row.position, node, lanes, C), narrow(d, C.d_dtype), exists)
    target = element(out, row.first + node, share.head, lanes, C.dtype, ALIGNED)
    tl.store(target, narrow(outputs, C.dtype), exists)


@triton.jit
def pass_over_state(
    tiles: tl.tuple,
    d: tl.tensor,
    values: tl.tensor,
    window: WindowFactors,
    row: Row,
    share: Share,
    out: View,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`d` is the history's, and `values` the window's. Each has a line per row of the state."""
    # The widest window has registers for only one tile's results at a time.
    AT_ONCE: tl.constexpr = 1 if C.BT > 16 else len(tiles)
    ROWS: tl.constexpr = AT_ONCE * tiles[0].shape[0]
    d = unstacked(arranged(d, operand(C, 0)), ROWS)
    values = unstacked(arranged(values, products(C)), ROWS)
    for part in tl.static_range(len(d)):
        z = _read_state(tiles[part * AT_ONCE : (part + 1) * AT_ONCE], d[part], window, C)
        v = widen(values[part])
        z = tl.fma(v if C.BT < 8 else beside(v, v), window.from_values, z)
        results = _apply_window(z, window, row.width, C)
        _store_results(results, row, share, part * ROWS, out, C, ALIGNED)
