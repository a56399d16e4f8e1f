"""The base of the drafters that run a network on a cache of their own.

That cache only ever keeps what the target has committed. Each level of a draft runs the nodes so
far as a `Verify` row and keeps none of them, so there is nothing to undo later.

After a step from a graph, the drafter takes in the accepted tokens and makes its next draft
straight from the device's verdicts. The host plans the next step while that runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from hybridstate.config import MAX_LENGTH, MAX_WIDTH, CacheConfig
from hybridstate.errors import ConfigError, whole_number
from hybridstate.managers import (
    Extend,
    HybridCacheManager,
    Offloaded,
    RecurrentCacheManager,
    Step,
    Verify,
)
from hybridstate.pools.staging import upload
from hybridstate.spec.ahead import Accepted, EarlyDraft
from hybridstate.spec.drafter import Committed, Draft, Drafter
from hybridstate.spec.model import Model, MTPLayers
from hybridstate.spec.request import Request
from hybridstate.spec.reuse import chunk_row, storable
from hybridstate.spec.runner import StepBatch, StepRunner
from hybridstate.spec.tree import grow_tree, offered
from hybridstate.spec.watch import watch_of


@dataclass(kw_only=True)
class DraftNodes(StepBatch):
    """The nodes of each request's draft so far, as `[rows, nodes]`."""

    tokens: Tensor
    #: For MTP layers, the hidden state of the token before each.
    hidden: Tensor | None = None


@dataclass(kw_only=True)
class _Runs(DraftNodes):
    """Tokens that the target has committed, as `[tokens]`."""

    packed: ClassVar[bool] = True


class NeuralDrafter(Drafter):
    """A network has one or more stages, and each request has a sequence in the cache for each."""

    cache: RecurrentCacheManager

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
        #: The requests of this step's draft, and the next draft if it has been made.
        self._drafted: Sequence[Request] = ()
        self._early: EarlyDraft | None = None
        #: The requests whose newest tokens the cache took in before `after_accept`.
        self._taken_in: set[Request] = set()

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
        manager = HybridCacheManager if config.attention else RecurrentCacheManager
        self.cache = manager(config, worker.cache.device)
        # MTP layers use the target's embedding and output layer, so its changes count too.
        self._watches = [self._watch, watch_of(worker.model)]
        # A watch that the target keeps is the worker's too, and is up to date in every step.
        self._own_watches = [w for w in self._watches if w is not getattr(worker.model, "watch", 0)]
        self._revisions = [watch.revision for watch in self._watches]
        self._runner = StepRunner(self.cache, self._watches, use_graphs=worker.graphs)
        self._spare_numbers = list(range(target.max_requests))

    def detach(self) -> None:
        del self.cache, self._runner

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

    def draft(self, requests: Sequence[Request]) -> Draft:
        self._follow_networks()
        early, self._early, self._drafted = self._early, None, requests
        if draft := early and early.select(requests, self._step_width()):
            return draft
        return self._grow(requests, upload([r.output[-1] for r in requests], self.cache.device))

    def can_draft_ahead(self, requests: Sequence[Request]) -> bool:
        """A stop may cut an accepted run short. The cache then holds too much to be a prefix."""
        lag = self._lag(self._stages - 1)
        return (
            not self.cache.config.num_checkpoints
            and tuple(requests) == self._drafted
            and all(request.num_cached >= lag for request in requests)
            and any(request.remaining > 1 for request in requests)
        )

    def draft_ahead(self, requests: Sequence[Request], accepted: Accepted) -> None:
        self._absorb_accepted(requests, accepted)
        self._taken_in = set(requests)
        self._early = EarlyDraft(requests, self._grow(requests, accepted.roots))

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
        taken_in, self._taken_in, self._drafted = self._taken_in, set(), ()
        if not taken_in.issuperset(committed.requests):
            self._early = None
            self._absorb(committed, self.width)

    def fork(self, source: Request, request: Request) -> None:
        if source in self._numbers:  # Otherwise both start from the stored prefix.
            self._numbers[request] = self._spare_numbers.pop()
            for old, new in zip(self._ids(source), self._ids(request), strict=True):
                self.cache.fork(old, new)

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
        if not self._numbers:
            self._drafted, self._early, self._taken_in = (), None, set()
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

    def _extend_by_counts(
        self, stage: int, requests: Sequence[Request], accepted: Accepted, hidden: Tensor | None
    ) -> Any:
        """`_extend` for tokens whose number only the device knows. It replays the same graph."""
        size = accepted.tokens.shape[1]
        rows = [Verify((request, stage), size) for request in requests]
        runs, width = _Runs(tokens=accepted.tokens.flatten(), hidden=hidden), max(size, self.width)
        with self._runner.run(partial(self._run, stage), rows, width, runs) as (step, output):
            self.cache.promote(step, accepted.counts)
        return output

    def _step_width(self) -> int:
        return min(self.step_width or self.width, self.width)

    def _grow(self, requests: Sequence[Request], roots: Tensor) -> Draft:
        width, expand = self._step_width(), self._expander(requests)
        depth = self.depth if width == self.width else min(self.depth, width - 1)
        tokens, parents = grow_tree(roots, expand, depth=depth, top_k=self.top_k, width=width)
        return Draft(tokens, parents if self.top_k > 1 else None)

    def _nodes(self, tokens: Tensor, parents: Tensor, hidden: Tensor | None) -> DraftNodes:
        is_tree = self.top_k > 1 and tokens.shape[1] > 1
        return DraftNodes(tokens=tokens, parents=parents if is_tree else None, hidden=hidden)

    def _try_level(
        self, requests: Sequence[Request], level: int, nodes: DraftNodes
    ) -> list[Tensor]:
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

    def _absorb_accepted(self, requests: Sequence[Request], accepted: Accepted) -> None:
        """Take in what the target is about to commit."""
        raise NotImplementedError

    def _expander(self, requests: Sequence[Request]) -> "partial[Tensor]":
        """The `expand` of `grow_tree`, for one draft."""
        raise NotImplementedError

    def _run(self, stage: int, step: Step, runs: DraftNodes) -> Any:
        """Run one stage of the network on packed tokens."""
        raise NotImplementedError

    def _explore(self, level: int, step: Step, nodes: DraftNodes) -> tuple[Tensor, ...]:
        """Run the network on a level's nodes. The first result is the logits after the newest."""
        raise NotImplementedError
