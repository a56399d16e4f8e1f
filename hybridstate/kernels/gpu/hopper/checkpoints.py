"""Checkpoints inside prompts.

The scan has a state only between chunks, so it gives each checkpoint the last one before it. A
checkpoint that lies inside a chunk is then brought up to its position, a token at a time.
"""

import triton
import triton.language as tl

from hybridstate.kernels import rows as table
from hybridstate.kernels.gpu.arithmetic import widen
from hybridstate.kernels.gpu.history import head_state
from hybridstate.kernels.gpu.hopper.tiles import ROWS, load_state, own_tile, store_state
from hybridstate.kernels.gpu.hopper.workspace import CHUNK, last_row
from hybridstate.kernels.gpu.internals import number
from hybridstate.kernels.gpu.launch import Marks, Pool, kernel
from hybridstate.kernels.gpu.layouts import full, line_numbers, products
from hybridstate.kernels.gpu.mixer import (
    InputViews,
    key_lines,
    load_decay,
    load_strength,
    one_token,
)
from hybridstate.kernels.gpu.overlap import await_previous
from hybridstate.kernels.gpu.table import Row, checkpoint_at, checkpoint_range
from hybridstate.kernels.gpu.views import View, element

NEVER = tl.constexpr(2**31 - 1)


@triton.jit
def next_checkpoint(marks: Marks, row: Row, after: tl.tensor) -> tl.tensor:
    """The first position past `after` that may have one."""
    interval = number(marks.interval).to(tl.int32)
    regular = tl.where(interval > 0, checkpoint_range(marks, after, after)[1] * interval, NEVER)
    own = tl.load(row.fields + table.CHECKPOINT_AT)
    return tl.minimum(regular, tl.where(own > after, own, NEVER))


@triton.jit
def seed_checkpoints(
    state: tl.tensor,
    pool: Pool,
    marks: Marks,
    layer: tl.tensor,
    row: Row,
    head: tl.tensor,
    lane: tl.tensor,
    position: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Give the state at `position` to those before the next state. Returns the next that is due."""
    after = tl.maximum(position - 1, row.position)
    until = tl.maximum(position, tl.minimum(position | CHUNK - 1, row.position + row.width - 1))
    first_mark, last_mark = checkpoint_range(marks, after, until)
    for mark in range(first_mark, last_mark):
        slot = checkpoint_at(marks, row, mark, after, until)[1]
        if slot >= 0:
            store_state(state, pool, layer, slot, head, lane, position, C)
    return next_checkpoint(marks, row, until)


@triton.jit
def _take_token(
    state: tl.tensor,
    inputs: InputViews,
    place: tl.tensor,
    head: tl.tensor,
    lane: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    token = place + full((1, 1), 0, tl.int32, products(C))
    k = widen(tl.load(key_lines(inputs.k, token, head, C, False)))
    lanes = lane + line_numbers(ROWS, products(C))
    v = widen(tl.load(element(inputs.v, token, head, lanes, C.dtype, False)))
    g, dt = load_decay(inputs, token, head, True, C)
    strength, _ = load_strength(inputs, token, head, True, dt, C)
    state, d = one_token(state, k, v, g, strength, C)
    return tl.fma(d, k, state)


@kernel
def advance_checkpoints(
    pool: Pool,
    marks: Marks,
    layer: tl.int32,
    rows: View,
    count: tl.int32,
    span: tl.int32,
    inputs: InputViews,
    C: tl.constexpr,
) -> None:
    """A program takes the checkpoints in `span` narrow chunks."""
    await_previous(C)
    job, head, lane = own_tile(C.V, C)
    row, index = last_row(rows, count, job, span, 1, C)
    after = row.position + index * span * C.chunk
    until = tl.minimum(after + span * C.chunk, row.position + row.width - 1)
    if (row.kind == table.PROMPT) & (until > after):
        first_mark, last_mark = checkpoint_range(marks, after, until)
        if number(marks.interval) % CHUNK == 0:  # then only the row's own can lie inside a chunk
            last_mark = first_mark + 1
        own_slot = checkpoint_at(marks, row, first_mark, after, until)[1]
        for mark in range(first_mark, last_mark):
            position, slot = checkpoint_at(marks, row, mark, after, until)
            is_new = (slot != own_slot) | (mark == first_mark)  # the row may name a regular one
            if (slot >= 0) & (position % CHUNK != 0) & is_new:
                state = load_state(head_state(pool.ssm, layer, slot, head, C), lane, C)
                end = position - row.position
                for token in tl.range(
                    tl.maximum(end - position % CHUNK, 0), end, disable_licm=True
                ):
                    state = _take_token(state, inputs, row.first + token, head, lane, C)
                store_state(state, pool, layer, slot, head, lane, position, C)
