"""The part of the worker that chooses tokens, and decides when a request has enough of them.

It works in three stages, so that the middle one can be part of a CUDA graph. `Sampler.prepare`
makes a step's inputs from its requests' states. `choose` and `judge` read only those inputs. Then
each request's `SamplingState` takes its new tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hybridstate.errors import whole_number
from hybridstate.spec.accept import accepted_path, sample_targets, sums_to_one
from hybridstate.spec.batch import DecodeBatch, Grid
from hybridstate.spec.request import FinishReason, Request
from hybridstate.spec.sampling import (
    LOWEST_TEMPERATURE,
    Sampling,
    check_sampling,
    draw,
    likeliest,
    uniform_noise,
)
from hybridstate.spec.tensors import token_ids
from hybridstate.spec.tree import UncheckedTree

#: One for each row of a step, or a single one that holds for every row.
Samplings = tuple[Sampling, ...]


@dataclass(eq=False)
class SamplingState:
    """How one request's tokens are chosen, from `submit` to its end, through any preemption."""

    request: Request
    sampling: Sampling
    #: Where its random numbers come from. Requests may share one, and None is torch's own.
    generator: torch.Generator | None
    stop_tokens: frozenset[int]

    def wanted(self, tokens: list[int]) -> list[int]:
        """`tokens`, up to the request's limit or its first stop token."""
        if not self.stop_tokens.isdisjoint(tokens):
            tokens = tokens[: 1 + min(map(tokens.index, self.stop_tokens.intersection(tokens)))]
        return tokens[: self.request.remaining]

    def take(self, tokens: list[int]) -> FinishReason | None:
        """Add new tokens to the output, and say why the request ends there, if it does."""
        self.request.output += tokens
        if tokens[-1] in self.stop_tokens:
            return "stop"
        return None if self.request.remaining else "length"


class Sampler:
    """Holds each request's `SamplingState`, which starts from the worker's own settings."""

    def __init__(
        self,
        sampling: Sampling | None,
        stop_tokens: Sequence[int],
        seed: int | None,
        device: torch.device,
    ) -> None:
        check_sampling(sampling)
        self.states: dict[Request, SamplingState] = {}
        self.sampling = sampling or Sampling(0)
        self._stop_tokens = frozenset(token_ids("stop_tokens", stop_tokens))
        self._device, self._generator = device, None
        if seed is not None:
            seed = whole_number("seed", seed, 0, 2**63 - 1)
            self._generator = torch.Generator(device).manual_seed(seed)

    def add(self, request: Request) -> None:
        state = SamplingState(request, self.sampling, self._generator, self._stop_tokens)
        self.states[request] = state

    def prepare(
        self, requests: Sequence[Request], width: int
    ) -> tuple[Samplings, torch.Tensor | None]:
        """A step's samplings, and random numbers for each request unless all are greedy."""
        states, rows = [self.states[request] for request in requests], 1
        sampling, generator = states[0].sampling, states[0].generator
        if all(own.sampling is sampling and own.generator is generator for own in states):
            states, rows = states[:1], len(states)
        samplings = tuple(state.sampling for state in states)
        if all(map(is_greedy, samplings)):
            return samplings[:1], None
        noise = [uniform_noise(rows, width, state.generator, self._device) for state in states]
        return samplings, torch.cat(noise) if len(noise) > 1 else noise[0]


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < LOWEST_TEMPERATURE


def choose(
    samplings: Samplings, logits: torch.Tensor, uniform: torch.Tensor | None
) -> torch.Tensor:
    """One token for each row of `logits`."""
    return likeliest(logits) if uniform is None else draw(_weights(samplings, logits), uniform)


def judge(
    samplings: Samplings, batch: DecodeBatch, grid: Grid, logits: torch.Tensor
) -> torch.Tensor:
    """Accept drafts. Each row of the result is a count, the token after each node, and a path.

    A chain has no path. The count is 0 if the row's draft is unsound.
    """
    tree = None if batch.parents is None else UncheckedTree(batch.parents)
    allowed = grid.present
    if batch.noise is None:
        targets = likeliest(logits)
    else:
        if batch.probs is not None:
            allowed = allowed & sums_to_one(batch.probs, allowed)
        targets, allowed = sample_targets(
            grid.tokens, _weights(samplings, logits), tree, batch.probs, batch.noise, allowed
        )
    counts, _, path = accepted_path(grid.tokens, targets, tree, allowed)
    if tree is None or batch.parents is None:
        return torch.cat([counts[:, None], targets], 1)
    is_tree = (tree.mask[..., 0] | ~grid.present).all(1) & (batch.parents[:, 0] == -1)
    return torch.cat([counts.where(is_tree, 0)[:, None], targets, path], 1)


def _weights(samplings: Samplings, logits: torch.Tensor) -> torch.Tensor:
    if len(samplings) == 1:
        return samplings[0].probabilities(logits)
    return torch.stack([*map(Sampling.probabilities, samplings, logits)])
