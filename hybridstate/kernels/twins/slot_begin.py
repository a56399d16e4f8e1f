"""Beginning a step on an engine's slots: each row is judged, and its ring restarted if need be."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from hybridstate.config import MAX_LENGTH, MAX_WIDTH
from hybridstate.kernels import rows as table
from hybridstate.kernels import slots as engine
from hybridstate.kernels.slots import SlotBatch, SlotBuffers, Tables
from hybridstate.kernels.twins.cursors import write_tree
from hybridstate.kernels.twins.seals import HostBooks, by_row, editing
from hybridstate.kernels.twins.table import entries
from hybridstate.memory import prompt_chunk


class HostClaim(NamedTuple):
    """What the engine says of one row."""

    slots: list[int]
    ring: int
    length: int
    first: int
    width: int
    final: bool
    checkpoint_slots: list[int] | None
    checkpoint_at: int | None


def begin_slots(buffers: SlotBuffers, tables: Tables, batch: SlotBatch) -> None:
    claims, trees = _read_claims(batch), _read_trees(batch)
    with editing(buffers, tables) as books:
        _lay_out(books, batch, claims)
        live = {n: c for n, c in enumerate(claims) if books.is_named(c.slots) and c.width}
        rings = Counter(claim.ring for claim in live.values())
        slots = Counter(claim.slots[0] for claim in live.values())
        for number, claim in live.items():
            faults = _range_fault(books, batch, claim)
            faults |= table.TWO_ROWS * (rings[claim.ring] > 1 or slots[claim.slots[0]] > 1)
            faults = faults or _take_ring(books, claim)
            if not faults:
                _admit(books, number, claim, tables.first_ticket + number)
                if trees and not claim.final:
                    for fields in books.tables[:, number]:
                        faults = write_tree(fields, trees[number])
            books.report(claim.ring, faults)


def _read_claims(batch: SlotBatch) -> list[HostClaim]:
    count = len(batch.rings)
    offsets = np.arange(count + 1) * batch.width if batch.offsets is None else batch.offsets.cpu()
    return list(
        map(
            HostClaim,
            *(by_row(values, count) for values in (batch.slots, batch.rings, batch.lengths)),
            offsets[:-1].tolist(),
            (offsets[1:] - offsets[:-1]).tolist(),
            [batch.final] * count if isinstance(batch.final, bool) else batch.final.tolist(),
            by_row(batch.checkpoint_slots, count),
            by_row(batch.checkpoint_positions, count),
        )
    )


def _read_trees(batch: SlotBatch) -> list[list[int]] | None:
    if batch.first_children is None or batch.next_siblings is None:
        return None if batch.parents is None else batch.parents.tolist()
    return list(map(_parents, batch.first_children.tolist(), batch.next_siblings.tolist()))


def _parents(first_children: list[int], next_siblings: list[int]) -> list[int]:
    """A node that no earlier one links to gets a parent that no tree has."""
    parents = [-1] + [MAX_WIDTH] * (len(first_children) - 1)
    for node, (child, sibling) in enumerate(zip(first_children, next_siblings, strict=True)):
        if node < child < len(parents):
            parents[child] = node
        if node < sibling < len(parents):
            parents[sibling] = parents[node]
    return parents


def _lay_out(books: HostBooks, batch: SlotBatch, claims: list[HostClaim]) -> None:
    """Make every row padding, and give each its tokens and its place among the prompts."""
    config, tokens, fields = books.buffers.config, batch.num_tokens, books.tables
    firsts, widths = np.array([(claim.first, claim.width) for claim in claims]).T
    long = (widths > config.max_width) & (widths <= batch.width)
    chunks = long * -(-widths // prompt_chunk(config))
    used = np.clip(firsts[-1] + widths[-1], 0, tokens)
    fields[..., : table.ANCESTORS] = 0
    fields[..., table.KIND], fields[..., table.CHECKPOINT_SLOT] = table.PADDING, -1
    fields[..., table.FIRST] = firsts = firsts.clip(0, tokens)
    fields[..., table.WIDTH] = widths.clip(0, tokens - firsts)
    fields[..., table.PROMPTS_BEFORE] = long.cumsum() - long
    fields[..., table.CHUNKS_BEFORE] = chunks.cumsum() - chunks
    fields[:, -1, table.PAD_FIRST], fields[:, -1, table.PAD_COUNT] = used, tokens - used


def _checkpoint_slots(books: HostBooks, claim: HostClaim) -> list[int] | None:
    """Where the row's checkpoint goes, if it has one that its tokens can reach."""
    if claim.checkpoint_slots is None or claim.checkpoint_at is None:
        return None
    in_reach = 0 < claim.checkpoint_at - claim.length <= claim.width
    return claim.checkpoint_slots if in_reach and books.is_named(claim.checkpoint_slots) else None


def _range_fault(books: HostBooks, batch: SlotBatch, claim: HostClaim) -> int:
    config = books.buffers.config
    widest = batch.width if claim.final else min(batch.width, config.max_width)
    if not (
        books.in_pools(claim.slots)
        and 0 <= claim.ring < config.max_requests
        and 0 <= claim.width <= widest
        and 0 <= claim.first <= batch.num_tokens - claim.width
        and 0 <= claim.length <= MAX_LENGTH - claim.width
    ):
        return table.BAD_ROW
    targets = _checkpoint_slots(books, claim)
    return table.BAD_CHECKPOINT if targets and not books.are_spare(targets, claim.slots) else 0


def _take_ring(books: HostBooks, claim: HostClaim) -> int:
    """Restart the row's ring if the slot does not depend on it; else see that it can go on."""
    if claim.length == 0 or set(books.read_seals(claim.slots)) == {engine.UNSEALED}:
        _restart(books.buffers, claim)
        books.seal(claim.slots, claim.ring)
    elif not books.are_tied(claim.slots, claim.ring):
        return table.LOST_RING
    elif not books.earliest[claim.ring] <= claim.length <= books.committed[claim.ring]:
        return table.BAD_LENGTH
    return 0


def _restart(buffers: SlotBuffers, claim: HostClaim) -> None:
    buffers["folded"][:, claim.ring] = claim.length
    for layer, (own, group) in enumerate(zip(buffers.by_layer, buffers.groups, strict=True)):
        inputs, slot = buffers["conv_ring"][layer, claim.ring], claim.slots[group]
        if claim.length == 0:
            own["ssm"][layer, slot].zero_()
            inputs.zero_()
        else:
            window = own["conv"][layer, slot].T
            places = entries(claim.length - len(window), len(window), len(inputs), inputs.device)
            inputs.index_copy_(0, places, window)


def _admit(books: HostBooks, number: int, claim: HostClaim, ticket: int) -> None:
    fields, kept = books.tables[:, number], claim.width * claim.final
    is_prompt = claim.width > books.buffers.config.max_width
    final_kind = table.PROMPT if is_prompt else table.EXTEND
    fields[:, table.KIND] = final_kind if claim.final else table.VERIFY
    fields[:, table.SLOT], fields[:, table.RING] = claim.slots, claim.ring
    fields[:, table.POSITION], fields[:, table.KEPT] = claim.length, kept
    if targets := _checkpoint_slots(books, claim):
        fields[:, table.CHECKPOINT_AT] = claim.checkpoint_at
        fields[:, table.CHECKPOINT_SLOT] = targets
    books.committed[claim.ring] = claim.length + kept
    books.earliest[claim.ring] = claim.length + kept * is_prompt
    books.owed[claim.ring] = 0 if claim.final else ticket
