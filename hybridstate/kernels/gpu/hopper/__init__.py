"""Prompts on Hopper's tensor cores, in chunks of 64. `memory.has_wide_chunks` says which."""

import functools
import math
from dataclasses import replace
from typing import Any

import torch

from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.gpu.arithmetic import INTERPRETED
from hybridstate.kernels.gpu.hopper.by_channel import solve_by_channel
from hybridstate.kernels.gpu.hopper.by_token import solve_by_token
from hybridstate.kernels.gpu.hopper.checkpoints import advance_checkpoints
from hybridstate.kernels.gpu.hopper.pipeline import WARPS
from hybridstate.kernels.gpu.hopper.scan import scan_wide_chunks, summarize_segments
from hybridstate.kernels.gpu.hopper.segments import link_segments
from hybridstate.kernels.gpu.hopper.tiles import ROWS
from hybridstate.kernels.gpu.hopper.workspace import Workspace
from hybridstate.kernels.gpu.launch import Shape, launch, prepared, with_named_layouts
from hybridstate.kernels.gpu.mixer import input_views
from hybridstate.kernels.gpu.views import NOTHING, aligned, view
from hybridstate.kernels.rows import LayerInputs, Rows
from hybridstate.memory import WIDE_CHUNK, prompt_cut, prompt_segments, wide_chunks
from hybridstate.mixers import MixerWeights


@functools.cache
def _as_run(plain: Any) -> Any:
    return plain if INTERPRETED else with_named_layouts(plain)


@functools.cache
def _with_layouts(C: Shape) -> Shape:
    return C if INTERPRETED else replace(C, warps=WARPS)


def _are_aligned(inputs: LayerInputs, out: torch.Tensor, C: Shape) -> bool:
    """The aligned form also takes the bytes from one token to the next as 32 bits."""
    decays = [inputs[3].view(len(out), -1, C.K)] if C.channel_decay else []
    tensors = (*inputs[:3], *decays, out)
    return aligned(*tensors) and all(tensor.stride(0) < 2**31 for tensor in tensors)


def prefill(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    inputs: LayerInputs,
    out: torch.Tensor,
) -> None:
    C, pool, marks, *_ = prepared(buffers)
    C, cut, views = _with_layouts(C), prompt_cut(buffers.config), input_views(inputs, weights)
    where, is_aligned = (view(rows.table), rows.table.shape[0]), _are_aligned(inputs, out, C)
    names = (f"prompt_{field}" for field in Workspace._fields)
    work = Workspace(*(view(buffers[name]) if name in buffers else NOTHING for name in names))
    sizes = buffers.config, rows.num_tokens, rows.num_prompts
    chunks, segments, tiles = wide_chunks(*sizes), prompt_segments(*sizes), C.HV * C.V // ROWS.value

    def run(plain: Any, programs: int, *arguments: Any, **options: Any) -> None:
        launch(buffers, _as_run(plain), (programs,), *arguments, num_warps=WARPS, **options)

    solving = (*where, views, work, C, is_aligned)
    if C.channel_decay:
        run(solve_by_channel, chunks * C.HV, *solving, overlap=C.overlap)
    else:
        heads = math.gcd(C.HV // C.H, WARPS)
        # Its programs mostly wait, so three or four should share a processor.
        options = {"overlap": C.overlap, "maxnreg": 168 if C.delta_rule else 128}
        run(solve_by_token, chunks * C.HV // heads, *solving, heads, **options)
    if segments:
        passages = C.HV * C.K * C.delta_rule // ROWS.value
        run(summarize_segments, segments * (tiles + passages), pool, layer, *solving, cut)
        run(link_segments, segments * tiles, *where, work, C, cut)
    # Started early, the scan's few long programs would pair up on the first free multiprocessors.
    step = (pool, marks, layer, *where)
    scanning = (segments, int(rows.checkpoints), views, work, view(out), C, is_aligned, cut)
    run(scan_wide_chunks, (segments + rows.num_prompts) * tiles, *step, *scanning)
    if rows.checkpoints:
        interval, narrow = (
            buffers.config.checkpoint_interval or 0,
            rows.num_tokens // C.chunk + rows.num_prompts,
        )
        span = -(-interval // C.chunk) if interval % WIDE_CHUNK else narrow + 1
        run(advance_checkpoints, (narrow // span + rows.num_prompts) * tiles, *step, span, views, C)
