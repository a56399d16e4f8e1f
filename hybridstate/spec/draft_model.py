"""Drafts with a smaller model."""

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from hybridstate.errors import ConfigError
from hybridstate.managers import Step
from hybridstate.pools.staging import upload
from hybridstate.spec.ahead import Accepted
from hybridstate.spec.drafter import Committed
from hybridstate.spec.model import Model
from hybridstate.spec.neural import DraftNodes, NeuralDrafter
from hybridstate.spec.request import Request

#: Models that share a tokenizer may pad their vocabularies differently, by about this much.
VOCABULARY_PADDING = 1024


class DraftModelDrafter(NeuralDrafter):
    """Drafts with a smaller model of the same vocabulary, which may itself be hybrid.

    It looks `depth` tokens ahead. With `top_k` above 1 it drafts the best tree of `width` nodes.
    """

    def __init__(
        self, model: Model, *, depth: int = 3, top_k: int = 1, width: int | None = None
    ) -> None:
        if not hasattr(model, "cache_config"):
            raise ConfigError("model has no cache_config; wrap a transformers model in CachedModel")
        super().__init__(model, 1, depth, top_k, width)
        self.model = model

    def attach(self, worker: Any) -> None:
        if abs(self.model.vocab_size - worker.model.vocab_size) > VOCABULARY_PADDING:
            warnings.warn(
                f"the draft model has {self.model.vocab_size:,} tokens and the target "
                f"{worker.model.vocab_size:,}; with different tokenizers, drafts are wasted",
                stacklevel=3,
            )
        super().attach(worker)

    def _expander(self, requests: Sequence[Request]) -> "partial[Tensor]":
        return partial(self._expand, requests)

    def _expand(
        self, requests: Sequence[Request], level: int, tokens: Tensor, parents: Tensor
    ) -> Tensor:
        return self._try_level(requests, level, self._nodes(tokens, parents, None))[0]

    def _absorb(self, committed: Committed, width: int | None) -> None:
        rows = self._rows(0, committed.requests, [*map(len, committed.tokens)], width)
        self._extend(0, rows, width, upload([*chain(*committed.tokens)], self.cache.device), None)

    def _absorb_accepted(self, requests: Sequence[Request], accepted: Accepted) -> None:
        self._extend_by_counts(0, requests, accepted, None)

    def _run(self, stage: int, step: Step, runs: DraftNodes) -> None:
        self._logits(step, runs.tokens, runs.tokens[:0])

    def _explore(self, level: int, step: Step, nodes: DraftNodes) -> tuple[Tensor]:
        places = torch.arange(nodes.tokens.numel(), device=nodes.tokens.device)
        keep = places.view_as(nodes.tokens)[:, -self.top_k :]
        return (
            self._logits(step, nodes.tokens.flatten(), keep.flatten()).unflatten(0, keep.shape),
        )

    def _logits(self, step: Step, tokens: Tensor, keep: Tensor) -> Tensor:
        return self.model(self.cache, step, tokens.clamp(max=self.model.vocab_size - 1), keep)[0]
