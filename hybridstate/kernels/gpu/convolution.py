"""The causal convolution, whose last inputs sit in a ring under the request's cursor."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.gpu import tuning
from hybridstate.kernels.gpu.arithmetic import both, narrow, silu, widen, wrapped
from hybridstate.kernels.gpu.launch import Marks, Pool, await_previous, kernel, launch, prepared
from hybridstate.kernels.gpu.table import (
    Row,
    parent_of,
    checkpoint_at,
    checkpoint_range,
    find_row,
    load_row,
    zero_padding,
)
from hybridstate.kernels.gpu.views import View, aligned, block, element, load_float, start, view
from hybridstate.kernels.rows import Rows
from hybridstate.mixers import MixerWeights


class Operands(NamedTuple):
    """`x` and `out` are viewed as `[tokens, 1, conv_dim]`."""

    x: View
    weight: View
    bias: View
    out: View


@triton.jit
def ring_inputs(
    conv_ring: View, layer: tl.tensor, ring: tl.tensor, position: tl.tensor, offset: tl.tensor, channel: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Pointers to the inputs `offset` tokens from `position`."""
    entry = wrapped(position, offset, C.taps + C.width)
    return block(conv_ring, layer, ring, C.dtype, C.aligned) + entry * C.conv_dim + channel


@triton.jit
def _input(
    conv_ring: View, layer: tl.tensor, row: Row, x: View, token: tl.tensor, channel: tl.tensor,
    C: tl.constexpr, ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The input of a row's `token`. Negative ones came before the row, and are in the ring."""
    new = element(x, row.first + token, 0, channel, C.dtype, ALIGNED)
    old = ring_inputs(conv_ring, layer, row.ring, row.position, token, channel, C)
    return tl.load(tl.where(token >= 0, new, old), both(token < row.width, channel < C.conv_dim), 0.0)


@triton.jit
def _load_weights(operands: Operands, channel: tl.tensor, C: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    """Each tap's weights, oldest first, then the bias."""
    inside, weights = channel < C.conv_dim, ()
    for tap in tl.static_range(C.taps + 1):
        if ALIGNED:
            at = start(operands.weight, C.dtype) + channel * (C.taps + 1) + tap
            weights += (widen(tl.load(at, inside, 0.0)),)
        else:
            weights += (load_float(operands.weight, channel, tap, 0, inside, C.dtype),)
    return weights + (load_float(operands.bias, channel, 0, 0, inside, C.dtype),)


@triton.jit
def _convolve(
    inputs: tl.tuple, weights: tl.tuple, row: Row, out: View, first: tl.tensor, channel: tl.tensor,
    TREE: tl.constexpr, C: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:
    """Write the outputs of the tokens from `first`. `inputs` starts `taps` tokens earlier."""
    earlier, handed_down = inputs[: C.taps], ()
    for node in tl.static_range(len(inputs) - C.taps):
        if TREE:
            parent = parent_of(row.fields, node)
            for other in tl.static_range(node - 1):
                chosen = ()
                for tap in tl.static_range(len(earlier)):
                    chosen += (tl.where(parent == other, handed_down[other][tap], earlier[tap]),)
                earlier = chosen
        window, total = earlier + (inputs[C.taps + node],), weights[C.taps + 1]
        for tap in tl.static_range(C.taps + 1):
            total = tl.fma(widen(window[tap]), weights[tap], total)
        target = element(out, row.first + first + node, 0, channel, C.dtype, ALIGNED)
        tl.store(target, narrow(silu(total), C.dtype), both(first + node < row.width, channel < C.conv_dim))
        earlier = window[1:]
        handed_down += (earlier,)


@kernel
def _convolve_windows(
    conv_ring: View, layer: tl.int32, rows: View, kinds: tl.int32, operands: Operands,
    C: tl.constexpr, ALIGNED: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:
    await_previous(C)
    BLOCKS: tl.constexpr = (C.conv_dim + CHANNELS - 1) // CHANNELS
    WIDTH: tl.constexpr = C.width
    row = load_row(rows, tl.program_id(0) // BLOCKS)
    channel = tl.program_id(0) % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)
    weights, shape = _load_weights(operands, channel, C, ALIGNED), tl.load(row.fields + table.SHAPE)
    if row.kind & kinds & (table.VERIFY | table.EXTEND) != 0:
        inputs = ()
        for node in tl.static_range(0 - C.taps, WIDTH):  # every load first, or each waits its turn
            inputs += (_input(conv_ring, layer, row, operands.x, node, channel, C, ALIGNED),)
        for node in tl.static_range(WIDTH):
            target = ring_inputs(conv_ring, layer, row.ring, row.position, node, channel, C)
            tl.store(target, inputs[C.taps + node], both(node < row.width, channel < C.conv_dim))
        if shape == table.TREE:
            _convolve(inputs, weights, row, operands.out, 0, channel, True, C, ALIGNED)
        else:
            _convolve(inputs, weights, row, operands.out, 0, channel, False, C, ALIGNED)
    zero_padding(row, operands.out, 0, channel, channel < C.conv_dim, C.dtype)


@kernel
def _convolve_prompts(
    pool: Pool, marks: Marks, layer: tl.int32, rows: View, count: tl.int32, checkpoints: tl.int32, operands: Operands,
    C: tl.constexpr, ALIGNED: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:
    await_previous(C)
    BLOCKS: tl.constexpr = (C.conv_dim + CHANNELS - 1) // CHANNELS
    row, chunk = find_row(rows, count, table.CHUNKS_BEFORE, tl.program_id(0) // BLOCKS)
    channel = tl.program_id(0) % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)
    first, inside = chunk * C.chunk, channel < C.conv_dim
    end = tl.minimum(first + C.chunk, row.width)
    if (row.kind == table.PROMPT) & (first < end):
        weights, earlier = _load_weights(operands, channel, C, ALIGNED), ()
        for tap in tl.static_range(0 - C.taps, 0):
            earlier += (_input(pool.conv_ring, layer, row, operands.x, first + tap, channel, C, ALIGNED),)
        for token in range(first, end, 8):
            inputs = earlier
            for ahead in tl.static_range(8):
                at = element(operands.x, row.first + token + ahead, 0, channel, C.dtype, ALIGNED)
                inputs += (tl.load(at, both(token + ahead < end, inside), 0.0),)
            _convolve(inputs, weights, row, operands.out, token, channel, False, C, ALIGNED)
            earlier = inputs[8:]

        after, until = row.position + first, row.position + end
        first_mark, last_mark = checkpoint_range(marks, after, until)
        for mark in range(first_mark, last_mark * checkpoints):
            position, slot = checkpoint_at(marks, row, mark, after, until)
            for index in range(C.taps * (slot >= 0)):
                source = position - row.position - C.taps + index
                kept = _input(pool.conv_ring, layer, row, operands.x, source, channel, C, ALIGNED)
                tl.store(block(pool.conv, layer, slot, C.dtype, False) + channel * C.taps + index, kept, inside)
        if chunk == 0:  # only this chunk reads the ring, so only it may overwrite the ring
            tl.debug_barrier()
            for last in range(tl.maximum(row.width - C.taps, 0), row.width):
                tail = _input(pool.conv_ring, layer, row, operands.x, last, channel, C, ALIGNED)
                tl.store(ring_inputs(pool.conv_ring, layer, row.ring, row.position + last, 0, channel, C), tail, inside)


def convolve(
    buffers: Buffers, layer: int, rows: Rows, weights: MixerWeights, x: torch.Tensor, out: torch.Tensor
) -> None:
    C, pool, marks, *_ = prepared(buffers)
    lines = [found._replace(inner=found.middle, middle=found.inner) for found in (view(x), view(out))]
    operands = Operands(lines[0], view(weights.conv_weight), view(weights.conv_bias), lines[1])
    count, taps = rows.table.shape[0], weights.conv_weight
    is_aligned = aligned(x, out) and taps.dtype == x.dtype and taps.is_contiguous()
    if rows.kinds & table.WINDOWS:
        channels, warps = tuning.convolution(C)
        launch(
            buffers, _convolve_windows, (count * -(-C.conv_dim // channels),),
            pool.conv_ring, layer, view(rows.table), rows.kinds, operands,
            C, is_aligned, channels, num_warps=warps, overlap=C.overlap,
        )
    if rows.kinds & table.PROMPT:
        chunks, channels = rows.num_tokens // C.chunk + rows.num_prompts, 512
        launch(
            buffers, _convolve_prompts, (chunks * -(-C.conv_dim // channels),),
            pool, marks, layer, view(rows.table), count, int(rows.checkpoints), operands,
            C, is_aligned, channels, overlap=C.overlap,
        )
