"""The recurrence over whole prompts, from states in a pool and back into it."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.timing import queued_time, wall_time
from benchmarks.workload import Inputs
from hybridstate import CacheConfig, Extend, RecurrentCacheManager, RequestState
from hybridstate.mixers import Mixer
from hybridstate.testing import Oracle, relative_error

Tensor = torch.Tensor
#: Every prompt continues a prefix of this many tokens, so that its state has to be read.
PREFIX_LENGTH = 256


@dataclass(frozen=True)
class Prompts:
    mixer: Mixer
    lengths: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    @property
    def last_prompt(self) -> slice:
        return slice(sum(self.lengths[:-1]), None)


class PromptInputs(Inputs):
    """`x` stands for the convolution's output, and `q, k, v` are contiguous copies of its parts."""

    def __init__(self, case: Prompts) -> None:
        super().__init__(case.mixer, sum(case.lengths), case.dtype, case.device)
        self.lengths = case.lengths
        self.conv, self.ssm = self.states(len(case.lengths), torch.float32)
        self.qkv = [part.contiguous() for part in case.mixer.split(self.x)]


class Contestant:
    def __init__(self, inputs: PromptInputs) -> None:
        self.inputs = inputs

    def prepare(self) -> None:
        """Comes before each `run`, and is not timed."""

    def run(self) -> Tensor:
        """The output, `[tokens, HV, V]`."""
        raise NotImplementedError

    def last_state(self) -> Tensor:
        """What `run` left in the pool for the last prompt, `[HV, V, K]`."""
        raise NotImplementedError


class Ours(Contestant):
    def __init__(self, inputs: PromptInputs, **options: Any) -> None:
        super().__init__(inputs)
        sizes = {"max_requests": len(inputs.lengths), "max_step_tokens": len(inputs.x)}
        if interval := options.get("checkpoint_interval"):
            sizes["num_checkpoints"] = len(inputs.x) // interval + len(inputs.lengths)
        config = CacheConfig(inputs.mixer, [0], dtype=inputs.dtype, **sizes, **options)
        self.cache = RecurrentCacheManager(config, inputs.device)
        self.rows = [Extend(request, length) for request, length in enumerate(inputs.lengths)]

    def prepare(self) -> None:
        """The requests start afresh, so that every pass has its checkpoints at the same tokens."""
        cache, inputs = self.cache, self.inputs
        for request in cache.requests:
            cache.free(request)
        for request, (conv, ssm) in enumerate(zip(inputs.conv, inputs.ssm, strict=True)):
            cache.allocate(request)
            cache.write(request, RequestState(conv[None], ssm[None], PREFIX_LENGTH))
        self.step = cache.begin_step(self.rows)
        cache.convolve(self.step, 0, inputs.weights, inputs.x)

    def run(self) -> Tensor:
        inputs = self.inputs
        return self.cache.recur(self.step, 0, inputs.weights, *inputs.qkv, inputs.a, inputs.b)

    def last_state(self) -> Tensor:
        self._require_checkpoints()
        return self.cache.read(self.rows[-1].request).ssm[0]

    def _require_checkpoints(self) -> None:
        """The cache skips a checkpoint that finds no slot, which would flatter its time."""
        if interval := self.cache.config.checkpoint_interval:
            for request, length in enumerate(self.inputs.lengths):
                due = (PREFIX_LENGTH + length) // interval - PREFIX_LENGTH // interval
                if (kept := len(self.cache.checkpoints(request))) != due:
                    raise RuntimeError(f"request {request} has {kept} checkpoints of {due}")


class Peer(Contestant):
    """With an engine's pool, whose slot 0 is never used, and the starts of the prompts.

    An engine plans a batch once for all its layers, so no peer's planning is timed.
    """

    def __init__(self, inputs: PromptInputs) -> None:
        super().__init__(inputs)
        self.pool = torch.cat([torch.zeros_like(inputs.ssm[:1]), inputs.ssm])
        self.slots = torch.arange(1, len(self.pool), device=inputs.device)
        self.host_starts = torch.tensor([0, *inputs.lengths]).cumsum(0)
        self.starts = self.host_starts.to(inputs.device)

    def last_state(self) -> Tensor:
        return self.pool[-1]


@functools.lru_cache(maxsize=1)
def _answer(case: Prompts) -> tuple[Tensor, Tensor]:
    """The last prompt's output and state. They take seconds, so a cell's contestants share them.

    The whole prompt is checked, since a kernel that splits it may go wrong only after a cut.
    """
    inputs = PromptInputs(case)
    oracle = Oracle(case.mixer, inputs.weights)
    oracle.ssm = inputs.ssm[-1].double()
    output = oracle.extend(*inputs.tokens(case.last_prompt), mixed=inputs.x[case.last_prompt])
    return output, oracle.ssm


def measure_prompts(
    case: Prompts, kind: type[Contestant] = Ours, *, repeats: int = 5, **options: Any
) -> dict[str, float]:
    """Microseconds of GPU work for one layer, the same on the wall clock, and the errors."""
    contestant = kind(PromptInputs(case), **options)
    contestant.prepare()
    output, state = contestant.run()[case.last_prompt], contestant.last_state()
    if not repeats:
        return {}
    right_output, right_state = _answer(case)
    return {  # The errors come first, since a peer's timed passes overwrite its state.
        "error": relative_error(output, right_output),
        "state_error": relative_error(state, right_state),
        "us": queued_time(contestant.run, case.device, repeats, contestant.prepare),
        "wall_us": wall_time(contestant.run, case.device, repeats, contestant.prepare),
    }
