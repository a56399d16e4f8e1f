"""Verify's work on the ring: weighing its history, folding it, and adding a window."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import (
    dot,
    parked_parts,
    split,
    state_decay,
    steady_sum,
    widen,
    wrapped,
)
from hybridstate.kernels.gpu.history import (
    Foldable,
    RingPointers,
    d_entries,
    g_entries,
    k_entries,
    load_history_d,
    round_tile,
    store_folded,
    store_tile,
    tile_pointers,
)
from hybridstate.kernels.gpu.integers import as_floats, scales_of
from hybridstate.kernels.gpu.layouts import (
    arranged,
    await_fetches,
    by_channel,
    column_numbers,
    columns_in,
    fetched,
    full_like,
    in_memory,
    line_numbers,
    lines_in,
    operand,
    products,
    replaced,
)
from hybridstate.kernels.gpu.mixer import load_keys
from hybridstate.kernels.gpu.overlap import prefetch, prefetch_lines
from hybridstate.kernels.gpu.pieces import stacked, unstacked
from hybridstate.kernels.gpu.table import Row


class Share(NamedTuple):
    """What one program owns: some rows of one head's state."""

    layer: Any
    head: Any
    first_lane: Any
    state: Any
    ring: RingPointers


@triton.jit
def _weigh_by_channel(
    ring: RingPointers, folded: tl.tensor, length: tl.tensor, ENTRIES: tl.constexpr, C: tl.constexpr
) -> Foldable:
    entry = line_numbers(ENTRIES, by_channel(C, C.BK))
    keys = load_keys(k_entries(ring, folded, entry, C), entry < length, C)
    g = tl.load(g_entries(ring, folded, entry, C), (entry < length) & (columns_in(keys) < C.K), 0.0)
    decays = unstacked(g)
    total, later = full_like(decays[0], 0.0), ()
    for index in tl.static_range(ENTRIES - 1, -1, -1):
        later = (total,) + later
        total += decays[index]
    decayed = widen(keys) * tl.exp(stacked(later))
    return Foldable(split(decayed, C.fine_parts), 1.0, state_decay(total))


@triton.jit
def _weigh_by_token(
    ring: RingPointers, folded: tl.tensor, length: tl.tensor, ENTRIES: tl.constexpr, C: tl.constexpr
) -> Foldable:
    entry = line_numbers(ENTRIES, in_memory(C, ENTRIES, C.BK, C.dtype))
    keys = load_keys(k_entries(ring, folded, entry, C), entry < length, C)
    token = column_numbers(ENTRIES, products(C))
    g = tl.load(g_entries(ring, folded, token, C), token < length, 0.0)
    if C.BH > 32:  # Forms then differ in `ENTRIES`, and so in the order of these sums.
        g = g.to(tl.float64)
    later = steady_sum(tl.where(token > line_numbers(ENTRIES, products(C)), g, 0.0), 1)
    to_end = arranged(tl.trans(tl.exp(later)), products(C))
    return Foldable(split(keys, 3), to_end, state_decay(steady_sum(g, 1)))


@triton.jit
def weigh_history(
    ring: RingPointers, folded: tl.tensor, length: tl.tensor, ENTRIES: tl.constexpr, C: tl.constexpr
) -> Foldable:
    """The tokens that are not folded yet, with each one's decay to the last."""
    if C.channel_decay:
        return _weigh_by_channel(ring, folded, length, ENTRIES, C)
    else:
        return _weigh_by_token(ring, folded, length, ENTRIES, C)


@triton.jit
def prefetch_history_d(
    ring: RingPointers, folded: tl.tensor, length: tl.tensor, C: tl.constexpr
) -> None:
    first = wrapped(folded, 0, C.history)
    prefetch(ring.d + first * C.V, tl.minimum(length, C.history - first) * C.V, C)
    prefetch(ring.d, (first + length - C.history) * C.V, C)


@triton.jit
def prefetch_history(
    ring: RingPointers, folded: tl.tensor, length: tl.tensor, C: tl.constexpr
) -> None:
    """All that a fold reads, for a mixer with one decay for each token."""
    ENTRIES: tl.constexpr = C.history + C.width
    prefetch_history_d(ring, folded, length, C)
    prefetch(ring.k, tl.cast(ENTRIES * C.K, tl.int32), C)
    line = line_numbers(1, by_channel(C, 4))
    prefetch_lines(ring.g + line, line == 0, ENTRIES, C)


@triton.jit
def fetch_state(
    state: tl.tensor, first_lane: tl.tensor, C: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """This program's rows of the stored state, in tiles."""
    LAYOUT: tl.constexpr = in_memory(C, T.tile, C.BK, C.state_dtype)
    tiles: tl.tuple = ()
    for offset in tl.static_range(0, tl.constexpr(T.rows), tl.constexpr(T.tile)):
        at, inside = tile_pointers(state, first_lane + offset, T.tile, C.BK, C, LAYOUT)
        tiles += (fetched(at, inside, 1, 32 if C.state_dtype.is_fp32() else 16, C.aligned),)
    return tiles


@triton.jit
def fetch_history_d(
    ring: RingPointers,
    folded: tl.tensor,
    length: tl.tensor,
    first_lane: tl.tensor,
    C: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """The history's `d` for this program's rows, with a line for each entry."""
    LAYOUT: tl.constexpr = in_memory(C, C.BR, T.rows, C.d_dtype)
    entry, lanes = line_numbers(C.BR, LAYOUT), first_lane + column_numbers(T.rows, LAYOUT)
    at = d_entries(ring, folded, entry, lanes, C)
    return fetched(tl.trans(at), tl.trans((entry < length) & (lanes < C.V)), 0, 16, C.aligned)


@triton.jit
def _fold_entries(
    tiles: tl.tuple,
    share: Share,
    folded: tl.tensor,
    position: tl.tensor,
    ENTRIES: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    TILE: tl.constexpr = tiles[0].shape[0]
    layer, head, first_lane, state, ring = share
    d = load_history_d(ring, folded, position - folded, first_lane, TILE * len(tiles), ENTRIES, C)
    history = weigh_history(ring, folded, position - folded, ENTRIES, C)
    # What a narrow form seldom needs must not take shared memory from all of its programs.
    IS_RARE: tl.constexpr = ENTRIES > 32 and C.BT <= 8 and C.BR <= 16
    keys = history.keys if IS_RARE else parked_parts(history.keys, 1)
    total = arranged(history.total, products(C))
    to_end = 1.0 if C.channel_decay else arranged(history.to_end, operand(C, 0))
    d = unstacked(widen(d) * to_end, TILE)
    await_fetches(C)
    after: tl.tuple = ()
    for index in tl.static_range(len(tiles)):
        update = dot(split(d[index], C.fine_parts), keys)
        lane, stored = first_lane + index * TILE, arranged(tiles[index], products(C))
        # The old state is added last, since tensor cores truncate.
        if C.scaled:
            tile = tl.fma(as_floats(stored), total * scales_of(stored), update)
        else:
            tile = tl.fma(widen(stored), total, update)
        after += (replaced(tiles[index], round_tile(tile, layer, head, lane, position, C)),)
        store_tile(state, lane, arranged(after[index], in_memory(C, TILE, C.BK, C.state_dtype)), C)
    store_folded(ring, first_lane, first_lane + TILE * len(tiles), position, C)
    return after


@triton.jit
def fold_ring(
    tiles: tl.tuple, share: Share, folded: tl.tensor, position: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Fold the history into the fetched tiles of the state, and store them."""
    # Narrow steps leave the longest ring half empty, and a product over all of it is slow.
    if C.BH > 32 and C.BT <= 16 and C.BR <= 16 and position - folded <= 32:
        tiles = _fold_entries(tiles, share, folded, position, 32, C)
    else:
        tiles = _fold_entries(tiles, share, folded, position, C.BH, C)
    return tiles


@triton.jit
def extend_ring(
    row: Row, ring: RingPointers, keys: tl.tensor, g: tl.tensor, head: tl.tensor, C: tl.constexpr
) -> None:
    exists = (lines_in(g) < row.width) & (columns_in(g) < C.K)
    tl.store(g_entries(ring, row.position, lines_in(g), C), g, exists)
    if head % (C.HV // C.H) == 0:  # one of the heads that share these keys
        inside = (lines_in(keys) < row.width) & (columns_in(keys) < C.K)
        tl.store(k_entries(ring, row.position, lines_in(keys), C), keys, inside)
