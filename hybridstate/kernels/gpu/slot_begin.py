"""Beginning a step on an engine's slots, in one kernel.

There is a program for each row and layer. All programs of a row reach the same verdict on it, and
each restarts its own layer's ring if need be. The last one to finish writes the row and moves the
cursors, so that nothing changes while another is still reading it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hybridstate import config
from hybridstate.kernels import rows as table
from hybridstate.kernels import slots as engine
from hybridstate.kernels.gpu.history import head_ring, head_state
from hybridstate.kernels.gpu.internals import SCALE, number
from hybridstate.kernels.gpu.launch import Pool, kernel, launch
from hybridstate.kernels.gpu.seals import (
    BookViews,
    all_groups,
    any_of,
    are_tied,
    layer_pool,
    load_slots,
    read_seals,
    report,
    seal,
    slot_arguments,
    slot_in,
)
from hybridstate.kernels.gpu.states import move_window
from hybridstate.kernels.gpu.views import View, block, is_given, load_index, start, view
from hybridstate.kernels.slots import SlotBatch, SlotBuffers, Tables

NEIGHBOURS = tl.constexpr(256)
FILLED = tl.constexpr(2048)
NODES = tl.constexpr(config.MAX_WIDTH)


class BatchViews(NamedTuple):
    """The tensors of a `SlotBatch`, and its numbers, which are sent as a view's are."""

    slots: View
    rings: View
    lengths: View
    offsets: View
    final: View
    parents: View
    first_children: View
    next_siblings: View
    checkpoint_slots: View
    checkpoint_positions: View
    all_final: Any
    num_rows: Any
    width: Any
    num_tokens: Any


class Claim(NamedTuple):
    """What the engine says of one row."""

    slots: Any
    ring: Any
    length: Any
    first: Any
    width: Any
    final: Any
    checkpoint_slots: Any
    checkpoint_at: Any


@triton.jit
def _offset(batch: BatchViews, entry: tl.tensor) -> tl.tensor:
    """Where a row's tokens start. The entry after the last row is where they all end."""
    given = load_index(batch.offsets, entry, 0, entry <= number(batch.num_rows))
    return tl.where(is_given(batch.offsets), given, entry * number(batch.width))


@triton.jit
def _read_claim(books: BookViews, batch: BatchViews, entry: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A row as it is given, whether it is a request's, and its faults of range."""
    slots, named, in_pools = load_slots(books, batch.slots, entry)
    ring, length = (
        load_index(batch.rings, entry, 0, True),
        load_index(batch.lengths, entry, 0, True),
    )
    first, end = _offset(batch, entry), _offset(batch, entry + 1)
    flags = start(batch.final, tl.int8) + entry * number(batch.final.outer)
    final = (tl.load(flags, is_given(batch.final), 0) != 0) | (batch.all_final != 0)
    width = end - first
    sound = in_pools & (ring >= 0) & (ring < number(books.num_rings))
    sound &= (first >= 0) & (width >= 0) & (end <= number(batch.num_tokens))
    sound &= (width <= number(batch.width)) & (final | (width <= C.width))
    sound &= (length >= 0) & (length <= config.MAX_LENGTH - width)

    targets, marked, spare = load_slots(books, batch.checkpoint_slots, entry)
    position = load_index(batch.checkpoint_positions, entry, 0, True)
    marked &= (position > length) & (position <= length + width)
    spare &= any_of(all_groups(books)[1] & (targets == slots)) == 0
    faults = tl.where(
        sound, tl.where(marked & (spare == 0), table.BAD_CHECKPOINT, 0), table.BAD_ROW
    )
    targets, live = tl.where(marked, targets, -1), named & (width != 0)
    claim = Claim(slots, ring, length, first, width, final, targets, position)
    return claim, live, tl.where(live, faults, 0)


@triton.jit
def _scan_neighbours(
    books: BookViews, batch: BatchViews, entry: tl.tensor, claim: Claim, C: tl.constexpr
) -> tl.tuple:
    """Whether another row has the same ring or slot; and the prompts and chunks before this one.

    Every long row counts as a prompt, since whether it is refused is not known here.
    """
    twins, prompts, chunks = 0, 0, 0
    slot, count = slot_in(claim.slots, 0), number(batch.num_rows).to(tl.int32)
    for base in range(0, count, NEIGHBOURS):
        others = base + tl.arange(0, NEIGHBOURS)
        exists = others < count
        slots = load_index(batch.slots, 0, others, exists)
        widths = _offset(batch, others + 1) - _offset(batch, others)
        live = exists & (others != entry) & (slots >= number(books.first_slot)) & (widths != 0)
        same = (load_index(batch.rings, others, 0, exists) == claim.ring) | (slots == slot)
        twins += tl.sum((live & same).to(tl.int32))
        long = (others < entry) & (widths > C.width) & (widths <= number(batch.width))
        prompts += tl.sum(long.to(tl.int32))
        chunks += tl.sum(tl.where(long, (widths + C.chunk - 1) // C.chunk, 0).to(tl.int32))
    return twins != 0, prompts, chunks


@triton.jit
def _judge_ring(
    pool: Pool, books: BookViews, claim: Claim, sound: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Whether the ring starts afresh from the slot; and else, the fault if it cannot go on."""
    ring = tl.where(sound, claim.ring, 0)
    seals = read_seals(pool, books, claim.slots, sound, C)
    restarts = (claim.length == 0) | (any_of(seals != engine.UNSEALED) == 0)
    earliest = tl.load(start(books.earliest, tl.int32) + ring)
    committed = tl.load(start(books.committed, tl.int32) + ring)
    reachable = (claim.length >= earliest) & (claim.length <= committed)
    fault = tl.where(reachable, 0, table.BAD_LENGTH)
    fault = tl.where(are_tied(books, claim.slots, seals, ring), fault, table.LOST_RING)
    return sound & restarts, tl.where(sound & (restarts == 0), fault, 0)


@triton.jit
def _fill(target: tl.tensor, COUNT: tl.constexpr, value: tl.tensor) -> None:
    for base in range(0, COUNT, FILLED):
        index = base + tl.arange(0, FILLED)
        tl.store(target + index, value, index < COUNT)


@triton.jit
def _restart(pool: Pool, books: BookViews, layer: tl.tensor, claim: Claim, C: tl.constexpr) -> None:
    """Empty one layer's ring. It goes on from the slot, or from zero if there are no tokens yet."""
    own, group = layer_pool(pool, books, layer)
    slot, length = slot_in(claim.slots, group), claim.length.to(tl.int32)
    _fill(head_ring(own, layer, claim.ring, 0, C).folded, C.HV * C.cursors, length)
    if length == 0:
        _fill(head_state(own.ssm, layer, slot, 0, C), C.HV * C.V * C.K, 0.0)
        inputs = block(own.conv_ring, layer, claim.ring, C.dtype, C.aligned)
        _fill(inputs, (C.taps + C.width) * C.conv_dim, 0.0)
    else:
        window = block(own.conv, layer, slot, C.dtype, False)
        move_window(own, layer, claim.ring, length, window, 0, 1, True, C)


@triton.jit
def _node_value(values: tl.tensor, node: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, NODES) == node, values, 0))


@triton.jit
def _read_tree(batch: BatchViews, entry: tl.tensor, width: tl.tensor) -> tl.tuple:
    """Each node's mask of ancestors, from parents or from links; and whether they form a tree."""
    nodes = tl.arange(0, NODES)
    exists, linked = nodes < width, is_given(batch.first_children)
    children = load_index(batch.first_children, entry, nodes, exists)
    siblings = load_index(batch.next_siblings, entry, nodes, exists)
    parents = load_index(batch.parents, entry, nodes, exists)
    parents = tl.where(linked, tl.where(nodes == 0, -1, NODES), parents)  # NODES: not reached yet
    masks = 1 << nodes
    for node in range(width):
        parent, later = _node_value(parents, node), linked & (nodes > node)
        parents = tl.where(later & (nodes == _node_value(children, node)), node, parents)
        parents = tl.where(later & (nodes == _node_value(siblings, node)), parent, parents)
        masks |= tl.where(nodes == node, _node_value(masks, parent), 0)
    ordered = (parents < nodes) & (parents >= tl.minimum(nodes, 1) - 1)
    return masks, any_of(exists & (ordered == 0)) == 0


@triton.jit
def _write_row(
    books: BookViews,
    batch: BatchViews,
    tables: View,
    entry: tl.tensor,
    claim: Claim,
    kind: tl.tensor,
    prompts_before: tl.tensor,
    chunks_before: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Write the row in every group's table. Returns the fault of its tree, if it has a bad one."""
    group, exists = all_groups(books)
    at, live = block(tables, group, entry, tl.int32, False), kind != table.PADDING
    tokens, count = number(batch.num_tokens), number(batch.num_rows)
    first = tl.minimum(tl.maximum(claim.first, 0), tokens)
    width = tl.minimum(tl.maximum(claim.width, 0), tokens - first)
    # The rows share out the tokens that come after the last one.
    used = tl.minimum(tl.maximum(_offset(batch, count), 0), tokens)
    share = (tokens - used + count - 1) // count
    pad_first = tl.minimum(used + entry * share, tokens)
    tl.store(at + table.KIND, kind, exists)
    tl.store(at + table.SLOT, tl.where(live, claim.slots, 0), exists)
    tl.store(at + table.RING, tl.where(live, claim.ring, 0), exists)
    tl.store(at + table.FIRST, first, exists)
    tl.store(at + table.WIDTH, width, exists)
    tl.store(at + table.POSITION, tl.where(live, claim.length, 0), exists)
    tl.store(at + table.PAD_FIRST, pad_first, exists)
    tl.store(at + table.PAD_COUNT, tl.minimum(share, tokens - pad_first), exists)
    tl.store(at + table.CHUNKS_BEFORE, chunks_before, exists)
    tl.store(at + table.PROMPTS_BEFORE, prompts_before, exists)
    tl.store(at + table.KEPT, tl.where(live & claim.final, width, 0), exists)
    tl.store(at + table.PATH, 0, exists)
    tl.store(at + table.CHECKPOINT_AT, claim.checkpoint_at, exists)
    tl.store(at + table.CHECKPOINT_SLOT, claim.checkpoint_slots, exists)

    shape = tl.full((), table.CHAIN, tl.int32)
    has_tree = is_given(batch.parents) | is_given(batch.first_children)
    if has_tree & (kind == table.VERIFY):
        masks, is_tree = _read_tree(batch, entry, width.to(tl.int32))
        nodes = tl.arange(0, NODES)[None, :]
        inside = exists[:, None] & (nodes < width)
        tl.store(at[:, None] + table.ANCESTORS + nodes, masks[None, :], inside)
        shape = tl.where(is_tree, table.TREE, table.NOT_A_TREE)
    tl.store(at + table.SHAPE, shape, exists)
    return tl.where(shape == table.NOT_A_TREE, table.BAD_TREE, 0)


@triton.jit
def _move_cursors(books: BookViews, claim: Claim, kind: tl.tensor, ticket: tl.tensor) -> None:
    end = claim.length + tl.where(claim.final, claim.width, 0)
    tl.store(start(books.committed, tl.int32) + claim.ring, end)
    # A window's tokens stay in the ring until the next step, but a prompt's go into the state.
    earliest = tl.where(kind == table.PROMPT, end, claim.length)
    tl.store(start(books.earliest, tl.int32) + claim.ring, earliest)
    tl.store(start(books.owed, tl.int32) + claim.ring, tl.where(claim.final, 0, ticket))


@kernel
def _begin_slots(
    pool: Pool,
    books: BookViews,
    batch: BatchViews,
    tables: View,
    first_ticket: tl.int32,
    C: tl.constexpr,
) -> None:
    entry, layer = tl.program_id(0), tl.program_id(1)
    claim, live, faults = _read_claim(books, batch, entry, C)
    has_twin, prompts_before, chunks_before = _scan_neighbours(books, batch, entry, claim, C)
    faults |= tl.where(live & has_twin, table.TWO_ROWS, 0)
    restarts, ring_fault = _judge_ring(pool, books, claim, live & (faults == 0), C)
    faults |= ring_fault
    if restarts:
        _restart(pool, books, layer, claim, C)

    tl.debug_barrier()  # every warp has read the seals and the cursors
    arrivals = start(books.arrivals, tl.int32) + entry
    if tl.atomic_add(arrivals, 1, sem="acq_rel") == tl.num_programs(1) - 1:
        tl.store(arrivals, 0)
        kind = tl.where(claim.width > C.width, table.PROMPT, table.EXTEND)
        kind = tl.where(claim.final, kind, table.VERIFY)
        kind = tl.where(live & (faults == 0), kind, table.PADDING)
        faults |= _write_row(
            books, batch, tables, entry, claim, kind, prompts_before, chunks_before, C
        )
        if kind != table.PADDING:
            _move_cursors(books, claim, kind, first_ticket + entry)
        if restarts:
            seal(pool, books, claim.slots, claim.ring, C)
        report(books, claim.ring, faults)


def begin_slots(buffers: SlotBuffers, tables: Tables, batch: SlotBatch) -> None:
    """Fill the tables from the engine's batch, and restart each ring that is not its slot's."""
    C, pool, books = slot_arguments(buffers)
    given = batch._asdict() | {"final": None if isinstance(batch.final, bool) else batch.final}
    count = batch.rings.shape[0]
    numbers = batch.final is True, count, batch.width, batch.num_tokens
    views = BatchViews(
        *(view(given[name], torch.int64) for name in BatchViews._fields[: -len(numbers)]),
        *(SCALE * size for size in numbers),
    )
    grid, where = (count, len(buffers.by_layer)), (view(tables.fields), tables.first_ticket)
    launch(buffers, _begin_slots, grid, pool, books, views, *where, C)
