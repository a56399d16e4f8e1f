"""The Triton kernels of paged attention.

A program serves the query heads of one KV head together: its tile's rows are (token, head) pairs.
A window's context is cut into segments, by its own length alone, which run in parallel.
Segment s belongs to group `s % groups`. Results are merged in order within a group, then across
groups. So the bits are the same whether a launch has a program for each segment or for each group.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridstate.kernels import rows as table
from hybridstate.kernels.gpu.arithmetic import INTERPRETED, count_bits, is_finite, narrow, widen
from hybridstate.kernels.gpu.launch import kernel
from hybridstate.kernels.gpu.table import Row, ancestors, find_row, load_row, row_fields
from hybridstate.kernels.gpu.views import View, element

#: Fewer tokens than this are not worth a program of their own.
LEAST_SEGMENT = tl.constexpr(256)
#: A group takes a second segment only once each has this many tokens, since a merge has a cost.
FULL_SEGMENT = tl.constexpr(1024)
#: Below any score, but finite, so that a query that has seen nothing yet makes no NaN.
LOWEST = tl.constexpr(-1e30)
WINDOW = tl.constexpr(table.VERIFY | table.EXTEND)


@dataclass(frozen=True)
class PagedShape:
    """What the kernels are compiled for."""

    page: int
    kv_heads: int
    group: int
    dim: int
    BD: int  # `dim` as a power of two
    dtype: Any
    aligned: bool  # q, k, v and the output are aligned to 16 bytes


class Pages(NamedTuple):
    """A cache's buffers with their outer strides, which never change and may be specialised."""

    key_pages: Any
    key_layer: int
    key_page: int
    value_pages: Any
    value_layer: int
    value_page: int
    page_table: Any
    table_row: int


class Cut(NamedTuple):
    """The most segments of a context, and their groups. Both follow from the config alone."""

    most: Any
    groups: Any


class Tile(NamedTuple):
    """A program's queries, each one's position, and how they see and weigh the keys."""

    queries: Any
    position: Any
    window: Any
    scale: Any


@triton.jit
def _find_token(rows: View, count: tl.tensor, token: tl.tensor) -> tl.tuple:
    """A packed token's row, its node there, and whether it is served. Empty rows come last."""
    begun = 0
    for base in range(0, count, 128):
        numbers = base + tl.arange(0, 128)
        first = tl.load(row_fields(rows, numbers) + table.FIRST, numbers < count, 0)
        width = tl.load(row_fields(rows, numbers) + table.WIDTH, numbers < count, 0)
        begun += tl.sum(((first <= token) & (width > 0)).to(tl.int32))
    row = load_row(rows, tl.maximum(begun - 1, 0))
    node = token - row.first
    return row, node, (row.kind & (WINDOW | table.PROMPT) != 0) & (node < row.width)


@triton.jit
def _lineage(row: Row, node: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """The bits of a window's node and its ancestors, and its depth."""
    mask = ancestors(row.fields, node, exists)
    in_tree = tl.load(row.fields + table.SHAPE) == table.TREE
    return mask, tl.where(in_tree, count_bits(mask) - 1, node)


@triton.jit
def _entries(
    pages: Pages, layer: tl.tensor, row: Row, index: tl.tensor, exists: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Where the keys and the values at `index` of the row's request begin."""
    own = pages.page_table + row.ring.to(tl.int64) * pages.table_row
    page, layer = tl.load(own + index // C.page, exists, 0).to(tl.int64), layer.to(tl.int64)
    within = (index % C.page).to(tl.int64) * (C.kv_heads * C.dim)
    return (
        pages.key_pages + layer * pages.key_layer + page * pages.key_page + within,
        pages.value_pages + layer * pages.value_layer + page * pages.value_page + within,
    )


@triton.jit
def _at(
    heads: View, token: tl.tensor, head: tl.tensor, channel: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    return element(heads, token, head, channel, C.dtype, C.aligned)


@kernel
def place_tokens(rows: View, count: tl.int32, out: tl.tensor) -> None:
    token = tl.program_id(0)
    row, node, live = _find_token(rows, count, token)
    _, depth = _lineage(row, node, live & (row.kind != table.PROMPT))
    tl.store(out + token, tl.where(live, row.position + depth, 0))


@kernel
def append(
    rows: View, count: tl.int32, pages: Pages, layer: tl.int32, k: View, v: View, out: View,
    C: tl.constexpr,
) -> None:  # fmt: skip
    """Store one token's key and value for one head, or zero its output if it is padding."""
    token, head, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, C.BD)
    row, node, live = _find_token(rows, count, token)
    inside, offset = channel < C.dim, head * C.dim + channel
    if live:
        key, value = _entries(pages, layer, row, row.position + node, live, C)
        tl.store(key + offset, tl.load(_at(k, token, head, channel, C), inside), inside)
        tl.store(value + offset, tl.load(_at(v, token, head, channel, C), inside), inside)
    else:
        for member in range(C.group):
            tl.store(_at(out, token, head * C.group + member, channel, C), 0.0, inside)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # whose bf16 products are wrong
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _load_block(
    pages: Pages, layer: tl.tensor, row: Row, index: tl.tensor, exists: tl.tensor, head: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    key, value = _entries(pages, layer, row, index, exists, C)
    channel = tl.arange(0, C.BD)[None, :]
    inside, offset = exists[:, None] & (channel < C.dim), head * C.dim + channel
    keys = tl.load(key[:, None] + offset, inside, 0.0)
    return keys, tl.load(value[:, None] + offset, inside, 0.0)


@triton.jit
def _absorb(sums: tl.tuple, scores: tl.tensor, visible: tl.tensor, values: tl.tensor) -> tl.tuple:
    """One block of an online softmax, whose scores are in base 2."""
    total, peak, weight = sums
    scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    fade, shares = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
    total = _dot(narrow(shares, values.dtype), values, total * fade[:, None])
    return total, new_peak, weight * fade + tl.sum(shares, 1)


@triton.jit
def _no_sums(tile: Tile) -> tl.tuple:
    nothing = tl.zeros(tile.position.shape, tl.float32)
    return tl.zeros(tile.queries.shape, tl.float32), nothing + LOWEST, nothing


@triton.jit
def _absorb_context(
    pages: Pages, layer: tl.tensor, row: Row, head: tl.tensor, tile: Tile, begin: tl.tensor,
    end: tl.tensor, C: tl.constexpr, BN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The sums over the request's entries from `begin` to `end`."""
    sums = _no_sums(tile)
    for block in range(begin, end, BN):
        index = block + tl.arange(0, BN)
        keys, values = _load_block(pages, layer, row, index, index < end, head, C)
        distance = tile.position[:, None] - index[None, :]
        visible = (distance >= 0) & (distance < tile.window) & (index < end)[None, :]
        sums = _absorb(sums, _dot(tile.queries, tl.trans(keys), None) * tile.scale, visible, values)
    return sums


@triton.jit
def _absorb_window(
    sums: tl.tuple, pages: Pages, layer: tl.tensor, row: Row, head: tl.tensor, tile: Tile,
    lineage: tl.tensor, stop: tl.tensor, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Add the window's own nodes before `stop`."""
    for block in tl.range(0, stop, 16, num_stages=1):
        other = block + tl.arange(0, 16)
        keys, values = _load_block(pages, layer, row, row.position + other, other < stop, head, C)
        _, depth = _lineage(row, other, other < stop)
        related = lineage[:, None] >> other[None, :] & 1 != 0
        related &= tile.position[:, None] - (row.position + depth)[None, :] < tile.window
        # A zero share does not stop NaN, so it moves from the value to the masked score.
        finite = is_finite(widen(values))
        spoilt = tl.min(finite.to(tl.int32), 1) == 0
        scores = _dot(tile.queries, tl.trans(keys), None) * tile.scale
        scores = tl.where(spoilt[None, :], float("nan"), scores)
        sums = _absorb(sums, scores, related, tl.where(finite, values, tl.zeros_like(values)))
    return sums


@triton.jit
def _segments(row: Row, window: tl.tensor, cut: Cut) -> tl.tuple:
    """Where a window's context begins, the size of its segments, and their number."""
    begin = tl.maximum(row.position - window + 1, 0)
    length = row.position - begin
    size = tl.minimum(tl.cdiv(length, cut.groups), FULL_SEGMENT)
    size = tl.maximum(tl.maximum(size, tl.cdiv(length, cut.most)), LEAST_SEGMENT)
    size = tl.cdiv(size, 64) * 64
    return begin, size, tl.maximum(tl.cdiv(length, size), 1)


@triton.jit
def _partial(
    partials: tl.tensor, node: tl.tensor, head: tl.tensor, split: tl.tensor, splits: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One split's result for this program's row: weighted sum, peak, weight, and padding."""
    place = node.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    return partials + ((place * C.kv_heads * C.group + head) * splits + split) * (C.dim + 4)


@triton.jit
def _load_partial(partial: tl.tensor, exists: tl.tensor, C: tl.constexpr) -> tl.tuple:
    channel = tl.arange(0, C.BD)[None, :]
    total = tl.load(partial[:, None] + channel, exists[:, None] & (channel < C.dim), 0.0)
    return (
        total,
        tl.load(partial + C.dim, exists, LOWEST),
        tl.load(partial + C.dim + 1, exists, 0.0),
    )


@triton.jit
def _merge(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    """The sums over two segments, whatever the layout. Merging with no sums changes nothing."""
    peak = tl.maximum(earlier[1], later[1])
    old, new = tl.exp2(earlier[1] - peak), tl.exp2(later[1] - peak)
    total = earlier[0] * old[:, None] + later[0] * new[:, None]
    return total, peak, earlier[2] * old + later[2] * new


@kernel
def attend(
    rows: View, count: tl.int32, pages: Pages, layer: tl.int32, q: View, out: View,
    partials: tl.tensor, scale: tl.float32, window: tl.int32, cut: Cut, C: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, SPAN: tl.constexpr, PROMPTS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of up to `SPAN` tokens: a chunk of a prompt, or a window with a split of context."""
    head, first_pair = tl.program_id(1) % C.kv_heads, tl.program_id(1) // C.kv_heads * BM
    if PROMPTS:  # the longest work starts first
        row, chunk = find_row(
            rows, count, table.CHUNKS_BEFORE, tl.num_programs(0) - 1 - tl.program_id(0)
        )
        offset, served = chunk * SPAN, row.kind == table.PROMPT
    else:
        row, offset = load_row(rows, tl.program_id(0)), 0
        served = row.kind & WINDOW != 0
    begin, size, segments = _segments(row, window, cut)
    split, splits, start = tl.program_id(2), tl.num_programs(2), row.position
    first_node, stop = offset + first_pair // C.group, tl.minimum(row.width, offset + SPAN)
    if (served == 0) | (first_node >= stop) | (split >= segments):
        return

    pair, channel = first_pair + tl.arange(0, BM), tl.arange(0, C.BD)[None, :]
    node, query_head = offset + pair // C.group, head * C.group + pair % C.group
    token, live = (row.first + node)[:, None], node < stop
    inside = live[:, None] & (channel < C.dim)
    queries = tl.load(_at(q, token, query_head[:, None], channel, C), inside, 0.0)
    if PROMPTS:
        begin = tl.maximum(start + first_node - window + 1, 0)
        end = start + tl.minimum(stop, offset + (first_pair + BM - 1) // C.group + 1)
        tile = Tile(queries, start + node, window, scale)
        sums = _absorb_context(pages, layer, row, head, tile, begin, end, C, BN)
    else:
        lineage, depth = _lineage(row, node, live)
        tile = Tile(queries, start + depth, window, scale)
        earlier, sums = _no_sums(tile), _no_sums(tile)
        for segment in range(split, segments, splits):
            earlier, first = _merge(earlier, sums), begin + segment * size
            end = tl.minimum(first + size, start)
            sums = _absorb_context(pages, layer, row, head, tile, first, end, C, BN)
        # The window's own tokens belong to the last segment.
        own = tl.where(split == (segments - 1) % splits, stop, 0)
        sums = _merge(earlier, _absorb_window(sums, pages, layer, row, head, tile, lineage, own, C))
        if segments > 1:
            partial = _partial(partials, node, query_head, split, splits, C)
            tl.store(partial[:, None] + channel, sums[0], inside)
            tl.store(partial + C.dim, sums[1], live)
            tl.store(partial + C.dim + 1, sums[2], live)
            return
    result = sums[0] / tl.where(live, sums[2], 1.0)[:, None]
    tl.store(_at(out, token, query_head[:, None], channel, C), narrow(result, C.dtype), inside)


@kernel
def join_segments(
    rows: View, out: View, partials: tl.tensor, window: tl.int32, cut: Cut, splits: tl.int32,
    C: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    row, head, node = load_row(rows, tl.program_id(0)), tl.program_id(1), tl.program_id(2)
    _, _, segments = _segments(row, window, cut)
    if (row.kind & WINDOW == 0) | (node >= row.width) | (segments == 1):
        return
    group, channel, written = tl.arange(0, GROUPS), tl.arange(0, C.BD), tl.minimum(segments, splits)
    sums = _load_partial(_partial(partials, node, head, group, splits, C), group < written, C)
    for first in range(GROUPS, written, GROUPS):
        partial = _partial(partials, node, head, first + group, splits, C)
        sums = _merge(sums, _load_partial(partial, first + group < written, C))
    fade = tl.exp2(sums[1] - tl.max(sums[1], 0))
    result = tl.sum(sums[0] * fade[:, None], 0) / tl.sum(sums[2] * fade, 0)
    at = _at(out, row.first + node, head, channel, C)
    tl.store(at, narrow(result, C.dtype), channel < C.dim)


@kernel
def move_paths(rows: View, pages: Pages, C: tl.constexpr) -> None:
    """Move a path's nodes together, in order: each lands before every node still to be read."""
    row, layer = load_row(rows, tl.program_id(0)), tl.program_id(1)
    if (row.kind != table.PROMOTED) | (tl.load(row.fields + table.SHAPE) != table.TREE):
        return
    channel = tl.arange(0, C.BD)
    inside, offset = channel < C.dim, tl.program_id(2) * C.dim + channel
    path, place = tl.load(row.fields + table.PATH), row.position
    for node in tl.range(0, row.width, num_stages=1):
        kept = path >> node & 1
        moves = (kept != 0) & (place != row.position + node)
        if moves:
            old_key, old_value = _entries(pages, layer, row, row.position + node, moves, C)
            new_key, new_value = _entries(pages, layer, row, place, moves, C)
            key, value = tl.load(old_key + offset, inside), tl.load(old_value + offset, inside)
            tl.debug_barrier()
            tl.store(new_key + offset, key, inside)
            tl.store(new_value + offset, value, inside)
        place += kept
