"""vLLM's geometry as a config, and the manager that adopts its pages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from hybridstate.config import CacheConfig
from hybridstate.errors import ConfigError, StepError
from hybridstate.integrations.plugins import architecture, refusal
from hybridstate.integrations.ranks import mixer_of, runs_prompts
from hybridstate.kernels.slots import MAX_GROUPS
from hybridstate.managers import SlotCacheManager
from hybridstate.mixers import GatedDelta


def cache_config(vllm_config: Any, layers: Sequence[Any], device: torch.device) -> CacheConfig:
    """The config for this rank's recurrent layers, which it numbers from 0."""
    first, dtype = layers[0], vllm_config.model_config.dtype
    (window, state), (window_dtype, state_dtype) = first.get_state_shape(), first.get_state_dtype()
    if window_dtype != dtype:
        raise refusal(
            f"the model runs in {dtype}, but vLLM keeps its windows in {window_dtype}",
            "leave --mamba-cache-dtype out, and choose the state's with --mamba-ssm-cache-dtype",
        )
    if first.activation not in ("silu", "swish"):
        raise refusal(f"this model's convolution ends in {first.activation}", "serve one with silu")
    if getattr(first, "gate_lower_bound", None) is not None:
        raise refusal("this model's KDA has a bounded gate", "serve Kimi Linear")
    conv_dim, taps = window if is_conv_state_dim_first() else reversed(window)
    rings, width = vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens + 1
    try:
        mixer = mixer_of(architecture(vllm_config.model_config), conv_dim, taps + 1, state)
        if isinstance(mixer, GatedDelta):
            mixer = replace(mixer, double_beta=first.beta_scale == 2)
        config = CacheConfig(
            mixer,
            range(len(layers)),
            max_requests=rings,
            max_width=width,
            dtype=dtype,
            state_dtype=state_dtype,
            max_step_tokens=rings * width,
            max_open_steps=1,
            stochastic_rounding=vllm_config.mamba_config.enable_stochastic_rounding,
        )
        if not runs_prompts(config, device):
            return config
        tokens = max(rings * width, vllm_config.scheduler_config.max_num_batched_tokens)
        return replace(config, max_step_tokens=tokens)
    except ConfigError as error:
        raise refusal(str(error), "serve another model") from error


class VLLMCacheManager(SlotCacheManager):
    """A slot is one of vLLM's blocks, and a request's ring is its row in the worker's tables."""

    def __init__(self, config: CacheConfig, layers: Sequence[Any], device: torch.device) -> None:
        # vLLM groups the layers only after it has measured the memory that is left.
        self.max_groups = min(len(layers), MAX_GROUPS)
        super().__init__(config, device, backend="triton", first_slot=1, max_groups=self.max_groups)
        self.layers, self.runs_prompts = layers, runs_prompts(config, self.device)
        self.numbers = {layer.prefix: number for number, layer in enumerate(layers)}
        self._fault = ""

    def bind_pages(self, groups: Mapping[str, int]) -> None:
        """Adopt the views of vLLM's pages that the layers hold. `groups` is by layer name."""
        if (count := len(set(groups.values()))) > self.max_groups:
            raise refusal(
                f"vLLM put the recurrent layers in {count} groups, and the most is {MAX_GROUPS}",
                "use a drafter whose attention is of the same kind as the model's",
            )
        windows, states = zip(*(layer.kv_cache for layer in self.layers), strict=True)
        conv = windows if is_conv_state_dim_first() else [window.mT for window in windows]
        self.bind(conv, states, groups=[groups[name] for name in self.numbers])
        self.warmup(layers=False)  # capturing vLLM's graphs compiles the layers' kernels

    def check(self, *, wait: bool = True) -> None:
        """Reporting a fault clears it, perhaps before the faulty step's tokens are handed on."""
        if self._alarm[0]:  # The other thread may look before the cause is known.
            self._fault = "a step has reported a fault"
        try:
            super().check(wait=wait)
        except StepError as error:
            self._fault = str(error)
            raise

    def require_no_fault(self) -> None:
        """`check(wait=False)` for the thread that hands tokens on, beside the one that steps."""
        if self._alarm[0]:
            self.check()
        if self._fault:
            raise StepError(self._fault)
