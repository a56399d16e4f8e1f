"""The rows that a caller puts in a step, and how they become the kernels' table."""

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
    widths: np.ndarray
    waits: np.ndarray
    num_tokens: int
    #: The rows of the kernels' table, but for their slots, trees and checkpoints.
    fields: np.ndarray
    kinds: int
    num_prompts: int
    #: Ancestor masks, by row number.
    trees: dict[int, list[int]]
    #: `(position, slot)`, by row number.
    checkpoints: dict[int, tuple[int, int]]


class Planner:
    """Reads whole columns at a time, since it runs for hundreds of rows in every step.

    A decoding batch seldom changes from one step to the next, so its arrays are reused.
    """

    def __init__(self, config: CacheConfig, rings: dict[Hashable, int]) -> None:
        self._config, self._rings = config, rings
        self._columns: tuple[list[int], list[int], list[type]] = [], [], []
        self._last = self.empty = self._lay_out((), [], [])

    def plan(self, rows: Sequence[Row]) -> Plan:
        try:
            rows = tuple(rows)
        except TypeError:
            raise StepError(
                f"begin_step takes a list of Extend and Verify rows, not {rows!r}"
            ) from None
        rings = self._rings
        try:
            numbers, widths = [rings[row.request] for row in rows], [row.width for row in rows]
            special = [row for row in rows if row.parents is not None or row.checkpoint is not None]
        except (AttributeError, KeyError, TypeError):
            _explain(self._config, rows, rings)
            raise
        if countOf(map(type, widths), int) < len(rows):
            _explain(self._config, rows, rings)
            widths = list(map(int, widths))
        if (columns := (numbers, widths, list(map(type, rows)))) != self._columns:
            self._last, self._columns = self._lay_out(rows, numbers, widths), columns
        plan = self._last._replace(rows=rows, trees={}, checkpoints={})
        for number, row in enumerate(rows) if special else ():
            if row.parents is not None:
                plan.trees[number] = _ancestors(row.request, row.parents, row.width)
            if row.checkpoint is not None:
                plan.checkpoints[number] = row.checkpoint
        return plan

    def _lay_out(self, rows: tuple[Row, ...], numbers: list[int], lengths: list[int]) -> Plan:
        config, count, num_tokens = self._config, len(rows), sum(lengths)
        try:
            waits = np.frombuffer(bytes([row._waits for row in rows]), np.bool_)
            widths = np.fromiter(lengths, np.int64, count)
        except (AttributeError, OverflowError):
            _explain(config, rows, self._rings)
            raise
        prompts = widths > config.max_width
        num_prompts = int(np.count_nonzero(prompts))
        unsound = len(set(numbers)) < count or np.count_nonzero(widths < 1)
        if unsound or num_tokens > config.max_step_tokens or (num_prompts and waits[prompts].any()):
            _explain(config, rows, self._rings)
            raise _too_many_tokens(config, num_tokens)
        rings, kinds = (
            np.fromiter(numbers, np.int64, count),
            np.where(waits, table.VERIFY, table.EXTEND),
        )
        fields = np.zeros((count, table.ANCESTORS + config.max_width), np.int32)
        if num_prompts:
            kinds[prompts] = table.PROMPT
            chunks = prompts * -(-widths // prompt_chunk(config))
            fields[:, table.CHUNKS_BEFORE] = chunks.cumsum() - chunks
            fields[:, table.PROMPTS_BEFORE] = prompts.cumsum() - prompts
        fields[:, table.KIND] = kinds
        fields[:, table.RING] = rings
        fields[:, table.WIDTH] = widths
        fields[:, table.KEPT] = widths * ~waits
        fields[1:, table.FIRST] = widths[:-1].cumsum()
        fields[1:, table.VERIFIES_BEFORE] = waits[:-1].cumsum()
        present = int(np.bitwise_or.reduce(kinds))
        return Plan((), rings, widths, waits, num_tokens, fields, present, num_prompts, {}, {})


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
    fields[:count, table.SLOT] = slots
    for number, masks in plan.trees.items():
        fields[number, table.SHAPE] = table.TREE
        fields.view(np.uint32)[number, table.ANCESTORS : table.ANCESTORS + len(masks)] = masks
    for number, checkpoint in plan.checkpoints.items():
        fields[number, table.CHECKPOINT_AT : table.CHECKPOINT_SLOT + 1] = checkpoint
    if plan.num_tokens < len(fields) * frame_width:
        fields[count:] = 0
        fields[count:, table.KIND] = table.PADDING
        ends = np.arange(1, len(fields) + 1) * frame_width
        fields[:, table.PAD_FIRST] = np.clip(plan.num_tokens, ends - frame_width, ends)
        fields[:, table.PAD_COUNT] = ends - fields[:, table.PAD_FIRST]
