"""Drafters that run a network on a cache of their own: MTP heads, or a smaller model.

That cache only ever keeps what the target has committed. Each level of a draft runs the nodes so
far as a `Verify` row and keeps none of them, so there is nothing to undo later.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any, ClassVar

import torch

from hybridstate.config import MAX_LENGTH, MAX_WIDTH, CacheConfig
from hybridstate.errors import ConfigError, whole_number
from hybridstate.managers import Extend, HybridCacheManager, Offloaded, Step, Verify
from hybridstate.pools.staging import upload
from hybridstate.spec.ambient import lasting_zeros
from hybridstate.spec.drafter import Committed, Draft, Drafter
from hybridstate.spec.model import Model, MTPLayers
from hybridstate.spec.request import Request
from hybridstate.spec.reuse import chunk_row, storable
from hybridstate.spec.runner import StepBatch, StepRunner
from hybridstate.spec.tree import grow_tree, offered
from hybridstate.spec.watch import watch_of

Tensor = torch.Tensor
#: Models that share a tokenizer may pad their vocabularies differently, by about this much.
VOCABULARY_PADDING = 1024


@dataclass(kw_only=True)
class _Nodes(StepBatch):
    """The nodes of each request's draft so far, as `[rows, nodes]`."""

    tokens: Tensor
    #: For MTP layers, the hidden state of the token before each.
    hidden: Tensor | None = None


@dataclass(kw_only=True)
class _Runs(_Nodes):
    """Tokens that the target has committed, as `[tokens]`."""

    packed: ClassVar[bool] = True


class _NeuralDrafter(Drafter):
    """A network has one or more stages, and each request has a sequence in the cache for each."""

    cache: HybridCacheManager

    def __init__(
        self, network: Model | MTPLayers, stages: int, depth: int, top_k: int, width: int | None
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
        self._layers: CacheConfig = network.cache_config
        self._stages, self._watch = min(stages, self.depth), watch_of(network)
        #: Each request's number among those that this drafter holds.
        self._numbers: dict[Request, int] = {}
        self._away: dict[Request, list[Offloaded]] = {}

    def attach(self, worker: Any) -> None:
        if self._numbers:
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
        # MTP layers use the target's embedding and output layer, so its changes count too.
        self._watches = [self._watch, watch_of(worker.model)]
        # A watch that the target keeps is the worker's too, and is up to date in every step.
        self._own_watches = [w for w in self._watches if w is not getattr(worker.model, "watch", 0)]
        self._revisions = [watch.revision for watch in self._watches]
        self._runner = StepRunner(self.cache, self._watches, use_graphs=worker.graphs)
        self._spare_numbers = list(range(target.max_requests))

    def warmup(self, rows: int) -> Draft:
        self._follow_networks()
        zeros = partial(torch.zeros, dtype=torch.int64, device=self.cache.device)
        for level in range(self.depth if self.top_k > 1 else self.width - 1):
            size = 1 + self.top_k * level
            nodes = self._nodes(zeros(rows, size), zeros(rows, size), self._no_hidden(rows, size))
            self._runner.capture(partial(self._explore, level), rows, size, nodes)
        for stage in range(self._stages):
            runs = _Runs(tokens=zeros(rows), hidden=self._no_hidden(rows))
            self._runner.capture(partial(self._run, stage), rows, self.width, runs)
        return Draft(zeros(rows, self.width), zeros(rows, self.width) if self.top_k > 1 else None)

    def after_prompt(self, committed: Committed) -> None:
        self._follow_networks()
        for request, tokens in zip(committed.requests, committed.tokens, strict=True):
            if request not in self._numbers:
                self._start(request, request.num_cached - len(tokens))
        self._absorb(committed, None)
        for request in committed.requests:
            if request.output:
                self._store_prefix(request, ended=False)

    def after_accept(self, committed: Committed) -> None:
        self._absorb(committed, self.width)

    def preempt(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request in self._numbers:
                self._away[request] = self.cache.offload(self._ids(request))

    def resume(self, requests: Sequence[Request]) -> None:
        self.cache.restore([entry for request in requests for entry in self._away.pop(request, ())])

    def release(self, request: Request) -> None:
        if request not in self._numbers:
            return
        self._spare_numbers.append(self._numbers.pop(request))
        self._away.pop(request, None)
        try:
            if request.finish_reason in ("stop", "length"):
                self._store_prefix(request, ended=True)
        finally:
            for name in filter(self.cache.__contains__, self._ids(request)):
                self.cache.free(name)

    def _ids(self, request: Request) -> list[tuple[Request, int]]:
        return [(request, stage) for stage in range(self._stages)]

    def _follow_networks(self) -> None:
        for watch in self._own_watches:
            watch.look()
        if (revisions := [watch.revision for watch in self._watches]) != self._revisions:
            self.cache.clear_prefixes()
            self._revisions = revisions

    def _start(self, request: Request, reused: int) -> None:
        """Take on a request whose first `reused` tokens the target did not run."""
        self._numbers[request] = self._spare_numbers.pop()
        most = self.cache.config.max_step_tokens
        for stage in range(self._stages):
            tokens, namespace = request.tokens(self._lag(stage), reused), (request.namespace, stage)
            found = self.cache.allocate_from_prefix((request, stage), tokens, namespace=namespace)
            # The target's hidden states are gone, so what is missing is run from its tokens alone.
            for first in range(found, len(tokens), most):
                chunk = upload(tokens[first : first + most], self.cache.device)
                rows = [Extend((request, stage), len(chunk))]
                self._extend(stage, rows, None, chunk, self._no_hidden(len(chunk)))

    def _store_prefix(self, request: Request, *, ended: bool) -> None:
        for stage in range(self._stages) if self.cache.config.num_checkpoints else ():
            tokens = request.tokens(self._lag(stage), storable(request, ended=ended))
            self.cache.store_prefix((request, stage), tokens, namespace=(request.namespace, stage))

    def _rows(
        self, stage: int, requests: Sequence[Request], sizes: Sequence[int], width: int | None
    ) -> list[Extend]:
        """Rows for the requests' newest tokens. A prompt's keep a state where the target's do."""
        runs = zip(requests, sizes, strict=True)
        if width is not None:
            return [Extend((request, stage), size) for request, size in runs if size]
        lag = self._lag(stage)
        return [chunk_row((r, stage), r, r.num_cached - n, n, lag) for r, n in runs if n]

    def _extend(
        self,
        stage: int,
        rows: Sequence[Extend],
        width: int | None,
        tokens: Tensor,
        hidden: Tensor | None,
    ) -> Any:
        """Take committed tokens into the cache, and return what `_run` does."""
        runs = _Runs(tokens=tokens, hidden=hidden)
        with self._runner.run(partial(self._run, stage), rows, width, runs) as (_, output):
            return output

    def _grow(self, requests: Sequence[Request], expand: "partial[Tensor]") -> Draft:
        self._follow_networks()
        roots = upload([request.output[-1] for request in requests], self.cache.device)
        tokens, parents = grow_tree(
            roots, expand, depth=self.depth, top_k=self.top_k, width=self.width
        )
        return Draft(tokens, parents if self.top_k > 1 else None)

    def _nodes(self, tokens: Tensor, parents: Tensor, hidden: Tensor | None) -> _Nodes:
        is_tree = self.top_k > 1 and tokens.shape[1] > 1
        return _Nodes(tokens=tokens, parents=parents if is_tree else None, hidden=hidden)

    def _try_level(self, requests: Sequence[Request], level: int, nodes: _Nodes) -> list[Tensor]:
        """What `_explore` returns for these nodes, which the cache then forgets."""
        size = nodes.tokens.shape[1]
        rows = [Verify((request, level % self._stages), size) for request in requests]
        with self._runner.run(partial(self._explore, level), rows, size, nodes) as (step, results):
            self.cache.abort(step)
        return [result[: len(rows)] for result in results]

    def _lag(self, stage: int) -> int:
        """How many of a request's first tokens this stage leaves out."""
        return 0

    def _no_hidden(self, *shape: int) -> Tensor | None:
        """Zeros in place of hidden states, if the network takes any."""
        return None

    def _absorb(self, committed: Committed, width: int | None) -> None:
        """Take in what the target has committed, in rows of at most `width` if that is known."""
        raise NotImplementedError

    def _run(self, stage: int, step: Step, runs: _Nodes) -> Any:
        """Run one stage of the network on packed tokens."""
        raise NotImplementedError

    def _explore(self, level: int, step: Step, nodes: _Nodes) -> tuple[Tensor, ...]:
        """Run the network on a level's nodes. The first result is the logits after the newest."""
        raise NotImplementedError


class DraftModelDrafter(_NeuralDrafter):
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

    def draft(self, requests: Sequence[Request]) -> Draft:
        return self._grow(requests, partial(self._expand, requests))

    def _expand(
        self, requests: Sequence[Request], level: int, tokens: Tensor, parents: Tensor
    ) -> Tensor:
        return self._try_level(requests, level, self._nodes(tokens, parents, None))[0]

    def _absorb(self, committed: Committed, width: int | None) -> None:
        rows = self._rows(0, committed.requests, [*map(len, committed.tokens)], width)
        self._extend(0, rows, width, upload([*chain(*committed.tokens)], self.cache.device), None)

    def _run(self, stage: int, step: Step, runs: _Nodes) -> None:
        self._logits(step, runs.tokens, runs.tokens[:0])

    def _explore(self, level: int, step: Step, nodes: _Nodes) -> tuple[Tensor]:
        places = torch.arange(nodes.tokens.numel(), device=nodes.tokens.device)
        keep = places.view_as(nodes.tokens)[:, -self.top_k :]
        return (
            self._logits(step, nodes.tokens.flatten(), keep.flatten()).unflatten(0, keep.shape),
        )

    def _logits(self, step: Step, tokens: Tensor, keep: Tensor) -> Tensor:
        return self.model(self.cache, step, tokens.clamp(max=self.model.vocab_size - 1), keep)[0]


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
        super().__init__(layers, layers.num_layers, depth, top_k, width)
        self.layers = layers

    def attach(self, worker: Any) -> None:
        super().attach(worker)
        # Per layer and request, the hidden state that goes in with the next token: that of the
        # last token, from the target for layer 0 and from the layer before for the rest.
        shape = (self._stages, len(self._spare_numbers), self.layers.hidden_size)
        self._carried = lasting_zeros(*shape, dtype=self._layers.dtype, device=self.cache.device)

    def draft(self, requests: Sequence[Request]) -> Draft:
        numbers = upload([self._numbers[request] for request in requests], self.cache.device)
        return self._grow(requests, partial(self._expand, requests, self._carried[:, numbers], []))

    def _expand(
        self,
        requests: Sequence[Request],
        carried: Tensor,
        outputs: list[Tensor],
        level: int,
        tokens: Tensor,
        parents: Tensor,
    ) -> Tensor:
        hidden = carried[level % self._stages, :, None]
        if level:
            above = parents[:, 1:, None].expand(-1, -1, hidden.shape[-1])
            hidden = torch.cat([hidden, outputs.pop().gather(1, above)], 1)
        logits, output = self._try_level(requests, level, self._nodes(tokens, parents, hidden))
        outputs.append(output)
        return logits

    def _absorb(self, committed: Committed, width: int | None) -> None:
        requests, hidden, device = committed.requests, committed.hidden, self.cache.device
        if hidden is None or hidden.shape[-1] != self.layers.hidden_size:
            raise ConfigError("these MTP layers do not fit the target; load them from that model")
        hidden = hidden.to(self._carried.dtype)
        sizes = [len(tokens) for tokens in committed.tokens]
        bounds = list(accumulate(sizes, initial=0))
        numbers = [self._numbers[request] for request in requests]
        own, firsts, lasts = upload([numbers, bounds[:-1], [end - 1 for end in bounds[1:]]], device)
        tokens = upload([*chain(*committed.tokens)], device)
        for layer in range(self._stages):
            before = hidden.roll(1, 0)
            before[firsts] = self._carried[layer, own]
            self._carried[layer, own] = hidden[lasts]
            counts = [
                min(size, max(request.num_cached - self._lag(layer), 0))
                for request, size in zip(requests, sizes, strict=True)
            ]
            rows = self._rows(layer, requests, counts, width)
            if counts == sizes:
                hidden = self._extend(layer, rows, width, tokens, before)[: len(tokens)]
                continue
            hidden = torch.zeros_like(before)
            if rows:
                spans = (range(end - n, end) for end, n in zip(bounds[1:], counts, strict=True))
                places = upload([*chain(*spans)], device)
                output = self._extend(layer, rows, width, tokens[places], before[places])
                hidden[places] = output[: len(places)]

    def _start(self, request: Request, reused: int) -> None:
        super()._start(request, reused)
        self._carried[:, self._numbers[request]] = 0

    def _lag(self, stage: int) -> int:
        return stage + 1  # Before that, the layer has no hidden state to go on.

    def _no_hidden(self, *shape: int) -> Tensor:
        return self._carried.new_zeros(*shape, self.layers.hidden_size)

    def _run(self, stage: int, step: Step, runs: _Nodes) -> Tensor:
        assert runs.hidden is not None
        return self.layers(
            self.cache, step, stage, runs.tokens.flatten(), runs.hidden.flatten(0, -2)
        )

    def _explore(self, level: int, step: Step, nodes: _Nodes) -> tuple[Tensor, Tensor]:
        output = self._run(level % self._stages, step, nodes).unflatten(0, nodes.tokens.shape)
        return self.layers.logits(output[:, -self.top_k :].contiguous()), output
