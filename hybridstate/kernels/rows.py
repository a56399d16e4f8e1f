"""A step as the kernels see it: an int32 table on the device, with one row for each request.

This module names the columns. After them comes one mask for each node of a tree, whose bits are the
node and its ancestors. A chain needs no masks.
"""

from typing import NamedTuple

import torch

from hybridstate.config import MAX_WIDTH
from hybridstate.memory import ROW_FIELDS

KIND = 0
SLOT = 1
RING = 2
#: Where the row's tokens begin in the packed inputs, and how many there are.
FIRST, WIDTH = 3, 4
#: The request's length before the row.
POSITION = 5
#: Packed tokens that belong to no row must output zero, and each row writes a share of those zeros.
PAD_FIRST, PAD_COUNT = 6, 7
SHAPE = 8
#: How many of each lie in earlier rows. A program finds its row by these.
VERIFIES_BEFORE, CHUNKS_BEFORE, PROMPTS_BEFORE = 9, 10, 11
#: How many of the row's tokens were committed, and their nodes, one bit each.
KEPT, PATH = 12, 13
#: A FLUSH row has no path. Here it names the ring of the request that receives a copy of its state,
#: or -1. If the state lacks tokens because a replay never ran, that ring gets the fault too.
RECEIVER_RING = PATH
#: The position of a checkpoint that the row names, and the slot for it.
CHECKPOINT_AT, CHECKPOINT_SLOT = 14, 15
ANCESTORS = ROW_FIELDS

# The kinds of row are bits, so that a set of them is one number.
PADDING = 1
VERIFY = 2
#: Final tokens: at most `max_width` of them, or more than that.
EXTEND, PROMPT = 4, 8
#: The row has no tokens, and its request is read or flushed.
FLUSH = 16
#: A VERIFY row becomes this at its commit.
PROMOTED = 32
#: The row has no tokens, and an engine's slot that is up to date is copied to another.
COPY = 64
WINDOWS = PADDING | VERIFY | EXTEND | PROMOTED

# The shapes of a VERIFY row. NOT_A_TREE marks parents that were found to be wrong.
CHAIN = 0
TREE = 1
NOT_A_TREE = 2

# What a graph replay still owes a request. The host cannot see replays, so the device keeps count.
OWES_RUN = 1
OWES_PROMOTE = 2

# Misuse that only the device can see.
BAD_COUNT = 1
BAD_TREE = 2
TREE_BY_COUNTS = 4
WRONG_SLOT = 8
SECOND_PROMOTE = 16
MISSING_PROMOTE = 32
NOT_RUN = 64
SECOND_RUN = 128
BAD_ROW = 256
BAD_LENGTH = 512
LOST_RING = 1024
BAD_CHECKPOINT = 2048
EARLY_FOLD = 4096
TWO_ROWS = 8192

FAULTS = {
    BAD_COUNT: "its accepted count or leaf was outside its row, or the two disagreed, so it kept "
    "nothing; a count runs from 0 to the row's width, a leaf from -1 to width - 1",
    BAD_TREE: "its parents were not a tree, so it kept nothing; the root's parent is -1 and every "
    "other parent comes before its child",
    TREE_BY_COUNTS: "its tree was promoted by counts, so it kept nothing; pass leaves",
    WRONG_SLOT: "state_indices named another slot than its own, so it kept nothing; pass the "
    "step's slots in the order of its rows",
    SECOND_PROMOTE: "its step was promoted twice; call begin_step before each replay",
    MISSING_PROMOTE: "it began a step while its last one was not promoted; promote every step",
    NOT_RUN: "its frame was filled but the layers never ran; replay the graph after begin_step",
    SECOND_RUN: "its step was replayed after it had ended; call begin_step before each replay",
    BAD_ROW: "a row's slot, ring, width or length was out of range, so it was treated as padding",
    BAD_LENGTH: "its length is one that its state cannot have, so its row was treated as padding; "
    "promote every step, with the same counts that the engine adds to its lengths",
    LOST_RING: "its slot lacks tokens that this ring does not hold, so its row was treated as "
    "padding; fold a slot before you copy it, keep it, or give its ring to another request",
    BAD_CHECKPOINT: "its checkpoint named its own slot, one outside the pools, or a node that was "
    "not accepted, so it kept nothing; name a spare slot and a node on the accepted path",
    EARLY_FOLD: "its slot was folded between its verify and its promote, so it kept nothing; "
    "promote first, or promote it with a count of 0",
    TWO_ROWS: "two rows of one step had this ring or its slot, so both were treated as padding; "
    "give each request one row, and padding a slot below first_slot",
}


#: A layer's `(q, k, v, a, b)`. Mamba2 has no `b`.
LayerInputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]


class Rows(NamedTuple):
    """The rows of one step. `begin` makes them, and the other kernels take them."""

    table: torch.Tensor
    #: Rows of the packed inputs, padding included.
    num_tokens: int
    #: The kinds of row to serve.
    kinds: int
    #: At most this many rows are prompts.
    num_prompts: int = 0
    trees: bool = False
    checkpoints: bool = False
    #: No row is wider than this. A narrow step gets a kernel that is made for narrow windows.
    widest: int = MAX_WIDTH

    def only(self, kinds: int) -> "Rows":
        return self._replace(kinds=self.kinds & kinds)


class Accepted(NamedTuple):
    """What a commit keeps. Each tensor is optional, but for one of `counts` and `leaves`."""

    counts: torch.Tensor | None
    leaves: torch.Tensor | None
    #: Checked against the rows' own slots.
    slots: torch.Tensor | None = None
    #: The row that entry 0 stands for, the rest following one to one. None: Verify rows only.
    first_row: int | None = None
