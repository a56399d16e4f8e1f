"""FlashInfer's two CuTe kernels for Gated DeltaNet's prompts on Hopper."""

import functools
from typing import Any

import torch

from benchmarks.peers import cute_name, load, stand_in, unpack
from benchmarks.prompts import Peer, PromptInputs

Tensor = torch.Tensor
_workspaces: dict[str, Tensor] = {}


def _workspace(name: str, size: int, device: torch.device) -> Tensor:
    if name not in _workspaces or len(_workspaces[name]) < size:
        _workspaces[name] = torch.empty(size, dtype=torch.uint8, device=device)
    return _workspaces[name]


@functools.cache
def _describe_platform() -> None:
    unpack(cute_name())
    gpu = torch.cuda.get_device_properties(0)
    stand_in(
        "flashinfer.utils",
        _get_cache_buf=_workspace,
        get_compute_capability=lambda device: (gpu.major, gpu.minor),
        get_device_name=lambda device: gpu.name,
        get_device_sm_count=lambda device: gpu.multi_processor_count,
    )
    stand_in(  # in place of its cache on the disk
        "flashinfer.jit.cute_dsl_core",
        build_and_load_cute_dsl_kernel=lambda module, name, build, *files, **more: build(),
    )


@functools.cache
def kernels(name: str) -> Any:
    _describe_platform()
    return load("flashinfer.gdn_kernels." + name)


class Whole(Peer):
    """One program for each prompt and head, after its own norms and one launch for the gates.

    It finds the states by their slots, so none is copied.
    """

    def __init__(self, inputs: PromptInputs) -> None:
        super().__init__(inputs)
        self.normalize = kernels("qk_l2norm").normalize_qk
        from benchmarks.peers.gates import gates

        self.gates, self.slots = gates, self.slots.int()
        # In the split kernel one program reads a state that another writes, in no fixed order.
        self.first_states, self.pool = self.pool, torch.zeros_like(self.pool)

    def run(self) -> Tensor:
        inputs, (q, k, v) = self.inputs, self.inputs.qkv
        q, k = self.normalize(q, k)
        alpha, beta = self.gates(inputs.a, inputs.b, inputs.weights)
        out = torch.empty_like(v)
        self.recur(
            *(out, self.pool, q, k, v),
            alpha=alpha,
            beta=beta,
            cu_seqlens=self.starts,
            scale=inputs.mixer.key_dim**-0.5,
            state_indices=self.slots,
        )
        return out

    def recur(self, *tensors: Tensor, **options: Any) -> None:
        kernel = kernels("delta_rule_dsl.delta_rule_sm90").delta_rule_prefill_dsl_sm90
        kernel(*tensors, init_state=self.first_states, **options)


class Split(Whole):
    """It cuts prompts into pieces of its own choice that run side by side, in four launches."""

    def recur(self, *tensors: Tensor, **options: Any) -> None:
        kernel = kernels("delta_rule_dsl.delta_rule_cp_sm90").cp_delta_rule_dsl_sm90
        longest = max(self.inputs.lengths)
        kernel(*tensors, initial_state=self.first_states, max_seqlen=longest, **options)
