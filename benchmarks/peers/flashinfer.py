"""FlashInfer's CuTe kernels for the delta rule, which run after SGLang's convolution."""

import os
from typing import Any

import torch

from benchmarks.peers import cute_name, load, unpack
from benchmarks.peers.sglang import Verifier
from benchmarks.workload import Workload

Tensor = torch.Tensor


class Ring(Verifier):
    """A hand-scheduled Gated DeltaNet verify that folds as it goes. 16-bit state, no low parts."""

    MODULE = "flashinfer.gdn_kernels.gdn_decode_bf16_wy_ucache_flush"
    LENGTH = 32

    def __init__(self, work: Workload) -> None:
        unpack(cute_name())
        super().__init__(work)
        from benchmarks.peers.cursors import advance

        os.environ["SGLANG_GDN_WY_STRIDED_QKV"] = "1"
        self.module = load(self.MODULE)
        case, mixer, self.advance = work.case, work.case.mixer, advance
        self.u = self.pool(mixer.value_heads, self.LENGTH, mixer.value_dim)
        self.k = self.pool(mixer.key_heads, self.LENGTH, mixer.key_dim)
        self.g = self.gate_pool(self.LENGTH)
        self.filled, self.base = ([torch.zeros_like(s) for s in work.slots] for _ in range(2))
        self.flush_at = 16 - case.width + 1

    def arguments(self, layer: int, turn: int) -> dict[str, Any]:
        work = self.work
        parts = (*self.convolve(layer, turn), work.a[layer], work.b[layer])
        shaped = (part.unflatten(0, (work.case.batch, work.case.width)) for part in parts)
        return {
            **dict(zip("qkvab", shaped, strict=True)),
            "A_log": work.weights.A_log,
            "dt_bias": work.weights.dt_bias,
            "initial_state_source": self.ssm[layer],
            "initial_state_indices": work.slots[turn],
            "k_cache": self.k[layer],
            "u_cache": self.u[layer],
            "g_cache": self.g[layer],
            "hist_len": self.filled[turn],
            "cache_base": self.base[turn],
            "restart_hist_on_flush": False,
        }

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        return self.module.gated_delta_rule_mtp_ucache_flush(**self.arguments(layer, turn))

    def commit(self, turn: int, index: int) -> None:
        cursors = self.filled[turn], self.base[turn], self.rows, self.work.accepted[index]
        self.advance[(1,)](*cursors, self.work.case.batch, self.flush_at, self.LENGTH, 1024)
        super().commit(turn, index)


class KdaRing(Ring):
    """The same for KDA. It needs the bounded gate, a bfloat16 state, and a width of 4 or 8."""

    MODULE = "flashinfer.experimental.kda_ucache_flush.kda_decode_bf16_wy_ucache_flush"

    def convolve(self, layer: int, turn: int) -> tuple[Tensor, ...]:
        """A launch each for q, k and v, because the kernel would copy views of one result."""
        mixer = self.work.case.mixer
        size = mixer.key_heads * mixer.key_dim
        sections = slice(size), slice(size, 2 * size), slice(2 * size, None)
        parts = (self.convolve_channels(layer, turn, channels) for channels in sections)
        return tuple(part.unflatten(1, (mixer.key_heads, -1)) for part in parts)

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        arguments, bound = self.arguments(layer, turn), self.work.case.mixer.gates.lower_bound
        arguments["g"] = arguments.pop("a")
        return self.module.kda_delta_rule_mtp_ucache_flush(**arguments, lower_bound=bound)
