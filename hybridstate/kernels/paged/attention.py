"""The Triton kernels of paged attention.

A program serves the query heads of one KV head together: its tile's rows are (token, head) pairs.
A window's context is cut into segments, by its own length alone, which run in parallel.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridstate.kernels import rows as table
from hybridstate.kernels.gpu.arithmetic import INTERPRETED, count_bits, narrow, widen
from hybridstate.kernels.gpu.table import ancestors

#: Fewer tokens than this are not worth a program of their own.
LEAST_SEGMENT = tl.constexpr(256)
#: Below any score, but finite, so that a query that has seen nothing yet makes no NaN.
LOWEST = tl.constexpr(-1e30)

WINDOW = tl.constexpr(table.VERIFY | table.EXTEND)


class Pool(NamedTuple):
    """One layer's pages."""

    key_pages: Any
    value_pages: Any
    key_stride: int
    value_stride: int
    page_table: Any
    table_stride: int


class Heads(NamedTuple):
    """A `[tokens, heads, dim]` tensor."""

    start: Any
    token_stride: int
    head_stride: int
    channel_stride: int


@triton.jit
def _find_row(
    rows: tl.tensor, num_rows: tl.tensor, columns: tl.tensor, column: tl.tensor, value: tl.tensor
) -> tl.tensor:
    """The last row whose `column`, a running sum, is at most `value`. Empty rows come last."""
    low, high = num_rows * 0, num_rows - 1
    while low < high:
        middle = (low + high + 1) // 2
        row = rows + middle * columns
        reached = (tl.load(row + column) <= value) & (tl.load(row + table.WIDTH) > 0)
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return rows + low * columns


@triton.jit
def _find_token(
    rows: tl.tensor, num_rows: tl.tensor, columns: tl.tensor, token: tl.tensor
) -> tuple:
    """A packed token's row, its node there, and whether it is to be served."""
    row = _find_row(rows, num_rows, columns, table.FIRST, token)
    node = token - tl.load(row + table.FIRST)
    return (
        row,
        node,
        (tl.load(row + table.KIND) & (WINDOW | table.PROMPT) != 0)
        & (node < tl.load(row + table.WIDTH)),
    )


@triton.jit
def _lineage(row: tl.tensor, node: tl.tensor, exists: tl.tensor) -> tuple:
    """The bits of a window's node and its ancestors, and its depth."""
    mask, in_tree = ancestors(row, node, exists), tl.load(row + table.SHAPE) == table.TREE
    return mask, tl.where(in_tree, count_bits(mask) - 1, node)


@triton.jit
def _entries(
    pool: Pool, row: tl.tensor, index: tl.tensor, exists: tl.tensor, PAGE: tl.constexpr,
    TOKEN: tl.constexpr,
) -> tuple:  # fmt: skip
    """Where the keys and the values at `index` of the row's request begin."""
    keys, values, key_stride, value_stride, page_table, table_stride = pool
    pages = page_table + tl.load(row + table.RING).to(tl.int64) * table_stride
    page = tl.load(pages + index // PAGE, exists, 0).to(tl.int64)
    within = (index % PAGE).to(tl.int64) * TOKEN
    return keys + page * key_stride + within, values + page * value_stride + within


@triton.jit
def _at(tensor: Heads, token: tl.tensor, head: tl.tensor, channel: tl.tensor) -> tl.tensor:
    start, token_stride, head_stride, channel_stride = tensor
    return (
        start
        + token.to(tl.int64) * token_stride
        + head.to(tl.int64) * head_stride
        + channel * channel_stride
    )


@triton.jit(do_not_specialize=["num_rows", "columns"], do_not_specialize_on_alignment=["rows"])
def place_tokens(rows: tl.tensor, num_rows: tl.tensor, columns: tl.tensor, out: tl.tensor) -> None:
    token = tl.program_id(0)
    row, node, live = _find_token(rows, num_rows, columns, token)
    _, depth = _lineage(row, node, live & (tl.load(row + table.KIND) != table.PROMPT))
    tl.store(out + token, tl.where(live, tl.load(row + table.POSITION) + depth, 0))


@triton.jit(do_not_specialize=["num_rows", "columns"], do_not_specialize_on_alignment=["rows"])
def append(
    rows: tl.tensor, num_rows: tl.tensor, columns: tl.tensor, pool: Pool, k: Heads, v: Heads,
    out: Heads, PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Store one token's key and value for one head, or zero its output if it is padding."""
    token, head, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_D)
    row, node, live = _find_token(rows, num_rows, columns, token)
    inside = channel < DIM
    if live:
        key, value = _entries(
            pool, row, tl.load(row + table.POSITION) + node, live, PAGE, KV_HEADS * DIM
        )
        tl.store(key + head * DIM + channel, tl.load(_at(k, token, head, channel), inside), inside)
        tl.store(
            value + head * DIM + channel, tl.load(_at(v, token, head, channel), inside), inside
        )
    else:
        for member in range(GROUP):
            tl.store(_at(out, token, head * GROUP + member, channel), 0.0, inside)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # whose bf16 products are wrong
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _load_block(
    pool: Pool, row: tl.tensor, index: tl.tensor, exists: tl.tensor, head: tl.tensor,
    PAGE: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tuple:  # fmt: skip
    key, value = _entries(pool, row, index, exists, PAGE, KV_HEADS * DIM)
    channel = tl.arange(0, BLOCK_D)[None, :]
    inside = exists[:, None] & (channel < DIM)
    offset = head * DIM + channel
    return tl.load(key[:, None] + offset, inside, 0.0), tl.load(
        value[:, None] + offset, inside, 0.0
    )


@triton.jit
def _absorb(
    total: tl.tensor, peak: tl.tensor, weight: tl.tensor, scores: tl.tensor, visible: tl.tensor,
    values: tl.tensor,
) -> tuple:  # fmt: skip
    """One block of an online softmax, whose scores are in base 2."""
    scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    fade, shares = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
    total = _dot(narrow(shares, values.dtype), values, total * fade[:, None])
    return total, new_peak, weight * fade + tl.sum(shares, 1)


@triton.jit
def _segments(start: tl.tensor, window: tl.tensor, splits: tl.tensor) -> tuple:
    """Where a window's context begins, the size of its segments, and their number."""
    begin = tl.maximum(start - window + 1, 0)
    size = tl.maximum(tl.cdiv(start - begin, splits * 64) * 64, LEAST_SEGMENT)
    return begin, size, tl.maximum(tl.cdiv(start - begin, size), 1)


@triton.jit
def _partial(
    partials: tl.tensor, node: tl.tensor, head: tl.tensor, split: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A segment's result for this program's row: weighted sum, peak, weight, and padding."""
    place = node.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    return partials + ((place * HEADS + head) * splits + split) * (DIM + 4)


@triton.jit(
    do_not_specialize=["num_rows", "columns", "window", "splits"],
    do_not_specialize_on_alignment=["rows"],
)
def attend(
    rows: tl.tensor, num_rows: tl.tensor, columns: tl.tensor, pool: Pool, q: Heads, out: Heads,
    partials: tl.tensor, scale: tl.tensor, window: tl.tensor, splits: tl.tensor, PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPAN: tl.constexpr, PROMPTS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of up to `SPAN` tokens: a chunk of a prompt, or a window with a segment of context."""
    head, split = tl.program_id(1) % KV_HEADS, tl.program_id(2)
    first_pair = tl.program_id(1) // KV_HEADS * BLOCK_M
    if PROMPTS:
        chunk = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest work starts first
        row = _find_row(rows, num_rows, columns, table.CHUNKS_BEFORE, chunk)
        offset, served = (chunk - tl.load(row + table.CHUNKS_BEFORE)) * SPAN, table.PROMPT
    else:
        row, offset, served = rows + tl.program_id(0) * columns, 0, WINDOW
    start, stop = (
        tl.load(row + table.POSITION),
        tl.minimum(tl.load(row + table.WIDTH), offset + SPAN),
    )
    begin, size, count = _segments(start, window, splits)
    first_node = offset + first_pair // GROUP
    if (tl.load(row + table.KIND) & served == 0) | (first_node >= stop) | (split >= count):
        return

    pair, channel = first_pair + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    node, query_head = offset + pair // GROUP, head * GROUP + pair % GROUP
    token, live = tl.load(row + table.FIRST) + node, node < stop
    inside = live[:, None] & (channel < DIM)
    queries = tl.load(_at(q, token[:, None], query_head[:, None], channel), inside, 0.0)
    if PROMPTS:
        depth = node
        begin = tl.maximum(start + first_node - window + 1, 0)
        end = start + tl.minimum(stop, offset + (first_pair + BLOCK_M - 1) // GROUP + 1)
    else:
        lineage, depth = _lineage(row, node, live)
        begin += split * size
        end = tl.minimum(begin + size, start)

    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    peak, weight = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for block in range(begin, end, BLOCK_N):
        index = block + tl.arange(0, BLOCK_N)
        keys, values = _load_block(
            pool, row, index, index < end, head, PAGE, KV_HEADS, DIM, BLOCK_D
        )
        distance = (start + depth)[:, None] - index[None, :]
        visible = (distance >= 0) & (distance < window) & (index < end)[None, :]
        scores = _dot(queries, tl.trans(keys), None) * scale
        total, peak, weight = _absorb(total, peak, weight, scores, visible, values)

    if not PROMPTS:
        # The window's own tokens belong to the last segment.
        for block in tl.range(0, tl.where(split == count - 1, stop, 0), 16, num_stages=1):
            other = block + tl.arange(0, 16)
            own_keys, own_values = _load_block(
                pool, row, start + other, other < stop, head, PAGE, KV_HEADS, DIM, BLOCK_D
            )
            _, other_depth = _lineage(row, other, other < stop)
            related = lineage[:, None] >> other[None, :] & 1 != 0
            related &= depth[:, None] - other_depth[None, :] < window
            # A zero share does not stop NaN, so it moves from the value to the masked score.
            finite = tl.abs(widen(own_values)) < float("inf")
            spoilt = tl.min(finite.to(tl.int32), 1) == 0
            own_scores = _dot(queries, tl.trans(own_keys), None) * scale
            own_scores = tl.where(spoilt[None, :], float("nan"), own_scores)
            own_values = tl.where(finite, own_values, tl.zeros_like(own_values))
            total, peak, weight = _absorb(total, peak, weight, own_scores, related, own_values)
        if count > 1:
            partial = _partial(partials, node, query_head, split, splits, KV_HEADS * GROUP, DIM)
            tl.store(partial[:, None] + channel, total, inside)
            tl.store(partial + DIM, peak, live)
            tl.store(partial + DIM + 1, weight, live)
            return
    tl.store(
        _at(out, token[:, None], query_head[:, None], channel),
        total / tl.where(live, weight, 1.0)[:, None],
        inside,
    )


@triton.jit(
    do_not_specialize=["columns", "window", "splits"], do_not_specialize_on_alignment=["rows"]
)
def join_segments(
    rows: tl.tensor, columns: tl.tensor, out: Heads, partials: tl.tensor, window: tl.tensor,
    splits: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    row, head, node = rows + tl.program_id(0) * columns, tl.program_id(1), tl.program_id(2)
    _, _, count = _segments(tl.load(row + table.POSITION), window, splits)
    if (
        (tl.load(row + table.KIND) & WINDOW == 0)
        | (node >= tl.load(row + table.WIDTH))
        | (count == 1)
    ):
        return
    token, split = tl.load(row + table.FIRST) + node, tl.arange(0, MOST_SPLITS)
    channel, used = tl.arange(0, BLOCK_D), split < count
    partial = _partial(partials, node, head, split, splits, HEADS, DIM)
    peak = tl.load(partial + DIM, used, LOWEST)
    fade = tl.exp2(peak - tl.max(peak, 0))
    weight = tl.sum(tl.load(partial + DIM + 1, used, 0.0) * fade, 0)
    total = tl.load(
        partial[:, None] + channel[None, :], used[:, None] & (channel < DIM)[None, :], 0.0
    )
    tl.store(
        _at(out, token, head, channel), tl.sum(total * fade[:, None], 0) / weight, channel < DIM
    )


@triton.jit(do_not_specialize=["columns"], do_not_specialize_on_alignment=["rows"])
def move_paths(
    rows: tl.tensor, columns: tl.tensor, pool: Pool, key_layer_stride: tl.tensor,
    value_layer_stride: tl.tensor, PAGE: tl.constexpr, TOKEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Move a path's nodes together, in order: each lands before every node still to be read."""
    row, layer = rows + tl.program_id(0) * columns, tl.program_id(1).to(tl.int64)
    if (tl.load(row + table.KIND) != table.SPENT) | (tl.load(row + table.SHAPE) != table.TREE):
        return
    element = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    in_keys, in_values = layer * key_layer_stride + element, layer * value_layer_stride + element
    start, path, inside = tl.load(row + table.POSITION), tl.load(row + table.PATH), element < TOKEN
    place = start * 0
    for node in tl.range(0, tl.load(row + table.WIDTH), num_stages=1):
        kept = path >> node & 1
        moves = (kept != 0) & (place != node)
        if moves:
            old_key, old_value = _entries(pool, row, start + node, moves, PAGE, TOKEN)
            new_key, new_value = _entries(pool, row, start + place, moves, PAGE, TOKEN)
            key, value = tl.load(old_key + in_keys, inside), tl.load(old_value + in_values, inside)
            tl.debug_barrier()
            tl.store(new_key + in_keys, key, inside)
            tl.store(new_value + in_values, value, inside)
        place += kept
