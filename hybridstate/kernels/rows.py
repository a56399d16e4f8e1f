"""A step as the kernels see it: an int32 table on the device, one row per request.

Row columns are named here. They are followed by one mask per node, whose bits are the node and its
ancestors; a chain's masks are implied, and are not read.
"""

from typing import NamedTuple

import torch

from hybridstate.memory import ROW_FIELDS

KIND = 0
SLOT = 1
RING = 2
FIRST = 3  # of the row's tokens in the packed inputs
WIDTH = 4
POSITION = 5  # tokens committed before the row
PAD_FIRST = 6  # a share of the tokens that belong to no row, and output zero
PAD_COUNT = 7
SHAPE = 8
VERIFIES_BEFORE = 9
CHUNKS_BEFORE = 10
PROMPTS_BEFORE = 11
KEPT = 12  # tokens that became final
PATH = 13  # their nodes, one bit each
RECEIVER_RING = (
    PATH  # of a look: the ring to flag if the state lacks tokens that no replay ran, or -1
)
CHECKPOINT_AT = 14
CHECKPOINT_SLOT = 15
ANCESTORS = ROW_FIELDS

# Kinds are bits, so that a set of them is one number.
PADDING = 1
VERIFY = 2
EXTEND = 4  # final tokens that fit a window
PROMPT = 8  # more final tokens than that
FLUSH = 16  # no tokens: the request is read or flushed
PROMOTED = 32  # a Verify row after its commit
COPY = 64  # no tokens: an engine's slot, which lacks none, is copied to another
WINDOWS = PADDING | VERIFY | EXTEND | PROMOTED

# Shapes.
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


class Accepted(NamedTuple):
    """What a commit keeps. Each tensor is optional, but for one of `counts` and `leaves`."""

    counts: torch.Tensor | None
    leaves: torch.Tensor | None
    #: Checked against the rows' own slots.
    slots: torch.Tensor | None = None
    #: The row that entry 0 stands for, the rest following one to one. None: Verify rows only.
    first_row: int | None = None
