"""A step's bookkeeping on the device: where rows start, their trees, and what they keep."""

import torch
import triton
import triton.language as tl

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.gpu.arithmetic import count_bits
from hybridstate.kernels.gpu.internals import number
from hybridstate.kernels.gpu.launch import CursorViews, kernel, launch_often, prepared
from hybridstate.kernels.gpu.table import ancestors, row_fields
from hybridstate.kernels.gpu.views import View, is_given, load_index, start, view
from hybridstate.kernels.rows import Accepted, Rows

BLOCK = tl.constexpr(256)


@triton.jit
def _rows(rows: View, base: tl.tensor, count: tl.tensor) -> tl.tuple:
    """A block of rows: their numbers, fields, kinds (0 past the end) and rings."""
    numbers = base + tl.arange(0, BLOCK)
    at, inside = row_fields(rows, numbers), numbers < count
    return numbers, at, tl.load(at + table.KIND, inside, 0), tl.load(at + table.RING, inside, 0)


@triton.jit
def _cursors(cursors: CursorViews, ring: tl.tensor) -> tl.tuple:
    """Pointers to these rings' `committed` and `owed`."""
    return start(cursors.committed, tl.int32) + ring, start(cursors.owed, tl.int32) + ring


@triton.jit
def _flag(cursors: CursorViews, ring: tl.tensor, faults: tl.tensor) -> None:
    tl.atomic_or(start(cursors.faults, tl.int32) + ring, faults, faults != 0, sem="relaxed")
    tl.atomic_or(start(cursors.all_faults, tl.int32) + 0 * ring, faults, faults != 0, sem="relaxed")


@kernel
def _begin(
    cursors: CursorViews, staged: View, rows: View, count: tl.int32, replayed: tl.int32
) -> None:
    # One program, so that the report at the end covers every row on every rank alike.
    size = count * number(rows.outer).to(tl.int32)
    for base in range(0, size, 32 * BLOCK):
        index = base + tl.arange(0, 32 * BLOCK)
        values = tl.load(start(staged, tl.int32) + index, index < size)
        tl.store(start(rows, tl.int32) + index, values, index < size)
    tl.debug_barrier()
    for base in range(0, count, BLOCK):
        numbers, at, kind, ring = _rows(rows, base, count)
        live, stepping = kind > table.PADDING, (kind > table.PADDING) & (kind != table.FLUSH)
        committed, owed = _cursors(cursors, ring)
        position, debt = tl.load(committed, live), tl.load(owed, live, 0)
        tl.store(committed, position + tl.load(at + table.KEPT, live), stepping)
        tl.store(at + table.POSITION, position, live)
        tl.store(row_fields(staged, numbers) + table.POSITION, position, live)
        due = table.OWES_RUN + tl.where(kind == table.VERIFY, table.OWES_PROMOTE, 0)
        tl.store(owed, due * replayed, stepping)
        fault = tl.where(debt & table.OWES_RUN != 0, table.NOT_RUN, table.MISSING_PROMOTE)
        _flag(cursors, ring, tl.where(stepping & (debt != 0), fault, 0))
        receiver = tl.load(at + table.RECEIVER_RING, kind == table.FLUSH, -1)
        lost = tl.load(start(cursors.faults, tl.int32) + ring, receiver >= 0, 0) & table.NOT_RUN
        _flag(
            cursors,
            receiver,
            tl.where((receiver >= 0) & (debt == table.OWES_RUN), table.NOT_RUN, lost),
        )
    tl.debug_barrier()
    tl.store(row_fields(staged, count), tl.load(start(cursors.all_faults, tl.int32), volatile=True))


def begin(buffers: Buffers, staged: torch.Tensor, rows: Rows, replayed: bool) -> None:
    """Copy `staged` to the table, and record each row's start in both; its last row gets faults."""
    arguments = prepared(buffers).cursors, view(staged), view(rows.table), rows.table.shape[0]
    launch_often(buffers, _begin, (1,), *arguments, int(replayed), num_warps=8)


def _launch_on_rows(buffers: Buffers, function: object, rows: Rows, *args: object) -> None:
    count = rows.table.shape[0]
    blocks, cursors = -(-count // BLOCK.value), prepared(buffers).cursors
    launch_often(buffers, function, (blocks,), cursors, view(rows.table), count, *args, num_warps=8)


@kernel
def _start_run(cursors: CursorViews, rows: View, count: tl.int32) -> None:
    _, at, kind, ring = _rows(rows, tl.program_id(0) * BLOCK, count)
    live = kind > table.PADDING
    committed, owed = _cursors(cursors, ring)
    debt, end = (
        tl.load(owed, live, 0),
        tl.load(at + table.POSITION, live) + tl.load(at + table.KEPT, live),
    )
    awaited = tl.where(kind == table.VERIFY, table.OWES_PROMOTE, table.OWES_RUN)
    current = (debt & awaited != 0) & (tl.load(committed, live) == end) & (kind != table.PROMOTED)
    stale = live & (current == 0)
    _flag(cursors, ring, tl.where(stale, table.SECOND_RUN, 0))
    tl.store(at + table.KIND, table.PADDING, stale & (kind != table.PROMOTED))
    tl.store(owed, debt & table.OWES_PROMOTE, current)


def start_run(buffers: Buffers, rows: Rows) -> None:
    """Note that a frame's layers are running, and turn rows whose step is over into padding."""
    _launch_on_rows(buffers, _start_run, rows)


@kernel
def _set_parents(
    cursors: CursorViews,
    rows: View,
    count: tl.int32,
    parents: View,
    given: tl.int32,
    by_row: tl.int32,
) -> None:
    numbers, at, kind, ring = _rows(rows, tl.program_id(0) * BLOCK, count)
    live = kind == table.VERIFY
    entry = tl.where(by_row != 0, numbers, tl.load(at + table.VERIFIES_BEFORE, live, 0))
    width = tl.load(at + table.WIDTH, live, 0)
    sound = width <= given
    for node in range(given):
        exists = node < width
        parent = load_index(parents, entry, node, exists)
        valid = (parent < node) & (parent >= tl.minimum(node, 1) - 1)
        sound &= valid | (exists == 0)
        inherited = tl.load(at + table.ANCESTORS + parent, exists & valid & (parent >= 0), 0)
        tl.store(at + table.ANCESTORS + node, inherited | 1 << node, exists)
    tl.store(at + table.SHAPE, tl.where(sound, table.TREE, table.NOT_A_TREE), live)
    _flag(cursors, ring, tl.where(sound, 0, table.BAD_TREE))


def set_parents(buffers: Buffers, rows: Rows, parents: torch.Tensor, by_row: bool) -> None:
    _launch_on_rows(
        buffers, _set_parents, rows, view(parents, torch.int64), parents.shape[1], int(by_row)
    )


@triton.jit
def accepted_path(
    fields: tl.tensor, counts: View, leaves: View, slots: View, entry: tl.tensor, listed: tl.tensor
) -> tl.tuple:
    """The nodes that a row's `entry` keeps, one bit each, and the faults in that entry."""
    has_counts, has_leaves = is_given(counts), is_given(leaves)
    accepted = load_index(counts, entry, 0, listed)
    leaf = tl.where(has_leaves, load_index(leaves, entry, 0, listed), accepted - 1)
    shape = tl.load(fields + table.SHAPE)
    in_range = listed & (leaf >= -1) & (leaf < tl.load(fields + table.WIDTH))
    keeps = in_range & (leaf >= 0) & (shape != table.NOT_A_TREE)
    node = tl.where(keeps, leaf, 0).to(tl.int32)
    path = tl.where(keeps, ancestors(fields, node, keeps), 0)

    disagree = (
        has_counts & has_leaves & (accepted != count_bits(path)) & (shape != table.NOT_A_TREE)
    )
    faults = tl.where((in_range == 0) | disagree, table.BAD_COUNT, 0)
    faults |= tl.where((shape == table.TREE) & (has_leaves == 0), table.TREE_BY_COUNTS, 0)
    misplaced = load_index(slots, entry, 0, listed) != tl.load(fields + table.SLOT)
    return path, faults | tl.where(is_given(slots) & misplaced, table.WRONG_SLOT, 0)


@kernel
def _accept(
    cursors: CursorViews,
    rows: View,
    count: tl.int32,
    counts: View,
    leaves: View,
    slots: View,
    given: tl.int32,
    first_row: tl.int32,
) -> None:
    numbers, at, kind, ring = _rows(rows, tl.program_id(0) * BLOCK, count)
    live, promoted = kind == table.VERIFY, kind == table.PROMOTED
    committed, owed = _cursors(cursors, ring)
    entry = tl.where(
        first_row < 0, tl.load(at + table.VERIFIES_BEFORE, live, 0), numbers - first_row
    )
    listed = live & (entry >= 0) & (entry < given)
    fields = tl.where(live, at, start(rows, tl.int32))
    path, faults = accepted_path(fields, counts, leaves, slots, entry, listed)
    faults |= tl.where(tl.load(owed, live, 0) & table.OWES_RUN != 0, table.NOT_RUN, 0)
    faults = tl.where(live, faults, tl.where(promoted, table.SECOND_PROMOTE, 0))
    _flag(cursors, ring, faults)

    path = tl.where(faults == 0, path, 0)
    tl.store(committed, tl.load(at + table.POSITION, live) + count_bits(path), live)
    tl.store(owed, 0, live)
    tl.store(at + table.KIND, table.PROMOTED, live)
    tl.store(at + table.KEPT, count_bits(path), live | promoted)
    tl.store(at + table.PATH, path, live | promoted)


def accept(buffers: Buffers, rows: Rows, accepted: Accepted) -> None:
    """Move each Verify row's cursor past its accepted path, and record that path in the table."""
    given = min(tensor.shape[0] for tensor in accepted[:3] if tensor is not None)
    views = [view(tensor, torch.int64) for tensor in accepted[:3]]
    first_row = -1 if accepted.first_row is None else accepted.first_row
    _launch_on_rows(buffers, _accept, rows, *views, given, first_row)
