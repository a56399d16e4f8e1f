"""flash-linear-attention's Gated DeltaNet and KDA."""

import functools
import os
from typing import Any

import torch

from benchmarks import prompts
from benchmarks.peers import load
from benchmarks.steps import Peer
from benchmarks.workload import Workload

Tensor = torch.Tensor


@functools.cache
def kernels(name: str) -> Any:
    os.environ["FLA_CACHE_RESULTS"] = "0"  # a choice made on a busy GPU must not be kept
    return load("fla." + name)


class Decode(Peer):
    """Its layer's three convolutions, then the fused recurrent kernel, updating in place.

    It has no slots, so each turn's states lie in order and are not gathered.
    """

    def __init__(self, work: Workload, *, values_first: bool = False) -> None:
        super().__init__(work)
        mixer, self.values_first = work.case.mixer, values_first
        keys = mixer.key_heads * mixer.key_dim
        self.sizes = [keys, keys, mixer.conv_dim - 2 * keys]
        self.weights = [part.clone() for part in work.weights.conv_weight.split(self.sizes)]
        windows = torch.nn.functional.pad(work.conv, (1, 0))  # it keeps one input more
        states = work.ssm if values_first else work.ssm.mT
        self.ssm = [work.per_layer(states[slots]) for slots in work.slots]
        self.conv = [
            [work.per_layer(part) for part in windows[slots].split(self.sizes, 1)]
            for slots in work.slots
        ]

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        work, mixer = self.work, self.work.case.mixer
        update = kernels("modules.causal_conv1d.ops").causal_conv1d_update
        parts = zip(work.x[layer].split(self.sizes, 1), self.conv[turn], self.weights, strict=True)
        q, k, v = (
            update(x, windows[layer], weight=weight, activation="silu")[0]
            for x, windows, weight in parts
        )
        name = "kda" if mixer.channel_decay else "gated_delta_rule"
        kernel = getattr(kernels(f"ops.{name}.fused_recurrent"), f"fused_recurrent_{name}_fwd")
        return kernel(
            q=q.view(-1, 1, mixer.key_heads, mixer.key_dim),
            k=k.view(-1, 1, mixer.key_heads, mixer.key_dim),
            v=v.view(-1, 1, mixer.value_heads, mixer.value_dim),
            g=work.a[layer, :, None],
            beta=work.b[layer, :, None],
            A_log=work.weights.A_log,
            dt_bias=work.weights.dt_bias,
            scale=mixer.key_dim**-0.5,
            initial_state=self.ssm[turn][layer],
            inplace_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            state_v_first=self.values_first,
            **({"use_gate_in_kernel": True} if mixer.channel_decay else {}),
        )[0]


class Chunked(prompts.Peer):
    """Its kernels for prompts with their norms and gates, and the copies of its states."""

    def __init__(self, inputs: prompts.PromptInputs) -> None:
        super().__init__(inputs)
        name = "kda" if inputs.mixer.channel_decay else "gated_delta_rule"
        self.kernel = getattr(kernels(f"ops.{name}.chunk"), f"chunk_{name}")

    def run(self) -> Tensor:
        inputs = self.inputs
        out, final = self.kernel(
            *(part[None] for part in (*inputs.qkv, inputs.a, inputs.b)),
            A_log=inputs.weights.A_log,
            dt_bias=inputs.weights.dt_bias,
            initial_state=self.pool.index_select(0, self.slots),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            state_v_first=True,  # as in its own layers
            cu_seqlens=self.starts,
            cu_seqlens_cpu=self.host_starts,
        )
        self.pool.index_copy_(0, self.slots, final)
        return out[0]
