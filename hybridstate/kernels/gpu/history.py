"""A head's state in tiles of rows, its ring of `(d, k, g)`, and folding one into the other."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridstate import memory
from hybridstate.kernels import rounding
from hybridstate.kernels.gpu.arithmetic import (
    dot,
    narrow,
    ones_where,
    split,
    state_decay,
    steady_sum,
    widen,
    wrapped,
)
from hybridstate.kernels.gpu.integers import CODE_COLUMNS, as_floats, encode, gather_scales
from hybridstate.kernels.gpu.launch import Pool
from hybridstate.kernels.gpu.layouts import (
    by_line,
    column_numbers,
    layout_of,
    line_numbers,
    operand,
)
from hybridstate.kernels.gpu.mixer import load_keys
from hybridstate.kernels.gpu.views import View, block


class RingPointers(NamedTuple):
    """Pointers to one head's ring. `folded` points at its cursors."""

    d: Any
    k: Any
    g: Any
    folded: Any


class Foldable(NamedTuple):
    """Tokens that are ready to fold: `S ← S·total + (d·to_end)ᵀ keys`."""

    keys: Any
    to_end: Any
    total: Any


@triton.jit
def head_state(
    states: View, layer: tl.tensor, slot: tl.tensor, head: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    state = block(states, layer, slot, C.state_dtype, C.aligned) + head * (C.V * C.K)
    # A view shows a factor of 8 in its strides, which is not yet 16 bytes of int8.
    return tl.multiple_of(state, 16) if C.aligned and C.state_dtype.is_int8() else state


@triton.jit
def tile_lanes(
    lane: tl.tensor, TILE: tl.constexpr, C: tl.constexpr, LAYOUT: tl.constexpr = None
) -> tl.tuple:
    """The state's rows from `lane`, as a column, and which of them exist."""
    lanes = lane + line_numbers(TILE, LAYOUT)
    return lanes, (lanes < C.V) | (tl.constexpr(C.V) % TILE == 0)


@triton.jit
def tile_pointers(
    state: tl.tensor,
    lane: tl.tensor,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    C: tl.constexpr,
    LAYOUT: tl.constexpr = None,
) -> tl.tuple:
    """Pointers to the state's rows from `lane`, and which of them exist."""
    channel, lines = (
        column_numbers(COLUMNS, LAYOUT),
        state + lane * C.K + line_numbers(TILE, LAYOUT) * C.K,
    )
    return lines + channel, tile_lanes(lane, TILE, C, LAYOUT)[1] & (channel < C.K)


@triton.jit
def load_tile(state: tl.tensor, lane: tl.tensor, TILE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    at, inside = tile_pointers(state, lane, TILE, C.BK, C)
    return tl.load(at, inside, 0.0)


@triton.jit
def load_scales(
    state: tl.tensor, lane: tl.tensor, TILE: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """The scales of a tile's rows, as a column. Only integers have any."""
    if C.scaled:
        at, inside = tile_pointers(state, lane, TILE, CODE_COLUMNS, C)
        return gather_scales(tl.load(at, inside, 0))
    else:
        return 1.0


@triton.jit
def values_of(tile: tl.tensor, scales: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return as_floats(tile) * scales if C.scaled else widen(tile)


@triton.jit
def load_floats(
    state: tl.tensor, lane: tl.tensor, TILE: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    return values_of(load_tile(state, lane, TILE, C), load_scales(state, lane, TILE, C), C)


@triton.jit
def store_tile(state: tl.tensor, lane: tl.tensor, tile: tl.tensor, C: tl.constexpr) -> None:
    at, inside = tile_pointers(state, lane, tile.shape[0], C.BK, C, layout_of(tile.type))
    tl.store(at, tile, inside)


@triton.jit
def round_tile(
    tile: tl.tensor,
    layer: tl.tensor,
    head: tl.tensor,
    lane: tl.tensor,
    position: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """In the state's dtype: to nearest, or at random by a hash of `position` and the element."""
    if C.stochastic:
        seed = (
            position.to(tl.uint32) * rounding.POSITION_FACTOR
            + layer.to(tl.uint32) * rounding.LAYER_FACTOR
        )
        numbers = tile_pointers(
            head * (C.V * C.K), lane, tile.shape[0], C.BK, C, layout_of(tile.type)
        )[0]
        noise = numbers.to(tl.uint32) + seed
        noise = (noise ^ noise >> 16) * rounding.FIRST_MIX
        noise = (noise ^ noise >> 16) * rounding.SECOND_MIX
        power = (tile.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        step = tl.maximum(power * 2.0**-C.fraction_bits, C.least_step)
        tile = tl.floor(tile / step + (noise >> 20).to(tl.float32) / 4096) * step
    return encode(tile, C)[0] if C.scaled else narrow(tile, C.state_dtype)


@triton.jit
def round_with_scales(
    tile: tl.tensor,
    layer: tl.tensor,
    head: tl.tensor,
    lane: tl.tensor,
    position: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """`round_tile`, for a kernel that goes on from the result and so needs its scales too."""
    if C.scaled:
        return encode(tile, C)
    else:
        return round_tile(tile, layer, head, lane, position, C), 1.0


@triton.jit
def head_ring(
    pool: Pool, layer: tl.tensor, ring: tl.tensor, head: tl.tensor, C: tl.constexpr
) -> RingPointers:
    SHARED: tl.constexpr = C.history + C.width
    G: tl.constexpr = C.K if C.channel_decay else 1
    return RingPointers(
        block(pool.ring_d, layer, ring, C.d_dtype, C.aligned) + head * (C.history * C.V),
        block(pool.ring_k, layer, ring, C.dtype, C.aligned)
        + head // (C.HV // C.H) * (SHARED * C.K),
        block(pool.ring_g, layer, ring, tl.float32, C.aligned and C.channel_decay)
        + head * (SHARED * G),
        block(pool.folded, layer, ring, tl.int32, False) + head * C.cursors,
    )


@triton.jit
def d_entries(
    ring: RingPointers, position: tl.tensor, offset: tl.tensor, lanes: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Pointers to these rows of the entries at these offsets from `position`."""
    return ring.d + wrapped(position, offset, C.history) * C.V + lanes


@triton.jit
def k_entries(
    ring: RingPointers, position: tl.tensor, offset: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Pointers `[entries, BK]`, for a column of offsets."""
    # Sibling programs share k and g, so a new window must not land on what one has yet to fold.
    entry = wrapped(position, offset, C.history + C.width)
    return ring.k + entry * C.K + column_numbers(C.BK, layout_of(offset.type))


@triton.jit
def g_entries(
    ring: RingPointers, position: tl.tensor, offset: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    G: tl.constexpr = C.K if C.channel_decay else 1
    entry = wrapped(position, offset, C.history + C.width)
    return ring.g + entry * G + column_numbers(C.BG, layout_of(offset.type))


@triton.jit
def load_folded(ring: RingPointers, first_lane: tl.tensor) -> tl.tensor:
    """The position up to which these rows of the state are folded."""
    return tl.load(ring.folded + first_lane // memory.CURSOR_ROWS)


@triton.jit
def is_full(length: tl.tensor, width: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether a history of this length must be folded before a window of this width."""
    return length > tl.minimum(C.history - width, C.readable)


@triton.jit
def store_folded(
    ring: RingPointers,
    first_lane: tl.tensor,
    end_lane: tl.tensor,
    position: tl.tensor,
    C: tl.constexpr,
) -> None:
    tl.debug_barrier()  # every warp has read the old cursor, and has written its tiles
    cursor = line_numbers(16, by_line(C))
    lane = cursor * memory.CURSOR_ROWS
    tl.store(
        ring.folded + cursor, position, (lane >= first_lane) & (lane < end_lane) & (lane < C.V)
    )


@triton.jit
def sum_decays(chosen: tl.tensor, g: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For each line of `chosen`, the sum of its tokens' `g`."""
    if C.channel_decay:
        return dot(ones_where(chosen), split(g, 3))
    else:
        return steady_sum(tl.where(chosen, tl.trans(g), 0.0), 1)


@triton.jit
def to_fold(keys: tl.tensor, g: tl.tensor, C: tl.constexpr) -> Foldable:
    """Consecutive tokens, with each one's decay to the last. Per channel, the keys take it in."""
    token = tl.arange(0, g.shape[0])
    to_end = tl.exp(sum_decays(token[None, :] > token[:, None], g, C))
    if C.channel_decay:
        return Foldable(
            split(widen(keys) * to_end, C.fine_parts), 1.0, state_decay(steady_sum(g, 0))
        )
    else:
        return Foldable(split(keys, 3), tl.trans(to_end), state_decay(steady_sum(g, None)))


@triton.jit
def load_history(
    ring: RingPointers, folded: tl.tensor, length: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The keys and `g` of the tokens that are not folded yet."""
    entry = tl.arange(0, C.BH)[:, None]
    live = entry < length
    g = tl.load(g_entries(ring, folded, entry, C), live & (tl.arange(0, C.BG)[None, :] < C.K), 0.0)
    return load_keys(k_entries(ring, folded, entry, C), live, C), g


@triton.jit
def load_history_d(
    ring: RingPointers,
    folded: tl.tensor,
    length: tl.tensor,
    lane: tl.tensor,
    TILE: tl.constexpr,
    ENTRIES: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    entry = column_numbers(ENTRIES, operand(C, 0))
    at = d_entries(ring, folded, entry, lane, C) + line_numbers(TILE, operand(C, 0))
    return tl.load(at, (entry < length) & tile_lanes(lane, TILE, C, operand(C, 0))[1], 0.0)


@triton.jit
def fold_tile(tile: tl.tensor, d: tl.tensor, tokens: Foldable, C: tl.constexpr) -> tl.tensor:
    """The float32 tile after these tokens. The old one is added last: tensor cores truncate."""
    update = dot(split(widen(d) * tokens.to_end, C.fine_parts), tokens.keys)
    return tl.fma(widen(tile), tokens.total, update)


@triton.jit
def fold_stored(
    state: tl.tensor, lane: tl.tensor, d: tl.tensor, tokens: Foldable, C: tl.constexpr
) -> tl.tensor:
    """`fold_tile` for a tile in memory. The scales of integers join the decay."""
    tile = load_tile(state, lane, d.shape[0], C)
    if C.scaled:
        total = tokens.total * load_scales(state, lane, d.shape[0], C)
        return fold_tile(as_floats(tile), d, Foldable(tokens.keys, tokens.to_end, total), C)
    else:
        return fold_tile(tile, d, tokens, C)
