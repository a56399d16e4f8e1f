"""The causal convolution, whose last inputs sit in a ring under the request's cursor.

These kernels serve prompts, trees and callers that convolve apart. Chains in `forward` are
convolved inside verify, by `own_channels.py`, to the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.gpu import tuning
from hybridstate.kernels.gpu.arithmetic import both, narrow, silu, widen, wrapped
from hybridstate.kernels.gpu.internals import number
from hybridstate.kernels.gpu.launch import Marks, Pool, kernel, launch, launch_often, prepared
from hybridstate.kernels.gpu.overlap import await_previous
from hybridstate.kernels.gpu.table import (
    Row,
    ancestors,
    checkpoint_at,
    checkpoint_range,
    find_row,
    load_row,
    parent_of,
    zero_padding,
)
from hybridstate.kernels.gpu.views import View, aligned, block, element, load_float, start, view
from hybridstate.kernels.rows import Rows
from hybridstate.mixers import MixerWeights

#: Tokens of a chain, and nodes of a tree, whose inputs are loaded together.
RUN, TREE_RUN = tl.constexpr(8), tl.constexpr(4)


class Operands(NamedTuple):
    """`x` and `out` are viewed as `[tokens, 1, conv_dim]`."""

    x: View
    weight: View
    bias: View
    out: View


@triton.jit
def ring_inputs(
    conv_ring: View,
    layer: tl.tensor,
    ring: tl.tensor,
    position: tl.tensor,
    offset: tl.tensor,
    channel: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Pointers to the inputs `offset` tokens from `position`."""
    entry = wrapped(position, offset, C.taps + C.width)
    return block(conv_ring, layer, ring, C.dtype, C.aligned) + entry * C.conv_dim + channel


@triton.jit
def window_inputs(
    window: tl.tensor, channel: tl.tensor, tap: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Pointers into the window that a slot keeps beside its state. Tap 0 is the oldest input."""
    return window + channel * C.channel_stride + tap * C.tap_stride


@triton.jit
def _input(
    conv_ring: View,
    layer: tl.tensor,
    row: Row,
    x: View,
    token: tl.tensor,
    channel: tl.tensor,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The input of a row's `token`. Negative ones came before the row, and are in the ring."""
    new = element(x, row.first + token, 0, channel, C.dtype, ALIGNED)
    old = ring_inputs(conv_ring, layer, row.ring, row.position, token, channel, C)
    return tl.load(
        tl.where(token >= 0, new, old), both(token < row.width, channel < C.conv_dim), 0.0
    )


@triton.jit
def _load_weights(
    operands: Operands,
    channel: tl.tensor,
    inside: tl.tensor,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """Each tap's weights, oldest first, then the bias."""
    weights: tl.tuple = ()
    for tap in tl.static_range(C.taps + 1):
        if ALIGNED:
            at = start(operands.weight, C.dtype) + channel * (C.taps + 1) + tap
            weights += (widen(tl.load(at, inside, 0.0)),)
        else:
            weights += (load_float(operands.weight, channel, tap, 0, inside, C.dtype),)
    return weights + (load_float(operands.bias, channel, 0, 0, inside, C.dtype),)


@triton.jit
def activate(inputs: tl.tuple, weights: tl.tuple, C: tl.constexpr) -> tl.tensor:
    total = weights[C.taps + 1]
    for tap in tl.static_range(C.taps + 1):
        total = tl.fma(widen(inputs[tap]), weights[tap], total)
    return narrow(silu(total), C.dtype)


@triton.jit
def _inputs_before(
    conv_ring: View,
    layer: tl.tensor,
    row: Row,
    x: View,
    token: tl.tensor,
    channel: tl.tensor,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    inputs: tl.tuple = ()
    for tap in tl.static_range(0 - C.taps, 0):
        inputs += (_input(conv_ring, layer, row, x, token + tap, channel, C, ALIGNED),)
    return inputs


@triton.jit
def _convolve_run(
    conv_ring: View,
    layer: tl.tensor,
    row: Row,
    operands: Operands,
    weights: tl.tuple,
    inputs: tl.tuple,
    first: tl.tensor,
    channel: tl.tensor,
    INTO_RING: tl.constexpr,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """Write a run of a chain's outputs, after the earlier `inputs`. Returns those of the next."""
    TOKENS: tl.constexpr = C.BT if INTO_RING and C.BT < RUN else RUN
    source = element(operands.x, row.first + first, 0, channel, C.dtype, ALIGNED)
    target = element(operands.out, row.first + first, 0, channel, C.dtype, ALIGNED)
    for i in tl.static_range(TOKENS):  # every load before the first store, or each waits its turn
        inputs += (tl.load(source, both(first + i < row.width, channel < C.conv_dim), 0.0),)
        source += number(operands.x.outer, ALIGNED)
    for i in tl.static_range(TOKENS):
        mask = both(first + i < row.width, channel < C.conv_dim)
        if INTO_RING:
            entry = ring_inputs(conv_ring, layer, row.ring, row.position, first + i, channel, C)
            tl.store(entry, inputs[C.taps + i], mask)
        tl.store(target, activate(inputs[i:], weights, C), mask)
        target += number(operands.out.outer, ALIGNED)
    return inputs[TOKENS:]


@triton.jit
def _convolve_tree(
    conv_ring: View,
    layer: tl.tensor,
    row: Row,
    operands: Operands,
    weights: tl.tuple,
    channel: tl.tensor,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Write this program's runs of a tree's outputs, with taps that follow the ancestors."""
    for first in range(tl.program_id(1) * TREE_RUN, row.width, tl.num_programs(1) * TREE_RUN):
        windows = ()
        for i in tl.static_range(TREE_RUN):
            source, inputs = tl.cast(first + i, tl.int32), ()
            lineage = ancestors(row.fields, source, source < row.width)
            for _ in tl.static_range(C.taps + 1):
                tap = _input(conv_ring, layer, row, operands.x, source, channel, C, ALIGNED)
                source, inputs = parent_of(lineage, source), (tap,) + inputs
            windows += (inputs,)
        for i in tl.static_range(TREE_RUN):
            mask = both(first + i < row.width, channel < C.conv_dim)
            entry = ring_inputs(conv_ring, layer, row.ring, row.position, first + i, channel, C)
            tl.store(entry, windows[i][C.taps], mask)
            target = element(operands.out, row.first + first + i, 0, channel, C.dtype, ALIGNED)
            tl.store(target, activate(windows[i], weights, C), mask)


@kernel
def _convolve_windows(
    conv_ring: View,
    layer: tl.int32,
    rows: View,
    kinds: tl.int32,
    operands: Operands,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    await_previous(C)
    BLOCKS: tl.constexpr = (C.conv_dim + CHANNELS - 1) // CHANNELS
    row = load_row(rows, tl.program_id(0) // BLOCKS)
    channel = tl.program_id(0) % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)
    weights = _load_weights(operands, channel, channel < C.conv_dim, C, ALIGNED)
    shape = tl.load(row.fields + table.SHAPE)
    if row.kind & kinds & (table.VERIFY | table.EXTEND) != 0:
        if shape == table.TREE:
            _convolve_tree(conv_ring, layer, row, operands, weights, channel, C, ALIGNED)
        elif tl.program_id(1) * RUN < row.width:
            first = 0 if C.width <= RUN else tl.program_id(1) * RUN
            earlier = _inputs_before(conv_ring, layer, row, operands.x, first, channel, C, ALIGNED)
            _convolve_run(
                conv_ring, layer, row, operands, weights, earlier, first, channel, True, C, ALIGNED
            )
    zero_padding(row, operands.out, 0, channel, channel < C.conv_dim, C.dtype)


@kernel
def _convolve_prompts(
    pool: Pool,
    marks: Marks,
    layer: tl.int32,
    rows: View,
    count: tl.int32,
    checkpoints: tl.int32,
    operands: Operands,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    await_previous(C)
    BLOCKS: tl.constexpr = (C.conv_dim + CHANNELS - 1) // CHANNELS
    row, chunk = find_row(rows, count, table.CHUNKS_BEFORE, tl.program_id(0) // BLOCKS)
    channel = tl.program_id(0) % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)
    first, inside = chunk * C.chunk, channel < C.conv_dim
    end = tl.minimum(first + C.chunk, row.width)
    if (row.kind == table.PROMPT) & (first < end):
        weights = _load_weights(operands, channel, inside, C, ALIGNED)
        ring = pool.conv_ring
        earlier = _inputs_before(ring, layer, row, operands.x, first, channel, C, ALIGNED)
        for token in range(first, end, RUN):
            earlier = _convolve_run(
                ring, layer, row, operands, weights, earlier, token, channel, False, C, ALIGNED
            )
        after, until = row.position + first, row.position + end
        first_mark, last_mark = checkpoint_range(marks, after, until)
        for mark in range(first_mark, last_mark * checkpoints):
            position, slot = checkpoint_at(marks, row, mark, after, until)
            for index in range(C.taps * (slot >= 0)):
                source = position - row.position - C.taps + index
                kept = _input(ring, layer, row, operands.x, source, channel, C, ALIGNED)
                window = block(pool.conv, layer, slot, C.dtype, False)
                tl.store(window_inputs(window, channel, index, C), kept, inside)
        if chunk == 0:  # only this chunk reads the ring, so only it may overwrite the ring
            tl.debug_barrier()
            for last in range(tl.maximum(row.width - C.taps, 0), row.width):
                tail = _input(ring, layer, row, operands.x, last, channel, C, ALIGNED)
                entry = ring_inputs(ring, layer, row.ring, row.position + last, 0, channel, C)
                tl.store(entry, tail, inside)


def operands_of(weights: MixerWeights, x: torch.Tensor, out: torch.Tensor | None) -> Operands:
    x_lines, out_lines = (
        found._replace(inner=found.middle, middle=found.inner) for found in (view(x), view(out))
    )
    return Operands(x_lines, view(weights.conv_weight), view(weights.conv_bias), out_lines)


def are_aligned(weights: MixerWeights, x: torch.Tensor, out: torch.Tensor) -> bool:
    """Whether all can be loaded 16 bytes at a time, the weights in the inputs' dtype."""
    return aligned(x, out) and all(
        found is None
        or (found.dtype == x.dtype and found.is_contiguous() and found.data_ptr() % 16 == 0)
        for found in (weights.conv_weight, weights.conv_bias)
    )


def convolve(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    x: torch.Tensor,
    out: torch.Tensor,
) -> None:
    C, pool, marks, _, processors = prepared(buffers)
    operands, is_aligned = operands_of(weights, x, out), are_aligned(weights, x, out)
    count = rows.table.shape[0]
    if rows.kinds & table.WINDOWS:
        channels = tuning.WINDOW_CHANNELS
        programs = count * -(-C.conv_dim // channels)
        runs = -(-C.width // RUN.value)
        if rows.trees and tuning.has_room(programs * 2 * runs, processors):
            runs = -(-C.width // TREE_RUN.value)
        launch_often(
            buffers,
            _convolve_windows,
            (programs, runs),
            pool.conv_ring,
            layer,
            view(rows.table),
            rows.kinds,
            operands,
            C,
            is_aligned,
            channels,
            overlap=C.overlap,
        )
    if rows.kinds & table.PROMPT:
        chunks, channels = rows.num_tokens // C.chunk + rows.num_prompts, 512
        launch(
            buffers,
            _convolve_prompts,
            (chunks * -(-C.conv_dim // channels),),
            pool,
            marks,
            layer,
            view(rows.table),
            count,
            int(rows.checkpoints),
            operands,
            C,
            is_aligned,
            channels,
            overlap=C.overlap,
        )
