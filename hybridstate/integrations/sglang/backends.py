"""SGLang's attention back ends for recurrent layers, with their steps run by the manager.

Each keeps SGLang's own metadata, graph buffers and prompt path, and takes over decoding and verify.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import (
    HybridLinearAttnBackend,
    Mamba2AttnBackend,
)
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2

from hybridstate.integrations.plugins import refusal
from hybridstate.integrations.sglang.manager import SGLangCacheManager, is_prompt
from hybridstate.integrations.sglang.qwen3_5 import spare_copies
from hybridstate.managers import SlotStep
from hybridstate.mixers import MixerWeights

Tensor = torch.Tensor


class OnRing:
    """What the three back ends share. It comes before SGLang's class among their bases."""

    forward_metadata: Any
    _step: SlotStep
    _planned_batch: Any

    def __init__(self, model_runner: Any, cache: SGLangCacheManager) -> None:
        super().__init__(model_runner)  # type: ignore[call-arg]
        self.cache = cache

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)  # type: ignore[misc]
        self._planned_batch = forward_batch

    def supports_prefill_graph_extend(self) -> bool:
        """Our prompts run between the pieces of SGLang's graph."""
        theirs = super().supports_prefill_graph_extend  # type: ignore[misc]
        return not self.cache.runs_prompts and bool(theirs())

    def is_first(self, layer_id: int) -> bool:
        return layer_id == self.cache.config.layers[0]

    def run_layer(
        self,
        batch: Any,
        layer_id: int,
        weights: MixerWeights,
        x: Tensor,
        a: Tensor,
        b: Tensor | None,
    ) -> Tensor:
        # SGLang may prepare a batch's metadata twice, or once for several runs. The first layer
        # runs exactly once in each, and inside the graph.
        if self.is_first(layer_id):
            if is_prompt(batch):  # The one that a graph hands its layers may lack the tracking.
                batch = self._planned_batch
            self._step = self.cache.begin_batch(batch, self.forward_metadata, len(x))
        return self.cache.forward(self._step, layer_id, weights, x, a, b)


class DeltaRuleOnRing(OnRing):
    """Gated DeltaNet and KDA both get a `RadixLinearAttention` layer and its projections."""

    def forward_decode(
        self, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **kwargs: Any
    ) -> Any:
        weights = MixerWeights(layer.conv_weights, layer.A_log.view(-1), layer.dt_bias, layer.bias)
        a, b = a.reshape(len(mixed_qkv), -1), b.reshape(len(mixed_qkv), -1)
        return self.run_layer(forward_batch, layer.layer_id, weights, mixed_qkv, a, b)[None]

    def forward_extend(
        self, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **kwargs: Any
    ) -> Any:
        stock = super().forward_extend  # type: ignore[misc]
        run = self.forward_decode if self.cache.serves(forward_batch) else stock
        return run(layer, forward_batch, mixed_qkv, a, b, **kwargs)


class GatedDeltaBackend(DeltaRuleOnRing, GDNAttnBackend):
    def __init__(self, model_runner: Any, cache: SGLangCacheManager) -> None:
        super().__init__(model_runner, cache)
        spare_copies(model_runner.model)


class KimiDeltaBackend(DeltaRuleOnRing, KDAAttnBackend):
    def __init__(self, model_runner: Any, cache: SGLangCacheManager) -> None:
        super().__init__(model_runner, cache)
        if any(getattr(layer, "lower_bound", None) for layer in model_runner.model.modules()):
            raise refusal("this model's KDA has a bounded gate", "serve Kimi Linear")

    @staticmethod
    def _can_fuse_accept_state(verify_backend: Any) -> bool:
        return False  # that shortcut needs SGLang's snapshots, which are not allocated


class Mamba2Backend(OnRing, Mamba2AttnBackend):
    """SGLang hands over the whole mixer, so its projections and norm are called from here."""

    def __init__(self, model_runner: Any, cache: SGLangCacheManager) -> None:
        super().__init__(model_runner, cache)
        self._mixers = [m for m in model_runner.model.modules() if isinstance(m, MambaMixer2)]
        self._A_logs: dict[Any, Tensor] = {}
        if other := {mixer.activation for mixer in self._mixers} - {"silu", "swish"}:
            raise refusal(f"this model's convolution ends in {other.pop()}", "serve one with silu")

    def forward(
        self,
        mixer: Any,
        hidden_states: Tensor,
        output: Tensor | None,
        layer_id: int,
        forward_batch: Any,
        mup_vector: Tensor | None = None,
        use_triton_causal_conv: bool = False,
    ) -> Tensor:
        if not self.cache.serves(forward_batch):
            arguments = mixer, hidden_states, output, layer_id, forward_batch, mup_vector
            return super().forward(*arguments, use_triton_causal_conv)
        if self.is_first(layer_id):
            # SGLang keeps only -exp(A_log). Undoing that in each step follows any weight update.
            stacked = torch.stack([each.A for each in self._mixers]).neg_().log_()
            self._A_logs = dict(zip(self._mixers, stacked, strict=True))
        convolution, heads = mixer.conv1d, len(mixer.A)
        weights = MixerWeights(
            convolution.weight[:, 0], self._A_logs[mixer], mixer.dt_bias, convolution.bias, mixer.D
        )
        projected, _ = mixer.in_proj(hidden_states)
        if mup_vector is not None:
            projected = projected * mup_vector
        gate, x, dt = projected.split([heads * mixer.head_dim, len(convolution.weight), heads], -1)
        mixed = self.run_layer(forward_batch, layer_id, weights, x, dt, None)
        result, _ = mixer.out_proj(mixer.norm(mixed.flatten(1), gate))
        if output is not None:
            output[: len(result)] = result
        return result


class HybridBackend(HybridLinearAttnBackend):
    def update_mamba_state_after_mtp_verify(
        self,
        last_correct_step_indices: Tensor,
        mamba_track_indices: Tensor | None,
        mamba_steps_to_track: Tensor | None,
        model: Any,
        req_pool_indices: Tensor | None = None,
        state_slots: Any = None,
    ) -> None:
        """Every speculative algorithm commits here, straight after the verify or its replay."""
        self.linear_attn_backend.cache.promote(
            None,
            leaves=last_correct_step_indices,
            checkpoint_slots=None if mamba_steps_to_track is None else mamba_track_indices,
            checkpoint_nodes=mamba_steps_to_track,
        )


REPLACEMENTS = {
    GDNAttnBackend: GatedDeltaBackend,
    KDAAttnBackend: KimiDeltaBackend,
    Mamba2AttnBackend: Mamba2Backend,
}


def replace_backend(stock: Any, model_runner: Any, cache: SGLangCacheManager) -> HybridBackend:
    """Our counterpart of the back end that SGLang has built, with the same full attention."""
    linear = type(getattr(stock, "linear_attn_backend", stock))
    if type(stock) is not HybridLinearAttnBackend or linear not in REPLACEMENTS:
        raise refusal(
            f"SGLang chose the back end {linear.__name__}, which hybridstate cannot replace",
            "run on a CUDA device, without other plugins for linear attention",
        )
    recurrent = REPLACEMENTS[linear](model_runner, cache)
    return HybridBackend(stock.full_attn_backend, recurrent, stock.full_attn_layers)
