"""A step's bookkeeping: where rows start, their trees, and what they keep."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.rows import Accepted, Rows
from hybridstate.kernels.twins.table import HostRow, rows_of

Tensor = torch.Tensor


class _Cursors(NamedTuple):
    table: np.ndarray
    committed: np.ndarray
    owed: np.ndarray
    faults: np.ndarray

    def flag(self, ring: int, fault: int) -> None:
        self.faults[ring] |= fault
        self.faults[-1] |= fault


@contextmanager
def as_arrays(*tensors: Tensor) -> Iterator[list[np.ndarray]]:
    """Arrays whose changes reach these tensors, on any device."""
    hosts = [tensor.cpu() for tensor in tensors]
    yield [host.numpy() for host in hosts]
    for tensor, host in zip(tensors, hosts, strict=True):
        if host is not tensor:
            tensor.copy_(host)


@contextmanager
def _editing(buffers: Buffers, rows: Rows) -> Iterator[_Cursors]:
    with as_arrays(rows.table, buffers["committed"], buffers["owed"], buffers["faults"]) as arrays:
        yield _Cursors(*arrays)


def begin(buffers: Buffers, staged: Tensor, rows: Rows, replayed: bool) -> None:
    rows.table.copy_(staged[:-1])
    with _editing(buffers, rows) as cursors:
        for row in rows_of(rows, ~table.PADDING):
            cursors.table[row.number, table.POSITION] = cursors.committed[row.ring]
            if row.kind == table.FLUSH:
                receiver, unrun = (
                    cursors.table[row.number, table.RECEIVER_RING],
                    cursors.owed[row.ring],
                )
                if receiver >= 0 and (
                    unrun == table.OWES_RUN or cursors.faults[row.ring] & table.NOT_RUN
                ):
                    cursors.flag(receiver, table.NOT_RUN)
                continue
            if owed := cursors.owed[row.ring]:
                fault = table.NOT_RUN if owed & table.OWES_RUN else table.MISSING_PROMOTE
                cursors.flag(row.ring, fault)
            due = table.OWES_RUN + table.OWES_PROMOTE * (row.kind == table.VERIFY)
            cursors.owed[row.ring] = due * replayed
            cursors.committed[row.ring] += row.kept
    staged[:-1, table.POSITION] = rows.table[:, table.POSITION]
    staged[-1, 0] = int(cursors.faults[-1])


def start_run(buffers: Buffers, rows: Rows) -> None:
    with _editing(buffers, rows) as cursors:
        for row in rows_of(rows, ~table.PADDING):
            awaited = table.OWES_PROMOTE if row.kind == table.VERIFY else table.OWES_RUN
            unmoved = cursors.committed[row.ring] == row.position + row.kept
            if row.kind != table.PROMOTED and unmoved and cursors.owed[row.ring] & awaited:
                cursors.owed[row.ring] &= ~table.OWES_RUN
                continue
            cursors.flag(row.ring, table.SECOND_RUN)
            if row.kind != table.PROMOTED:
                cursors.table[row.number, table.KIND] = table.PADDING


def set_parents(buffers: Buffers, rows: Rows, parents: Tensor, by_row: bool) -> None:
    lines = parents.tolist()
    with _editing(buffers, rows) as cursors:
        for row in rows_of(rows, table.VERIFY):
            line = lines[row.number if by_row else row.fields[table.VERIFIES_BEFORE]]
            cursors.flag(row.ring, write_tree(cursors.table[row.number], line))


def write_tree(fields: np.ndarray, parents: list[int]) -> int:
    """Put a tree's shape and ancestors in a row's fields. Returns the fault, if it is no tree."""
    masks: list[int] = []
    for node, parent in enumerate(parents[: fields[table.WIDTH]]):
        if not min(node - 1, 0) <= parent < node:
            break
        masks.append(1 << node | (masks[parent] if node else 0))
    sound = len(masks) == fields[table.WIDTH]
    fields.view(np.uint32)[table.ANCESTORS :][: len(masks)] = masks
    fields[table.SHAPE] = table.TREE if sound else table.NOT_A_TREE
    return 0 if sound else table.BAD_TREE


def accept(buffers: Buffers, rows: Rows, accepted: Accepted) -> None:
    given = [
        None if values is None else dict(enumerate(values.tolist())) for values in accepted[:3]
    ]
    with _editing(buffers, rows) as cursors:
        for row in rows_of(rows, table.PROMOTED):
            cursors.flag(row.ring, table.SECOND_PROMOTE)
            cursors.table[row.number, table.KEPT : table.PATH + 1] = 0
        for row in rows_of(rows, table.VERIFY):
            entry = row.fields[table.VERIFIES_BEFORE]
            if accepted.first_row is not None:
                entry = row.number - accepted.first_row
            # A row without an entry gets a value that is never valid.
            count, leaf, slot = (None if each is None else each.get(entry, -2) for each in given)
            path, faults = accepted_path(row, count, leaf)
            faults |= table.WRONG_SLOT * (slot not in (None, row.slot))
            faults |= table.NOT_RUN * bool(cursors.owed[row.ring] & table.OWES_RUN)
            cursors.flag(row.ring, faults)
            fields, path = cursors.table[row.number], 0 if faults else path
            fields[table.KIND], fields[table.KEPT] = table.PROMOTED, path.bit_count()
            fields.view(np.uint32)[table.PATH] = path
            cursors.committed[row.ring] = row.position + path.bit_count()
            cursors.owed[row.ring] = 0


def accepted_path(row: HostRow, count: int | None, leaf: int | None) -> tuple[int, int]:
    """The nodes that a count or a leaf keeps, one bit each, and the faults in them."""
    faults = table.TREE_BY_COUNTS * (leaf is None and row.shape == table.TREE)
    last = (count or 0) - 1 if leaf is None else leaf
    if not -1 <= last < row.width:
        return 0, faults | table.BAD_COUNT
    if row.shape == table.NOT_A_TREE:
        return 0, faults
    path = row.masks()[last] if last >= 0 else 0
    disagree = leaf is not None and count not in (None, path.bit_count())
    return path, faults | table.BAD_COUNT * disagree
