"""Prompts: every chunk's small system is solved at once, then the state runs through the chunks."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hybridstate import memory
from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.gpu import hopper, tuning
from hybridstate.kernels.gpu.arithmetic import (
    Parts,
    dot,
    narrow,
    split,
    state_decay,
    steady_sum,
    transposed,
    widen,
)
from hybridstate.kernels.gpu.history import (
    Foldable,
    fold_tile,
    head_ring,
    head_state,
    load_floats,
    load_folded,
    load_history,
    load_history_d,
    round_tile,
    store_folded,
    store_tile,
    sum_decays,
    tile_lanes,
    to_fold,
)
from hybridstate.kernels.gpu.launch import Marks, Pool, kernel, launch, prepared
from hybridstate.kernels.gpu.mixer import (
    InputViews,
    input_views,
    key_factors,
    key_lines,
    load_decay,
    load_keys,
    load_strength,
    query_gain,
)
from hybridstate.kernels.gpu.overlap import await_previous
from hybridstate.kernels.gpu.pieces import line_of
from hybridstate.kernels.gpu.table import checkpoint_at, checkpoint_range, find_row
from hybridstate.kernels.gpu.views import View, aligned, block, element, view
from hybridstate.kernels.gpu.window import (
    couple_by_channel,
    decay_between,
    squared_norms,
    substitute,
)
from hybridstate.kernels.rows import LayerInputs, Rows
from hybridstate.mixers import MixerWeights

# The workspace's matrices, then its numbers per token.
MIX, SOLUTION = tl.constexpr(0), tl.constexpr(1)
FROM_KEYS, FROM_QUERIES, TO_END, TOTAL = map(tl.constexpr, range(memory.PROMPT_SCALARS))


class Workspace(NamedTuple):
    matrices: View
    scalars: View


@triton.jit
def _matrix_part(
    work: Workspace, head: tl.tensor, PART: tl.constexpr, token: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Pointers `[target, source]`; each token has one line."""
    lines = block(work.matrices, head, PART, tl.bfloat16, True)
    return lines + (token * C.chunk + tl.arange(0, C.chunk)[None, :])


@triton.jit
def _store_matrix(
    work: Workspace,
    head: tl.tensor,
    WHICH: tl.constexpr,
    token: tl.tensor,
    exists: tl.tensor,
    matrix: tl.tensor,
    C: tl.constexpr,
) -> None:
    parts = split(matrix, C.fine_parts).terms
    for i in tl.static_range(len(parts)):
        part = narrow(widen(parts[i]), tl.bfloat16)
        tl.store(_matrix_part(work, head, WHICH * C.fine_parts + i, token, C), part, exists)


@triton.jit
def _load_matrix(
    work: Workspace,
    head: tl.tensor,
    WHICH: tl.constexpr,
    token: tl.tensor,
    exists: tl.tensor,
    PARTS: tl.constexpr,
    C: tl.constexpr,
) -> Parts:
    parts: tl.tuple = ()
    for i in tl.static_range(PARTS):
        parts += split(
            tl.load(_matrix_part(work, head, WHICH * C.fine_parts + i, token, C), exists, 0.0), 1
        ).terms
    return transposed(Parts(parts, head))


@triton.jit
def _scalars(work: Workspace, head: tl.tensor, WHICH: tl.constexpr, token: tl.tensor) -> tl.tensor:
    return block(work.scalars, head, WHICH, tl.float32, False) + token


@kernel
def _solve_chunks(
    rows: View,
    count: tl.int32,
    inputs: InputViews,
    work: Workspace,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    await_previous(C)
    head = tl.program_id(0) % C.HV
    row, chunk = find_row(rows, count, table.CHUNKS_BEFORE, tl.program_id(0) // C.HV)
    first, length = row.first + chunk * C.chunk, tl.minimum(row.width - chunk * C.chunk, C.chunk)
    if (row.kind == table.PROMPT) & (length > 0):
        target, source = tl.arange(0, C.chunk)[:, None], tl.arange(0, C.chunk)[None, :]
        token, exists = first + target, target < length
        keys = load_keys(key_lines(inputs.k, token, head, C, ALIGNED), exists, C)
        queries = load_keys(key_lines(inputs.q, token, head, C, ALIGNED), exists, C)
        k, q = split(keys, 3), split(queries, 3)
        g, dt = load_decay(inputs, token, head, exists, C)
        strength, skip = load_strength(inputs, token, head, exists, dt, C)
        if C.channel_decay:
            masks, from_start = (2 << target) - 1, 1.0
            to_keys, _decayed = couple_by_channel(keys, masks, keys, g, length)
            to_queries, _decayed = couple_by_channel(queries, masks, keys, g, length)
        else:
            between, from_start = decay_between(g, source <= target, C)
            to_keys, to_queries = dot(k, transposed(k)) * between, dot(q, transposed(k)) * between
            to_end = widen(line_of(between, C.chunk - 1))
            if not C.delta_rule:
                to_end *= tl.trans(strength)
            tl.store(_scalars(work, head, TO_END, first + source), to_end, source < length)
            tl.store(_scalars(work, head, TOTAL, first), state_decay(steady_sum(g, None)))
        gain = query_gain(squared_norms(q), C)
        tl.store(_scalars(work, head, FROM_QUERIES, token), gain * from_start, exists)
        mix = tl.where(source <= target, to_queries * gain, 0.0)
        if C.delta_rule:
            write, erase = key_factors(strength, squared_norms(k), C)
            norm = key_factors(1.0, squared_norms(k), C)[0]
            tl.store(_scalars(work, head, FROM_KEYS, token), -norm * from_start, exists)
            solution = substitute(tl.where(source < target, to_keys * -erase, 0.0), C.chunk, C)
            _store_matrix(work, head, SOLUTION, token, exists, solution * tl.trans(write), C)
        else:  # `d` is only `v` scaled, so the scan is handed `v` and the scale goes here
            mix = mix * tl.trans(strength) + tl.where(source == target, skip, 0.0)
        _store_matrix(work, head, MIX, token, exists, mix, C)


@kernel
def _scan_chunks(
    pool: Pool,
    marks: Marks,
    layer: tl.int32,
    rows: View,
    count: tl.int32,
    inputs: InputViews,
    work: Workspace,
    out: View,
    C: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHECKPOINTS: tl.constexpr,
    T: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (C.V + T.tile - 1) // T.tile
    head, lane = tl.program_id(0) // TILES % C.HV, tl.program_id(0) % TILES * T.tile
    row, beyond = find_row(rows, count, table.PROMPTS_BEFORE, tl.program_id(0) // (TILES * C.HV))
    if (row.kind == table.PROMPT) & (beyond == 0):
        lanes, inside = tile_lanes(lane, T.tile, C)
        line, column = tl.arange(0, C.chunk)[:, None], tl.arange(0, C.chunk)[None, :]
        stored = head_state(pool.ssm, layer, row.slot, head, C)
        state = load_floats(stored, lane, T.tile, C)
        if not C.snapshots:
            ring = head_ring(pool, layer, row.ring, head, C)
            folded = load_folded(ring, lane)
            pending = load_history_d(ring, folded, row.position - folded, lane, T.tile, C.BH, C)
            old_keys, old_g = load_history(ring, folded, row.position - folded, C)
            state = fold_tile(state, pending, to_fold(old_keys, old_g, C), C)
            store_folded(ring, lane, lane + T.tile, row.position + row.width, C)

        for done in tl.range(0, row.width, C.chunk, num_stages=T.stages):
            first, length = row.first + done, row.width - done
            token, exists, tokens, kept = (
                first + line,
                line < length,
                first + column,
                column < length,
            )
            keys = load_keys(key_lines(inputs.k, token, head, C, ALIGNED), exists, C)
            queries = load_keys(key_lines(inputs.q, token, head, C, ALIGNED), exists, C)
            d = tl.load(
                element(inputs.v, tokens, head, lanes, C.dtype, ALIGNED), kept & inside, 0.0
            )
            if C.channel_decay:
                g, _ = load_decay(inputs, token, head, exists, C)
                from_start, folding = tl.exp(sum_decays(column <= line, g, C)), to_fold(keys, g, C)
                k, q = (
                    split(widen(keys) * from_start, C.parts),
                    split(widen(queries) * from_start, C.parts),
                )
            else:
                k, q = split(keys, 3), split(queries, 3)
                to_end = tl.load(_scalars(work, head, TO_END, tokens), kept, 0.0)
                folding = Foldable(k, to_end, tl.load(_scalars(work, head, TOTAL, first)))

            before = split(state, C.parts)
            result = dot(before, transposed(q))
            if C.delta_rule:
                held = dot(before, transposed(k)) * tl.load(
                    _scalars(work, head, FROM_KEYS, tokens), kept, 0.0
                )
                solution = _load_matrix(work, head, SOLUTION, token, exists, C.fine_parts, C)
                d = dot(split(held, C.parts), solution) + dot(split(d, 3), solution)
            result *= tl.load(_scalars(work, head, FROM_QUERIES, tokens), kept, 0.0)
            mix = _load_matrix(work, head, MIX, token, exists, C.mix_parts, C)
            result = dot(split(d, C.mix_parts), mix, result)

            if CHECKPOINTS:
                after = row.position + done
                until = after + tl.minimum(length, C.chunk)
                first_mark, last_mark = checkpoint_range(marks, after, until)
                for mark in range(first_mark, last_mark):
                    position, slot = checkpoint_at(marks, row, mark, after, until)
                    if slot >= 0:
                        early_g, dt = load_decay(inputs, token, head, line < position - after, C)
                        early_d = widen(d) if C.delta_rule else widen(d) * tl.trans(dt)
                        early_d = tl.where(column < position - after, early_d, 0.0)
                        early = fold_tile(state, early_d, to_fold(keys, early_g, C), C)
                        early_tile = round_tile(early, layer, head, lane, position, C)
                        store_tile(head_state(pool.ssm, layer, slot, head, C), lane, early_tile, C)
            state = fold_tile(state, d, folding, C)
            outputs = element(out, tokens, head, lanes, C.dtype, ALIGNED)
            tl.store(outputs, narrow(result, C.dtype), kept & inside)
        store_tile(
            stored, lane, round_tile(state, layer, head, lane, row.position + row.width, C), C
        )


def prefill(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    inputs: LayerInputs,
    out: torch.Tensor,
) -> None:
    C, pool, marks, *_ = prepared(buffers)
    if C.wide_chunks:
        return hopper.prefill(buffers, layer, rows, weights, inputs, out)
    views, where = input_views(inputs, weights), (view(rows.table), rows.table.shape[0])
    work = Workspace(view(buffers["prompt_matrices"]), view(buffers["prompt_scalars"]))
    is_aligned = aligned(*inputs[:3], out)
    chunks, T = rows.num_tokens // C.chunk + rows.num_prompts, tuning.scan(C)
    launch(
        buffers,
        _solve_chunks,
        (chunks * C.HV,),
        *where,
        views,
        work,
        C,
        is_aligned,
        overlap=C.overlap,
        num_warps=tuning.solve_warps(C),
    )
    # Started early, the scan's few long programs would pair up on the first free multiprocessors.
    launch(
        buffers,
        _scan_chunks,
        (rows.num_prompts * C.HV * -(-C.V // T.tile),),
        pool,
        marks,
        layer,
        *where,
        views,
        work,
        view(out),
        C,
        is_aligned,
        rows.checkpoints,
        T,
        num_warps=T.warps,
    )
