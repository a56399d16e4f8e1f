"""The rows that a caller puts in a step, and how they become the kernels' table."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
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
    #: Ancestor masks, by row number.
    trees: dict[int, list[int]]
    #: `(position, slot)`, by row number.
    checkpoints: dict[int, tuple[int, int]]


def plan_rows(config: CacheConfig, rows: Sequence[Row], rings: dict[Hashable, int]) -> Plan:
    try:
        rows = tuple(rows)
    except TypeError:
        raise StepError(
            f"begin_step takes a list of Extend and Verify rows, not {rows!r}"
        ) from None
    # Whole columns at a time: this runs for hundreds of rows in every step.
    try:
        numbers = [rings[row.request] for row in rows]
        lengths = [row.width for row in rows]
        waits = np.frombuffer(bytes([row._waits for row in rows]), np.bool_)
        widths = np.fromiter(lengths, np.int64, len(rows))
        sound = set(map(type, lengths)) <= {int} and len(set(numbers)) == len(rows)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        sound = False
    if sound and rows:
        narrowest, widest = widths.min(), widths.max()
        sound = narrowest >= 1 and widest <= config.max_step_tokens
        if widest > config.max_width:
            sound &= not (widths[waits] > config.max_width).any()
    if not sound:
        _explain(config, rows, rings)
    num_tokens = int(sum(lengths)) if sound else int(widths.sum())
    if num_tokens > config.max_step_tokens:
        raise _too_many_tokens(config, num_tokens)
    trees, checkpoints = {}, {}
    if [row for row in rows if row.parents is not None or row.checkpoint is not None]:
        for number, row in enumerate(rows):
            if row.parents is not None:
                trees[number] = _ancestors(row.request, row.parents, row.width)
            if row.checkpoint is not None:
                checkpoints[number] = row.checkpoint
    ring_array = np.fromiter(numbers, np.int64, len(rows))
    return Plan(rows, ring_array, widths, waits, num_tokens, trees, checkpoints)


def _explain(config: CacheConfig, rows: Sequence[Row], rings: dict[Hashable, int]) -> None:
    """Raise for the first bad row. Returns if only the type of a width was unusual."""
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


def stage_rows(
    config: CacheConfig, plan: Plan, slots: np.ndarray, fields: np.ndarray, frame_width: int
) -> tuple[int, int]:
    """Fill `fields`, a table with room for padding. Returns its kinds and number of prompts."""
    count, widths, waits = len(plan.rows), plan.widths, plan.waits
    fields[:] = 0
    real = fields[:count]
    kinds = np.where(waits, table.VERIFY, table.EXTEND)
    prompts = widths > config.max_width
    if num_prompts := int(np.count_nonzero(prompts)):
        kinds[prompts] = table.PROMPT
        chunks = prompts * -(-widths // prompt_chunk(config))
        real[:, table.CHUNKS_BEFORE] = chunks.cumsum() - chunks
        real[:, table.PROMPTS_BEFORE] = prompts.cumsum() - prompts
    real[:, table.KIND] = kinds
    real[:, table.SLOT] = slots
    real[:, table.RING] = plan.rings
    real[:, table.WIDTH] = widths
    real[:, table.KEPT] = widths * ~waits
    real[1:, table.FIRST] = widths[:-1].cumsum()
    real[1:, table.VERIFIES_BEFORE] = waits[:-1].cumsum()
    for number, masks in plan.trees.items():
        real[number, table.SHAPE] = table.TREE
        real.view(np.uint32)[number, table.ANCESTORS : table.ANCESTORS + len(masks)] = masks
    for number, checkpoint in plan.checkpoints.items():
        real[number, table.CHECKPOINT_AT : table.CHECKPOINT_SLOT + 1] = checkpoint
    if not frame_width:
        return int(np.bitwise_or.reduce(kinds)), num_prompts
    fields[count:, table.KIND] = table.PADDING
    if plan.num_tokens < len(fields) * frame_width:
        ends = np.arange(1, len(fields) + 1) * frame_width
        fields[:, table.PAD_FIRST] = np.clip(plan.num_tokens, ends - frame_width, ends)
        fields[:, table.PAD_COUNT] = ends - fields[:, table.PAD_FIRST]
    return table.WINDOWS, 0
