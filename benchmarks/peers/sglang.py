"""SGLang's kernels for speculative steps."""

import functools
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.peers import cute_name, load, stand_in, unpack
from benchmarks.peers.libraries import KdaDecodeLibrary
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
    stand_in(
        "sglang.kernels.jit.utils",
        is_arch_support_pdl=lambda: sm >= 90,
        cache_once=functools.cache,
        make_cpp_args=lambda *arguments: arguments,
        load_jit=lambda *name, **sources: KdaDecodeLibrary().load(),
    )
    stand_in("sglang.kernels.jit.cute_aot_cache", get_jit_cache=lambda *name, **options: {})
    stand_in(
        "sglang.kernels.ops.attention.fla.utils",
        is_tf32_supported=True,
        is_gather_supported=True,
        has_packed_slots=lambda state: state.is_contiguous(),
        input_guard=unset,
        autotune_cache_kwargs={},
    )
    stand_in("sglang.kernels.fused_op", BaseFusedOp=object)
    stand_in("sglang.kernels.spec", CapabilityRequirement=unset, KernelBackend=unset)


@functools.cache
def kernels(name: str) -> Any:
    _describe_platform()
    return load("sglang.kernels.ops." + name)


def mamba2_operands(
    work: Workload, layer: int, parts: tuple[Tensor, ...], rates: Tensor, shape: tuple[int, ...]
) -> dict[str, Tensor]:
    """The convolved `parts` and the weights, as every kernel from Mamba's lineage takes them."""
    mixer = work.case.mixer
    c, b, x, dt = (part.unflatten(0, shape) for part in (*parts, work.a[layer]))
    return {
        "x": x,
        "dt": dt[..., None].expand_as(x),
        "A": rates[:, None, None].expand(-1, mixer.value_dim, mixer.key_dim),
        "B": b,
        "C": c,
        "D": work.weights.D[:, None].expand(-1, mixer.value_dim),
        "dt_bias": work.weights.dt_bias[:, None].expand(-1, mixer.value_dim),
        "out": x.new_empty(x.shape),
    }


class Verifier(Peer):
    """What all of SGLang's speculative paths share: the convolution and its rollback."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        case, taps, channels = work.case, work.case.mixer.conv_width - 1, work.case.mixer.conv_dim
        self.scatter = kernels("mamba.mamba_state_scatter_triton")
        self.ssm, self.conv_weight = work.per_layer(work.ssm), work.weights.conv_weight
        self.rows = torch.arange(case.batch, dtype=torch.int32, device=case.device)
        self.starts = torch.arange(case.batch + 1, device=case.device).int() * case.width
        if case.mixer.channel_decay:  # KDA keeps the channels innermost, and each token's window.
            conv = work.per_layer(work.conv.mT)
            windows = work.zeros(work.layers, case.batch, case.width, taps, channels)
            self.conv, self.windows = conv.mT, windows.mT
            self.conv_weight = self.conv_weight.float()
        else:
            inputs = work.zeros(work.layers, case.batch, channels, case.width + taps - 1)
            self.conv = conv = work.per_layer(work.conv)
            self.windows = windows = inputs.unfold(3, taps, 1).transpose(2, 3)
        self.conv_pools = SimpleNamespace(conv=[conv], intermediate_conv_window=[windows])

    def pool(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.work.zeros(self.work.layers, self.work.num_slots, *shape, dtype=dtype)

    def gate_pool(self, length: int) -> Tensor:
        mixer = self.work.case.mixer
        shape = mixer.value_heads, length, mixer.decay_dim
        return self.pool(*shape, dtype=torch.float32).squeeze(-1)

    def convolve(self, layer: int, turn: int) -> tuple[Tensor, ...]:
        return self.work.case.mixer.split(self.convolve_channels(layer, turn, slice(None)))

    def convolve_channels(self, layer: int, turn: int, channels: slice) -> Tensor:
        work, case, bias = self.work, self.work.case, self.work.weights.conv_bias
        mixed = kernels("mamba.causal_conv1d_triton").causal_conv1d_update(
            work.x[layer].view(case.batch, case.width, -1).mT[:, channels],
            self.conv[layer, :, channels],
            self.conv_weight[channels],
            None if bias is None else bias[channels],
            "silu",
            conv_state_indices=work.slots[turn],
            intermediate_conv_window=self.windows[layer, :, :, channels],
            intermediate_state_indices=self.rows,
        )
        return mixed.mT.view(case.batch * case.width, -1)

    def commit(self, turn: int, index: int) -> None:
        self.scatter.scatter_conv_windows_after_mtp_verify(
            self.conv_pools, self.work.slots[turn], self.work.last[index], None, None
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
            lower_bound=work.case.mixer.gates.lower_bound,
            disable_state_update=True,
            cache_steps=work.case.width,
            **mode,
        )

    def mamba2_arguments(self, layer: int, turn: int, rates: Tensor) -> dict[str, Tensor]:
        work, shape = self.work, (self.work.case.batch, self.work.case.width)
        operands = mamba2_operands(work, layer, self.convolve(layer, turn), rates, shape)
        return {**operands, "state": self.ssm[layer], "state_batch_indices": work.slots[turn]}


class Snapshot(Verifier):
    """One whole state per draft token, the accepted one copied back."""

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


class Replay(Verifier):
    """The default for Gated DeltaNet chains: every commit applies the accepted tokens' updates."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        case, mixer = work.case, work.case.mixer
        shape = work.layers, case.batch, case.width, mixer.value_heads
        self.updates = [
            work.zeros(*shape, *size, dtype=torch.float32)
            for size in ([mixer.value_dim], [mixer.key_dim], [])
        ]

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        pools = zip("ukg", self.updates, strict=True)
        buffers = {f"{name}_states_buffer": pool[layer] for name, pool in pools}
        return self.delta_rule(layer, turn, intermediate_state_indices=self.rows, **buffers)

    def commit(self, turn: int, index: int) -> None:
        replay = vars(kernels("replay"))["_reconstruct_ssm_from_tuples"]
        replay(self.ssm, *self.updates, self.work.slots[turn], self.rows, self.work.last[index])
        super().commit(turn, index)


class Refold(Verifier):
    """A recurrent verify that keeps its raw inputs; every commit replays the accepted ones."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        mixer, width = work.case.mixer, work.case.width
        self.v = self.pool(mixer.value_heads, width, mixer.value_dim)
        self.k = self.pool(mixer.key_heads, width, mixer.key_dim)
        self.g = self.gate_pool(width)
        self.beta = self.pool(mixer.value_heads, width, dtype=torch.float32)
        if mixer.channel_decay:
            module = kernels("attention.linear.kda_replayssm_spec_decode")
            self.fold = module.commit_kda_replayssm_spec_all_layers
        else:
            module = kernels("attention.linear.gdn_replayssm_spec_fold")
            self.fold = module.commit_gdn_replayssm_fold_all_layers

    def rings(self, layer: int) -> dict[str, Tensor]:
        pools = {"rawv": self.v, "rawk": self.k, "g": self.g, "beta": self.beta}
        return {f"replayssm_{name}": pool[layer] for name, pool in pools.items()}

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        return self.delta_rule(layer, turn, cache_ring=True, **self.rings(layer))

    def commit(self, turn: int, index: int) -> None:
        work = self.work
        self.fold(
            *(self.ssm, self.v, self.k, self.g, self.beta, work.slots[turn], work.accepted[index]),
            *(work.case.width, work.case.mixer.key_heads),
            null_block_id=-1,
        )
        super().commit(turn, index)


class FusedKda(Refold):
    """KDA's convolution and verify in one CuTe kernel, then the same fold.

    It needs the bounded gate and a width of 2 to 8. Its optional norm is left out, as ours is.
    """

    rounds_convolution = False

    def __init__(self, work: Workload) -> None:
        unpack(cute_name())
        super().__init__(work)
        gpu = torch.cuda.get_device_properties(0)
        capability = gpu.major, gpu.minor
        arch = SimpleNamespace(
            num_sms=gpu.multi_processor_count,
            is_sm=lambda *wanted: wanted == capability,
            cuda=SimpleNamespace(capability=capability, major=gpu.major),
        )
        self.module = kernels("attention.kda_decode_mtp")
        self.module.current_arch = lambda: arch

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        work, mixer = self.work, self.work.case.mixer
        sections = {
            "x": mixer.split(work.x[layer][None]),
            "w": self.conv_weight.chunk(3),
            "cs": self.conv[layer].chunk(3, -2),
            "intermediate_conv": self.windows[layer].chunk(3, -2),
        }
        return self.module.fused_kda_decode_mtp_dspark(
            **{
                f"{kind}_{name}": part
                for kind, parts in sections.items()
                for name, part in zip("qkv", parts, strict=True)
            },
            **self.rings(layer),
            g=work.a[layer][None],
            beta=work.b[layer][None],
            A_log=work.weights.A_log,
            dt_bias=work.weights.dt_bias,
            recurrent_state=self.ssm[layer],
            intermediate_ssm=None,
            intermediate_state_indices=self.rows,
            ssm_state_indices=work.slots[turn],
            cu_seqlens=self.starts,
            lower_bound=mixer.gates.lower_bound,
        )


class Ring(Verifier):
    """Gated DeltaNet's circular verify, with high and low parts."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        mixer, length = work.case.mixer, max(RING_LENGTH, 2 * work.case.width)
        self.d, self.d_low = (self.pool(mixer.value_heads, length, mixer.value_dim) for _ in "hl")
        self.k, self.k_low = (self.pool(mixer.key_heads, length, mixer.key_dim) for _ in "hl")
        self.g = self.gate_pool(length)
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
