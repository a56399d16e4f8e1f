"""A step's bookkeeping on the device: where rows start, their trees, and what they keep."""

import torch

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.rows import Accepted, Rows
from hybridstate.kernels.twins.batch import Batch, bits

Tensor = torch.Tensor


def _flag(buffers: Buffers, rings: Tensor, faults: Tensor) -> None:
    if faults.any():
        buffers["faults"][rings[faults != 0]] |= faults[faults != 0].int()
        for fault in faults.unique():
            buffers["faults"][-1] |= fault


def begin(buffers: Buffers, staged: Tensor, rows: Rows, replayed: bool) -> None:
    rows.table.copy_(staged[:-1])
    live = rows.table[:, table.KIND] != table.PADDING
    batch = Batch(rows.table[live])
    position = buffers["committed"][batch.ring]
    rows.table[live, table.POSITION] = position
    stepping = batch.kind != table.LOOK
    rings, waits = batch.ring[stepping], batch.kind[stepping] == table.VERIFY
    owed = buffers["owed"][rings]
    faults = torch.where(owed & table.OWES_RUN != 0, table.NOT_RUN, table.MISSING_PROMOTE)
    _flag(buffers, rings, faults * (owed != 0))
    buffers["owed"][rings] = ((table.OWES_RUN + table.OWES_PROMOTE * waits) * replayed).int()
    buffers["committed"][batch.ring] = position + batch.fields[:, table.KEPT].int()
    staged[:-1, table.POSITION] = rows.table[:, table.POSITION]
    staged[-1, 0] = buffers["faults"][-1]


def start_run(buffers: Buffers, rows: Rows) -> None:
    live = (rows.table[:, table.KIND] != table.PADDING).nonzero()[:, 0]
    batch = Batch(rows.table[live])
    owed = buffers["owed"][batch.ring]
    awaited = torch.where(batch.kind == table.VERIFY, table.OWES_PROMOTE, table.OWES_RUN)
    end = batch.position + batch.fields[:, table.KEPT]
    current = (owed & awaited != 0) & (buffers["committed"][batch.ring] == end)
    current &= batch.kind != table.SPENT
    _flag(buffers, batch.ring, ~current * table.SECOND_RUN)
    rows.table[live[~current & (batch.kind != table.SPENT)], table.KIND] = table.PADDING
    buffers["owed"][batch.ring[current]] = owed[current] & ~table.OWES_RUN


def set_parents(buffers: Buffers, rows: Rows, parents: Tensor, by_row: bool) -> None:
    live = (rows.table[:, table.KIND] == table.VERIFY).nonzero()[:, 0]
    batch, given = Batch(rows.table[live]), parents.shape[1]
    parents = parents[live if by_row else batch.fields[:, table.VERIFIES_BEFORE]].long()
    nodes = batch.count(given)
    sound = (parents < nodes) & (parents >= nodes.clamp(max=1) - 1)
    sound = (sound | (nodes >= batch.width[:, None])).all(1) & (batch.width <= given)
    masks = (1 << nodes).repeat(len(batch), 1)
    for node in range(1, given):
        masks[:, node] |= masks.gather(1, parents[:, node, None].clamp(0, node - 1))[:, 0]
    rows.table[live, table.ANCESTORS : table.ANCESTORS + given] = masks.int()
    rows.table[live, table.SHAPE] = torch.where(sound, table.TREE, table.NOT_A_TREE).int()
    _flag(buffers, batch.ring, ~sound * table.BAD_TREE)


def accept(buffers: Buffers, rows: Rows, accepted: Accepted) -> None:
    spent = rows.table[:, table.KIND] == table.SPENT
    _flag(buffers, rows.table[:, table.RING].long(), spent * table.SECOND_PROMOTE)
    rows.table[spent, table.KEPT : table.PATH + 1] = 0

    live = (rows.table[:, table.KIND] == table.VERIFY).nonzero()[:, 0]
    batch, size = Batch(rows.table[live]), buffers.config.max_width
    shape, entry = batch.fields[:, table.SHAPE], batch.fields[:, table.VERIFIES_BEFORE]
    if accepted.first_row is not None:
        entry = live - accepted.first_row

    def entries(values: Tensor) -> Tensor:
        """Each row's entry; a row without one gets a value that is never valid."""
        values = torch.cat([values.to(entry), entry.new_tensor([-2])])
        return values[torch.where(entry >= 0, entry, len(values)).clamp(max=len(values) - 1)]

    if accepted.leaves is not None:
        leaf = entries(accepted.leaves)
    else:
        assert accepted.counts is not None
        leaf = entries(accepted.counts) - 1
    lineage = batch.lineage(size)[batch.count(len(batch)), leaf.clamp(0, size - 1)]
    path = (lineage.long() << batch.count(size)).sum(1) * (leaf >= 0)
    wrong = (leaf < -1) | (leaf >= batch.width)
    if accepted.leaves is not None and accepted.counts is not None:
        wrong |= (entries(accepted.counts) != bits(path, size).sum(1)) & (shape != table.NOT_A_TREE)
    faults = wrong * table.BAD_COUNT
    faults |= (buffers["owed"][batch.ring] & table.OWES_RUN != 0) * table.NOT_RUN
    if accepted.leaves is None:
        faults |= (shape == table.TREE) * table.TREE_BY_COUNTS
    if accepted.slots is not None:
        faults |= (entries(accepted.slots) != batch.slot) * table.WRONG_SLOT
    _flag(buffers, batch.ring, faults)
    path *= (faults == 0) & (shape != table.NOT_A_TREE)
    kept = bits(path, size).sum(1)
    rows.table[live, table.KIND] = table.SPENT
    rows.table[live, table.KEPT] = kept.int()
    rows.table[live, table.PATH] = path.int()
    buffers["committed"][batch.ring] = (batch.position + kept).int()
    buffers["owed"][batch.ring] = 0
