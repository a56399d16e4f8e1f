"""After the layers, on an engine's slots: the commit, and states written out of their rings."""

import torch
import triton
import triton.language as tl

from hybridstate.kernels import rows as table
from hybridstate.kernels import slots as engine
from hybridstate.kernels.gpu.arithmetic import count_bits
from hybridstate.kernels.gpu.convolution import window_inputs
from hybridstate.kernels.gpu.cursors import accepted_path
from hybridstate.kernels.gpu.history import head_state
from hybridstate.kernels.gpu.internals import as_sent, number
from hybridstate.kernels.gpu.launch import Pool, kernel, launch_often
from hybridstate.kernels.gpu.seals import (
    BookViews,
    all_groups,
    any_of,
    are_tied,
    layer_pool,
    load_slots,
    owners_of,
    read_seals,
    report,
    slot_arguments,
    slot_in,
)
from hybridstate.kernels.gpu.states import SEARCHED, copy_state, move_window, write_state
from hybridstate.kernels.gpu.table import Row, load_row
from hybridstate.kernels.gpu.views import View, block, is_given, load_index, start, view
from hybridstate.kernels.slots import SlotBuffers, Tables, Verdicts


@triton.jit
def _group_table(tables: View, group: tl.tensor) -> View:
    address = tables.address + as_sent(group * number(tables.outer) * 4)  # an int32 has 4 bytes
    return View(address, tables.middle, tables.inner, tables.inner)


@triton.jit
def _name_checkpoint(
    books: BookViews, at: tl.tensor, row: Row, path: tl.tensor, targets: View, nodes: View
) -> tl.tensor:
    """Put the checkpoint that the commit names, if any, in the row. Returns its fault."""
    entry, exists = tl.program_id(0), all_groups(books)[1]
    slots, named, in_pools = load_slots(books, targets, entry)
    node = load_index(nodes, entry, 0, True)
    wanted, bit = named & (node >= 0), (node & 31).to(tl.int32)
    sound = in_pools & (any_of(exists & (slots == tl.load(at + table.SLOT, exists, 0))) == 0)
    sound &= (node < row.width) & (path >> bit & 1 != 0)
    if wanted & sound:
        tl.store(at + table.CHECKPOINT_AT, row.position + count_bits(path & (2 << bit) - 1), exists)
        tl.store(at + table.CHECKPOINT_SLOT, slots, exists)
    return tl.where(wanted & (sound == 0), table.BAD_CHECKPOINT, 0)


@kernel
def _accept_slots(
    pool: Pool,
    books: BookViews,
    tables: View,
    first_ticket: tl.int32,
    counts: View,
    leaves: View,
    named_slots: View,
    checkpoint_slots: View,
    checkpoint_nodes: View,
    C: tl.constexpr,
) -> None:
    entry = tl.program_id(0)
    group, exists = all_groups(books)
    at = block(tables, group, entry, tl.int32, False)
    row = load_row(_group_table(tables, 0), entry)
    kept = tl.full((), 0, tl.int32)
    if row.kind == table.VERIFY:
        owed = start(books.owed, tl.int32) + row.ring
        awaited = tl.load(owed) == first_ticket + entry
        slots = tl.load(at + table.SLOT, exists, 0).to(tl.int64)
        seals = read_seals(pool, books, slots, awaited, C)
        path, faults = accepted_path(row.fields, counts, leaves, named_slots, entry, awaited)
        if awaited & are_tied(books, slots, seals, row.ring):
            faults |= _name_checkpoint(books, at, row, path, checkpoint_slots, checkpoint_nodes)
            kept = tl.where(faults == 0, path, 0)
            tl.store(start(books.committed, tl.int32) + row.ring, row.position + count_bits(kept))
            report(books, row.ring, faults)
        else:  # the row is stale, which is harmless unless a fold took its state away too early
            folded = tl.load(owners_of(books, row.ring)) == engine.FOLDED - row.slot
            report(books, row.ring, tl.where(awaited & folded & (path != 0), table.EARLY_FOLD, 0))
        tl.store(owed, 0, awaited)
    if row.kind & (table.VERIFY | table.PROMOTED) != 0:
        tl.store(at + table.KIND, table.PROMOTED, exists)
        tl.store(at + table.KEPT, count_bits(kept), exists)
        tl.store(at + table.PATH, kept, exists)


def accept_slots(buffers: SlotBuffers, tables: Tables, verdicts: Verdicts) -> None:
    """Move the cursor of each row that still awaits this commit, and record its path."""
    C, pool, books = slot_arguments(buffers)
    views = [view(tensor, torch.int64) for tensor in verdicts]
    arguments = pool, books, view(tables.fields), tables.first_ticket, *views, C
    launch_often(buffers, _accept_slots, (tables.fields.shape[1],), *arguments, num_warps=1)


@kernel
def _plan_folds(
    pool: Pool,
    books: BookViews,
    tables: View,
    sources: View,
    into: View,
    mask: View,
    C: tl.constexpr,
) -> None:
    entry = tl.program_id(0)
    group, exists = all_groups(books)
    slots, named, in_pools = load_slots(books, sources, entry)
    targets, has_target, target_in_pools = load_slots(books, into, entry)
    flags = start(mask, tl.int8) + entry * number(mask.outer)
    live = named & has_target & (tl.load(flags, is_given(mask), 1) != 0)
    in_place = any_of(exists & (targets != slots)) == 0
    sound = in_pools & target_in_pools & (in_place | (any_of(exists & (targets == slots)) == 0))
    seals = read_seals(pool, books, slots, live & sound, C)
    lags, sealed_with = any_of(seals != engine.UNSEALED), tl.max(seals)
    ring = tl.where(lags & (sealed_with < number(books.num_rings)), sealed_with, 0)
    is_tied = lags & are_tied(books, slots, seals, ring)
    # Were a slot named twice, its tokens would be folded twice, so only the first to ask goes on.
    slot, owner = slot_in(slots, 0).to(tl.int32), owners_of(books, ring)
    before = tl.load(owner, volatile=True)
    if is_tied & in_place:
        before = tl.atomic_xchg(owner, engine.FOLDED - slot, sem="relaxed")
    repeated = in_place & (before == engine.FOLDED - slot)

    kind = tl.where(live & sound & (lags == 0) & (in_place == 0), table.COPY, table.PADDING)
    kind = tl.where(is_tied & (repeated == 0), table.FLUSH, kind)
    at = block(tables, group, entry, tl.int32, False)
    tl.store(at + table.KIND, kind, exists)
    tl.store(at + table.SLOT, slots, exists)
    tl.store(at + table.RING, ring, exists)
    tl.store(at + table.CHECKPOINT_AT, tl.load(start(books.committed, tl.int32) + ring), exists)
    tl.store(at + table.CHECKPOINT_SLOT, targets, exists)
    faults = tl.where(lags & (is_tied == 0) & (repeated == 0), table.LOST_RING, 0)
    report(books, sealed_with, tl.where(live & (sound == 0), table.BAD_ROW, faults))


def plan_folds(
    buffers: SlotBuffers,
    tables: Tables,
    slots: torch.Tensor,
    into: torch.Tensor,
    mask: torch.Tensor | None,
) -> None:
    """Fill the tables with what `write_slots` must do to put each slot's whole state in `into`."""
    C, pool, books = slot_arguments(buffers)
    views = [view(tensor, torch.int64) for tensor in (tables.fields, slots, into, mask)]
    launch_often(buffers, _plan_folds, (slots.shape[1],), pool, books, *views, C, num_warps=1)


@triton.jit
def _copy_window(source: tl.tensor, target: tl.tensor, head: tl.tensor, C: tl.constexpr) -> None:
    for base in range(head * 256, C.conv_dim * C.taps, C.HV * 256):
        index = base + tl.arange(0, 256)
        channel, tap, inside = index // C.taps, index % C.taps, index < C.conv_dim * C.taps
        values = tl.load(window_inputs(source, channel, tap, C), inside)
        tl.store(window_inputs(target, channel, tap, C), values, inside)


@triton.jit
def _write_slot(pool: Pool, layer: tl.tensor, row: Row, head: tl.tensor, C: tl.constexpr) -> None:
    position = tl.load(row.fields + table.CHECKPOINT_AT)
    slot = tl.load(row.fields + table.CHECKPOINT_SLOT)
    state = head_state(pool.ssm, layer, slot, head, C)
    window = block(pool.conv, layer, slot, C.dtype, False)
    if row.kind == table.COPY:
        copy_state(head_state(pool.ssm, layer, row.slot, head, C), state, C)
        _copy_window(block(pool.conv, layer, row.slot, C.dtype, False), window, head, C)
    else:
        write_state(pool, layer, row, head, position, state, C)
        move_window(pool, layer, row.ring, position, window, head, C.HV, False, C)


@kernel
def _write_slots(
    pool: Pool, books: BookViews, tables: View, count: tl.int32, kinds: tl.int32, C: tl.constexpr
) -> None:
    # Few rows have a state to write, so a program searches many, for its own head and layer.
    head, layer = tl.program_id(0) % C.HV, tl.program_id(1)
    own, group = layer_pool(pool, books, layer)
    rows = _group_table(tables, group)
    numbers = tl.program_id(0) // C.HV * SEARCHED + tl.arange(0, SEARCHED)
    found = load_row(rows, tl.minimum(numbers, count - 1))
    end = found.position + tl.load(found.fields + table.KEPT)
    reached = tl.load(found.fields + table.CHECKPOINT_AT) <= end
    reached |= found.kind & (table.FLUSH | table.COPY) != 0
    named = tl.load(found.fields + table.CHECKPOINT_SLOT) >= 0
    left = tl.where((found.kind & kinds != 0) & named & reached, numbers, count)
    while tl.min(left) < count:
        _write_slot(own, layer, load_row(rows, tl.min(left)), head, C)
        left = tl.where(left == tl.min(left), count, left)


def write_slots(buffers: SlotBuffers, tables: Tables, kinds: int) -> None:
    """For rows of these kinds, write the state at the row's checkpoint to its checkpoint's slot."""
    C, pool, books = slot_arguments(buffers)
    count = tables.fields.shape[1]
    grid = -(-count // SEARCHED.value) * C.HV, len(buffers.by_layer)
    launch_often(buffers, _write_slots, grid, pool, books, view(tables.fields), count, kinds, C)
