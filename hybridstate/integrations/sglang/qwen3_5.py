"""Qwen3.5's recurrent layer, with its projections read where they lie."""

from typing import Any

import torch
from sglang.srt.models.qwen3_5 import Qwen3_5GatedDeltaNet


class CopylessGatedDeltaNet(Qwen3_5GatedDeltaNet):
    """SGLang's own `forward` would copy the gate, although its norm can read any strides."""

    def forward(self, hidden_states: torch.Tensor, forward_batch: Any) -> torch.Tensor:
        mode = forward_batch.forward_mode
        if not (mode.is_decode() or mode.is_target_verify()):
            return super().forward(hidden_states, forward_batch)
        qkvz, ba = self._forward_input_proj(hidden_states)
        values, heads = self.attn.v_dim, self.attn.num_v_heads
        x, gate = qkvz[:, :-values], qkvz[:, -values:].unflatten(1, (heads, -1))
        mixed = self.attn(forward_batch, mixed_qkv=x, a=ba[:, heads:], b=ba[:, :heads])
        normed = self.norm(mixed.flatten(0, -2), gate)
        return self.out_proj(normed.view(len(x), values))[0]


def spare_copies(model: torch.nn.Module) -> None:
    """Switch the model's layers over. Their weights and attributes stay as they are."""
    for layer in model.modules():
        if type(layer) is Qwen3_5GatedDeltaNet:
            layer.__class__ = CopylessGatedDeltaNet
