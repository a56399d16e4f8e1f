"""vLLM's recurrent layers, with their decoding and verify run by the manager.

Each overrides only what lies behind vLLM's opaque op or break point, so neither `torch.compile` nor
a piecewise graph sees a change. A batch's short rows come first, and run here. The prompts after
them go to vLLM's own code, as if they were the whole batch, unless the manager runs those too.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from hybridstate.integrations.plugins import integer_states
from hybridstate.integrations.vllm.manager import VLLMCacheManager
from hybridstate.managers import SlotStep
from hybridstate.mixers import MixerWeights

Tensor = torch.Tensor
#: The key of `OurRows` in vLLM's attention metadata, whose other keys are the layers' names.
METADATA_KEY = "hybridstate"


@dataclass
class OurRows:
    """The first rows of a batch, which run in the manager."""

    cache: VLLMCacheManager
    step: SlotStep
    #: Mamba2's `A_log` for each layer, which the first layer works out for all.
    A_logs: list[Tensor] = field(default_factory=list)

    def run(
        self, layer: Any, weights: MixerWeights, x: Tensor, a: Tensor, b: Tensor | None, out: Tensor
    ) -> None:
        tokens, number = self.step.num_tokens, self.cache.numbers[layer.prefix]
        b = None if b is None else b[:tokens]
        self.cache.forward(self.step, number, weights, x[:tokens], a[:tokens], b, out=out[:tokens])


class OnRing:
    """What the three layers share. It comes before vLLM's class among their bases."""

    prefix: str
    #: Whether vLLM's own code runs the prompts. The model's state says so, once there is a manager.
    keeps_prompts: bool

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        """vLLM would reserve a block for each draft token, and the ring needs none."""
        config = super().get_kv_cache_config(vllm_config)  # type: ignore[misc]
        manager = config.manager_config.replace_params(num_speculative_blocks=0)
        return replace(config, manager_config=manager)

    def get_cache_checkpoint_alignment(self) -> int | None:
        """Our kernels keep a state after any token. Rounding up would pad the integers' pages."""
        alignment = super().get_cache_checkpoint_alignment()  # type: ignore[misc]
        return 1 if integer_states() else alignment

    def split_batch(self, out: Tensor) -> tuple[OurRows | None, slice | None]:
        """The manager's rows, and the tokens for vLLM's code. That also serves a profiling run."""
        metadata = get_forward_context().attn_metadata or {}
        rows = metadata.get(METADATA_KEY)
        rest = slice(rows.step.num_tokens if rows else 0, None)
        if self.keeps_prompts and (rows is None or self.prefix in metadata):
            return rows, rest
        if rest.start < len(out):  # No kernel takes a dummy's prompts, and later layers read them.
            out[rest].zero_()
        return rows, None


@PluggableLayer.register_oot(name="QwenGatedDeltaNetAttention")
class GatedDeltaLayer(OnRing, QwenGatedDeltaNetAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.enable_fused_gdn_spec_decode = False  # that path goes around `_forward_core`

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        rows, rest = self.split_batch(core_attn_out)
        if rows:
            convolution = self.conv1d
            weights = MixerWeights(
                convolution.weight[:, 0], self.A_log, self.dt_bias, convolution.bias
            )
            rows.run(self, weights, mixed_qkv, a, b, core_attn_out)
        if rest:
            super()._forward_core(mixed_qkv[rest], b[rest], a[rest], core_attn_out[rest])


@PluggableLayer.register_oot(name="KimiGatedDeltaNetAttention")
class KimiDeltaLayer(OnRing, KimiGatedDeltaNetAttention):
    @eager_break_during_capture
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        rows, rest = self.split_batch(core_attn_out[0])
        if rows:
            weights = MixerWeights(self.conv1d.weight[:, 0], self.A_log, self.dt_bias)
            rows.run(self, weights, mixed_qkv, g1[0], beta[0], core_attn_out[0])
            mixed = core_attn_out[:, : rows.step.num_tokens]
            mixed.copy_(self.o_norm(mixed, g2[: rows.step.num_tokens]))
        if rest:
            inputs = mixed_qkv[rest], g1[:, rest], g2[rest], beta[:, rest]
            super()._forward(*inputs, core_attn_out[:, rest])


@PluggableLayer.register_oot(name="MambaMixer2")
class Mamba2Layer(OnRing, MambaMixer2):
    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        rows, rest = self.split_batch(output)
        if rows:
            number = rows.cache.numbers[self.prefix]
            if number == 0:
                # vLLM keeps only -exp(A_log). Undoing that in each step follows any weight update.
                stacked = torch.stack([layer.A for layer in rows.cache.layers])
                rows.A_logs = list(stacked.neg_().log_())
            weights = MixerWeights(
                self.conv_weights, rows.A_logs[number], self.dt_bias, self.conv1d.bias, self.D
            )
            sizes = [self.tped_intermediate_size, self.tped_conv_size, self.tped_dt_size]
            _, x, dt = projected_states.split(sizes, -1)
            rows.run(self, weights, x, dt, None, output.unflatten(1, (-1, self.head_dim)))
        if rest:
            super().conv_ssm_forward(projected_states[rest], output[rest])
