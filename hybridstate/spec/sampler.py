"""The part of the worker that chooses tokens, and decides when a request has enough of them."""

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


@dataclass(eq=False)
class SamplingState:
    """What the sampler keeps for one request, from `submit` to its end, through any preemption."""

    request: Request
    stop_tokens: frozenset[int]

    def take(self, tokens: list[int]) -> FinishReason | None:
        """Add new tokens to the output, and say why the request ends there, if it does."""
        self.request.output += tokens
        if tokens[-1] in self.stop_tokens:
            return "stop"
        return None if self.request.remaining else "length"


class Sampler:
    """Works in three stages, so that the middle one can be part of a CUDA graph.

    `noise` makes a step's inputs from its requests. `choose` and `judge` read only tensors and the
    worker's own settings. Then each request's `SamplingState` takes its new tokens.
    """

    def __init__(
        self,
        sampling: Sampling | None,
        stop_tokens: Sequence[int],
        seed: int | None,
        device: torch.device,
    ) -> None:
        check_sampling(sampling)
        self.states: dict[Request, SamplingState] = {}
        self._sampling = sampling or Sampling(0)
        self.greedy = self._sampling.temperature < LOWEST_TEMPERATURE
        self._stop_tokens = frozenset(token_ids("stop_tokens", stop_tokens))
        self._device, self._generator = device, None
        if seed is not None:
            seed = whole_number("seed", seed, 0, 2**63 - 1)
            self._generator = torch.Generator(device).manual_seed(seed)

    def add(self, request: Request) -> None:
        self.states[request] = SamplingState(request, self._stop_tokens)

    def noise(self, requests: Sequence[Request], width: int) -> torch.Tensor | None:
        """A step's random numbers, with a row for each request. Greedy decoding needs none."""
        if self.greedy:
            return None
        return uniform_noise(len(requests), width, self._generator, self._device)

    def choose(self, logits: torch.Tensor, uniform: torch.Tensor | None) -> torch.Tensor:
        """One token for each row of `logits`."""
        if uniform is None:
            return likeliest(logits)
        return draw(self._sampling.probabilities(logits), uniform)

    def judge(self, batch: DecodeBatch, grid: Grid, logits: torch.Tensor) -> torch.Tensor:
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
            weights = self._sampling.probabilities(logits)
            targets, allowed = sample_targets(
                grid.tokens, weights, tree, batch.probs, batch.noise, allowed
            )
        counts, _, path = accepted_path(
            grid.tokens, targets, tree, allowed, sorted(self._stop_tokens), grid.remaining
        )
        if tree is None or batch.parents is None:
            return torch.cat([counts[:, None], targets], 1)
        is_tree = (tree.mask[..., 0] | ~grid.present).all(1) & (batch.parents[:, 0] == -1)
        return torch.cat([counts.where(is_tree, 0)[:, None], targets, path], 1)
