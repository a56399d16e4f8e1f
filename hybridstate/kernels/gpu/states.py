"""Whole states, in every layer at once: folding a ring out, and moving what a commit keeps."""

import torch
import triton
import triton.language as tl

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.gpu.arithmetic import count_bits, top_bit
from hybridstate.kernels.gpu.convolution import ring_inputs, window_inputs
from hybridstate.kernels.gpu.history import (
    fold_stored,
    head_ring,
    head_state,
    load_folded,
    load_history,
    load_history_d,
    load_tile,
    round_tile,
    store_folded,
    store_tile,
    to_fold,
)
from hybridstate.kernels.gpu.launch import Marks, Pool, kernel, launch_often, prepared
from hybridstate.kernels.gpu.table import Row, checkpoint_at, checkpoint_range, load_row
from hybridstate.kernels.gpu.views import View, block, view
from hybridstate.kernels.rows import Rows

TILE = tl.constexpr(64)
LINE = tl.constexpr(1024)
#: Rows among which one program looks for checkpoints to write.
SEARCHED = tl.constexpr(64)


@triton.jit
def _place(rows: View, shares: tl.tensor) -> tl.tuple:
    """This program's row, and which of that row's `shares` programs per layer it is."""
    return load_row(rows, tl.program_id(0) // shares), tl.program_id(0) % shares


def _launch(
    buffers: Buffers, function: object, rows: Rows, layers: int, shares: int, *args: object
) -> None:
    C, pool, *_ = prepared(buffers)
    grid = rows.table.shape[0] * shares, layers
    launch_often(buffers, function, grid, pool, view(rows.table), rows.kinds, shares, *args, C)


@triton.jit
def move_window(
    pool: Pool,
    layer: tl.tensor,
    ring: tl.tensor,
    position: tl.tensor,
    window: tl.tensor,
    share: tl.tensor,
    shares: tl.tensor,
    TO_RING: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Copy the convolution's inputs before `position` from the ring to `window`, or back."""
    tap = tl.arange(0, 4 if C.taps <= 4 else 8)[:, None]
    for base in range(share * 256, C.conv_dim, shares * 256):
        channel = base + tl.arange(0, 256)[None, :]
        inside = (tap < C.taps) & (channel < C.conv_dim)
        in_ring = ring_inputs(pool.conv_ring, layer, ring, position, tap - C.taps, channel, C)
        in_window = window_inputs(window, channel, tap, C)
        tl.store(
            in_ring if TO_RING else in_window,
            tl.load(in_window if TO_RING else in_ring, inside),
            inside,
        )


@triton.jit
def copy_state(source: tl.tensor, target: tl.tensor, C: tl.constexpr) -> None:
    for lane in range(0, C.V, TILE):
        store_tile(target, lane, load_tile(source, lane, TILE, C), C)


@triton.jit
def write_state(
    pool: Pool,
    layer: tl.tensor,
    row: Row,
    head: tl.tensor,
    position: tl.tensor,
    target: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Write a head's state at `position` to `target`, which may be where it is stored."""
    stored = head_state(pool.ssm, layer, row.slot, head, C)
    if C.snapshots:
        copy_state(stored, target, C)
    else:
        ring = head_ring(pool, layer, row.ring, head, C)
        folded = load_folded(ring, 0)
        if C.scaled and position == folded:  # Encoding it again could choose other scales.
            copy_state(stored, target, C)
        else:
            keys, g = load_history(ring, folded, position - folded, C)
            history = to_fold(keys, g, C)
            # A long ring of large keys leaves little shared memory for the state's tiles.
            IS_BULKY: tl.constexpr = C.BH * C.BK > 8192
            ROWS: tl.constexpr = 16 if IS_BULKY and not C.roomy else TILE
            for lane in tl.range(0, C.V, ROWS, num_stages=3 if C.roomy and not IS_BULKY else 1):
                if ROWS < TILE:  # keys that are loaded for each tile need not stay there
                    keys, g = load_history(ring, folded, position - folded, C)
                    history = to_fold(keys, g, C)
                d = load_history_d(ring, folded, position - folded, lane, ROWS, C.BH, C)
                tile = fold_stored(stored, lane, d, history, C)
                store_tile(target, lane, round_tile(tile, layer, head, lane, position, C), C)


@kernel
def _fold(
    pool: Pool,
    rows: View,
    kinds: tl.int32,
    shares: tl.int32,
    first_layer: tl.int32,
    conv: View,
    ssm: View,
    in_place: tl.int32,
    C: tl.constexpr,
) -> None:
    layer = first_layer + tl.program_id(1)
    row, head = _place(rows, shares)
    if row.kind & kinds != 0:
        slot = tl.where(in_place != 0, row.slot, tl.program_id(0) // shares)
        write_state(pool, layer, row, head, row.position, head_state(ssm, layer, slot, head, C), C)
        window = block(conv, layer, slot, C.dtype, False)
        move_window(pool, layer, row.ring, row.position, window, head, shares, False, C)
        if not C.snapshots:
            if in_place != 0:
                store_folded(head_ring(pool, layer, row.ring, head, C), 0, C.V, row.position, C)


def fold(
    buffers: Buffers, layers: range, rows: Rows, into: tuple[torch.Tensor, torch.Tensor] | None
) -> None:
    """Write each row's window and state at its start: in its slot, or in its line of `into`."""
    C, pool, *_ = prepared(buffers)
    targets = (pool.conv, pool.ssm) if into is None else map(view, into)
    _launch(buffers, _fold, rows, len(layers), C.HV, layers.start, *targets, int(into is None))


@kernel
def _adopt(
    pool: Pool, rows: View, kinds: tl.int32, shares: tl.int32, layer: tl.int32, C: tl.constexpr
) -> None:
    row, head = _place(rows, shares)
    if row.kind & kinds != 0:
        end, window = row.position + row.width, block(pool.conv, layer, row.slot, C.dtype, False)
        move_window(pool, layer, row.ring, end, window, head, shares, True, C)
        if not C.snapshots:
            store_folded(head_ring(pool, layer, row.ring, head, C), 0, C.V, end, C)


def adopt(buffers: Buffers, layer: int, rows: Rows) -> None:
    """Take each row's slot as its window and state after its tokens."""
    _launch(buffers, _adopt, rows, 1, buffers.mixer.value_heads, layer)


@triton.jit
def _node_on_path(row: Row, depth: tl.tensor) -> tl.tensor:
    """The node that is the row's kept token number `depth`, counting from 1."""
    path, node = (
        tl.where(row.kind == table.PROMOTED, tl.load(row.fields + table.PATH), -1),
        tl.arange(0, 32),
    )
    return tl.sum((count_bits(path & (2 << node) - 1) < depth).to(tl.int32))


@triton.jit
def _kept_until(row: Row, kinds: tl.tensor) -> tl.tensor:
    return row.position + tl.where(row.kind & kinds != 0, tl.load(row.fields + table.KEPT), 0)


@triton.jit
def _write_checkpoints(
    pool: Pool,
    marks: Marks,
    layer: tl.tensor,
    row: Row,
    head: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
) -> None:
    first_mark, last_mark = checkpoint_range(marks, row.position, end)
    for mark in range(first_mark, last_mark):
        position, slot = checkpoint_at(marks, row, mark, row.position, end)
        if slot >= 0:
            target = head_state(pool.ssm, layer, slot, head, C)
            if C.snapshots and position < end:
                node = _node_on_path(row, position - row.position)
                snapshot = head_state(pool.snapshots, layer, row.ring, node * C.HV + head, C)
                copy_state(snapshot, target, C)
            else:
                write_state(pool, layer, row, head, position, target, C)
            window = block(pool.conv, layer, slot, C.dtype, False)
            move_window(pool, layer, row.ring, position, window, head, C.HV, False, C)


@kernel
def _checkpoint(
    pool: Pool, rows: View, count: tl.int32, kinds: tl.int32, marks: Marks, C: tl.constexpr
) -> None:
    # Few rows cross one, so a program searches many, for its own head and layer.
    numbers = tl.program_id(0) // C.HV * SEARCHED + tl.arange(0, SEARCHED)
    found = load_row(rows, tl.minimum(numbers, count - 1))
    ends = _kept_until(found, kinds)
    first_mark, last_mark = checkpoint_range(marks, found.position, ends)
    named = tl.load(found.fields + table.CHECKPOINT_AT)
    crosses = (last_mark > first_mark + 1) | ((named > found.position) & (named <= ends))
    left = tl.where(crosses, numbers, count)
    while tl.min(left) < count:
        row = load_row(rows, tl.min(left))
        head, end = tl.program_id(0) % C.HV, _kept_until(row, kinds)
        _write_checkpoints(pool, marks, tl.program_id(1), row, head, end, C)
        left = tl.where(left == tl.min(left), count, left)


def checkpoint(buffers: Buffers, rows: Rows) -> None:
    """Write the checkpoints that these rows' kept tokens cross."""
    C, pool, marks, *_ = prepared(buffers)
    count = rows.table.shape[0]
    grid = -(-count // SEARCHED.value) * C.HV, len(buffers.config.layers)
    launch_often(buffers, _checkpoint, grid, pool, view(rows.table), count, rows.kinds, marks, C)


@kernel
def _restore_snapshots(
    pool: Pool, rows: View, kinds: tl.int32, shares: tl.int32, C: tl.constexpr
) -> None:
    layer = tl.program_id(1)
    row, head = _place(rows, shares)
    leaf = top_bit(tl.load(row.fields + table.PATH))
    if (row.kind == table.PROMOTED) & (leaf >= 0):
        snapshot = head_state(pool.snapshots, layer, row.ring, leaf * C.HV + head, C)
        copy_state(snapshot, head_state(pool.ssm, layer, row.slot, head, C), C)


def restore_snapshots(buffers: Buffers, rows: Rows) -> None:
    _launch(
        buffers, _restore_snapshots, rows, len(buffers.config.layers), buffers.mixer.value_heads
    )


@triton.jit
def _gather_path(
    ring: tl.tensor,
    row: Row,
    path: tl.tensor,
    share: tl.tensor,
    shares: tl.tensor,
    HEADS: tl.constexpr,
    LENGTH: tl.constexpr,
    SIZE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Move the path's entries together in a ring of `[HEADS, LENGTH, SIZE]`.

    No entry moves forward and a thread keeps to its own elements, so none is lost unread.
    """
    for base in range(share * LINE, HEADS * SIZE, shares * LINE):
        index = base + tl.arange(0, LINE)
        at, place = ring + index // SIZE * (LENGTH * SIZE) + index % SIZE, 0
        for node in range(top_bit(path) + 1):
            if path >> node & 1 != 0:
                if place != node:
                    entry = tl.load(
                        at + (row.position + node) % LENGTH * SIZE, index < HEADS * SIZE
                    )
                    tl.store(
                        at + (row.position + place) % LENGTH * SIZE, entry, index < HEADS * SIZE
                    )
                place += 1


@kernel
def _gather_paths(
    pool: Pool, rows: View, kinds: tl.int32, shares: tl.int32, C: tl.constexpr
) -> None:
    layer = tl.program_id(1)
    row, share = _place(rows, shares)
    path = tl.load(row.fields + table.PATH)
    if (row.kind == table.PROMOTED) & (path & path + 1 != 0):  # a prefix is in place already
        inputs = block(pool.conv_ring, layer, row.ring, C.dtype, C.aligned)
        _gather_path(inputs, row, path, share, shares, 1, C.taps + C.width, C.conv_dim, C)
        if not C.snapshots:
            ring = head_ring(pool, layer, row.ring, 0, C)
            _gather_path(ring.d, row, path, share, shares, C.HV, C.history, C.V, C)
            _gather_path(
                ring.k, row, path, shares - 1 - share, shares, C.H, C.history + C.width, C.K, C
            )
            _gather_path(
                ring.g,
                row,
                path,
                (share + 2) % shares,
                shares,
                C.HV,
                C.history + C.width,
                C.K if C.channel_decay else 1,
                C,
            )


def gather_paths(buffers: Buffers, rows: Rows) -> None:
    shares = min(8, -(-buffers.mixer.conv_dim // LINE.value))
    _launch(buffers, _gather_paths, rows, len(buffers.config.layers), shares)
