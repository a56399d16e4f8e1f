"""vLLM's Triton kernels for steps, behind `--use-replayssm`."""

import functools
import logging
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.peers import load, stand_in
from benchmarks.peers.libraries import LAZY_WINDOW
from benchmarks.peers.sglang import mamba2_operands
from benchmarks.steps import Peer
from benchmarks.workload import Workload

Tensor = torch.Tensor
OPS = "model_executor.layers.mamba.ops."


@functools.cache
def _describe_platform() -> None:
    import triton
    import triton.language as tl

    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    platform = SimpleNamespace(
        is_cpu=lambda: False,
        is_cuda=lambda: major > 0,
        is_rocm=lambda: False,
        is_arch_support_pdl=lambda: major >= 9,
        is_device_capability=lambda capability: capability == 10 * major + minor,
        is_device_capability_family=lambda family: family == 10 * major,
    )
    stand_in("vllm.platforms", current_platform=platform)
    stand_in(
        "vllm.triton_utils",
        HAS_TRITON=True,
        triton=triton,
        tl=tl,
        tldevice=None,
        use_tensor_descriptor=lambda: False,  # its default on NVIDIA's GPUs
        tensor_descriptor_compatible=None,
    )
    stand_in("vllm.triton_utils.allocation", set_triton_allocator=None)
    stand_in("vllm.envs")
    stand_in("vllm.logger", init_logger=logging.getLogger)
    stand_in("vllm.utils.platform_utils", get_device_name_as_file_name=None)
    stand_in("vllm.v1.attention.backends.utils", NULL_BLOCK_ID=0, PAD_SLOT_ID=-1)
    stand_in("vllm.third_party.flash_linear_attention.ops.utils", is_gather_supported=True)


@functools.cache
def kernels(name: str) -> Any:
    _describe_platform()
    return load("vllm." + name)


class Blocks(Peer):
    """vLLM's pools, whose block 0 is never used, and its convolution.

    A window has room for the drafts too, and the next step starts after the accepted ones.
    """

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        case, taps = work.case, work.case.mixer.conv_width - 1
        self.slots = [slots + 1 for slots in work.slots]
        self.conv = self.pool(taps + case.width - 1, case.mixer.conv_dim).mT
        self.ssm = self.pool(*work.ssm.shape[1:], dtype=work.ssm.dtype)
        self.conv[:, 1:, :, :taps], self.ssm[:, 1:] = work.conv, work.ssm
        self.starts = torch.arange(case.batch + 1, device=case.device).int() * case.width
        self.previous = [torch.ones_like(slots) for slots in self.slots]

    def pool(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.work.zeros(self.work.layers, self.work.num_slots + 1, *shape, dtype=dtype)

    def convolve(self, layer: int, turn: int) -> Tensor:
        work, width = self.work, self.work.case.width
        drafts = {"num_accepted_tokens": self.previous[turn], "query_start_loc": self.starts}
        return kernels(OPS + "causal_conv1d").causal_conv1d_update(
            *(work.x[layer], self.conv[layer], work.weights.conv_weight, work.weights.conv_bias),
            "silu",
            conv_state_indices=self.slots[turn],
            max_query_len=width,
            out=torch.empty_like(work.x[layer]),  # It would overwrite the next step's input.
            **(drafts if width > 1 else {}),
        )

    def commit(self, turn: int, index: int) -> None:
        if self.work.case.width > 1:
            self.previous[turn].copy_(self.work.accepted[index])


class RingDecode(Blocks):
    """Plain decoding of Gated DeltaNet on a ring of float16, which is folded once in 16 tokens."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        mixer = work.case.mixer
        self.d = self.pool(mixer.value_heads, LAZY_WINDOW, mixer.value_dim, dtype=torch.float16)
        self.k = self.pool(mixer.key_heads, LAZY_WINDOW, mixer.key_dim, dtype=torch.float16)
        self.g = self.pool(mixer.value_heads, LAZY_WINDOW, dtype=torch.float32)
        self.plans = _plans(work)

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        work, mixer, weights = self.work, self.work.case.mixer, self.work.weights
        mixed = self.convolve(layer, turn)
        out = mixed.new_empty(len(mixed), 1, mixer.value_heads, mixer.value_dim)
        module = kernels("third_party.flash_linear_attention.ops.fused_recurrent_replayssm")
        module.fused_recurrent_gated_delta_rule_replayssm(
            *(mixed, work.a[layer], work.b[layer], weights.A_log, weights.dt_bias),
            mixer.key_dim**-0.5,
            *(pool[layer] for pool in (self.ssm, self.d, self.k, self.g)),
            *(out, self.slots[turn]),
            **self.plans[index % LAZY_WINDOW],
            use_qk_l2norm_in_kernel=True,
        )
        return out


def _plans(work: Workload) -> list[dict[str, Tensor]]:
    """What vLLM's planner gives each step of plain decoding. The peer is spared that launch."""
    positions = [torch.full_like(work.slots[0], index) for index in range(LAZY_WINDOW)]
    return [{"write_pos": at, "is_flush": (at == LAZY_WINDOW - 1).char()} for at in positions]


class Mamba2Blocks(Blocks):
    """With Mamba2's rings, of `length` entries."""

    def __init__(self, work: Workload, length: int) -> None:
        super().__init__(work)
        mixer, self.rates = work.case.mixer, -work.weights.A_log.exp()
        self.rings = {
            "x_cache": self.pool(mixer.value_heads, length, mixer.value_dim),
            "B_cache": self.pool(mixer.key_heads, length, mixer.key_dim),
            "dt_cache": self.pool(mixer.value_heads, length, dtype=torch.float32),
        }

    def arguments(self, layer: int, turn: int, *shape: int) -> dict[str, Any]:
        """What all of its kernels take, with the tokens arranged in `shape`."""
        parts = self.work.case.mixer.split(self.convolve(layer, turn))
        return {
            **mamba2_operands(self.work, layer, parts, self.rates, shape),
            **{name: ring[layer] for name, ring in self.rings.items()},
            "state": self.ssm[layer],
            "state_batch_indices": self.slots[turn],
            "dt_softplus": True,
        }


class Mamba2Decode(Mamba2Blocks):
    """Plain decoding on a ring, which computes only the output until it folds."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work, LAZY_WINDOW)
        shape = work.case.batch, work.case.mixer.key_heads, LAZY_WINDOW
        self.scratch, self.plans = work.zeros(*shape, dtype=torch.float32), _plans(work)

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        module = kernels(OPS + "selective_state_update_replayssm_output_only")
        return module.selective_state_update_replayssm_output_only(
            **self.arguments(layer, turn, -1),
            **self.plans[index % LAZY_WINDOW],
            bc_pre=self.scratch,
            max_cache_len=LAZY_WINDOW,
        )


class Mamba2Ring(Mamba2Blocks):
    """A verify that replays its ring, and stores the state when the ring would overflow."""

    def __init__(self, work: Workload) -> None:
        from benchmarks.peers.cursors import advance

        self.length, self.advance = LAZY_WINDOW + work.case.width, advance
        super().__init__(work, self.length)
        self.filled, self.base = (work.zeros(work.num_slots + 1, dtype=torch.int32) for _ in "fb")
        self.cursors = {"prev_num_accepted_tokens": self.filled, "ring_start": self.base}

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        module = kernels(OPS + "selective_state_update_replayssm_spec")
        return module.selective_state_update_replayssm_spec(
            **self.arguments(layer, turn, -1),
            **self.cursors,
            cu_seqlens=self.starts,
            max_seqlen=self.work.case.width,
        )

    def commit(self, turn: int, index: int) -> None:
        case, rows = self.work.case, (self.slots[turn], self.work.accepted[index])
        flush_at = LAZY_WINDOW - case.width + 1
        self.advance[(1,)](self.filled, self.base, *rows, case.batch, flush_at, self.length, 1024)
        super().commit(turn, index)
