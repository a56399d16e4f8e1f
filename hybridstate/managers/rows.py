"""The rows that a caller puts in a step, and how they become the kernels' table."""

import struct
from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from operator import countOf
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from hybridstate.config import CacheConfig
from hybridstate.errors import CapacityError, StepError, whole_number
from hybridstate.kernels import rows as table
from hybridstate.memory import prompt_chunk


@dataclass(slots=True)
class Extend:
    """`length` final tokens of a request: a prompt, a chunk of one, or one decoded token.

    `checkpoint=(position, slot)` keeps the state after `position` tokens in that slot, if this row
    reaches it.
    """

    request: Hashable
    length: int
    _: KW_ONLY
    checkpoint: tuple[int, int] | None = None

    parents: ClassVar[None] = None
    _waits: ClassVar[bool] = False
    if TYPE_CHECKING:

        @property
        def width(self) -> int: ...


Extend.width = Extend.length  # type: ignore[assignment,method-assign,misc]  # one name for both rows


@dataclass(slots=True)
class Verify:
    """`width` tokens that wait for `promote`, the first (the last step's bonus token) included.

    They are a chain, or the tree whose `parents` has -1 for the root and then, for each other node,
    an earlier one. `checkpoint` is as in `Extend`, for the accepted tokens.
    """

    request: Hashable
    width: int
    parents: Sequence[int] | None = None
    _: KW_ONLY
    checkpoint: tuple[int, int] | None = None

    _waits: ClassVar[bool] = True


Row = Extend | Verify


class Plan(NamedTuple):
    """A step's rows, checked, as arrays. Planning changes nothing."""

    rows: tuple[Row, ...]
    rings: np.ndarray
    #: Ancestor masks, by row number.
    trees: dict[int, list[int]]
    #: `(position, slot)`, by row number.
    checkpoints: dict[int, tuple[int, int]]
    # The rest follows from the rows' kinds and widths alone.
    widths: np.ndarray
    waits: np.ndarray
    #: Each row's tokens that are final at once.
    finals: np.ndarray
    num_tokens: int
    #: The rows of the kernels' table, but for their rings, slots, trees and checkpoints.
    fields: np.ndarray
    kinds: int
    num_prompts: int


def int64s(values: Sequence[int]) -> np.ndarray:
    """A read-only array, made several times faster than numpy makes one from a list."""
    return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)


class Planner:
    """Reads whole columns at a time, since it runs for hundreds of rows in every step.

    A decoding batch often keeps its shape while its requests change, so that part is reused.
    """

    def __init__(self, config: CacheConfig, rings: dict[Hashable, int]) -> None:
        self._config, self._rings = config, rings
        self._shape: tuple[list[int], list[type]] = [], []
        self._layout = self._lay_out((), [])
        self.empty = self.plan(())

    def plan(self, rows: Sequence[Row]) -> Plan:
        try:
            rows = tuple(rows)
        except TypeError:
            raise StepError(
                f"begin_step takes a list of Extend and Verify rows, not {rows!r}"
            ) from None
        known = self._rings
        try:
            rings = int64s([known[row.request] for row in rows])
            widths, kinds = [row.width for row in rows], list(map(type, rows))
            special = [row for row in rows if row.parents is not None or row.checkpoint is not None]
        except (AttributeError, KeyError, TypeError):
            _explain(self._config, rows, known)
            raise
        repeats = np.count_nonzero(np.bincount(rings)) < len(rows)
        if repeats or countOf(map(type, widths), int) < len(rows):
            _explain(self._config, rows, known)
            widths = list(map(int, widths))
        if (widths, kinds) != self._shape:
            self._layout, self._shape = self._lay_out(rows, widths), (widths, kinds)
        plan = Plan(rows, rings, {}, {}, *self._layout)
        for number, row in enumerate(rows) if special else ():
            if row.parents is not None:
                plan.trees[number] = _ancestors(row.request, row.parents, row.width)
            if row.checkpoint is not None:
                plan.checkpoints[number] = row.checkpoint
        return plan

    def _lay_out(
        self, rows: tuple[Row, ...], lengths: list[int]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, np.ndarray, int, int]:
        """The fields of a `Plan` from `widths` on."""
        config, count, num_tokens = self._config, len(rows), sum(lengths)
        try:
            widths = int64s(lengths)
            waits = np.frombuffer(bytes([row._waits for row in rows]), np.bool_)
        except (AttributeError, struct.error):
            _explain(config, rows, self._rings)
            raise
        prompts = widths > config.max_width
        num_prompts, num_waiting = int(np.count_nonzero(prompts)), int(np.count_nonzero(waits))
        unsound = np.count_nonzero(widths < 1) or (num_prompts and waits[prompts].any())
        if unsound or num_tokens > config.max_step_tokens:
            _explain(config, rows, self._rings)
            raise _too_many_tokens(config, num_tokens)
        fields = np.zeros((count, table.ANCESTORS + config.max_width), np.int32)
        fields[:, table.WIDTH] = widths
        fields[1:, table.FIRST] = widths[:-1].cumsum()
        if num_waiting == count:
            fields[:, table.KIND], fields[:, table.VERIFIES_BEFORE] = table.VERIFY, np.arange(count)
        else:
            fields[:, table.KIND] = np.where(waits, table.VERIFY, table.EXTEND)
            fields[:, table.KEPT] = widths * ~waits
            fields[1:, table.VERIFIES_BEFORE] = waits[:-1].cumsum()
        if num_prompts:
            chunks = prompts * -(-widths // prompt_chunk(config))
            fields[prompts, table.KIND] = table.PROMPT
            fields[:, table.CHUNKS_BEFORE] = chunks.cumsum() - chunks
            fields[:, table.PROMPTS_BEFORE] = prompts.cumsum() - prompts
        kinds = table.VERIFY * (num_waiting > 0) | table.PROMPT * (num_prompts > 0)
        kinds |= table.EXTEND * (num_waiting + num_prompts < count)
        return widths, waits, fields[:, table.KEPT], num_tokens, fields, kinds, num_prompts


def _explain(config: CacheConfig, rows: Sequence[Row], rings: dict[Hashable, int]) -> None:
    """Raise for the first bad row. Returns if every row is sound on its own."""
    seen = set()
    for row in rows:
        if not isinstance(row, Row):
            raise StepError(f"a step's rows must be Extend or Verify, not {row!r}")
        ring = ring_of(rings, row.request)
        if ring in seen:
            raise StepError(f"request {row.request!r} has two rows in one step; give it one")
        seen.add(ring)
        name = f"the tokens in the row of request {row.request!r}"
        width = whole_number(name, row.width, 1, 2**62, StepError)
        if isinstance(row, Verify) and width > config.max_width:
            raise StepError(
                f"request {row.request!r} verifies {width} tokens and max_width is "
                f"{config.max_width}; draft fewer, or raise max_width"
            )
        if width > config.max_step_tokens:
            raise _too_many_tokens(config, width)


def ring_of(rings: dict[Hashable, int], request: Hashable) -> int:
    try:
        return rings[request]
    except (KeyError, TypeError):
        raise StepError(f"request {request!r} is not in the cache; allocate it first") from None


def _too_many_tokens(config: CacheConfig, tokens: int) -> CapacityError:
    return CapacityError(
        f"the step has {tokens:,} tokens or more and max_step_tokens is "
        f"{config.max_step_tokens:,}; cut prompts into chunks, or raise max_step_tokens"
    )


def _ancestors(request: Hashable, parents: Sequence[int], width: int) -> list[int]:
    if getattr(parents, "is_cuda", False):
        raise StepError("reading parents from the GPU would wait for it; use step.set_parents")
    parents = parents.tolist() if hasattr(parents, "tolist") else parents
    if not isinstance(parents, Sequence) or len(parents) != width:
        raise StepError(
            f"request {request!r} needs {width} parents, one per token, not {parents!r}"
        )
    masks: list[int] = []
    for node, parent in enumerate(parents):
        if type(parent) is not int or not min(node - 1, 0) <= parent < node:
            name = (
                f"the parent of node {node} of request {request!r} (-1 for the root, else earlier)"
            )
            parent = whole_number(name, parent, min(node - 1, 0), node - 1, StepError)
        masks.append(1 << node | (masks[parent] if node else 0))
    return masks


def stage_rows(plan: Plan, slots: np.ndarray, fields: np.ndarray, frame_width: int) -> None:
    """Fill `fields`, a table with room for a frame's padding."""
    count = len(plan.rows)
    fields[:count] = plan.fields
    fields[:count, table.RING], fields[:count, table.SLOT] = plan.rings, slots
    for number, masks in plan.trees.items():
        fields[number, table.SHAPE] = table.TREE
        fields.view(np.uint32)[number, table.ANCESTORS : table.ANCESTORS + len(masks)] = masks
    for number, checkpoint in plan.checkpoints.items():
        fields[number, table.CHECKPOINT_AT : table.CHECKPOINT_SLOT + 1] = checkpoint
    if plan.num_tokens < len(fields) * frame_width:
        fields[count:] = 0
        fields[count:, table.KIND] = table.PADDING
        # Each row zeroes the padding among its own `frame_width` tokens.
        full, used = divmod(plan.num_tokens, frame_width)
        starts = np.arange(full * frame_width, len(fields) * frame_width, frame_width)
        fields[full:, table.PAD_FIRST], fields[full:, table.PAD_COUNT] = starts, frame_width
        fields[full, table.PAD_FIRST] += used
        fields[full, table.PAD_COUNT] -= used
