"""How a caller's rows are checked and become the kernels' table."""

import struct
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import repeat
from operator import countOf
from typing import Any, NamedTuple

import numpy as np

from hybridstate.config import CacheConfig
from hybridstate.errors import CapacityError, StepError, whole_number
from hybridstate.kernels import rows as table
from hybridstate.managers.requests import Requests
from hybridstate.managers.rows import Extend, RequestRow, Verify
from hybridstate.memory import prompt_chunk


class RowSizes(NamedTuple):
    """All that follows from the kinds and widths of a step's rows, whichever requests they have."""

    widths: np.ndarray
    #: Which rows are Verify rows, and so wait for `promote`.
    waits: np.ndarray
    #: Each row's tokens that are final at once, or None if no row has any.
    finals: np.ndarray | None
    #: The rows of the kernels' table, but for their rings, slots, trees and checkpoints.
    fields: np.ndarray
    kinds: int
    widest: int
    num_tokens: int
    num_waiting: int
    num_prompts: int


class PackedRows(NamedTuple):
    """A step's rows, checked, as arrays. The dicts are by row number."""

    rows: tuple[RequestRow, ...]
    rings: np.ndarray
    sizes: RowSizes
    #: For each node of a tree, a bit for the node and for each of its ancestors.
    trees: dict[int, list[int]]
    #: Each `(position, slot)`, as the caller gave it until the slot has been reserved.
    checkpoints: dict[int, Any]
    starts: dict[int, int]

    def names(self, chosen: np.ndarray | None = None) -> str:
        """The requests of the `chosen` rows, by default of all, for a message."""
        numbers = range(len(self.rows)) if chosen is None else np.flatnonzero(chosen).tolist()
        more = f" and {len(numbers) - 4} more" if len(numbers) > 4 else ""
        return ", ".join(repr(self.rows[number].request) for number in numbers[:4]) + more

    def stage(self, slots: np.ndarray, fields: np.ndarray, frame_width: int) -> None:
        """Fill `fields`, a table that has room for a frame's padding."""
        count, num_tokens = len(self.rows), self.sizes.num_tokens
        fields[:count] = self.sizes.fields
        fields[:count, table.RING], fields[:count, table.SLOT] = self.rings, slots
        for number, masks in self.trees.items():
            fields[number, table.SHAPE] = table.TREE
            fields.view(np.uint32)[number, table.ANCESTORS : table.ANCESTORS + len(masks)] = masks
        for number, checkpoint in self.checkpoints.items():
            fields[number, table.CHECKPOINT_AT : table.CHECKPOINT_SLOT + 1] = checkpoint
        if num_tokens < len(fields) * frame_width:
            fields[count:] = 0
            fields[count:, table.KIND] = table.PADDING
            # Each row zeroes the padding among its own `frame_width` tokens.
            full, used = divmod(num_tokens, frame_width)
            firsts = np.arange(full * frame_width, len(fields) * frame_width, frame_width)
            fields[full:, table.PAD_FIRST], fields[full:, table.PAD_COUNT] = firsts, frame_width
            fields[full, table.PAD_FIRST] += used
            fields[full, table.PAD_COUNT] -= used


def int64s(values: Sequence[int]) -> np.ndarray:
    """A read-only array, made several times faster than numpy makes one from a list."""
    return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)


class Packer:
    """Reads whole columns at a time, since it runs for hundreds of rows in every step.

    A decoding batch often keeps its requests, or its shape, so each of the two is reused.
    """

    def __init__(self, config: CacheConfig, requests: Requests) -> None:
        self._config, self._requests = config, requests
        self._last_rings: tuple[list[int], np.ndarray] = [], int64s([])
        self._last_sizes: tuple[list[int], list[type], RowSizes] = [], [], self._sizes((), [], [])

    def pack(self, rows: Sequence[RequestRow]) -> PackedRows:
        """It changes nothing, and checks all that does not depend on the requests' states."""
        try:
            rows = tuple(rows)
        except TypeError:
            raise StepError(
                f"begin_step takes a list of Extend and Verify rows, not {rows!r}"
            ) from None
        known = self._requests.rings
        try:
            rings = [known[row.request] for row in rows]
            widths, kinds = [row.width for row in rows], [row.__class__ for row in rows]
            has_options = [
                row
                for row in rows
                if row.parents is not None or row.checkpoint is not None or row.start is not None
            ]
        except (AttributeError, KeyError, TypeError):
            self._refuse_bad_row(rows)
            raise
        if countOf(map(type, widths), int) < len(rows):
            self._refuse_bad_row(rows)
            widths = list(map(int, widths))
        if rings != self._last_rings[0]:
            array = int64s(rings)
            if np.count_nonzero(np.bincount(array)) < len(rows):
                self._refuse_bad_row(rows)
            self._last_rings = rings, array
        if widths != self._last_sizes[0] or kinds != self._last_sizes[1]:
            self._last_sizes = widths, kinds, self._sizes(rows, widths, kinds)
        packed = PackedRows(rows, self._last_rings[1], self._last_sizes[2], {}, {}, {})
        for number, row in enumerate(rows) if has_options else ():
            if row.parents is not None:
                packed.trees[number] = _ancestors(row.request, row.parents, widths[number])
            if row.checkpoint is not None:
                packed.checkpoints[number] = row.checkpoint
            if row.start is not None:
                packed.starts[number] = row.start
        return packed

    def _sizes(self, rows: Sequence[RequestRow], lengths: list[int], types: list[type]) -> RowSizes:
        config, count = self._config, len(rows)
        try:
            widths = int64s(lengths)
        except struct.error:
            self._refuse_bad_row(rows)
            raise
        # These are much quicker than numpy's `min`, `max` and `cumsum`.
        least, widest = (lengths[widths.argmin()], lengths[widths.argmax()]) if count else (1, 0)
        ends = np.add.accumulate(widths)
        if least < 1 or widest > config.max_step_tokens:
            self._refuse_bad_row(rows)
        if (num_tokens := int(ends[-1]) if count else 0) > config.max_step_tokens:
            self._refuse_bad_row(rows)
            raise _too_many_tokens(config, num_tokens)
        # Most steps have only Verify rows, so the table starts as such a step's.
        waits, fields = _verify_rows(count, config.max_width)
        fields = fields.copy()
        fields[:, table.WIDTH], fields[1:, table.FIRST] = widths, ends[:-1]
        kinds = table.VERIFY if count else 0
        sizes = RowSizes(widths, waits, None, fields, kinds, widest, num_tokens, count, 0)
        if types.count(Verify) == count and widest <= config.max_width:
            return sizes
        return self._with_final_rows(rows, types, sizes)

    def _with_final_rows(
        self, rows: Sequence[RequestRow], types: list[type], sizes: RowSizes
    ) -> RowSizes:
        """Correct `sizes` for the rows that are not Verify rows."""
        config, count, widths, fields = self._config, len(rows), sizes.widths, sizes.fields
        if types.count(Extend) == count:
            waits = np.zeros(count, np.bool_)
        else:
            if not all(issubclass(kind, RequestRow) for kind in set(types)):
                self._refuse_bad_row(rows)
            waits = np.frombuffer(bytes(map(isinstance, rows, repeat(Verify))), np.bool_)
        num_prompts, num_waiting, finals = 0, int(np.count_nonzero(waits)), None
        if num_waiting < count:
            fields[:, table.KIND] = np.where(waits, table.VERIFY, table.EXTEND)
            fields[:, table.KEPT] = finals = widths * ~waits
            fields[1:, table.VERIFIES_BEFORE] = waits[:-1].cumsum()
        if sizes.widest > config.max_width:
            num_prompts = int(np.count_nonzero(prompts := widths > config.max_width))
            if waits[prompts].any():
                self._refuse_bad_row(rows)
            chunks = prompts * -(-widths // prompt_chunk(config))
            fields[prompts, table.KIND] = table.PROMPT
            fields[:, table.CHUNKS_BEFORE] = chunks.cumsum() - chunks
            fields[:, table.PROMPTS_BEFORE] = prompts.cumsum() - prompts
        kinds = table.VERIFY * (num_waiting > 0) | table.PROMPT * (num_prompts > 0)
        kinds |= table.EXTEND * (num_waiting + num_prompts < count)
        return sizes._replace(
            waits=waits,
            finals=finals,
            kinds=kinds,
            num_waiting=num_waiting,
            num_prompts=num_prompts,
        )

    def _refuse_bad_row(self, rows: Sequence[RequestRow]) -> None:
        """Raise for the first bad row. It returns if every row is sound on its own."""
        config, seen = self._config, set()
        for row in rows:
            if not isinstance(row, RequestRow):
                raise StepError(f"a step's rows must be Extend or Verify, not {row!r}")
            ring = self._requests.ring(row.request)
            if ring in seen:
                raise StepError(f"request {row.request!r} has two rows in one step; give it one")
            seen.add(ring)
            name = f"the number of tokens in the row of request {row.request!r}"
            width = whole_number(name, row.width, 1, 2**62, StepError)
            if isinstance(row, Verify) and width > config.max_width:
                raise StepError(
                    f"request {row.request!r} verifies {width} tokens and max_width is "
                    f"{config.max_width}; draft fewer, or raise max_width"
                )
            if width > config.max_step_tokens:
                raise _too_many_tokens(config, width)


@lru_cache(maxsize=16)
def _verify_rows(count: int, max_width: int) -> tuple[np.ndarray, np.ndarray]:
    """The `waits` and `fields` of this many Verify rows, but for their tokens. They are shared."""
    waits = np.ones(count, np.bool_)
    fields = np.zeros((count, table.ANCESTORS + max_width), np.int32)
    fields[:, table.KIND], fields[:, table.VERIFIES_BEFORE] = table.VERIFY, np.arange(count)
    waits.flags.writeable = fields.flags.writeable = False
    return waits, fields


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
