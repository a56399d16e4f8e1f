"""Cutting matrices up and putting them together, which is free within a thread's own numbers."""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from hybridstate.kernels.gpu.layouts import arranged, columns_in, full_like, layout_of, lines_in

#: Adding this changes no number, so the compiler leaves such additions out. That is not so for +0.
NOTHING = tl.constexpr(-0.0)


@triton.jit
def halves(x: tl.tensor) -> tl.tuple:
    """The left and the right half of a matrix."""
    left, right = tl.split(tl.permute(tl.reshape(x, x.shape[0], 2, x.shape[1] // 2), 0, 2, 1))
    return arranged(left, layout_of(x.type)), arranged(right, layout_of(x.type))


@triton.jit
def beside(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    pair = tl.permute(tl.join(left, right), 0, 2, 1)
    return arranged(tl.reshape(pair, left.shape[0], 2 * left.shape[1]), layout_of(left.type))


@triton.jit
def resized(x: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """The first columns of a matrix, followed by zeros if it has too few."""
    if x.shape[1] > COLUMNS:
        return resized(halves(x)[0], COLUMNS)
    elif x.shape[1] < COLUMNS:
        return resized(beside(x, full_like(x, 0)), COLUMNS)
    else:
        return x


@triton.jit
def stacked(matrices: tl.tuple) -> tl.tensor:
    """These matrices, each below the one before. Their number is a power of two."""
    if len(matrices) == 1:
        return matrices[0]
    else:
        top = stacked(matrices[: len(matrices) // 2])
        pair = tl.permute(tl.join(top, stacked(matrices[len(matrices) // 2 :])), 2, 0, 1)
        return arranged(tl.reshape(pair, 2 * top.shape[0], top.shape[1]), layout_of(top.type))


@triton.jit
def unstacked(x: tl.tensor, LINES: tl.constexpr = 1) -> tl.tuple:
    """A matrix in pieces of this many lines."""
    if x.shape[0] == LINES:
        return (x,)
    else:
        top, bottom = tl.split(tl.permute(tl.reshape(x, 2, x.shape[0] // 2, x.shape[1]), 1, 2, 0))
        LAYOUT: tl.constexpr = layout_of(x.type)
        return unstacked(arranged(top, LAYOUT), LINES) + unstacked(arranged(bottom, LAYOUT), LINES)


@triton.jit
def line_of(x: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(lines_in(x) == index, x, NOTHING), 0, keep_dims=True)


@triton.jit
def listed(x: tl.tensor) -> tl.tensor:
    """`x` where a loop can take one line at a time from it, with `listed_line`."""
    if layout_of(x.type) is None:
        return x
    else:
        PLAIN: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        room = gl.allocate_shared_memory(x.dtype, [x.shape[0], 1, x.shape[1]], PLAIN)
        lines = unstacked(x)
        for index in tl.static_range(len(lines)):
            room.index(index).store(lines[index])
        return room


@triton.jit
def listed_line(x: tl.tensor, index: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return line_of(x, index) if LAYOUT is None else x.index(index).load(LAYOUT)


@triton.jit
def column_of(x: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(columns_in(x) == index, x, NOTHING), 1, keep_dims=True)


@triton.jit
def diagonal(x: tl.tensor) -> tl.tensor:
    return column_of(x, lines_in(x))
