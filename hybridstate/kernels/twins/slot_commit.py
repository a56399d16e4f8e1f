"""After the layers, on an engine's slots: the commit, and states written out of their rings."""

import numpy as np
import torch

from hybridstate.kernels import rows as table
from hybridstate.kernels import slots as engine
from hybridstate.kernels.rows import Rows
from hybridstate.kernels.slots import SlotBuffers, Tables, Verdicts
from hybridstate.kernels.twins.cursors import accepted_path
from hybridstate.kernels.twins.precision import in_full_precision
from hybridstate.kernels.twins.seals import HostBooks, by_row, editing
from hybridstate.kernels.twins.states import write_state
from hybridstate.kernels.twins.table import HostRow, rows_of

Tensor = torch.Tensor


def accept_slots(buffers: SlotBuffers, tables: Tables, verdicts: Verdicts) -> None:
    count = tables.fields.shape[1]
    given = list(zip(*(by_row(values, count) for values in verdicts), strict=True))
    with editing(buffers, tables) as books:
        for row in rows_of(Rows(tables.fields[0], 0, 0), table.VERIFY | table.PROMOTED):
            fields, path = books.tables[:, row.number], 0
            if (
                row.kind == table.VERIFY
                and books.owed[row.ring] == tables.first_ticket + row.number
            ):
                books.owed[row.ring] = 0
                path = _commit(books, row, *given[row.number])
            fields[:, table.KIND], fields[:, table.KEPT] = table.PROMOTED, path.bit_count()
            fields.view(np.uint32)[:, table.PATH] = path


def _commit(
    books: HostBooks,
    row: HostRow,
    count: int | None,
    leaf: int | None,
    named_slot: int | None,
    targets: list[int] | None,
    node: int | None,
) -> int:
    """Commit a row whose ring awaits it. Returns the nodes that it keeps."""
    fields = books.tables[:, row.number]
    slots = fields[:, table.SLOT].tolist()
    path, faults = accepted_path(row, count, leaf)
    if not books.are_tied(slots, row.ring):
        folded = books.owners[row.ring, 0] == engine.FOLDED - row.slot
        books.report(row.ring, table.EARLY_FOLD if folded and path else 0)
        return 0
    faults |= table.WRONG_SLOT * (named_slot not in (None, row.slot))
    if targets is not None and node is not None and node >= 0 and books.is_named(targets):
        if books.are_spare(targets, slots) and path >> node & 1:
            fields[:, table.CHECKPOINT_AT] = row.position + (path & (2 << node) - 1).bit_count()
            fields[:, table.CHECKPOINT_SLOT] = targets
        else:
            faults |= table.BAD_CHECKPOINT
    books.report(row.ring, faults)
    path = 0 if faults else path
    books.committed[row.ring] = row.position + path.bit_count()
    return path


def plan_folds(
    buffers: SlotBuffers, tables: Tables, slots: Tensor, into: Tensor, mask: Tensor | None
) -> None:
    given = zip(*(by_row(values, slots.shape[1]) for values in (slots, into, mask)), strict=True)
    with editing(buffers, tables) as books:
        books.tables[..., table.KIND] = table.PADDING
        for number, (sources, targets, wanted) in enumerate(given):
            if wanted is not False and books.is_named(sources) and books.is_named(targets):
                _look(books, books.tables[:, number], sources, targets)


def _look(books: HostBooks, fields: np.ndarray, slots: list[int], targets: list[int]) -> None:
    in_place = targets == slots
    if not (books.in_pools(slots) and (in_place or books.are_spare(targets, slots))):
        return books.report(-1, table.BAD_ROW)
    fields[:, table.SLOT], fields[:, table.CHECKPOINT_SLOT] = slots, targets
    ring = max(books.read_seals(slots))
    if ring == engine.UNSEALED:
        fields[:, table.KIND] = table.PADDING if in_place else table.COPY
    elif ring >= len(books.owners):
        books.report(ring, table.LOST_RING)
    elif books.are_tied(slots, ring):
        fields[:, table.KIND], fields[:, table.RING] = table.FLUSH, ring
        fields[:, table.CHECKPOINT_AT] = books.committed[ring]
        if in_place:  # so that a slot which is named twice is folded once
            books.owners[ring, 0] = engine.FOLDED - slots[0]
    elif not (in_place and books.owners[ring, 0] == engine.FOLDED - slots[0]):
        books.report(ring, table.LOST_RING)


@in_full_precision
def write_slots(buffers: SlotBuffers, tables: Tables, kinds: int) -> None:
    rows = [rows_of(Rows(fields, 0, 0), kinds) for fields in tables.fields]
    for layer, (own, group) in enumerate(zip(buffers.by_layer, buffers.groups, strict=True)):
        for row in rows[group]:
            position, slot = row.fields[table.CHECKPOINT_AT], row.fields[table.CHECKPOINT_SLOT]
            if row.kind == table.COPY:
                for pool in (own["ssm"][layer], own["conv"][layer]):
                    pool[slot] = pool[row.slot]
            elif slot >= 0 and (row.kind == table.FLUSH or position <= row.position + row.kept):
                write_state(own, layer, row, position, slot)
