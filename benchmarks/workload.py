"""Some steps as every contestant sees them, and their float64 answer."""

from dataclasses import dataclass
from typing import Literal

import torch

from hybridstate import MixerWeights
from hybridstate.kernels.integers import value_dtype
from hybridstate.mixers import Mixer
from hybridstate.testing import Oracle

Tensor = torch.Tensor
COLD_BYTES = 200e6  # four times an H100's L2: a real model's weights evict the state every step
DTYPE_NAMES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.int16: "int16",
    torch.int8: "int8",
}


@dataclass(frozen=True)
class Case:
    mixer: Mixer
    batch: int
    #: Tokens per request, the bonus token included. One is plain decoding.
    width: int
    state_dtype: torch.dtype = torch.float32
    #: A "tree" has two branches. "Shallow" chains accept as many tokens as its paths have.
    shape: Literal["chain", "ragged", "shallow", "tree"] = "chain"
    layers: int = 24
    steps: int = 12
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"
    #: Whether states must be read from memory, as in a model, and not from the GPU's cache.
    cold: bool = True

    @property
    def state_bytes(self) -> int:
        mixer = self.mixer
        numbers = self.batch * mixer.value_heads * mixer.value_dim * mixer.key_dim
        return numbers * self.state_dtype.itemsize

    @property
    def floor_bytes(self) -> int:
        """Per layer: the state and the inputs read once, the output written once."""
        mixer = self.mixer
        per_head = mixer.value_dim + mixer.decay_dim + mixer.delta_rule
        per_token = mixer.conv_dim + mixer.value_heads * per_head
        return self.state_bytes + self.batch * self.width * per_token * self.dtype.itemsize

    @property
    def turns(self) -> int:
        """Disjoint batches that take turns, so that no state stays in the GPU's cache."""
        if self.device == "cpu" or not self.cold:
            return 1
        return max(1, min(8, round(COLD_BYTES / (self.layers * self.state_bytes))))


class Inputs:
    """Seeded weights and tokens, drawn on the device.

    The convolution's weights are powers of two. Its products are then exact even in the engines,
    which round them to 16 bits, so every contestant's recurrence gets the same inputs.
    """

    def __init__(self, mixer: Mixer, tokens: int, dtype: torch.dtype, device: str) -> None:
        self.mixer, self.dtype, self.device = mixer, dtype, device
        self._generator = torch.Generator(device).manual_seed(0)
        heads, mamba = mixer.value_heads, not mixer.delta_rule
        taps = self.normal(mixer.conv_dim, mixer.conv_width) / 2
        A_log = (self.normal(heads) - 2).float()
        dt_bias = (self.normal(heads * mixer.decay_dim) - 1).float()
        if mixer.gates.lower_bound is not None:  # Or else it would forget all in a few tokens.
            dt_bias -= (4 / A_log.exp()).repeat_interleave(mixer.decay_dim)
        self.weights = MixerWeights(
            conv_weight=taps.sign() * taps.abs().log2().round().exp2(),
            A_log=A_log,
            dt_bias=dt_bias,
            conv_bias=self.normal(mixer.conv_dim) / 4 if mamba else None,
            D=self.normal(heads).float() if mamba else None,
        )
        self.x = self.normal(tokens, mixer.conv_dim)
        self.a = self.normal(tokens, heads, mixer.decay_dim).squeeze(2)
        self.b = None if mamba else self.normal(tokens, heads)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        options = {"dtype": dtype or self.dtype, "device": self.device}
        return torch.randn(shape, generator=self._generator, **options)

    def states(self, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Windows `[count, conv_dim, W - 1]` and states `[count, HV, V, K]`."""
        mixer = self.mixer
        ssm = self.normal(count, mixer.value_heads, mixer.value_dim, mixer.key_dim, dtype=dtype)
        return self.normal(count, mixer.conv_dim, mixer.conv_width - 1), ssm.div_(16)

    def tokens(self, index: slice | list[int]) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.x[index], self.a[index], None if self.b is None else self.b[index]


class Workload:
    """A case's tensors. Layers hold equal values, each in memory of its own."""

    def __init__(self, case: Case, layers: int | None = None) -> None:
        self.case, self.layers = case, layers or case.layers
        batch, width, device = case.batch, case.width, case.device
        self.inputs = inputs = Inputs(case.mixer, batch * width, case.dtype, device)
        self.weights, self.num_slots = inputs.weights, case.turns * batch
        self.conv, self.ssm = inputs.states(self.num_slots, value_dtype(case.state_dtype))
        self.x, self.a = self.per_layer(inputs.x), self.per_layer(inputs.a)
        self.b = [None] * self.layers if inputs.b is None else self.per_layer(inputs.b)

        generator = torch.Generator().manual_seed(0)
        order = torch.randperm(self.num_slots, generator=generator).view(-1, batch)
        widths = torch.full((batch,), width)
        if case.shape == "ragged":
            widths[1:] = torch.randint(1, width + 1, (batch - 1,), generator=generator)
        deepest = width // 2 if case.shape in ("shallow", "tree") else width
        counts = torch.randint(1, deepest + 1, (case.steps, batch), generator=generator)
        counts = counts.minimum(widths)
        self.parents, last = list(range(-1, width - 1)), counts - 1
        if case.shape == "tree":
            self.parents[2:] = range(width - 2)
            last = (2 * last - torch.randint(2, last.shape, generator=generator)).clamp(min=0)

        self.requests, self.widths, self.leaves = order.tolist(), widths.tolist(), last.tolist()
        #: On the device: the slots of each turn; the counts and last nodes of each step.
        self.slots, self.accepted, self.last = (
            [line.to(device, torch.int32) for line in lines] for lines in (order, counts, last)
        )

    def before_step(self) -> None:
        """Runs inside each contestant's graph. These tokens are the same in every step."""

    def after_step(self, index: int, output: Tensor) -> None:
        """Runs inside the graph too, and is given the first layer's output."""

    def per_layer(self, tensor: Tensor) -> Tensor:
        return tensor.expand(self.layers, *tensor.shape).clone(
            memory_format=torch.contiguous_format
        )

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self.case.dtype, device=self.case.device)


def expected(work: Workload, rounds_convolution: bool = True) -> tuple[list[int], Tensor]:
    """The tokens of the first and the last request, and their output in the last step."""
    case, tokens, outputs = work.case, [], []
    for row in sorted({0, case.batch - 1}):
        oracle, slot = Oracle(case.mixer, work.weights), work.requests[0][row]
        oracle.conv, oracle.ssm = work.conv[slot].double(), work.ssm[slot].double()
        first, width, kept = sum(work.widths[:row]), work.widths[row], []
        for leaves in work.leaves[:-1]:
            path = [leaves[row]]
            while path[0]:
                path.insert(0, work.parents[path[0]])
            kept += (first + node for node in path)
        oracle.extend(*work.inputs.tokens(kept))
        x, a, b = work.inputs.tokens(slice(first, first + width))
        x = x if rounds_convolution else x.double()
        outputs.append(oracle.verify(x, a, b, parents=work.parents[:width])[0])
        tokens += range(first, first + width)
    return tokens, torch.cat(outputs)
