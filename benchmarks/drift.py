"""The error that real kernels build up over a long run of Gated DeltaNet, on the same tokens.

`rounding.py` simulates this. Here each contestant takes its own steps, with its own convolution.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import rounding
from benchmarks.steps import Contestant, Ours
from benchmarks.workload import Case, Workload
from hybridstate import GatedDelta, MixerWeights
from hybridstate.testing import relative_error

Tensor = torch.Tensor
SPEEDS = ("fast", "slow", "very slow")
#: One head for each speed of decay in `rounding.GATES`.
MIXER = GatedDelta(len(SPEEDS), len(SPEEDS), rounding.SIZE, rounding.SIZE)
#: A whole turn of the rings for plain decoding, and more tokens than one pass can take.
STEPS, SPARE_TOKENS = 16, 1024
LARGE, LARGE_CHANNELS = 8, 4


def draw(tokens: int, dtype: torch.dtype, device: str) -> tuple[MixerWeights, Tensor, Tensor]:
    """Weights, `x`, and every token's `b`. With `a` at zero they give the simulation's gates.

    The convolution only scales a few channels of k and v. The gates' values are exact in `dtype`.
    """
    generator = torch.Generator().manual_seed(0)
    taps = torch.zeros(MIXER.conv_dim, MIXER.conv_width)
    taps[:, -1] = 1
    for section in MIXER.split(taps[:, -1])[1:]:
        for head in section:
            head[torch.randperm(len(head), generator=generator)[:LARGE_CHANNELS]] = LARGE
    decay, beta = torch.tensor(rounding.GATES, dtype=torch.float64, device=device).T
    A_log = (-decay.log() / math.log(2)).log().to(dtype).float()
    weights = MixerWeights(taps.to(device, dtype), A_log, torch.zeros_like(A_log))
    options = {"generator": torch.Generator(device).manual_seed(0), "device": device}
    x = torch.randn(tokens + SPARE_TOKENS, MIXER.conv_dim, dtype=dtype, **options)
    return weights, x, beta.logit().to(dtype)


@functools.cache
def exact(tokens: int, dtype: torch.dtype, device: str) -> list[Tensor]:
    """Each head's last outputs in float64, on the CPU."""
    weights, x, b = draw(tokens, dtype, device)
    mixed = F.silu(x[:tokens].double() * weights.conv_weight[:, -1]).to(dtype).cpu()
    decays = (-weights.A_log.double().exp() * math.log(2)).exp().tolist()
    outputs = []
    for head, (decay, beta) in enumerate(zip(decays, b.double().sigmoid().tolist(), strict=True)):
        q, k, v = (part[:, head].double() for part in MIXER.split(mixed))
        inputs = [F.normalize(q, dim=1) * rounding.SIZE**-0.5, F.normalize(k, dim=1), v]
        outputs.append(rounding.run(rounding.EXACT, inputs, decay, beta)[0])
    return outputs


class Stream(Workload):
    """One request that starts empty. Each step drafts its true next tokens, and keeps some."""

    def __init__(self, case: Case, tokens: int) -> None:
        super().__init__(case)
        self.weights, self.stream, b = draw(tokens, case.dtype, case.device)
        self.b[:] = b
        for tensor in (self.a, self.conv, self.ssm):
            tensor.zero_()
        self.outputs = self.zeros(len(self.stream), MIXER.value_heads, MIXER.value_dim)
        self.positions = torch.arange(case.width, device=case.device)

    def before_step(self) -> None:
        torch.index_select(self.stream, 0, self.positions, out=self.x[0])

    def after_step(self, index: int, output: Tensor) -> None:
        self.outputs.index_copy_(0, self.positions, output.reshape(-1, *self.outputs.shape[1:]))
        self.positions += self.accepted[index]


def measure_drift(
    width: int,
    state_dtype: torch.dtype,
    kind: type[Contestant] = Ours,
    *,
    tokens: int = 32768,
    dtype: torch.dtype = torch.bfloat16,
    device: str = "cuda",
    repeats: int = 1,
) -> dict[str, Any]:
    """For each speed, the last outputs' error, and its part beyond the output's own rounding."""
    sizes = {"layers": 1, "steps": STEPS, "dtype": dtype, "device": device, "cold": False}
    work = Stream(Case(MIXER, 1, width, state_dtype, **sizes), tokens)
    contestant, answers = kind(work), exact(tokens, dtype, device)
    work.positions.copy_(torch.arange(width))  # A contestant may have taken a step to compile.
    contestant.first_pass()
    if not repeats:
        return {}
    run = contestant.timed_pass()
    for _ in range((tokens - 1) // int(sum(work.accepted))):
        run()
    contestant.check()
    outputs, errors, beyond = work.outputs[:tokens][-rounding.COMPARED :].cpu(), {}, {}
    for speed, output, answer in zip(SPEEDS, outputs.unbind(1), answers, strict=True):
        errors[speed] = relative_error(output, answer)
        least = relative_error(answer.to(dtype), answer)
        beyond[speed] = math.sqrt(max(errors[speed] ** 2 - least**2, 0))
    return {"errors": errors, "beyond_rounding": beyond}
