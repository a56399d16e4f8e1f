"""Prompts on Hopper's tensor cores, in chunks of 64. `memory.has_wide_chunks` says which."""

import functools
from typing import Any

import torch

from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.gpu.arithmetic import INTERPRETED
from hybridstate.kernels.gpu.hopper import forms
from hybridstate.kernels.gpu.hopper.by_channel import solve_by_channel
from hybridstate.kernels.gpu.hopper.by_token import solve_by_token
from hybridstate.kernels.gpu.hopper.checkpoints import advance_checkpoints
from hybridstate.kernels.gpu.hopper.pipeline import WARPS
from hybridstate.kernels.gpu.hopper.scan import scan_wide_chunks, summarize_segments
from hybridstate.kernels.gpu.hopper.segments import link_segments
from hybridstate.kernels.gpu.hopper.tiles import ROWS
from hybridstate.kernels.gpu.hopper.workspace import Workspace
from hybridstate.kernels.gpu.launch import Shape, launch, prepared, with_named_layouts
from hybridstate.kernels.gpu.mixer import in_whole_lines, input_views
from hybridstate.kernels.gpu.views import NOTHING, aligned, view
from hybridstate.kernels.rows import LayerInputs, Rows
from hybridstate.memory import WIDE_CHUNK, prompt_cut, prompt_segments, wide_chunks
from hybridstate.mixers import MixerWeights


@functools.cache
def _as_run(plain: Any) -> Any:
    return plain if INTERPRETED else with_named_layouts(plain)


def _are_aligned(inputs: LayerInputs, out: torch.Tensor, C: Shape) -> bool:
    """The aligned form also takes the bytes from one token to the next as 32 bits."""
    tensors = in_whole_lines(inputs, out, C)
    return aligned(*tensors) and all(tensor.stride(0) < 2**31 for tensor in tensors)


def prefill(
    buffers: Buffers,
    layer: int,
    rows: Rows,
    weights: MixerWeights,
    inputs: LayerInputs,
    out: torch.Tensor,
) -> None:
    shape, pool, marks, *_ = prepared(buffers)
    C, cut = forms.with_warps(shape), prompt_cut(buffers.config)
    views, is_aligned = input_views(inputs, weights), _are_aligned(inputs, out, C)
    where, tiles = (view(rows.table), rows.table.shape[0]), C.HV * C.V // ROWS.value
    names = (f"prompt_{field}" for field in Workspace._fields)
    work = Workspace(*(view(buffers[name]) if name in buffers else NOTHING for name in names))
    sizes = buffers.config, rows.num_tokens, rows.num_prompts
    chunks, segments = wide_chunks(*sizes), prompt_segments(*sizes)
    if cut.only_halves and rows.num_prompts > 1:  # They fill the GPU as they are.
        segments = 0

    def run(plain: Any, programs: int, *arguments: Any, **options: Any) -> None:
        options |= {"num_warps": WARPS, "overlap": C.overlap}
        launch(buffers, _as_run(plain), (programs,), *arguments, **options)

    solving = (*where, views, work, C, is_aligned)
    if C.channel_decay:
        run(solve_by_channel, chunks * C.HV, *solving)
    else:
        heads, registers = forms.solve_heads(C), forms.solve_registers(C)
        programs = chunks * C.HV // heads
        run(solve_by_token, programs, *solving, heads, maxnreg=registers)

    if segments:
        passages, form = C.HV * C.K * C.delta_rule // ROWS.value, forms.summary_form(C, cut)
        summing = (pool, layer, *solving, cut, form)
        run(summarize_segments, segments * (tiles + passages), *summing, maxnreg=form.registers)
        if not cut.only_halves:
            run(link_segments, segments * tiles, *where, work, C, cut)

    step, form = (pool, marks, layer, *where), forms.scan_form(C)
    to_run = rows.num_prompts, segments, int(rows.checkpoints)
    scanning = (*step, *to_run, views, work, view(out), C, is_aligned, cut, form)
    run(scan_wide_chunks, (segments + rows.num_prompts) * tiles, *scanning, maxnreg=form.registers)

    if rows.checkpoints:
        interval = buffers.config.checkpoint_interval or 0
        narrow = rows.num_tokens // C.chunk + rows.num_prompts
        span = -(-interval // C.chunk) if interval % WIDE_CHUNK else narrow + 1
        run(advance_checkpoints, (narrow // span + rows.num_prompts) * tiles, *step, span, views, C)
