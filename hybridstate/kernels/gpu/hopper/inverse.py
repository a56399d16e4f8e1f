"""The inverse of a chunk's triangular system, in blocks. Repeated squaring would blow up."""

from typing import Any

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from hybridstate.kernels.gpu.arithmetic import Parts, as_factor, dot, parked_parts, split
from hybridstate.kernels.gpu.hopper.workspace import BLOCK, CHUNK
from hybridstate.kernels.gpu.layouts import columns_in, lines_in, operand
from hybridstate.kernels.gpu.pieces import NOTHING, beside, halves, unstacked

BLOCKS = tl.constexpr(CHUNK // BLOCK)


@triton.constexpr_function
def _by_block_line(C: Any) -> Any:
    """Of `[block, line, column]`: a warp has a block, and each thread a whole line of it."""
    return gl.BlockedLayout([1, 1, 16], [1, 32, 1], [4, 1, 1], [2, 1, 0]) if C.warps else None


@triton.jit
def _numbers_along(AXIS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The numbers of a block's lines (1) or columns (2)."""
    if C.warps:
        LAYOUT: tl.constexpr = gl.SliceLayout(0, gl.SliceLayout(3 - AXIS, _by_block_line(C)))
        numbers = gl.arange(0, BLOCK, LAYOUT)
    else:
        numbers = tl.arange(0, BLOCK)
    return tl.expand_dims(numbers[None, :], 3 - AXIS)


@triton.jit
def _invert_blocks(diagonal: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`(I − block)⁻¹` for blocks that lie below each other, by substitution in float32."""
    blocks = tl.reshape(diagonal, BLOCKS, BLOCK, BLOCK)
    line, column = _numbers_along(1, C), _numbers_along(2, C)
    if C.warps:
        PLAIN: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])
        blocks = gl.allocate_shared_memory(tl.float32, blocks.shape, PLAIN, blocks)
    inverse = tl.where(line == column, 1.0, 0.0)
    for token in tl.static_range(BLOCK - 1, 0, -1):
        if C.warps:
            links = blocks.slice(token, 1, 1).load(_by_block_line(C))
        else:
            links = tl.sum(tl.where(line == token, blocks, NOTHING), 1, keep_dims=True)
        known = tl.sum(tl.where(column == token, inverse, NOTHING), 2, keep_dims=True)
        inverse = tl.where(column < token, tl.fma(known, links, inverse), inverse)
    return tl.reshape(inverse, CHUNK, BLOCK)


@triton.jit
def _block_of(column: tl.tuple, INDEX: tl.constexpr, C: tl.constexpr) -> Parts:
    """From the parked parts of a column of blocks."""
    result: tl.tuple = ()
    for i in tl.static_range(len(column)):
        if C.warps:
            result += (column[i].slice(INDEX * BLOCK, BLOCK),)
        else:
            result += (unstacked(column[i], BLOCK)[INDEX],)
    return Parts(result, tl.program_id(0))


@triton.jit
def _times_block(
    left: tl.tuple, column: tl.tuple, INDEX: tl.constexpr, C: tl.constexpr, total: tl.tensor = None
) -> tl.tensor:
    factor = as_factor(Parts(left, tl.program_id(0)), operand(C, 0))
    return dot(factor, _block_of(column, INDEX, C), total)


@triton.jit
def invert(system: tl.tensor, C: tl.constexpr) -> Parts:
    """`(I − system)⁻¹`, for a strictly lower triangular `system`.

    Each column of blocks follows from those to its right, and each warp finds its own lines.
    """
    left, right = halves(system)
    columns = halves(left) + halves(right)
    line, column = lines_in(columns[0]), columns_in(columns[0])
    diagonal, links = columns[BLOCKS - 1], ()
    for j in tl.static_range(BLOCKS - 1):
        diagonal = tl.where(line // BLOCK == j, columns[j], diagonal)
        links += (parked_parts(split(columns[j], C.fine_parts), 1).terms,)
    inverses = parked_parts(split(_invert_blocks(diagonal, C), C.fine_parts), 1).terms

    found: tl.tuple = ()
    for j in tl.static_range(BLOCKS - 1, -1, -1):
        total = tl.where(line == column + j * BLOCK, 1.0, 0.0)
        for i in tl.static_range(BLOCKS - 1, j, -1):
            total = _times_block(found[i - j - 1], links[j], i, C, total)
        parts = split(total, 1 if j == BLOCKS - 1 else C.fine_parts)
        solved = _times_block(parts.terms, inverses, j, C)
        found = (split(solved, C.fine_parts).terms,) + found

    result: tl.tuple = ()
    for i in tl.static_range(tl.constexpr(C.fine_parts)):
        first_half = beside(found[0][i], found[1][i])
        result += (beside(first_half, beside(found[2][i], found[3][i])),)
    return Parts(result, tl.program_id(0))
