"""SGLang's kernels for plain decoding."""

import torch

from benchmarks.peers.sglang import RING_LENGTH, Verifier, kernels, mamba2_operands
from benchmarks.workload import Workload

Tensor = torch.Tensor


class Decoder(Verifier):
    """The convolution of one token, which needs no rollback."""

    def convolve_token(self, layer: int, turn: int) -> Tensor:
        work = self.work
        return kernels("mamba.causal_conv1d_triton").causal_conv1d_update(
            *(work.x[layer], self.conv[layer], self.conv_weight, work.weights.conv_bias, "silu"),
            conv_state_indices=work.slots[turn],
        )

    def commit(self, turn: int, index: int) -> None:
        pass


class Recurrent(Decoder):
    """The default for the delta rule: the packed recurrent kernel, which for KDA is in CUDA."""

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        work, mixer = self.work, self.work.case.mixer
        mixed = self.convolve_token(layer, turn)
        out = mixed.new_empty(len(mixed), 1, mixer.value_heads, mixer.value_dim)
        self.recur(
            layer,
            index,
            mixed_qkv=mixed,
            b=work.b[layer],
            A_log=work.weights.A_log,
            scale=mixer.key_dim**-0.5,
            initial_state=self.ssm[layer],
            out=out,
            ssm_state_indices=work.slots[turn],
            use_qk_l2norm_in_kernel=True,
        )
        return out

    def recur(self, layer: int, index: int, **arguments: object) -> None:
        work, module = self.work, kernels("attention.fla.fused_recurrent")
        name = "kda" if work.case.mixer.channel_decay else "gated_delta_rule"
        kernel = getattr(module, f"fused_recurrent_{name}_packed_decode")
        kernel(**arguments, a=work.a[layer].flatten(1), dt_bias=work.weights.dt_bias)


class Ring(Recurrent):
    """The optional decode on a ring, which writes the state once in 16 tokens."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        mixer = work.case.mixer
        self.d = self.pool(mixer.value_heads, RING_LENGTH, mixer.value_dim, dtype=self.ssm.dtype)
        self.k = self.pool(mixer.key_heads, RING_LENGTH, mixer.key_dim, dtype=self.ssm.dtype)
        self.g = self.gate_pool(RING_LENGTH)
        self.positions = [torch.full_like(self.rows, index) for index in range(RING_LENGTH)]

    def recur(self, layer: int, index: int, **arguments: object) -> None:
        work, module = self.work, kernels("attention.linear.fused_recurrent_linear_replayssm")
        module.fused_recurrent_linear_replayssm_decode(
            **arguments,
            a=work.a[layer],
            dt_bias=work.weights.dt_bias.view(work.a.shape[2:]),
            d_cache=self.d[layer],
            k_cache=self.k[layer],
            g_cache=self.g[layer],
            write_pos=self.positions[index % RING_LENGTH],
            is_kda=work.case.mixer.channel_decay,
        )


class Mamba2(Decoder):
    """The default for Mamba2, which reads and writes the whole state."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self.rates = -work.weights.A_log.exp()

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        work = self.work
        parts = work.case.mixer.split(self.convolve_token(layer, turn))
        operands = mamba2_operands(work, layer, parts, self.rates, (-1,))
        kernels("mamba.triton_ops.mamba_ssm").selective_state_update(
            self.ssm[layer], **operands, dt_softplus=True, state_batch_indices=work.slots[turn]
        )
        return operands["out"]
