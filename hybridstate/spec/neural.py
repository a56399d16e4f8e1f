"""Drafters that run a network on a cache of their own: MTP heads, or a smaller model.

That cache only ever keeps what the target has committed. Each level of a draft runs the nodes so
far as a `Verify` row and keeps none of them, so there is nothing to undo later.
"""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain

import torch

from hybridstate.config import MAX_LENGTH, MAX_WIDTH, CacheConfig
from hybridstate.errors import ConfigError, whole_number
from hybridstate.managers import Extend, HybridCacheManager, Offloaded, Step, Verify
from hybridstate.pools.staging import upload
from hybridstate.spec.drafter import Committed, Draft, Drafter
from hybridstate.spec.model import Model, MTPLayers
from hybridstate.spec.request import Request
from hybridstate.spec.runner import StepFunction, StepRunner
from hybridstate.spec.tree import grow_tree, offered
from hybridstate.spec.worker import SpecWorker

#: Models that share a tokenizer may pad their vocabularies differently, by about this much.
VOCABULARY_PADDING = 1024


class _NeuralDrafter(Drafter):
    """Each request has one sequence in the cache for each of the network's `stages`."""

    cache: HybridCacheManager

    def __init__(
        self, layers: CacheConfig, stages: int, depth: int, top_k: int, width: int | None
    ) -> None:
        self.depth = whole_number("depth", depth, 1, MAX_WIDTH - 1)
        self.top_k = whole_number("top_k", top_k, 1, MAX_WIDTH - 1)
        self._explored = 1 + self.top_k * (self.depth - 1)
        if self._explored > MAX_WIDTH:
            raise ConfigError(
                f"depth {depth} with top_k {top_k} explores {self._explored} nodes at once, and "
                f"the most is {MAX_WIDTH}; lower either"
            )
        most = min(offered(self.depth, self.top_k), MAX_WIDTH)
        width = min(1 + self.depth * self.top_k, most) if width is None else width
        self.width = whole_number("width", width, 2, most)
        self._layers, self._stages = layers, stages
        self._slots: dict[Request, int] = {}
        self._away: dict[Request, list[Offloaded]] = {}

    def attach(self, worker: SpecWorker) -> None:
        if self._slots:
            raise ConfigError("this drafter is busy with another worker; give each its own")
        target = worker.cache.config
        if not target.num_pages:
            raise ConfigError("a drafter's cache is sized by the target's pages, and it has none")
        width = max(target.max_width, self._explored)
        # Beyond the target's, a request has its widest row, and the last page of a stored prefix.
        spare = -(-width // target.page_size) + bool(target.num_checkpoints)
        pages, interval = target.num_pages + target.max_requests * spare, target.checkpoint_interval
        config = replace(
            self._layers,
            max_requests=target.max_requests * self._stages,
            max_width=width,
            max_step_tokens=max(target.max_step_tokens, target.max_requests * width),
            rollback=target.rollback,
            page_size=target.page_size,
            max_length=min(target.max_length + width, MAX_LENGTH),
            num_pages=pages * self._stages,
            num_checkpoints=target.num_checkpoints * self._stages,
            checkpoint_interval=interval and max(interval, width),
        )
        self.cache = HybridCacheManager(config, worker.cache.device)
        self._runner = StepRunner(self.cache, graphs=worker.graphs)
        self._spare_slots = list(range(target.max_requests))

    def after_prompt(self, committed: Committed) -> None:
        for request, tokens in zip(committed.requests, committed.tokens, strict=True):
            if request not in self._slots:
                self._start(request, request.num_cached - len(tokens))
        self._absorb(committed, None)
        for request in committed.requests:
            if request.output:
                self._remember(request)

    def after_accept(self, committed: Committed) -> None:
        self._absorb(committed, self.width)

    def preempt(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request in self._slots:
                self._away[request] = self.cache.offload(self._ids(request))

    def resume(self, requests: Sequence[Request]) -> None:
        self.cache.restore([entry for request in requests for entry in self._away.pop(request, ())])

    def release(self, request: Request) -> None:
        if request not in self._slots:
            return
        self._spare_slots.append(self._slots.pop(request))
        self._away.pop(request, None)
        try:
            if request.finish_reason in ("stop", "length"):
                self._remember(request)
        finally:
            for name in filter(self.cache.__contains__, self._ids(request)):
                self.cache.free(name)

    def _ids(self, request: Request) -> list[tuple[Request, int]]:
        return [(request, stage) for stage in range(self._stages)]

    def _start(self, request: Request, reused: int) -> None:
        """Take on a request whose first `reused` tokens the target did not run."""
        self._slots[request] = self._spare_slots.pop()
        most = self.cache.config.max_step_tokens
        for stage in range(self._stages):
            tokens, namespace = request.tokens(self._lag(stage), reused), (request.namespace, stage)
            found = self.cache.allocate_from_prefix((request, stage), tokens, namespace=namespace)
            for first in range(found, len(tokens), most):
                self._catch_up(request, stage, tokens[first : first + most])

    def _remember(self, request: Request) -> None:
        for stage in range(self._stages) if self.cache.config.num_checkpoints else ():
            tokens = request.tokens(self._lag(stage), request.num_cached)
            self.cache.store_prefix((request, stage), tokens, namespace=(request.namespace, stage))

    def _lag(self, stage: int) -> int:
        """How many of a request's first tokens this stage leaves out."""
        return 0

    def _catch_up(self, request: Request, stage: int, tokens: list[int]) -> None:
        """Take in tokens that the target had stored and this drafter had not."""
        raise NotImplementedError

    def _absorb(self, committed: Committed, width: int | None) -> None:
        raise NotImplementedError

    def _grow(self, requests: Sequence[Request], expand: "partial[torch.Tensor]") -> Draft:
        roots = upload([request.output[-1] for request in requests], self.cache.device)
        tokens, parents = grow_tree(
            roots, expand, depth=self.depth, top_k=self.top_k, width=self.width
        )
        return Draft(tokens, parents if self.top_k > 1 else None)

    def _try(
        self,
        function: StepFunction,
        ids: Sequence[Hashable],
        parents: torch.Tensor,
        **per_token: torch.Tensor,
    ) -> list[torch.Tensor]:
        """`function`'s results for a row of nodes per id, which the cache then forgets."""
        size = parents.shape[1]
        rows = [Verify(name, size) for name in ids]
        per_row = {"parents": parents} if self.top_k > 1 and size > 1 else {}
        with self._runner.run(function, rows, size, per_row, per_token) as (step, results):
            self.cache.abort(step)
        return [result[: len(rows)] for result in results]


class DraftModelDrafter(_NeuralDrafter):
    """Drafts with a smaller model of the same vocabulary, which may itself be hybrid.

    It looks `depth` tokens ahead. With `top_k` above 1 it drafts the best tree of `width` nodes.
    """

    def __init__(
        self, model: Model, *, depth: int = 3, top_k: int = 1, width: int | None = None
    ) -> None:
        if not hasattr(model, "cache_config"):
            raise ConfigError("model has no cache_config; wrap a transformers model in CachedModel")
        super().__init__(model.cache_config, 1, depth, top_k, width)
        self.model = model

    def attach(self, worker: SpecWorker) -> None:
        if abs(self.model.vocab_size - worker.model.vocab_size) > VOCABULARY_PADDING:
            warnings.warn(
                f"the draft model has {self.model.vocab_size:,} tokens and the target "
                f"{worker.model.vocab_size:,}; with different tokenizers, drafts are wasted",
                stacklevel=3,
            )
        super().attach(worker)

    def draft(self, requests: Sequence[Request]) -> Draft:
        return self._grow(requests, partial(self._expand, [(request, 0) for request in requests]))

    def _expand(
        self, ids: Sequence[Hashable], level: int, tokens: torch.Tensor, parents: torch.Tensor
    ) -> torch.Tensor:
        function = partial(self._forward, tokens.shape[1], self.top_k if level else 1)
        return self._try(function, ids, parents, tokens=tokens.flatten())[0]

    def _absorb(self, committed: Committed, width: int | None) -> None:
        runs = zip(committed.requests, committed.tokens, strict=True)
        rows = [Extend((request, 0), len(tokens)) for request, tokens in runs]
        inputs = {"tokens": upload(list(chain(*committed.tokens)), self.cache.device)}
        with self._runner.run(partial(self._forward, 1, 0), rows, width, {}, inputs):
            pass

    def _catch_up(self, request: Request, stage: int, tokens: list[int]) -> None:
        self._absorb(Committed([request], [tokens], None), None)

    def _forward(
        self, size: int, newest: int, step: Step, tokens: torch.Tensor, parents: object = None
    ) -> tuple[torch.Tensor]:
        """The logits after the last `newest` of every `size` tokens."""
        keep = torch.arange(len(tokens), device=tokens.device).view(-1, size)[:, size - newest :]
        tokens = tokens.clamp(max=self.model.vocab_size - 1)
        logits, _ = self.model(self.cache, step, tokens, keep.flatten())
        return (logits.unflatten(0, keep.shape),)


class MTPDrafter(_NeuralDrafter):
    """Drafts with a model's own multi-token prediction layers: level i on layer i, going round.

    It looks `depth` tokens ahead. With `top_k` above 1 it drafts the best tree of `width` nodes.
    """

    needs_hidden = True

    def __init__(
        self, layers: MTPLayers, *, depth: int = 3, top_k: int = 1, width: int | None = None
    ) -> None:
        if not hasattr(layers, "cache_config"):
            raise ConfigError("layers has no cache_config; for transformers, pass load_mtp(model)")
        super().__init__(layers.cache_config, layers.num_layers, depth, top_k, width)
        self._stages = min(self._stages, self.depth)
        self.layers = layers

    def attach(self, worker: SpecWorker) -> None:
        super().attach(worker)
        # Per layer and request, the hidden state that goes in with the next token: that of the
        # last token, from the target for layer 0 and from the layer before for the rest.
        shape = (self._stages, len(self._spare_slots), self.layers.hidden_size)
        self._carried = torch.zeros(shape, dtype=self.cache.config.dtype, device=self.cache.device)

    def draft(self, requests: Sequence[Request]) -> Draft:
        slots = upload([self._slots[request] for request in requests], self.cache.device)
        return self._grow(requests, partial(self._expand, requests, self._carried[:, slots], []))

    def _expand(
        self,
        requests: Sequence[Request],
        carried: torch.Tensor,
        outputs: list[torch.Tensor],
        level: int,
        tokens: torch.Tensor,
        parents: torch.Tensor,
    ) -> torch.Tensor:
        layer = level % self._stages
        hidden = carried[layer, :, None]
        if level:
            above = parents[:, 1:, None].expand(-1, -1, hidden.shape[-1])
            hidden = torch.cat([hidden, outputs.pop().gather(1, above)], 1)
        output, logits = self._try(
            partial(self._predict, layer, tokens.shape[1], self.top_k if level else 1),
            [(request, layer) for request in requests],
            parents,
            tokens=tokens.flatten(),
            hidden=hidden.flatten(0, 1),
        )
        outputs.append(output)
        return logits

    def _absorb(self, committed: Committed, width: int | None) -> None:
        requests, hidden, device = committed.requests, committed.hidden, self.cache.device
        if hidden is None or hidden.shape[-1] != self.layers.hidden_size:
            raise ConfigError("these MTP layers do not fit the target; load them from that model")
        sizes = [len(tokens) for tokens in committed.tokens]
        bounds = list(accumulate(sizes, initial=0))
        numbers = [[self._slots[r] for r in requests], bounds[:-1], [end - 1 for end in bounds[1:]]]
        slots, firsts, lasts = upload(numbers, device)
        tokens = upload(list(chain(*committed.tokens)), device)
        for layer in range(self._stages):
            before = hidden.roll(1, 0)
            before[firsts] = self._carried[layer, slots]
            self._carried[layer, slots] = hidden[lasts]
            counts = [
                min(size, max(request.num_cached - self._lag(layer), 0))
                for request, size in zip(requests, sizes, strict=True)
            ]
            rows = [Extend((r, layer), n) for r, n in zip(requests, counts, strict=True) if n]
            if counts == sizes:
                hidden = self._extend(layer, rows, width, tokens, before)
                continue
            hidden = torch.zeros_like(before)
            if rows:
                spans = (range(end - n, end) for end, n in zip(bounds[1:], counts, strict=True))
                places = upload(list(chain(*spans)), device)
                hidden[places] = self._extend(layer, rows, width, tokens[places], before[places])

    def _start(self, request: Request, reused: int) -> None:
        super()._start(request, reused)
        self._carried[:, self._slots[request]] = 0

    def _lag(self, stage: int) -> int:
        return stage + 1  # before that, the layer has nothing to go on

    def _catch_up(self, request: Request, stage: int, tokens: list[int]) -> None:
        # The target's hidden states are gone, so these entries know only their tokens.
        hidden = self._carried.new_zeros(len(tokens), self.layers.hidden_size)
        rows = [Extend((request, stage), len(tokens))]
        self._extend(stage, rows, None, upload(tokens, self.cache.device), hidden)

    def _extend(
        self,
        layer: int,
        rows: Sequence[Extend],
        width: int | None,
        tokens: torch.Tensor,
        hidden: torch.Tensor,
    ) -> torch.Tensor:
        inputs = {"tokens": tokens, "hidden": hidden}
        function = partial(self._forward, layer)
        with self._runner.run(function, rows, width, {}, inputs) as (_, output):
            return output[: len(tokens)]

    def _forward(
        self, layer: int, step: Step, tokens: torch.Tensor, hidden: torch.Tensor
    ) -> torch.Tensor:
        return self.layers(self.cache, step, layer, tokens, hidden)

    def _predict(
        self, layer: int, size: int, newest: int, step: Step, **inputs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        output = self._forward(layer, step, inputs["tokens"], inputs["hidden"])
        output = output.unflatten(0, (-1, size))
        return output, self.layers.logits(output[:, size - newest :].contiguous())
