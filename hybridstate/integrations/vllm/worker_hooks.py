"""Where the plugin enters a worker, in the order in which the worker reaches each place."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from hybridstate.integrations.plugins import prompts_choice
from hybridstate.integrations.ranks import state_dtype
from hybridstate.integrations.vllm.model_state import RingModelState
from hybridstate.integrations.vllm.wrapping import around


@around(
    "vllm.model_executor.layers.mamba.mamba_utils.MambaStateShapeCalculator"
    ".gated_delta_net_state_shape"
)
@around("vllm.model_executor.layers.mamba.mamba_utils.MambaStateShapeCalculator.mamba2_state_shape")
@around("vllm.model_executor.layers.mamba.mamba_utils.MambaStateShapeCalculator.kda_state_shape")
def leave_drafts_out(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """vLLM would lengthen each window by the draft tokens, which are in the ring instead."""
    call = inspect.signature(original).bind(*args, **kwargs)
    call.arguments["num_spec"] = 0
    return original(*call.args, **call.kwargs)


@around("vllm.model_executor.layers.mamba.mamba_utils.MambaStateDtypeCalculator._mamba_state_dtype")
@around("vllm.model_executor.layers.mamba.mamba_utils.MambaStateDtypeCalculator.kda_state_dtype")
def choose_state_dtype(
    original: Callable[..., Any], *args: Any, **kwargs: Any
) -> tuple[torch.dtype, torch.dtype]:
    """vLLM sizes and lays out its pages by this answer, and copies them as bytes."""
    window, state = original(*args, **kwargs)
    return window, state_dtype(state)


@around("vllm.v1.worker.gpu.model_states.resolve_model_state_cls")
def use_our_model_state(original: Callable[..., type], vllm_config: Any, model: Any) -> type:
    """Of the supported models only Kimi has a class of its own, which is for --monokernel."""
    return RingModelState


@around("vllm.v1.worker.gpu.cudagraph_utils._teardown_profiling_state")
def release_trial_pools(original: Callable[..., None], runner: Any) -> None:
    """vLLM measures its graphs on small pools, and counts on having their memory back."""
    runner.model_state.release_pools()
    original(runner)


@around("vllm.v1.worker.gpu_worker.Worker.compile_or_warm_up_model")
def fold_while_warming_up(original: Callable[..., Any], self: Any) -> Any:
    """One of vLLM's rehearsals takes the blocks that another has left as a cached prefix."""
    state = self.model_runner.model_state
    state.is_warming_up = True
    times = original(self)
    state.is_warming_up = False
    return times


@around(
    "vllm.model_executor.warmup.qwen_triton_warmup"
    "._warm_fused_sigmoid_gating_delta_rule_update_kernel"
)
def skip_their_decoding(original: Callable[..., None], *args: Any) -> None:
    """This kernel never runs beside the plugin, and expects floats."""


@around("vllm.model_executor.warmup.qwen_triton_warmup._warm_state_gather_scatter_kernels")
def skip_their_prompts(original: Callable[..., None], *args: Any) -> None:
    if not prompts_choice():
        original(*args)


@around("vllm.v1.worker.gpu.async_utils.AsyncOutput.get_output")
def check_before_output(original: Callable[..., Any], self: Any) -> Any:
    """The step that made these tokens has ended, so any fault of its own is known by now."""
    output = original(self)
    for state in RingModelState.instances:
        state.cache.require_no_fault()
    return output
