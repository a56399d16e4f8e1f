"""The rows of one kind, with the indices that the twins gather and scatter by."""

from collections.abc import Iterator

import torch

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.rows import Rows

Tensor = torch.Tensor


class Batch:
    def __init__(self, fields: Tensor) -> None:
        self.fields = fields.long()
        self.kind, self.slot, self.ring, self.first, self.width, self.position = self.fields[
            :, table.KIND : table.POSITION + 1
        ].unbind(1)

    @classmethod
    def of(cls, rows: Rows, kinds: int) -> "Batch":
        return cls(rows.table[rows.table[:, table.KIND] & (rows.kinds & kinds) != 0])

    def __len__(self) -> int:
        return len(self.fields)

    def each(self) -> Iterator["Batch"]:
        return (Batch(row[None]) for row in self.fields)

    def count(self, size: int) -> Tensor:
        return torch.arange(size, device=self.fields.device)

    def tokens(self, size: int) -> tuple[Tensor, Tensor]:
        """Each node's place in the packed inputs, and whether it exists: both `[rows, size]`."""
        exists = self.count(size) < self.width[:, None]
        return self.first[:, None] + self.count(size) * exists, exists

    def lineage(self, size: int) -> Tensor:
        """`[rows, node, other]`: whether `other` is the node or one of its ancestors."""
        nodes = self.count(size)
        masks = self.fields[:, table.ANCESTORS : table.ANCESTORS + size]
        masks = torch.where(
            self.fields[:, table.SHAPE, None] == table.TREE, masks, (2 << nodes) - 1
        )
        return bits(masks, size)


def bits(masks: Tensor, size: int) -> Tensor:
    return masks[..., None] >> torch.arange(size, device=masks.device) & 1 == 1


def zero_padding(rows: Rows, out: Tensor) -> None:
    for row in rows.table.tolist():
        if row[table.KIND] & (table.PADDING | table.SPENT):
            out[row[table.FIRST] :][: row[table.WIDTH]] = 0
        if row[table.PAD_COUNT]:
            out[row[table.PAD_FIRST] :][: row[table.PAD_COUNT]] = 0


def checkpoints(buffers: Buffers, rows: Rows, row: Batch) -> list[tuple[int, int]]:
    """`(tokens, slot)` of each checkpoint that falls after that many of the row's kept tokens."""
    if not rows.checkpoints:
        return []
    fields = row.fields[0].tolist()
    start, kept = fields[table.POSITION], fields[table.KEPT]
    marks = [(fields[table.CHECKPOINT_AT], fields[table.CHECKPOINT_SLOT])]
    if interval := buffers.config.checkpoint_interval:
        slots = buffers["checkpoint_slots"][fields[table.RING]].tolist()
        multiples = range(start // interval + 1, (start + kept) // interval + 1)
        marks += [(multiple * interval, slots[multiple % len(slots)]) for multiple in multiples]
    return [(at - start, slot) for at, slot in marks if slot >= 0 and 0 < at - start <= kept]
