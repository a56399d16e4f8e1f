"""Which of a request's blocks holds its state, and what the prefix cache finds in the others.

Without prefix caching a request has one block in each group. With it, the request's row of the
block table has a column for every `block_size` tokens, and vLLM's scheduler relies on two things:

- A step runs on the block in the column of its last token, drafts included.
- Once a request has kept a column's last token, that column's block holds the whole state after it.

With drafts, lengths are exact only on the device, so all of this is decided there. Without them the
host knows the lengths too, and can leave out the folds of the many steps that need none.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

Tensor = torch.Tensor


class Places(NamedTuple):
    """Where the rows of a batch run. Blocks are `[groups, rows]`."""

    blocks: Tensor
    #: The blocks of the column before, and the lengths at which that column ends.
    blocks_before: Tensor | None = None
    lengths_before: Tensor | None = None


class Move(NamedTuple):
    """The blocks in which the rows' states are now, and the rows that must leave them."""

    sources: Tensor
    mask: Tensor


def only_blocks(tables: Sequence[Tensor], rows: int) -> Places:
    return Places(torch.stack([table[:rows, 0] for table in tables]))


def any_enters_a_column(starts: np.ndarray, widths: np.ndarray, block_size: int) -> bool:
    """Whether `advance` would change a row's column. `starts` are the lengths before the rows."""
    return bool(((starts - 1) // block_size != (starts + widths - 1) // block_size).any())


def advance(
    tables: Sequence[Tensor], ends: Tensor, old_columns: Tensor, block_size: int
) -> tuple[Places, Move, Tensor]:
    """The places of rows that end at the lengths `ends`, how to get there, and their columns.

    A request that has no state yet has the old column -1. Padding has block 0 in every column.
    """
    rows, columns = len(ends), (ends - 1) // block_size
    wanted = torch.stack([columns, columns - 1, old_columns], 1).long().clamp_(min=0)
    stacked = torch.stack([table[:rows] for table in tables])
    blocks, before, sources = stacked.gather(2, wanted.expand(len(tables), -1, -1)).unbind(2)
    move = Move(sources, (old_columns != columns) & (old_columns >= 0))
    return Places(blocks, before, columns * block_size), move, columns
