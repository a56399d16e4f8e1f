"""A step's table as plain numbers, since a torch call on a few of them costs more than its work."""

from collections.abc import Sequence

import numpy as np
import torch

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.rows import Rows

Tensor = torch.Tensor


class HostRow:
    def __init__(self, number: int, fields: list[int]) -> None:
        self.number, self.fields = number, fields
        self.kind, self.slot, self.ring = fields[table.KIND : table.RING + 1]
        self.first, self.width, self.position = fields[table.FIRST : table.POSITION + 1]
        self.shape, self.kept = fields[table.SHAPE], fields[table.KEPT]
        #: Its place in the packed inputs.
        self.tokens = slice(self.first, self.first + self.width)

    def masks(self) -> list[int]:
        """Per node of a window, a bit for the node and for each of its ancestors."""
        if self.shape == table.TREE:
            return [mask & 0xFFFFFFFF for mask in self.fields[table.ANCESTORS :][: self.width]]
        return [(2 << node) - 1 for node in range(self.width)]

    def parents(self) -> list[int]:
        return [(mask ^ 1 << node).bit_length() - 1 for node, mask in enumerate(self.masks())]

    def path(self) -> list[int]:
        """The nodes of a window that became final."""
        if self.kind != table.PROMOTED:
            return list(range(self.kept))
        return [node for node in range(self.width) if self.fields[table.PATH] >> node & 1]


def rows_of(rows: Rows, kinds: int) -> list[HostRow]:
    lines = enumerate(rows.table.tolist())
    return [HostRow(number, fields) for number, fields in lines if fields[table.KIND] & kinds]


def entries(start: int, count: int, length: int, device: torch.device) -> Tensor:
    """The index of `count` positions from `start` in a ring of `length`."""
    return torch.from_numpy(np.arange(start, start + count) % length).to(device)


def lineage(masks: Sequence[Sequence[int]], size: int, device: torch.device) -> Tensor:
    """`[rows, node, other]`: whether `other` is the node or an ancestor. Spare nodes have none."""
    padded = np.array([[*own, *(1 << node for node in range(len(own), size))] for own in masks])
    return torch.from_numpy(padded[..., None] >> np.arange(size) & 1 == 1).to(device)


def zero_padding(rows: Rows, out: Tensor) -> None:
    for row in rows.table.tolist():
        if row[table.KIND] & (table.PADDING | table.PROMOTED):
            out[row[table.FIRST] :][: row[table.WIDTH]] = 0
        if row[table.PAD_COUNT]:
            out[row[table.PAD_FIRST] :][: row[table.PAD_COUNT]] = 0


def checkpoints(buffers: Buffers, rows: Rows, row: HostRow) -> list[tuple[int, int]]:
    """`(tokens, slot)` of each checkpoint that falls after that many of the row's kept tokens."""
    if not rows.checkpoints:
        return []
    start = row.position
    marks = [(row.fields[table.CHECKPOINT_AT], row.fields[table.CHECKPOINT_SLOT])]
    if interval := buffers.config.checkpoint_interval:
        slots = buffers["checkpoint_slots"][row.ring].tolist()
        multiples = range(start // interval + 1, (start + row.kept) // interval + 1)
        marks += [(multiple * interval, slots[multiple % len(slots)]) for multiple in multiples]
    return [(at - start, slot) for at, slot in marks if slot >= 0 and 0 < at - start <= row.kept]
