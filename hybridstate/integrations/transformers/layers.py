"""Stand-ins for each family's recurrent layer, and for attention."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from hybridstate.managers import Step
from hybridstate.mixers import MixerWeights

ATTENTION = "hybridstate"


@dataclass
class StepContext:
    """Travels through a model's forward as the keyword `hybridstate`."""

    cache: Any
    step: Step
    hidden: torch.Tensor | None = None


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    *,
    scaling: float,
    hybridstate: StepContext | None,
    **unused: object,
) -> tuple[torch.Tensor, None]:
    if hybridstate is None:  # These are whole sequences, as when training an MTP head.
        out = nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2), None
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    cache, dtype = hybridstate.cache, hybridstate.cache.config.dtype
    # Autocast, or a cache with a dtype of its own, makes the dtypes differ.
    if mixed := not q.dtype == k.dtype == v.dtype == dtype:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    out = cache.attend(hybridstate.step, module.layer_idx, q, k, v, scale=scaling)
    return (out.to(value.dtype) if mixed else out)[None], None


AttentionInterface.register(ATTENTION, _attend)


class StandIn(nn.Module):
    """The original layer's projections and norm around the cache's `forward`."""

    def __init__(self, original: Any, layer: int) -> None:
        super().__init__()
        self.original, self.layer = original, layer
        if not getattr(original.forward, "__module__", "").startswith("transformers"):
            warnings.warn(
                f"the recurrent layer {type(original).__name__} has a forward that is not "
                "transformers' own, and the cache runs in its place; to change what the layer "
                "computes, use a forward hook",
                stacklevel=1,
            )
        # The layer's forward hooks are part of the model, so they run around its stand-in.
        vars(self).update({k: v for k, v in vars(original).items() if k.startswith("_forward_")})

    def project(self, hidden: torch.Tensor) -> tuple[Any, ...]:
        """`x`, `a` and `b` for the cache, and the gate `z` with one row per row of the norm."""
        raise NotImplementedError

    def forward(
        self, hidden_states: torch.Tensor, *, hybridstate: StepContext, **unused: object
    ) -> torch.Tensor:
        own = self.original
        weights = MixerWeights(
            own.conv1d.weight[:, 0],
            own.A_log,
            own.dt_bias,
            own.conv1d.bias,
            getattr(own, "D", None),
        )
        x, a, b, z = self.project(hidden_states[0])
        if x.dtype != (dtype := hybridstate.cache.config.dtype):  # As in `_attend`.
            x, a, b = x.to(dtype), a.to(dtype), None if b is None else b.to(dtype)
        out = hybridstate.cache.forward(hybridstate.step, self.layer, weights, x, a, b)
        out = own.norm(out.reshape(z.shape), z).to(hidden_states.dtype)
        return own.out_proj(out.reshape(1, len(x), -1))


class Qwen35StandIn(StandIn):
    def project(self, hidden: torch.Tensor) -> tuple[Any, ...]:
        own = self.original
        z = own.in_proj_z(hidden).reshape(-1, own.head_v_dim)
        return own.in_proj_qkv(hidden), own.in_proj_a(hidden), own.in_proj_b(hidden), z


class Qwen3NextStandIn(StandIn):
    def project(self, hidden: torch.Tensor) -> tuple[Any, ...]:
        own = self.original
        # Both projections are interleaved by key head.
        sizes = [own.head_k_dim] * 2 + [own.value_dim // own.num_k_heads] * 2
        *qkv, z = own.in_proj_qkvz(hidden).unflatten(1, (own.num_k_heads, -1)).split(sizes, -1)
        b, a = own.in_proj_ba(hidden).unflatten(1, (own.num_k_heads, -1)).chunk(2, -1)
        x = torch.cat([part.flatten(1) for part in qkv], 1)
        return x, a.flatten(1), b.flatten(1), z.reshape(-1, own.head_v_dim)


class MambaStandIn(StandIn):
    def project(self, hidden: torch.Tensor) -> tuple[Any, ...]:
        own = self.original
        z, x, dt = own.in_proj(hidden).split(
            [own.intermediate_size, own.conv_dim, own.num_heads], 1
        )
        return x, dt, None, z


#: By `model_type`, less any "_text": where a decoder layer keeps its mixer, and the stand-in.
FAMILIES: dict[str, tuple[str, type[StandIn]]] = {
    "qwen3_5": ("linear_attn", Qwen35StandIn),
    "qwen3_5_moe": ("linear_attn", Qwen35StandIn),
    "qwen3_next": ("linear_attn", Qwen3NextStandIn),
    "nemotron_h": ("mixer", MambaStandIn),
    "granitemoehybrid": ("mamba", MambaStandIn),
}
