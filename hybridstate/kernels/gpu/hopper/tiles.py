"""A chunk's tokens and a program's rows of the state, on their way from and to memory."""

import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import widen
from hybridstate.kernels.gpu.history import head_state, round_tile, store_tile, tile_pointers
from hybridstate.kernels.gpu.hopper.pipeline import fetch
from hybridstate.kernels.gpu.hopper.workspace import CHUNK, Chunk, in_lines
from hybridstate.kernels.gpu.integers import as_floats, scales_of
from hybridstate.kernels.gpu.internals import number
from hybridstate.kernels.gpu.launch import Pool
from hybridstate.kernels.gpu.layouts import column_numbers, in_memory, line_numbers, products
from hybridstate.kernels.gpu.overlap import prefetch_addresses
from hybridstate.kernels.gpu.views import View, element

#: Of the state, for each program.
ROWS = tl.constexpr(64)


@triton.jit
def _elements(
    tensor: View,
    token: tl.tensor,
    head: tl.tensor,
    first_column: tl.tensor,
    column: tl.tensor,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """`element`, in one instruction for each line if its stride is one that `has_short_lines`."""
    if ALIGNED:
        start = element(tensor, 0, head, first_column, C.dtype, True)
        stride = (number(tensor.outer, True) * 2).to(tl.uint32)
        lines = start.to(tl.pointer_type(tl.int8)) + token.to(tl.uint32).to(tl.int64) * stride.to(
            tl.int64
        )
        return lines.to(tl.pointer_type(C.dtype)) + column
    else:
        return element(tensor, token, head, first_column + column, C.dtype, False)


@triton.jit
def lines_at(
    tensor: View,
    chunk: Chunk,
    head: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """Pointers `[CHUNK, COLUMNS]` into a packed tensor, and which of the tokens exist."""
    token, column = line_numbers(CHUNK, in_lines(C)), column_numbers(COLUMNS, in_lines(C))
    at = _elements(tensor, chunk.first + token, head, first_column, column, C, ALIGNED)
    return at, token < chunk.left


@triton.jit
def fetch_lines(
    into: tl.tensor,
    tensor: View,
    chunk: Chunk,
    head: tl.tensor,
    first_column: tl.tensor,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    at, exists = lines_at(tensor, chunk, head, first_column, into.shape[1], C, ALIGNED)
    fetch(into, at, exists, ALIGNED)


@triton.jit
def prefetch_tokens(
    tensor: View,
    chunk: Chunk,
    head: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Each thread asks the L2 cache for half of a token's line."""
    if C.warps and ALIGNED:
        LAYOUT: tl.constexpr = in_memory(C, CHUNK, 2, tl.bfloat16)
        token = line_numbers(CHUNK, LAYOUT)
        column = column_numbers(2, LAYOUT) * (COLUMNS // 2)
        at = _elements(tensor, chunk.first + token, head, first_column, column, C, ALIGNED)
        prefetch_addresses(at, token < chunk.left)


@triton.jit
def load_state(stored: tl.tensor, lane: tl.tensor, C: tl.constexpr) -> tl.tensor:
    tile = tl.load(tile_pointers(stored, lane, ROWS, C.K, C, products(C))[0])
    return as_floats(tile) * scales_of(tile) if C.scaled else widen(tile)


@triton.jit
def store_state(
    state: tl.tensor,
    pool: Pool,
    layer: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    lane: tl.tensor,
    position: tl.tensor,
    C: tl.constexpr,
) -> None:
    rounded = round_tile(state, layer, head, lane, position, C)
    store_tile(head_state(pool.ssm, layer, slot, head, C), lane, rounded, C)
