"""Mamba2's prompts in the Triton SSD kernels of vLLM and SGLang, which share an ancestor."""

from itertools import pairwise
from typing import Any

import torch

from benchmarks.peers import sglang, vllm
from benchmarks.prompts import Peer, PromptInputs

Tensor = torch.Tensor
#: Both engines take it from the model's config, and this is Nemotron 3 Nano's.
CHUNK = 128


class Ssd(Peer):
    def __init__(self, inputs: PromptInputs) -> None:
        super().__init__(inputs)
        self.rates = -inputs.weights.A_log.exp()
        self.slots, self.starts = self.slots.int(), self.starts.int()

    def integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.inputs.device)

    def tokens(self) -> dict[str, Tensor]:
        c, b, x = self.inputs.qkv
        return {"x": x, "dt": self.inputs.a, "B": b, "C": c, "out": torch.empty_like(x)}

    def arguments(self) -> dict[str, Any]:
        """What both take besides the tokens. Neither can read its first states from the pool."""
        return {
            "A": self.rates,
            "D": self.inputs.weights.D,
            "dt_bias": self.inputs.weights.dt_bias,
            "dt_softplus": True,
            "chunk_size": CHUNK,
            "cu_seqlens": self.starts,
            "initial_states": self.pool.index_select(0, self.slots),
            "state_dtype": self.pool.dtype,
        }


class Vllm(Ssd):
    """Each prompt has chunks of its own, and the kernels write its last state into the pool."""

    def __init__(self, inputs: PromptInputs) -> None:
        super().__init__(inputs)
        self.kernel = vllm.kernels(vllm.OPS + "ssd_combined").mamba_chunk_scan_combined_varlen
        # It remembers Triton's choices itself, and would keep those made for another cell.
        vars(vllm.kernels(vllm.OPS + "triton_helpers"))["_autotuned_configs"].clear()
        cuts, owners, lasts = [], [], []
        for prompt, (start, end) in enumerate(pairwise(self.host_starts.tolist())):
            cuts += range(start, end, CHUNK)
            owners += [prompt] * (len(cuts) - len(owners))
            lasts.append(len(cuts) - 1)
        self.plan = {
            "cu_chunk_seqlens": self.integers([*cuts, len(inputs.x)]),
            "seq_idx": self.integers(owners),
            "last_chunk_indices": self.integers(lasts),
        }

    def run(self) -> Tensor:
        tokens, pool = self.tokens(), {"final_states_out": self.pool}
        self.kernel(
            **tokens, **self.arguments(), **self.plan, **pool, final_state_indices=self.slots
        )
        return tokens["out"]


class Sglang(Ssd):
    """Chunks run across the prompts, and are cut again where one starts."""

    def __init__(self, inputs: PromptInputs) -> None:
        super().__init__(inputs)
        self.kernel = sglang.kernels("mamba.triton_ops.ssd_combined").mamba_chunk_scan_combined
        cuts = sorted({*range(0, len(inputs.x), CHUNK), *self.host_starts[:-1].tolist()})
        owners = [prompt for prompt, length in enumerate(inputs.lengths) for _ in range(length)]
        self.plan = {
            "seq_idx": self.integers(owners)[None],
            "chunk_indices": self.integers([cut // CHUNK for cut in cuts]),
            "chunk_offsets": self.integers([cut % CHUNK for cut in cuts]),
        }
        self.targets = self.slots.long()

    def run(self) -> Tensor:
        tokens = {name: part[None] for name, part in self.tokens().items()}
        final = self.kernel(**tokens, **self.arguments(), **self.plan, return_varlen_states=True)
        self.pool.index_copy_(0, self.targets, final)
        return tokens["out"][0]
