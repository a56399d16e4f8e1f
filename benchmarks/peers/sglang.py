"""SGLang's Triton kernels."""

import functools
from typing import Any

import torch

from benchmarks.peers import load, stand_in
from benchmarks.steps import Peer
from benchmarks.workload import Workload

Tensor = torch.Tensor
RING_LENGTH = 16


class _Unset:
    """Any of the engine's switches or types. Every switch is off."""

    def __getattr__(self, name: str) -> "_Unset":
        return self

    def __call__(self, *args: object, **options: object) -> "_Unset":
        return self

    def __bool__(self) -> bool:
        return False


@functools.cache
def _describe_platform() -> None:
    gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
    sm, cores = (gpu.major * 10 + gpu.minor, gpu.multi_processor_count) if gpu else (0, 1)
    unset = _Unset()
    stand_in(
        "sglang.srt.utils",
        is_gfx95_supported=lambda: False,
        is_hip=lambda: False,
        is_cuda=lambda: gpu is not None,
        is_sm90_supported=lambda: sm // 10 == 9,
        get_device_sm=lambda: sm,
    )
    stand_in("sglang.srt.utils.device", get_device_core_count=lambda index=0: cores)
    stand_in("sglang.srt.environ", envs=unset)
    stand_in("sglang.srt.batch_invariant_ops", is_batch_invariant_mode_enabled=lambda: False)
    stand_in("sglang.kernels.arch", current_arch=unset)
    stand_in("sglang.kernels.jit.utils", is_arch_support_pdl=lambda: sm >= 90)
    stand_in(
        "sglang.kernels.ops.attention.fla.utils",
        is_tf32_supported=True,
        is_gather_supported=True,
        has_packed_slots=lambda state: state.is_contiguous(),
        input_guard=unset,
    )
    stand_in("sglang.kernels.ops.memory.ptr_table", make_ptr_table=None)
    stand_in("sglang.kernels.fused_op", BaseFusedOp=object)
    stand_in("sglang.kernels.spec", CapabilityRequirement=unset, KernelBackend=unset)


@functools.cache
def kernels(name: str) -> Any:
    _describe_platform()
    return load("sglang.kernels.ops." + name)


class Verifier(Peer):
    """What all of SGLang's speculative paths share: the convolution and its rollback."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        case, taps = work.case, work.case.mixer.conv_width - 1
        self.scatter = kernels("mamba.mamba_state_scatter_triton")
        self.conv, self.ssm = work.per_layer(work.conv), work.per_layer(work.ssm)
        self.rows = torch.arange(case.batch, dtype=torch.int32, device=case.device)
        self.starts = torch.arange(case.batch + 1, device=case.device).int() * case.width
        inputs = work.zeros(work.layers, case.batch, case.mixer.conv_dim, case.width + taps - 1)
        self.windows = inputs.unfold(3, taps, 1).transpose(2, 3)

    def pool(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.work.zeros(self.work.layers, self.work.num_slots, *shape, dtype=dtype)

    def convolve(self, layer: int, turn: int) -> tuple[Tensor, Tensor, Tensor]:
        work, case = self.work, self.work.case
        mixed = kernels("mamba.causal_conv1d_triton").causal_conv1d_update(
            work.x[layer].view(case.batch, case.width, -1).transpose(1, 2),
            self.conv[layer],
            work.weights.conv_weight,
            work.weights.conv_bias,
            "silu",
            conv_state_indices=work.slots[turn],
            intermediate_conv_window=self.windows[layer],
            intermediate_state_indices=self.rows,
        )
        return case.mixer.split(mixed.transpose(1, 2).view(case.batch * case.width, -1))

    def commit(self, turn: int, index: int) -> None:
        self.scatter.fused_conv_window_scatter_with_mask(
            self.conv, self.windows, self.work.slots[turn], self.work.last[index], self.rows
        )

    def delta_rule(self, layer: int, turn: int, **mode: object) -> Tensor:
        work, weights = self.work, self.work.weights
        q, k, v = (part[None] for part in self.convolve(layer, turn))
        module = kernels("attention.linear.fused_sigmoid_gating_recurrent")
        return module.fused_sigmoid_gating_delta_rule_update(
            *(weights.A_log, work.a[layer].flatten(1), weights.dt_bias, 1.0, 20.0),
            *(q, k, v, work.b[layer], self.ssm[layer], work.slots[turn]),
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=self.starts,
            is_kda=work.case.mixer.channel_decay,
            disable_state_update=True,
            cache_steps=work.case.width,
            **mode,
        )

    def mamba2_arguments(self, layer: int, turn: int, rates: Tensor) -> dict[str, Tensor]:
        work, case, mixer = self.work, self.work.case, self.work.case.mixer
        c, b, x, dt = (
            part.unflatten(0, (case.batch, case.width))
            for part in (*self.convolve(layer, turn), work.a[layer])
        )
        return {
            "state": self.ssm[layer],
            "x": x,
            "dt": dt[..., None].expand_as(x),
            "A": rates[:, None, None].expand(-1, mixer.value_dim, mixer.key_dim),
            "B": b,
            "C": c,
            "D": work.weights.D[:, None].expand(-1, mixer.value_dim),
            "dt_bias": work.weights.dt_bias[:, None].expand(-1, mixer.value_dim),
            "state_batch_indices": work.slots[turn],
            "out": x.new_empty(x.shape),
        }


class Snapshot(Verifier):
    """One whole state per draft token, the accepted one copied back: the engines' default."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        shape = (work.layers, work.case.batch, work.case.width, *work.ssm.shape[1:])
        self.snapshots, self.rates = work.ssm.new_empty(shape), -work.weights.A_log.exp()

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        mode = {
            "intermediate_states_buffer": self.snapshots[layer],
            "intermediate_state_indices": self.rows,
        }
        if self.work.case.mixer.delta_rule:
            return self.delta_rule(layer, turn, **mode)
        arguments = self.mamba2_arguments(layer, turn, self.rates)
        kernels("mamba.triton_ops.mamba_ssm").selective_state_update(
            **arguments,
            **mode,
            dt_softplus=True,
            disable_state_update=True,
            cache_steps=self.work.case.width,
        )
        return arguments["out"]

    def commit(self, turn: int, index: int) -> None:
        self.scatter.fused_mamba_state_scatter_with_mask(
            self.ssm, self.snapshots, self.work.slots[turn], self.work.last[index], self.rows
        )
        super().commit(turn, index)


class Refold(Verifier):
    """A recurrent verify that keeps its raw inputs; every commit replays the accepted ones."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        mixer, width = work.case.mixer, work.case.width
        self.v = self.pool(mixer.value_heads, width, mixer.value_dim)
        self.k = self.pool(mixer.key_heads, width, mixer.key_dim)
        self.g = self.pool(mixer.value_heads, width, mixer.decay_dim, dtype=torch.float32)
        self.g = self.g.squeeze(-1)
        self.beta = self.pool(mixer.value_heads, width, dtype=torch.float32)
        if mixer.channel_decay:
            module = kernels("attention.linear.kda_replayssm_spec_decode")
            self.fold = module.commit_kda_replayssm_spec_all_layers
        else:
            module = kernels("attention.linear.gdn_replayssm_spec_fold")
            self.fold = module.commit_gdn_replayssm_fold_all_layers

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        return self.delta_rule(
            layer,
            turn,
            cache_ring=True,
            replayssm_rawv=self.v[layer],
            replayssm_rawk=self.k[layer],
            replayssm_g=self.g[layer],
            replayssm_beta=self.beta[layer],
        )

    def commit(self, turn: int, index: int) -> None:
        work = self.work
        self.fold(
            *(self.ssm, self.v, self.k, self.g, self.beta, work.slots[turn], work.accepted[index]),
            *(work.case.width, work.case.mixer.key_heads),
            null_block_id=-1,
        )
        super().commit(turn, index)


class Ring(Verifier):
    """Gated DeltaNet's circular verify, with high and low parts."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        mixer, length = work.case.mixer, max(RING_LENGTH, 2 * work.case.width)
        self.d, self.d_low = (self.pool(mixer.value_heads, length, mixer.value_dim) for _ in "hl")
        self.k, self.k_low = (self.pool(mixer.key_heads, length, mixer.key_dim) for _ in "hl")
        self.g = self.pool(mixer.value_heads, length, dtype=torch.float32)
        self.sizes = {"max_cache_len": length, "max_spec_len": work.case.width}
        self.cursors = {
            "write_pos": work.zeros(work.num_slots, dtype=torch.int32),
            "cache_base": work.zeros(work.num_slots, dtype=torch.int32),
            "is_flush": work.zeros(work.num_slots, dtype=torch.int8),
            "null_block_id": -1,
        }
        self.module = kernels("attention.linear.gdn_replayssm_spec_decode")

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        work, slots = self.work, self.work.slots[turn]
        q, k, v = self.convolve(layer, turn)
        return self.module.gdn_replayssm_spec_decode(
            *(q, k, v, work.a[layer], work.b[layer], work.weights.A_log, work.weights.dt_bias),
            *(pool[layer] for pool in (self.ssm, self.d, self.k, self.g, self.d_low, self.k_low)),
            *(None, v.new_empty(v.shape), self.starts, slots, slots),
            **self.cursors,
            **self.sizes,
            launch_mode="verify",
        )

    def commit(self, turn: int, index: int) -> None:
        slots, accepted = self.work.slots[turn], self.work.accepted[index]
        rows = {"replay_indices": slots, "state_batch_indices": slots, **self.cursors}
        self.module.commit_gdn_replayssm_spec(
            **rows,
            **self.sizes,
            num_accepted=accepted,
            fold_every_commit=self.ssm.dtype != torch.float32,
        )
        self.module.commit_gdn_replayssm_circular(
            **rows,
            checkpoint_state=self.ssm,
            d_cache=self.d,
            k_cache=self.k,
            g_cache=self.g,
            d_residual_cache=self.d_low,
            k_residual_cache=self.k_low,
            accept_lens=accepted,
        )
        super().commit(turn, index)


class Decode(Verifier):
    """The default for one token: the convolution, then the packed fused recurrent kernel."""

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        work, mixer, weights = self.work, self.work.case.mixer, self.work.weights
        slots = work.slots[turn]
        mixed = kernels("mamba.causal_conv1d_triton").causal_conv1d_update(
            *(work.x[layer], self.conv[layer], weights.conv_weight, None, "silu"),
            conv_state_indices=slots,
        )
        out = mixed.new_empty(len(mixed), 1, mixer.value_heads, mixer.value_dim)
        self.kernel(layer, index)(
            *(mixed, work.a[layer], work.b[layer], weights.A_log, weights.dt_bias),
            scale=mixer.key_dim**-0.5,
            initial_state=self.ssm[layer],
            out=out,
            ssm_state_indices=slots,
            use_qk_l2norm_in_kernel=True,
        )
        return out

    def kernel(self, layer: int, index: int) -> Any:
        module = kernels("attention.fla.fused_recurrent")
        return module.fused_recurrent_gated_delta_rule_packed_decode

    def commit(self, turn: int, index: int) -> None:
        pass


class RingDecode(Decode):
    """The optional decode on a ring, which writes the state once in 16 tokens."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        mixer = work.case.mixer
        self.d = self.pool(mixer.value_heads, RING_LENGTH, mixer.value_dim, dtype=self.ssm.dtype)
        self.k = self.pool(mixer.key_heads, RING_LENGTH, mixer.key_dim, dtype=self.ssm.dtype)
        self.g = self.pool(mixer.value_heads, RING_LENGTH, dtype=torch.float32)
        self.positions = [torch.full_like(self.rows, index) for index in range(RING_LENGTH)]

    def kernel(self, layer: int, index: int) -> Any:
        module = kernels("attention.linear.fused_recurrent_linear_replayssm")
        return functools.partial(
            module.fused_recurrent_linear_replayssm_decode,
            d_cache=self.d[layer],
            k_cache=self.k[layer],
            g_cache=self.g[layer],
            write_pos=self.positions[index % RING_LENGTH],
        )
