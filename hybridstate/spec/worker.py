"""The loop that owns the order of a step: schedule, draft, verify, then tell the drafter."""

from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from weakref import WeakValueDictionary

import torch

from hybridstate.config import MAX_LENGTH
from hybridstate.errors import ConfigError, StepError, whole_number
from hybridstate.managers import RecurrentCacheManager
from hybridstate.pools.prefixes import check_namespace
from hybridstate.pools.staging import upload
from hybridstate.spec.ambient import autocast_for
from hybridstate.spec.batch import NO_GUESS, Drafted, DraftReader
from hybridstate.spec.drafter import Committed, Drafter, drafter_width
from hybridstate.spec.guard import CallGuard, HeldInterrupt
from hybridstate.spec.model import Model
from hybridstate.spec.outbox import Outbox, Update
from hybridstate.spec.request import FinishReason, Request, Stats
from hybridstate.spec.runner import bucket
from hybridstate.spec.sampler import Sampler
from hybridstate.spec.sampling import Sampling
from hybridstate.spec.scheduler import Scheduler
from hybridstate.spec.tensors import token_ids
from hybridstate.spec.verifier import Verified, Verifier

#: The worker that each drafter was last attached to, by the drafter's id.
_attached: "WeakValueDictionary[int, SpecWorker]" = WeakValueDictionary()


class SpecWorker:
    """Generates for a changing batch of requests, with prompts and decoding in the same steps.

    Without `sampling` it is greedy, and without a `drafter` it decodes plainly. On a GPU, steps
    with no prompt replay CUDA graphs unless `graphs` is False.

    A bad draft, or logits that are not finite, end that request alone, and the step then raises.
    Any other error in a step, Ctrl-C included, ends every request. The worker can go on either way.
    """

    def __init__(
        self,
        model: Model,
        cache: RecurrentCacheManager,
        drafter: Drafter | None = None,
        *,
        stop_tokens: Sequence[int] = (),
        sampling: Sampling | None = None,
        seed: int | None = None,
        graphs: bool = True,
    ) -> None:
        if hasattr(model, "generation_config") and not hasattr(model, "cache_config"):
            raise ConfigError("wrap a transformers model in CachedModel, or call make_worker")
        if not hasattr(cache, "allocate_from_prefix"):
            raise ConfigError(
                "cache must be a HybridCacheManager or a RecurrentCacheManager, not a "
                f"{type(cache).__name__}"
            )
        width = drafter_width(drafter)
        if width > cache.config.max_width:
            raise ConfigError(
                f"the drafter's width is {width} and the cache's max_width is "
                f"{cache.config.max_width}; raise max_width or draft less"
            )
        self.model, self.cache, self.drafter = model, cache, drafter
        self.stats = Stats()
        self._sampler = Sampler(sampling, stop_tokens, seed, cache.device)
        self._verifier = Verifier(model, cache, self._sampler, use_graphs=graphs)
        self._scheduler = Scheduler(cache, width, drafter)
        self._guard, self._outbox = CallGuard(), Outbox()
        self._submitted = 0
        #: The revision of the model that the stored prefixes were computed with.
        self._revision = self._verifier.watch.revision
        #: Stands for the `stream()` that ran the latest step, if one did.
        self._latest_stream: object = None
        self._attach_drafter()

    @property
    def idle(self) -> bool:
        """Whether `step` has nothing left to run or to return."""
        return not (self._scheduler.live or self._outbox.unread)

    @property
    def graphs(self) -> bool:
        """Whether CUDA graphs are in use. It turns False if the model cannot be captured."""
        return self._verifier.runner.use_graphs

    def submit(
        self, prompt: Sequence[int], max_new_tokens: int, *, namespace: Hashable = None
    ) -> Request:
        """Queue a request. Its `output` grows as the worker steps.

        If the cache has checkpoints, it reuses what earlier requests of its `namespace` computed.
        """
        check_namespace(namespace)
        tokens = token_ids("a prompt", prompt, self.model.vocab_size)
        if not tokens:
            raise StepError("a prompt is empty; give it at least one token")
        if hasattr(self.model, "check_prompt"):
            self.model.check_prompt(tokens)
        limit = whole_number("max_new_tokens", max_new_tokens, 0, MAX_LENGTH, StepError)
        with self._guard.call("submit", within_step=True):
            request = Request(self._submitted, tokens, limit, namespace=namespace)
            if limit:
                self._scheduler.add(request)
                self._sampler.add(request)
            else:
                request.finish_reason = "length"
            self._submitted += 1
        return request

    def cancel(self, request: Request | None = None) -> None:
        """End one request, or all, and free what they hold. A finished one stays as it is."""
        with self._guard.call("cancel"):
            if request is None:
                self._cancel([*self._scheduler.live, *self._outbox.unread])
            else:
                self._require_own(request)
                self._cancel([request])

    def step(self) -> dict[Request, list[int]]:
        """Run the model once. Returns the new tokens of each request that has any.

        If it raises for some requests alone, the next call returns the others' tokens too.
        """
        with self._guard.call("step") as interrupt:
            self._step(interrupt, self.stats)
            return self._outbox.take()

    def run(self) -> None:
        """Step until idle."""
        with self._guard.call("run") as interrupt:
            while not self.idle:
                self._step(interrupt, self.stats)
                self._outbox.take()

    def stream(
        self, requests: Iterable[Request] | None = None, *, stats: Stats | None = None
    ) -> Iterator[Update]:
        """Step and yield new tokens until `requests` have ended. Leaving early cancels them.

        Several such streams may share a worker, and each yields only its own requests' tokens.
        Without `requests` it runs until idle, and owns those that were there at its latest step,
        until something else steps. Its steps are counted in `stats`, if that is given.
        """
        if requests is None:
            return self._stream_all(stats)
        own: dict[Request, None] = {}
        first_new = self._submitted
        try:
            with self._guard.call("stream"):
                for request in requests:
                    self._require_own(request)
                    own[request] = None
                self._require_all_read(own)
                updates = self._stream_own(deque(own), self._outbox.subscribe(own), stats)
                next(updates)  # A generator that has not started would not clean up when closed.
            return updates
        except BaseException:
            # `requests` may be a generator that submits them, and nobody else would know of those.
            self._guard.when_free(partial(self._cancel, [r for r in own if r.number >= first_new]))
            raise

    def warmup(self) -> None:
        """Warm the cache up and capture every CUDA graph now, so that no step has to capture."""
        with self._guard.call("warmup") as interrupt, torch.no_grad(), autocast_for(self.cache):
            self._attach_drafter()
            self._follow_model()
            self.cache.warmup()
            most, width = self._scheduler.most_running, self._scheduler.width
            # The largest graph comes first, so that the others can reuse its memory.
            for rows in sorted({bucket(rows + 1, most) for rows in range(most)}, reverse=True):
                requests = [Request(-1, [0], 2, [0])] * rows
                draft = self.drafter.warmup(rows) if self.drafter is not None else None
                for form in [draft] if draft else [[[0] * (width - 1)] * rows, [NO_GUESS] * rows]:
                    self._verifier.capture(self._read(requests, form))
                interrupt.deliver()

    def _stream_all(self, stats: Stats | None) -> Iterator[Update]:
        identity, submitted = object(), 0

        def cancel_own() -> None:
            if self._latest_stream is identity:
                known = [*self._scheduler.live, *self._outbox.unread]
                queues = self._outbox.queues
                self._cancel([r for r in known if r.number < submitted and r not in queues])

        try:
            while not self.idle:
                with self._guard.call("step") as interrupt:
                    self._step(interrupt, stats or self.stats)
                    self._latest_stream, submitted = identity, self._submitted
                    updates = self._outbox.take()
                yield from updates.items()
        finally:
            self._guard.when_free(cancel_own)

    def _stream_own(
        self, requests: deque[Request], queue: deque[Update], stats: Stats | None
    ) -> Iterator[Update]:
        try:
            yield  # type: ignore[misc]
            while queue or requests:
                if queue:
                    request, tokens = queue.popleft()
                    if not tokens:
                        raise _error_of([request])
                    yield request, tokens
                elif requests[0].finish_reason is not None:
                    requests.popleft()
                else:
                    with self._guard.call("step") as interrupt:
                        self._step(interrupt, stats or self.stats)
        finally:
            self._guard.when_free(partial(self._cancel, requests))

    def _step(self, interrupt: HeldInterrupt, stats: Stats) -> None:
        self._latest_stream = None
        if not self._scheduler.live:
            return
        self._attach_drafter()
        try:
            with torch.no_grad(), autocast_for(self.cache):
                failed = self._advance(stats)
            interrupt.deliver()
        except BaseException as error:
            for request in self._scheduler.live:
                request.error = f"a step raised {error!r}"
            self._outbox.take()
            try:
                self._finish(dict.fromkeys(self._scheduler.live, "error"))
            finally:
                with suppress(StepError):  # Faults left on the device would fail a later request.
                    self.cache.check()
            raise
        if failed:
            raise _error_of(failed)

    def _advance(self, stats: Stats) -> list[Request]:
        """Run one step. Returns the requests that failed, unless a stream will report them."""
        self._follow_model()
        decoding, chunks = self._scheduler.next_batch(stats)
        drafted = None
        if decoding:
            draft: object = [NO_GUESS] * len(decoding)
            if self.drafter is not None:
                draft = self.drafter.draft(tuple(decoding))
            drafted = self._read(decoding, draft)
            stats.drafted += sum(drafted.widths) - len(decoding)
        verified = self._verifier.verify(decoding, drafted, chunks)
        stats.steps += 1
        stats.graph_steps += verified.replayed
        stats.decode_rows += len(decoding)
        stats.prompt_tokens += sum(chunks.values())

        ended: dict[Request, FinishReason] = {}
        for request, (_, nodes, tokens, error) in verified.outcomes.items():
            request.num_cached += len(nodes)
            if tokens:
                stats.new_tokens += len(tokens)
                stats.accepted += len(tokens) - 1
                self._outbox.post(request, tokens)
                if reason := self._sampler.states[request].take(tokens):
                    ended[request] = reason
            if error is not None:
                request.error, ended[request] = error, "error"
        if self.drafter is not None:
            if sound := [request for request in decoding if request.error is None]:
                self.drafter.after_accept(self._committed(sound, verified))
            if sound := [request for request in chunks if request.error is None]:
                self.drafter.after_prompt(self._committed(sound, verified))

        for request in {**chunks, **ended}:
            if request.output and request.error is None:
                self._scheduler.prefixes.store(request, ended=request in ended)
        failed = [r for r in ended if r.error is not None and r not in self._outbox.queues]
        self._finish(ended)
        return failed

    def _read(self, requests: Sequence[Request], draft: object) -> Drafted:
        reader = DraftReader(self._scheduler.width, self.model.vocab_size, self.cache.device)
        return reader.read(requests, draft)

    def _committed(self, requests: Sequence[Request], verified: Verified) -> Committed:
        outcomes, hidden = [verified.outcomes[request] for request in requests], verified.hidden
        tokens = [
            request.tokens(request.num_cached - len(outcome.nodes), request.num_cached)
            for request, outcome in zip(requests, outcomes, strict=True)
        ]
        if self.drafter is None or not self.drafter.needs_hidden:
            return Committed(requests, tokens, None)
        if hidden is None:
            raise StepError("the drafter needs hidden states, and the model returned none")
        places = [outcome.first + node for outcome in outcomes for node in outcome.nodes]
        return Committed(requests, tokens, hidden[upload(places, hidden.device)])

    def _follow_model(self) -> None:
        """Make sure that no graph and no stored prefix outlives the model that it came from."""
        if self.model is not self._verifier.model:
            self._verifier = Verifier(self.model, self.cache, self._sampler, use_graphs=self.graphs)
            self._revision = -1
        watch = self._verifier.watch
        watch.look()
        if self.cache.config.num_checkpoints and self._scheduler.may_admit:
            watch.probe()
        if self._revision != watch.revision:
            self.cache.clear_prefixes()
            self._revision = watch.revision

    def _attach_drafter(self) -> None:
        """Attach the drafter, also when another worker has used it since."""
        if self.drafter is not None and _attached.get(id(self.drafter)) is not self:
            self.drafter.attach(self)
            _attached[id(self.drafter)] = self

    def _require_own(self, request: Request) -> None:
        is_request = isinstance(request, Request)
        if not (is_request and (request.finish_reason or request in self._scheduler.live)):
            raise StepError(f"{request!r} is not this worker's; pass what submit returned")

    def _require_all_read(self, requests: Collection[Request]) -> None:
        """Raise unless each unfinished request belongs either to a stream or to `requests`."""
        queues, live = self._outbox.queues, self._scheduler.live
        for request in filter(queues.__contains__, requests):
            raise StepError(f"{request!r} already belongs to a stream; read it from there")
        if len(queues) + sum(request in live for request in requests) < len(live):
            raise StepError(
                "the worker has unfinished requests that no stream would read; run or cancel them "
                "first"
            )

    def _cancel(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._outbox.unread.pop(request, None)
        self._finish({r: "cancelled" for r in requests if r in self._scheduler.live})

    def _finish(self, reasons: dict[Request, FinishReason]) -> None:
        with ExitStack() as releases:  # One hook that raises must not stop the rest.
            for request, reason in reasons.items():
                request.finish_reason = reason
                self._sampler.states.pop(request, None)
                self._outbox.close(request)
                if self.drafter is not None:
                    releases.callback(self.drafter.release, request)
                self._scheduler.remove(request)


def _error_of(failed: Sequence[Request]) -> StepError:
    others = f" ({len(failed) - 1} more ended with errors)" if len(failed) > 1 else ""
    return StepError(f"{failed[0]!r} has ended: {failed[0].error}{others}")
