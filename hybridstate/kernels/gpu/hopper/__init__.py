"""Prompts on Hopper's tensor cores, in chunks of 64. `memory.has_wide_chunks` says which."""

import functools
import math
from dataclasses import replace

import torch

from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.gpu.arithmetic import INTERPRETED
from hybridstate.kernels.gpu.hopper.by_channel import solve_by_channel
from hybridstate.kernels.gpu.hopper.by_token import solve_by_token
from hybridstate.kernels.gpu.hopper.checkpoints import advance_checkpoints
from hybridstate.kernels.gpu.hopper.pipeline import WARPS
from hybridstate.kernels.gpu.hopper.scan import scan_wide_chunks
from hybridstate.kernels.gpu.hopper.tiles import ROWS
from hybridstate.kernels.gpu.hopper.workspace import Workspace
from hybridstate.kernels.gpu.launch import Shape, launch, prepared, with_named_layouts
from hybridstate.kernels.gpu.mixer import input_views
from hybridstate.kernels.gpu.views import NOTHING, aligned, view
from hybridstate.kernels.rows import LayerInputs, Rows
from hybridstate.memory import wide_chunks
from hybridstate.mixers import MixerWeights

_solve_by_token, _solve_by_channel, _scan, _advance_checkpoints = (
    plain if INTERPRETED else with_named_layouts(plain)
    for plain in (solve_by_token, solve_by_channel, scan_wide_chunks, advance_checkpoints)
)


@functools.cache
def _with_layouts(C: Shape) -> Shape:
    return C if INTERPRETED else replace(C, warps=WARPS)


def prefill(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    inputs: LayerInputs,
    out: torch.Tensor,
) -> None:
    C, pool, marks, *_ = prepared(buffers)
    C, views = _with_layouts(C), input_views(inputs, weights)
    where = view(rows.table), rows.table.shape[0]
    names = (f"prompt_{field}" for field in Workspace._fields)
    work = Workspace(*(view(buffers[name]) if name in buffers else NOTHING for name in names))
    decays = [inputs[3].view(len(out), -1, C.K)] if C.channel_decay else []
    is_aligned = aligned(*inputs[:3], *decays, out)
    chunks = wide_chunks(buffers.config, rows.num_tokens, rows.num_prompts)
    run = functools.partial(launch, buffers, num_warps=WARPS)
    if C.channel_decay:
        run(
            _solve_by_channel,
            (chunks * C.HV,),
            *where,
            views,
            work,
            C,
            is_aligned,
            overlap=C.overlap,
        )
    else:
        heads = math.gcd(C.HV // C.H, WARPS)
        grid = (chunks * C.HV // heads,)
        run(_solve_by_token, grid, *where, views, work, C, is_aligned, heads, overlap=C.overlap)
    # Started early, the scan's few long programs would pair up on the first free multiprocessors.
    grid = (rows.num_prompts * C.HV * C.V // ROWS.value,)
    run(
        _scan,
        grid,
        pool,
        marks,
        layer,
        *where,
        int(rows.checkpoints),
        views,
        work,
        view(out),
        C,
        is_aligned,
    )
    if rows.checkpoints:
        run(_advance_checkpoints, (chunks * C.HV,), pool, marks, layer, *where, views, C)
