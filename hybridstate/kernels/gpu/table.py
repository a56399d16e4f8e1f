"""Reading a step's table inside a kernel."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridstate.kernels import rows as table
from hybridstate.kernels.gpu.arithmetic import top_bit
from hybridstate.kernels.gpu.internals import number
from hybridstate.kernels.gpu.launch import Marks
from hybridstate.kernels.gpu.views import View, element, start


class Row(NamedTuple):
    fields: Any
    kind: Any
    slot: Any
    ring: Any
    first: Any
    width: Any
    position: Any


@triton.jit
def row_fields(rows: View, index: tl.tensor) -> tl.tensor:
    return start(rows, tl.int32) + index * number(rows.outer)


@triton.jit
def load_row(rows: View, index: tl.tensor) -> Row:
    at = row_fields(rows, index)
    return Row(
        at,
        tl.load(at + table.KIND),
        tl.load(at + table.SLOT),
        tl.load(at + table.RING),
        tl.load(at + table.FIRST),
        tl.load(at + table.WIDTH),
        tl.load(at + table.POSITION),
    )


@triton.jit
def find_row(rows: View, count: tl.tensor, COLUMN: tl.constexpr, index: tl.tensor) -> tl.tuple:
    """The row that owns piece `index`, and its number there. `COLUMN` counts earlier pieces."""
    found = -1
    for base in range(0, count, 128):
        numbers = base + tl.arange(0, 128)
        before = tl.load(row_fields(rows, numbers) + COLUMN, numbers < count, index + 1)
        found += tl.sum((before <= index).to(tl.int32))
    row = load_row(rows, found)
    return row, index - tl.load(row.fields + COLUMN)


@triton.jit
def ancestors(fields: tl.tensor, node: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Each node's mask of itself and its ancestors."""
    node = tl.cast(node, tl.int32)
    tree = tl.load(fields + table.ANCESTORS + node, exists, 0)
    return tl.where(tl.load(fields + table.SHAPE) == table.TREE, tree, (2 << node) - 1)


@triton.jit
def parent_of(lineage: tl.tensor, node: tl.tensor) -> tl.tensor:
    """The node before this one in a mask of ancestors. Before the root come -1, -2 and so on."""
    return tl.where(node > 0, top_bit(lineage & (1 << tl.maximum(node, 0)) - 1), node - 1)


@triton.jit
def zero_padding(
    row: Row, out: View, head: tl.tensor, lanes: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr
) -> None:
    """Write zeros for the row's share of the padding, and for itself if it has no request."""
    pad_first, padding = (
        tl.load(row.fields + table.PAD_FIRST),
        tl.load(row.fields + table.PAD_COUNT),
    )
    own = tl.where(row.kind & (table.PADDING | table.PROMOTED) != 0, row.width, 0)
    for index in range(own + padding):
        token = tl.where(index < own, row.first + index, pad_first + index - own)
        tl.store(element(out, token, head, lanes, DTYPE, False), 0.0, inside)


@triton.jit
def checkpoint_range(marks: Marks, after: tl.tensor, until: tl.tensor) -> tl.tuple:
    """The marks to try for positions in `(after, until]`. The first stands for the row's own."""
    interval = number(marks.interval).to(tl.int32)
    interval = tl.where(interval > 0, interval, 2**31 - 1)
    return after // interval, until // interval + 1


@triton.jit
def checkpoint_at(
    marks: Marks, row: Row, mark: tl.tensor, after: tl.tensor, until: tl.tensor
) -> tl.tuple:
    """A mark's position and slot. The slot is negative if there is nothing to write."""
    position = mark * number(marks.interval).to(tl.int32)
    if position <= after:
        position = tl.load(row.fields + table.CHECKPOINT_AT)
        slot = tl.load(row.fields + table.CHECKPOINT_SLOT)
    else:
        slot = tl.load(row_fields(marks.slots, row.ring) + mark % number(marks.per_ring))
    return position, tl.where((position > after) & (position <= until), slot, -1)
