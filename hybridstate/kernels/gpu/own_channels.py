"""The convolution inside verify, where each program convolves the channels of its own head.

Heads that share their keys repeat that work, which costs less than a trip through memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import both, widen
from hybridstate.kernels.gpu.convolution import Operands, activate, ring_inputs
from hybridstate.kernels.gpu.internals import number
from hybridstate.kernels.gpu.layouts import (
    arranged,
    by_channel,
    column_numbers,
    full_like,
    layout_of,
    line_numbers,
    lines_in,
    products,
)
from hybridstate.kernels.gpu.overlap import prefetch_lines
from hybridstate.kernels.gpu.pieces import stacked, unstacked
from hybridstate.kernels.gpu.table import Row
from hybridstate.kernels.gpu.views import View, element, is_given, start


class Channels(NamedTuple):
    """A head's channels of k, q or v, with a line of their inputs for each token so far."""

    numbers: Any
    inside: Any
    inputs: Any
    weights: Any


@triton.jit
def _starts(head: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The head's first channel of k, of q and of v."""
    key_offset = head // (C.HV // C.H) * C.K
    return C.k_start + key_offset, C.q_start + key_offset, C.v_start + head * C.V


@triton.jit
def prefetch_channels(
    conv_ring: View, layer: tl.tensor, row: Row, x: View, head: tl.tensor, C: tl.constexpr
) -> None:
    """Ask for the head's inputs. The L2 cache stays right even if they are not written yet."""
    token = line_numbers(max(8, 2 * C.BT), products(C)) - C.taps
    earlier = ring_inputs(conv_ring, layer, row.ring, row.position, tl.minimum(token, -1), 0, C)
    lines = tl.where(token < 0, earlier, element(x, row.first + token, 0, 0, C.dtype, True))
    for kind in tl.static_range(3):
        prefetch_lines(
            lines + _starts(head, C)[kind], token < row.width, C.K if kind < 2 else C.V, C
        )


@triton.jit
def recall_inputs(
    conv_ring: View,
    layer: tl.tensor,
    row: Row,
    head: tl.tensor,
    first_lane: tl.tensor,
    ROWS: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The channels of k, q and v, with the inputs from before the window."""
    key, lane = (
        column_numbers(C.BK, by_channel(C, C.BK)),
        first_lane + column_numbers(ROWS, by_channel(C, ROWS)),
    )
    found: tl.tuple = ()
    for kind in tl.static_range(3):
        numbers = _starts(head, C)[kind] + (key if kind < 2 else lane)
        inside = key < C.K if kind < 2 else (lane < C.V) | (tl.constexpr(C.V) % ROWS == 0)
        inputs: tl.tuple = ()
        for back in tl.static_range(0 - C.taps, 0):
            at = ring_inputs(conv_ring, layer, row.ring, row.position, back, numbers, C)
            inputs += (tl.load(at, inside, 0.0),)
        found += (Channels(numbers, inside, inputs, 0),)
    return found


@triton.jit
def _load_weights(
    operands: Operands, numbers: tl.tensor, inside: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """A line of weights for each tap, oldest first, then the bias."""
    TAPS: tl.constexpr = 4 if C.taps < 4 else 8
    LAYOUT: tl.constexpr = by_channel(C, numbers.shape[1], TAPS)
    tap = line_numbers(TAPS, LAYOUT)
    at = start(operands.weight, C.dtype, True) + arranged(numbers, LAYOUT) * (C.taps + 1) + tap
    taps = widen(tl.load(at, arranged(inside, LAYOUT) & (tap < C.taps + 1), 0.0))
    biases = start(operands.bias, C.dtype, True) + numbers
    bias = widen(tl.load(biases, both(is_given(operands.bias), inside), 0.0))
    return unstacked(arranged(taps, layout_of(numbers.type)))[: C.taps + 1] + (bias,)


@triton.jit
def load_inputs(recalled: tl.tuple, row: Row, operands: Operands, C: tl.constexpr) -> tl.tuple:
    """The same channels, with the window's inputs too, and with their weights."""
    found: tl.tuple = ()
    for kind in tl.static_range(3):
        numbers, inside, inputs, _ = recalled[kind]
        source = element(operands.x, row.first, 0, numbers, C.dtype, True)
        for node in tl.static_range(tl.constexpr(C.tokens)):
            inputs += (tl.load(source, both(node < row.width, inside), 0.0),)
            source += number(operands.x.outer, True)
        weights = _load_weights(operands, numbers, inside, C)
        found += (Channels(numbers, inside, inputs, weights),)
    return found


@triton.jit
def convolve_channels(
    loaded: tl.tuple,
    conv_ring: View,
    layer: tl.tensor,
    row: Row,
    shown: View,
    owns_keys: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """The window's k, q and v, with a line for each token. It adds their inputs to the ring."""
    found: tl.tuple = ()
    for kind in tl.static_range(3):
        numbers, inside, inputs, weights = loaded[kind]
        outputs: tl.tuple = ()
        for node in tl.static_range(tl.constexpr(C.tokens)):
            entry = ring_inputs(conv_ring, layer, row.ring, row.position, node, numbers, C)
            is_kept = (node < row.width) & (owns_keys | (kind == 2))
            tl.store(entry, inputs[C.taps + node], both(is_kept, inside))
            outputs += (activate(inputs[node:], weights, C),)
        for _ in tl.static_range(C.BT - C.tokens):
            outputs += (full_like(outputs[0], 0),)
        found += (stacked(outputs),)
    if is_given(shown):
        for kind in tl.static_range(3):
            nodes = lines_in(found[kind])
            target = element(shown, row.first + nodes, 0, loaded[kind][0], C.dtype, True)
            tl.store(target, found[kind], (nodes < row.width) & loaded[kind][1])
    return found
