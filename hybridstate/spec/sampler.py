"""The part of the worker that knows how each request's tokens are chosen, and when it has enough.

`Sampler.prepare` makes a step's inputs from its requests. The `Judge` that it returns reads only
those inputs, so that it can be part of a CUDA graph.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from hybridstate.errors import whole_number
from hybridstate.managers import RecurrentCacheManager
from hybridstate.spec.batch import ChoiceBatch, staged
from hybridstate.spec.choice.history import History
from hybridstate.spec.choice.judge import Judge
from hybridstate.spec.choice.logprobs import MAX_LOGPROBS
from hybridstate.spec.choice.noise import MAX_SEED, check_seed, key_of, nth_seed
from hybridstate.spec.choice.settings import Settings
from hybridstate.spec.request import Request
from hybridstate.spec.sampling import Sampling, check_sampling, has_penalties, is_greedy
from hybridstate.spec.stops import Stops

Batch = TypeVar("Batch", bound=ChoiceBatch)


class Rules:
    """How a request's tokens are chosen and where they end. The samples of a prompt share them."""

    def __init__(self, sampling: Sampling, stops: Stops, logprobs: int | None) -> None:
        self.sampling, self.stops, self.rivals = sampling, stops, logprobs
        self.penalises = has_penalties(sampling)
        self.is_plain = is_greedy(sampling) and not self.penalises
        self.settings = np.array(Settings.of(sampling), np.float32)


class Sampler:
    """Holds each request's `Rules`, which start from the worker's own settings."""

    def __init__(
        self, sampling: Sampling | None, stop_tokens: Sequence[int], seed: int | None
    ) -> None:
        check_sampling(sampling)
        self._sampling, self._stops = sampling or Sampling(0), Stops(stop_tokens)
        self._seed = check_seed(seed)
        self.rules: dict[Request, Rules] = {}
        self._keys: dict[Request, int] = {}
        #: It is allocated for the first request with penalties.
        self.history: History | None = None

    def make_rules(
        self,
        sampling: Sampling | None = None,
        logprobs: int | None = None,
        stop_tokens: Sequence[int] | None = None,
        stop_strings: str | Sequence[str] | None = None,
        tokenizer: Any = None,
    ) -> Rules:
        check_sampling(sampling)
        if logprobs is not None:
            logprobs = whole_number("logprobs", logprobs, 0, MAX_LOGPROBS)
        tokens = self._stops.tokens if stop_tokens is None else stop_tokens
        return Rules(sampling or self._sampling, Stops(tokens, stop_strings, tokenizer), logprobs)

    def seeds(self, rules: Rules, seed: int | None, number: int, count: int) -> list[int | None]:
        """The seeds of `count` samples, of which the first is the worker's request `number`."""
        seed = check_seed(seed)
        if is_greedy(rules.sampling):
            return [None] * count
        if seed is None and self._seed is not None:
            seed = nth_seed(self._seed, "request", number)
        elif seed is None:
            seed = int(torch.randint(MAX_SEED, (), device="cpu"))
        return [nth_seed(seed, "sample", sample) for sample in range(count)]

    def add(self, request: Request, rules: Rules) -> None:
        self.rules[request] = rules
        self._keys[request] = 0 if request.seed is None else key_of(request.seed)

    def remove(self, request: Request) -> None:
        self.rules.pop(request, None)
        self._keys.pop(request, None)
        if self.history is not None:
            self.history.remove(request)

    def prepare(
        self,
        requests: Sequence[Request],
        batch: Batch,
        cache: RecurrentCacheManager,
        vocab_size: int,
        unread: torch.Tensor | None = None,
    ) -> tuple[Judge, Batch]:
        """The judge of these rows, and `batch` with what that needs to know of each.

        `unread` has a token for each row that follows its output, but is still on the device.
        """
        rules = [self.rules[request] for request in requests]
        asked = [own.rivals for own in rules if own.rivals is not None]
        judge = Judge(cache.backend, None, MAX_LOGPROBS * any(asked) if asked else None)
        if all(own.is_plain for own in rules):
            return judge, batch
        lines: dict[Request, int] = {}
        if penalised := [r for r, own in zip(requests, rules, strict=True) if own.penalises]:
            if self.history is None or self.history.marks.shape[1] != vocab_size:
                # The extra line is for the example that `warmup` captures with.
                self.history = History(cache.config.max_requests + 1, vocab_size, cache.device)
            self.history.update(penalised)
            if unread is not None:
                self.history.add_unread(requests, unread)
            judge, lines = judge._replace(history=self.history), self.history.lines
        ends = (len(r.prompt) + len(r.output) + (unread is not None) for r in requests)
        # A row without penalties may read any line, since its settings ignore what is there.
        draws = [
            (self._keys[r], end, lines.get(r, 0)) for r, end in zip(requests, ends, strict=True)
        ]
        return judge, replace(
            batch,
            settings=staged(np.array([own.settings for own in rules]), cache.device),
            draws=staged(np.array(draws, np.int64), cache.device),
        )
