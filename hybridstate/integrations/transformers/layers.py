"""Stand-ins for each family's recurrent layer, and for attention."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from hybridstate.managers import Step
from hybridstate.mixers import MixerWeights

ATTENTION = "hybridstate"


@dataclass
class StepContext:
    """Travels through a model's forward as the keyword `hybridstate`, and calls the cache."""

    cache: Any
    step: Step
    #: The sliding window of each layer that has its own.
    windows: Mapping[int, int] = field(default_factory=dict)
    hidden: Tensor | None = None
    #: The model runs the step's only token twice over, and the cache sees it once.
    doubled: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return self.cache.config.dtype

    def at_least_two(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """A compiled model's `inputs`, by token. torch would compile again for a single token."""
        self.doubled = len(inputs[0]) == 1
        return tuple(map(_twice, inputs)) if self.doubled else inputs

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        call = partial(self.cache.attend, self.step, module.layer_idx, scale=scale)
        if window := self.windows.get(module.layer_idx):
            call = partial(call, sliding_window=window)
        return self._run(call, q, k, v)

    def mix(
        self, module: Any, weights: MixerWeights, x: Tensor, a: Tensor, b: Tensor | None
    ) -> Tensor:
        """The recurrent layer's output, `[tokens, value_heads * value_dim]`."""
        call = partial(self.cache.forward, self.step, module.layer_idx, weights)
        return self._run(call, x, a, b).flatten(1)

    def _run(self, call: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        if not self.doubled:
            return call(*inputs)
        return _twice(call(*(None if tensor is None else tensor[:1] for tensor in inputs)))


def _twice(token: Tensor) -> Tensor:
    return torch.cat([token, token])


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float,
    hybridstate: StepContext | None,
    **unused: object,
) -> tuple[Tensor, None]:
    if hybridstate is None:  # These are whole sequences, as when training an MTP head.
        out = nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2), None
    # Autocast, or a cache with a dtype of its own, makes the dtypes differ.
    q, k, v = (tensor[0].transpose(0, 1).to(hybridstate.dtype) for tensor in (query, key, value))
    # Latent attention's keys and values differ in size, and the pages have one size for both.
    size = max(k.shape[-1], v.shape[-1])
    out = hybridstate.attend(module, _padded(q, size), _padded(k, size), _padded(v, size), scaling)
    return out[None, ..., : v.shape[-1]].to(value.dtype), None


def _padded(heads: Tensor, size: int) -> Tensor:
    missing = size - heads.shape[-1]
    return nn.functional.pad(heads, (0, missing)) if missing else heads


AttentionInterface.register(ATTENTION, _attend)


class StandIn(nn.Module):
    """The original layer's projections and norm around the cache's `forward`."""

    #: The part of the original that holds `A_log` and `dt_bias`, if it does not hold them itself.
    gate: ClassVar[str | None] = None

    def __init__(self, original: Any, layer: int) -> None:
        super().__init__()
        self.original, self.layer_idx = original, layer
        if not getattr(original.forward, "__module__", "").startswith("transformers"):
            warnings.warn(
                f"the recurrent layer {type(original).__name__} has a forward that is not "
                "transformers' own, and the cache runs in its place; to change what the layer "
                "computes, use a forward hook",
                stacklevel=1,
            )
        # The layer's forward hooks are part of the model, so they run around its stand-in.
        vars(self).update({k: v for k, v in vars(original).items() if k.startswith("_forward_")})

    def project(self, hidden: Tensor) -> tuple[Any, ...]:
        """`x`, `a` and `b` for the cache, and the gate `z` with one row per row of the norm."""
        raise NotImplementedError

    def normalise(self, out: Tensor, z: Tensor) -> Tensor:
        return self.original.norm(out, z)

    def project_back(self, out: Tensor) -> Tensor:
        return self.original.out_proj(out)

    def forward(
        self, hidden_states: Tensor, *, hybridstate: StepContext, **unused: object
    ) -> Tensor:
        own, dtype = self.original, hybridstate.dtype
        gate = getattr(own, self.gate) if self.gate else own
        weights = MixerWeights(
            own.conv1d.weight[:, 0],
            gate.A_log.flatten(),
            gate.dt_bias,
            own.conv1d.bias,
            getattr(own, "D", None),
        )
        x, a, b, z = self.project(hidden_states[0])
        if x.dtype != dtype:  # As in `_attend`.
            x, a, b = x.to(dtype), a.to(dtype), None if b is None else b.to(dtype)
        out = hybridstate.mix(self, weights, x, a, b)
        out = self.normalise(out.reshape(z.shape), z).to(hidden_states.dtype)
        # torch.compile would split the norm into two kernels for the sake of a `reshape`.
        tokens, size = x.shape[0], out.numel() // x.shape[0]
        return self.project_back(out.contiguous().as_strided((tokens, size), (size, 1))[None])


class Qwen35StandIn(StandIn):
    def project(self, hidden: Tensor) -> tuple[Any, ...]:
        own = self.original
        z = own.in_proj_z(hidden).reshape(-1, own.head_v_dim)
        return own.in_proj_qkv(hidden), own.in_proj_a(hidden), own.in_proj_b(hidden), z


class Qwen3NextStandIn(StandIn):
    def project(self, hidden: Tensor) -> tuple[Any, ...]:
        own = self.original
        # Both projections are interleaved by key head.
        sizes = [own.head_k_dim] * 2 + [own.value_dim // own.num_k_heads] * 2
        *qkv, z = own.in_proj_qkvz(hidden).unflatten(1, (own.num_k_heads, -1)).split(sizes, -1)
        b, a = own.in_proj_ba(hidden).unflatten(1, (own.num_k_heads, -1)).chunk(2, -1)
        x = torch.cat([part.flatten(1) for part in qkv], 1)
        return x, a.flatten(1), b.flatten(1), z.reshape(-1, own.head_v_dim)


class OlmoStandIn(StandIn):
    def project(self, hidden: Tensor) -> tuple[Any, ...]:
        own = self.original
        z = own.g_proj(hidden).reshape(-1, own.head_v_dim)
        return self.project_qkv(hidden), own.a_proj(hidden), own.b_proj(hidden), z

    def project_qkv(self, hidden: Tensor) -> Tensor:
        own = self.original
        return torch.cat([own.q_proj(hidden), own.k_proj(hidden), own.v_proj(hidden)], 1)

    def normalise(self, out: Tensor, z: Tensor) -> Tensor:
        return self.original.o_norm(out, z)

    def project_back(self, out: Tensor) -> Tensor:
        return self.original.o_proj(out)


class KimiStandIn(OlmoStandIn):
    gate = "forget_gate"

    def project(self, hidden: Tensor) -> tuple[Any, ...]:
        own = self.original
        a = own.forget_gate.f_b_proj(own.forget_gate.f_a_proj(hidden))
        z = own.g_b_proj(own.g_a_proj(hidden)).reshape(-1, own.head_dim)
        return self.project_qkv(hidden), a, own.b_proj(hidden), z


class LingStandIn(KimiStandIn):
    def project(self, hidden: Tensor) -> tuple[Any, ...]:
        own = self.original
        z = own.g_proj(hidden).reshape(-1, own.head_dim)
        return self.project_qkv(hidden), own.forget_gate.f_proj(hidden), own.b_proj(hidden), z


class MambaStandIn(StandIn):
    def project(self, hidden: Tensor) -> tuple[Any, ...]:
        return self.split(self.original.in_proj(hidden))

    def split(self, projected: Tensor) -> tuple[Any, ...]:
        own = self.original
        z, x, dt = projected.split([own.intermediate_size, own.conv_dim, own.num_heads], 1)
        return x, dt, None, z


class FalconStandIn(MambaStandIn):
    def project(self, hidden: Tensor) -> tuple[Any, ...]:
        own = self.original
        return self.split(own.in_proj(hidden * own.ssm_in_multiplier) * own.mup_vector[0])

    def normalise(self, out: Tensor, z: Tensor) -> Tensor:
        own = self.original
        return own.norm(out[None], z[None]) if own.mamba_rms_norm else out * nn.functional.silu(z)


#: By `model_type`, less any "_text".
STAND_INS: dict[str, type[StandIn]] = {
    "qwen3_5": Qwen35StandIn,
    "qwen3_5_moe": Qwen35StandIn,
    "qwen3_next": Qwen3NextStandIn,
    "olmo_hybrid": OlmoStandIn,
    "lara_mini": Qwen35StandIn,
    "nemotron_h": MambaStandIn,
    "granitemoehybrid": MambaStandIn,
    "falcon_h1": FalconStandIn,
    "bamba": MambaStandIn,
    "zamba2": MambaStandIn,
    "mamba2": MambaStandIn,
    "kimi_linear": KimiStandIn,
    "bailing_hybrid": LingStandIn,
}
