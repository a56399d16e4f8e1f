"""The recurrence over whole prompts, from states in a pool and back into it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.peers import fla
from benchmarks.timing import Call, nothing, queued_time, wall_time
from benchmarks.workload import Inputs
from hybridstate import CacheConfig, Extend, RecurrentCacheManager, RequestState
from hybridstate.mixers import Mixer
from hybridstate.testing import Oracle, relative_error

Tensor = torch.Tensor
#: The last prompt's first tokens are checked, which cross every contestant's first chunk.
CHECKED_TOKENS = 80


@dataclass(frozen=True)
class Prompts:
    mixer: Mixer
    lengths: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"


class PromptInputs(Inputs):
    """`x` stands for the convolution's output, and `q, k, v` are contiguous copies of its parts."""

    def __init__(self, case: Prompts) -> None:
        super().__init__(case.mixer, sum(case.lengths), case.dtype, case.device)
        self.lengths = case.lengths
        self.conv, self.ssm = self.states(len(case.lengths), torch.float32)
        self.qkv = [part.contiguous() for part in case.mixer.split(self.x)]


#: What comes before each timed call, and the call.
Calls = tuple[Call, Callable[[], Tensor]]


def ours(inputs: PromptInputs, **options: Any) -> Calls:
    sizes = {"max_requests": len(inputs.lengths), "max_step_tokens": len(inputs.x)}
    config = CacheConfig(inputs.mixer, [0], dtype=inputs.dtype, **sizes, **options)
    cache, steps = RecurrentCacheManager(config, inputs.device), []
    rows = [Extend(request, length) for request, length in enumerate(inputs.lengths)]
    for request in range(len(rows)):
        cache.allocate(request)
        cache.write(
            request, RequestState(inputs.conv[request, None], inputs.ssm[request, None], 64)
        )

    def prepare() -> None:
        steps.append(cache.begin_step(rows))
        cache.convolve(steps[0], 0, inputs.weights, inputs.x)

    def run() -> Tensor:
        return cache.recur(steps.pop(), 0, inputs.weights, *inputs.qkv, inputs.a, inputs.b)

    return prepare, run


def chunked(inputs: PromptInputs) -> Calls:
    """flash-linear-attention's kernel with its norms and gates, and the copies of its states."""
    kernel = fla.kernels("ops.gated_delta_rule").chunk_gated_delta_rule
    pool, slots = inputs.ssm.clone(), torch.arange(len(inputs.ssm), device=inputs.device)
    host_starts = torch.tensor([0, *inputs.lengths]).cumsum(0)
    starts = host_starts.to(inputs.device)

    def run() -> Tensor:
        out, final = kernel(
            *(part[None] for part in (*inputs.qkv, inputs.a, inputs.b)),
            A_log=inputs.weights.A_log,
            dt_bias=inputs.weights.dt_bias,
            initial_state=pool.index_select(0, slots),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            state_v_first=True,  # as in its own layers
            cu_seqlens=starts,
            cu_seqlens_cpu=host_starts,
        )
        pool.index_copy_(0, slots, final)
        return out[0]

    return nothing, run


def measure_prompts(
    case: Prompts, kind: Callable[..., Calls] = ours, *, repeats: int = 5, **options: Any
) -> dict[str, float]:
    """Microseconds of GPU work for one layer, the same on the wall clock, and the error."""
    inputs = PromptInputs(case)
    prepare, run = kind(inputs, **options)
    prepare()
    output = run()
    if not repeats:
        return {}
    checked = slice(len(output) - case.lengths[-1], len(output) - case.lengths[-1] + CHECKED_TOKENS)
    oracle = Oracle(case.mixer, inputs.weights)
    oracle.ssm = inputs.ssm[-1].double()
    answer = oracle.extend(*inputs.tokens(checked), mixed=inputs.x[checked])
    return {
        "us": queued_time(run, case.device, repeats, prepare),
        "wall_us": wall_time(run, case.device, repeats, prepare),
        "error": relative_error(output[checked], answer),
    }
