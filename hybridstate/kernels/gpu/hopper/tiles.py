"""A chunk's tokens and a program's rows of the state, on their way from and to memory."""

import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import dot, parked_parts, split, widen
from hybridstate.kernels.gpu.history import (
    head_ring,
    head_state,
    load_folded,
    load_history_d,
    round_tile,
    store_folded,
    store_tile,
    tile_pointers,
)
from hybridstate.kernels.gpu.hopper.pipeline import WARPS, fetch
from hybridstate.kernels.gpu.hopper.workspace import CHUNK, Chunk, in_lines
from hybridstate.kernels.gpu.integers import as_floats, scales_of
from hybridstate.kernels.gpu.internals import number
from hybridstate.kernels.gpu.launch import Pool
from hybridstate.kernels.gpu.layouts import (
    arranged,
    column_numbers,
    in_memory,
    line_numbers,
    operand,
    products,
)
from hybridstate.kernels.gpu.overlap import prefetch_addresses
from hybridstate.kernels.gpu.ring import weigh_history
from hybridstate.kernels.gpu.table import Row
from hybridstate.kernels.gpu.views import View, element

#: Of the state, for each program. A warp has 16.
ROWS = tl.constexpr(16 * WARPS)


@triton.jit
def own_tile(LINES: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """This program's job, its head, and the first of its rows, where a head has this many."""
    TILES: tl.constexpr = LINES // ROWS
    number = tl.program_id(0)
    return number // (TILES * C.HV), number // TILES % C.HV, number % TILES * ROWS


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
    """`element`, in fewer instructions where the launcher has found that a stride has 32 bits."""
    if ALIGNED:
        start = element(tensor, 0, head, first_column, C.dtype, True)
        stride = (number(tensor.outer, True) * 2).to(tl.uint32).to(tl.int64)
        lines = start.to(tl.pointer_type(tl.int8)) + token.to(tl.uint32).to(tl.int64) * stride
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
    return at, token < chunk.size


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
        prefetch_addresses(at, token < chunk.size)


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


@triton.jit
def first_state(
    pool: Pool, layer: tl.tensor, row: Row, head: tl.tensor, lane: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """These rows of the state, with the ring's tokens, which the ring then gives up."""
    state = load_state(head_state(pool.ssm, layer, row.slot, head, C), lane, C)
    if not C.snapshots:
        ring = head_ring(pool, layer, row.ring, head, C)
        folded = load_folded(ring, lane)
        for offset in range(0, row.position - folded, 16):
            done = folded + offset
            d = load_history_d(ring, done, row.position - done, lane, ROWS, 16, C)
            history = weigh_history(ring, done, row.position - done, 16, C)
            to_end = 1.0 if C.channel_decay else arranged(history.to_end, operand(C, 0))
            update = dot(split(widen(d) * to_end, C.fine_parts), parked_parts(history.keys, 1))
            state = tl.fma(state, arranged(history.total, products(C)), update)
        store_folded(ring, lane, lane + ROWS, row.position + row.width, C)
    return state
