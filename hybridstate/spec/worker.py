"""The loop that owns the order of a step: schedule, draft, verify, then tell the drafter."""

import gc
import warnings
import weakref
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from time import perf_counter
from typing import Any

import torch

from hybridstate.config import MAX_LENGTH
from hybridstate.errors import ConfigError, StepError, whole_number
from hybridstate.managers import HybridCacheManager, RecurrentCacheManager
from hybridstate.pools.prefixes import check_namespace
from hybridstate.spec.ambient import autocast_for
from hybridstate.spec.batch import NO_GUESS, Drafted, DraftReader
from hybridstate.spec.drafter import Drafter, drafter_width
from hybridstate.spec.guard import CallGuard, HeldInterrupt
from hybridstate.spec.link import DrafterLink
from hybridstate.spec.lookahead import Lookahead
from hybridstate.spec.model import Model
from hybridstate.spec.outbox import Outbox, Update
from hybridstate.spec.request import FinishReason, Request, Stats
from hybridstate.spec.runner import bucket
from hybridstate.spec.sampler import Sampler
from hybridstate.spec.sampling import Sampling
from hybridstate.spec.scheduler import Scheduler
from hybridstate.spec.tensors import token_ids
from hybridstate.spec.verifier import Verified, Verifier
from hybridstate.spec.width import WidthTuner

#: The most samples of one prompt in one call.
MAX_SAMPLES = 2**16


class SpecWorker:
    """Generates for a changing batch of requests, with prompts and decoding in the same steps.

    `stop_tokens` and `sampling` serve the requests that bring none of their own. Without `sampling`
    those are greedy, and without a `drafter` it decodes plainly. With `adapt_width`, it drafts only
    as much as makes steps faster. On a GPU, steps with no prompt replay CUDA graphs unless `graphs`
    is False.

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
        adapt_width: bool = False,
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
        self.model, self.stats = model, Stats()
        self._sampler = Sampler(sampling, stop_tokens, seed)
        self._link, self._width = DrafterLink(drafter), width
        self._tuner = WidthTuner(width) if adapt_width and width > 1 else None
        self._guard, self._outbox = CallGuard(), Outbox()
        self._submitted = 0
        #: Stands for the `stream()` that ran the latest step, if one did.
        self._latest_stream: object = None
        #: While the worker sleeps: a function that makes its cache again, and `graphs`.
        self._asleep: tuple[partial[RecurrentCacheManager], bool] | None = None
        self._build_on(cache, graphs)
        self._link.attach(self)

    @property
    def cache(self) -> RecurrentCacheManager:
        self._require_awake()
        return self._scheduler.cache

    @property
    def drafter(self) -> Drafter | None:
        return self._link.drafter

    @drafter.setter
    def drafter(self, drafter: Drafter | None) -> None:
        self._link.drafter = drafter

    @property
    def idle(self) -> bool:
        """Whether `step` has nothing left to run or to return."""
        return not (self._live or self._outbox.unread)

    @property
    def graphs(self) -> bool:
        """Whether CUDA graphs are in use. It turns False if the model cannot be captured."""
        return self._asleep[1] if self._asleep else self._verifier.runner.use_graphs

    def submit(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        *,
        namespace: Hashable = None,
        sampling: Sampling | None = None,
        seed: int | None = None,
        stop_tokens: Sequence[int] | None = None,
        stop_strings: str | Sequence[str] | None = None,
        tokenizer: Any = None,
        logprobs: int | None = None,
    ) -> Request:
        """Queue a request. Its `output` grows as the worker steps.

        `sampling` and `stop_tokens` replace the worker's, and `seed` decides the tokens that are
        drawn. `stop_strings` are looked for in the output as `tokenizer` decodes it. With
        `logprobs=k`, the request records each token's log-probability and the k likeliest.

        If the cache has checkpoints, it reuses what earlier requests of its `namespace` computed.
        """
        options: dict[str, Any] = {
            "stop_tokens": stop_tokens,
            "stop_strings": stop_strings,
            "tokenizer": tokenizer,
            "sampling": sampling,
            "logprobs": logprobs,
        }
        return self.submit_samples(
            prompt, max_new_tokens, 1, namespace=namespace, seed=seed, **options
        )[0]

    def submit_samples(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        n: int,
        *,
        namespace: Hashable = None,
        seed: int | None = None,
        **options: Any,
    ) -> list[Request]:
        """Queue `n` requests that run their prompt once. The options are those of `submit`.

        The first has `seed`, and the others have seeds that follow from it.
        """
        check_namespace(namespace)
        tokens = token_ids("a prompt", prompt, self.model.vocab_size)
        if not tokens:
            raise StepError("a prompt is empty; give it at least one token")
        if hasattr(self.model, "check_prompt"):
            self.model.check_prompt(tokens)
        limit = whole_number("max_new_tokens", max_new_tokens, 0, MAX_LENGTH, StepError)
        count = whole_number("n", n, 1, MAX_SAMPLES, StepError)
        rules = self._sampler.make_rules(**options)
        with self._guard.call("submit", within_step=True):
            self._require_awake()
            seeds = self._sampler.seeds(rules, seed, self._submitted, count)
            new = partial(Request, namespace=namespace, sampling=rules.sampling)
            requests = [
                new(number, tokens, limit, seed=own)
                for number, own in enumerate(seeds, self._submitted)
            ]
            if limit:
                self._scheduler.add(requests)
            for request in requests:
                if limit:
                    self._sampler.add(request, rules)
                else:
                    request.finish_reason = "length"
            self._submitted += count
        return requests

    def cancel(self, request: Request | None = None) -> None:
        """End one request, or all, and free what they hold. A finished one stays as it is."""
        with self._guard.call("cancel"):
            if request is None:
                self._cancel([*self._live, *self._outbox.unread])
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

    def warmup(self, *, sampling: Sampling | None = None, logprobs: int | None = None) -> None:
        """Warm the cache up and capture CUDA graphs now, so that no step has to capture.

        The graphs serve requests like one with these options, whatever the numbers in them.
        """
        rules, example = self._sampler.make_rules(sampling, logprobs), Request(-1, [0], 2, [0])
        with self._guard.call("warmup") as interrupt, torch.no_grad(), autocast_for(self.cache):
            self._link.attach(self)
            self._lookahead.discard()
            self._follow_model()
            self.cache.warmup()
            most = self._scheduler.most_running
            self._sampler.add(example, rules)
            try:
                # The largest graph comes first, so that the others can reuse its memory.
                for rows in sorted({bucket(rows + 1, most) for rows in range(most)}, reverse=True):
                    self._capture(example, rows)
                    interrupt.deliver()
            finally:
                self._sampler.remove(example)

    def sleep(self) -> None:
        """Give back the memory of the cache, the graphs and the drafter's own, until `wake`.

        Stored prefixes are lost. The model's weights are left as they are.
        """
        with self._guard.call("sleep"):
            if self._asleep:
                return
            if self._live:
                raise StepError("the worker has unfinished requests; run or cancel them first")
            cache = self.cache
            if type(cache) not in (RecurrentCacheManager, HybridCacheManager):
                raise ConfigError(
                    f"wake could not make another {type(cache).__name__}; to free its memory, "
                    "drop this worker and its cache"
                )
            self._link.detach(self)
            remake = partial(type(cache), cache.config, cache.device, backend=cache.backend)
            self._asleep, self._sampler.history = (remake, self.graphs), None
            buffers = weakref.ref(cache.buffers)
            del cache, self._scheduler, self._verifier, self._lookahead
            gc.collect()
            torch.cuda.empty_cache()
        if buffers() is not None:
            warnings.warn(
                "the worker's cache is still held elsewhere, and so is its memory; drop your "
                "own references to it, since wake makes a new one",
                stacklevel=2,
            )

    def wake(self) -> None:
        """Take the memory again, as a new and empty cache. If there is no room, it sleeps on."""
        with self._guard.call("wake"):
            if asleep := self._asleep:
                remake, graphs = asleep
                self._build_on(remake(), graphs)
                try:
                    self._asleep = None
                    self._link.attach(self)
                except BaseException:
                    self._asleep = asleep
                    del self._scheduler, self._verifier, self._lookahead
                    raise

    def _build_on(self, cache: RecurrentCacheManager, graphs: bool) -> None:
        """Make the parts that hold the cache."""
        self._verifier = Verifier(self.model, cache, self._sampler, use_graphs=graphs)
        self._lookahead = Lookahead(self._verifier, self._guard)
        self._scheduler = Scheduler(cache, self._width, self._link)
        self._live = self._scheduler.live
        #: The revision of the model that the stored prefixes were computed with.
        self._revision = self._verifier.watch.revision

    def _require_awake(self) -> None:
        if self._asleep:
            raise StepError("the worker is asleep and has no cache; call wake first")

    def _capture(self, example: Request, rows: int) -> None:
        draft = self.drafter.warmup(rows) if self.drafter is not None else None
        forms: list[object] = [draft] if draft else [[[0] * (self._width - 1)] * rows]
        forms += [] if draft else [[NO_GUESS] * rows]
        for width in reversed(self._tuner.widths if self._tuner else [self._width]):
            for form in forms:
                drafted = self._read([example] * rows, form, width)
                self._verifier.capture(example, drafted, self._link.hidden_layers)

    def _stream_all(self, stats: Stats | None) -> Iterator[Update]:
        identity, submitted = object(), 0

        def cancel_own() -> None:
            if self._latest_stream is identity:
                known = [*self._live, *self._outbox.unread]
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
        if not self._live:
            return
        self._link.attach(self)
        try:
            with torch.no_grad(), autocast_for(self.cache):
                failed = self._advance(stats)
            interrupt.deliver()
        except BaseException as error:
            for request in self._live:
                request.error = f"a step raised {error!r}"
            self._outbox.take()
            try:
                self._finish(dict.fromkeys(self._live, "error"))
            finally:
                with suppress(StepError):  # Faults left on the device would fail a later request.
                    self.cache.check()
            raise
        if failed:
            raise _error_of(failed)

    def _advance(self, stats: Stats) -> list[Request]:
        """Run one step. Returns the requests that failed, unless a stream will report them."""
        start = perf_counter()
        self._follow_model()
        layers = self._link.hidden_layers
        early = self._lookahead.under_way(layers)
        decoding, chunks = (early, {}) if early else self._scheduler.next_batch(stats)
        size = bucket(len(decoding), self._scheduler.most_running)
        width = self._tuner.choose(size) if self._tuner and decoding else None
        stays_plain = (self.drafter is None or width == 1) and self._lookahead.is_possible
        following = self._scheduler.following(decoding) if stays_plain else []
        if early or following:
            width = 1  # Even if the tuner now wants more, since this step may have started.
            meanwhile = self._link.meanwhile(decoding)
            verified = self._lookahead.decode(decoding, following, layers, meanwhile)
        else:
            verified = self._draft_and_verify(decoding, chunks, width, stats)
        stats.steps += 1
        stats.graph_steps += verified.replayed
        stats.decode_rows += len(decoding)
        stats.prompt_tokens += sum(chunks.values())

        ended = self._take_tokens(verified, stats)
        sound = [request for request in decoding if request.error is None]
        self._link.after_accept(sound, verified, hold=width == 1)
        self._link.hand_over(request for request in ended if request.error is None)
        self._link.after_prompt([request for request in chunks if request.error is None], verified)
        if self._tuner and width:
            nodes = (node for request in decoding for node in verified.outcomes[request].nodes)
            self._tuner.learn(size, width, nodes, None if chunks else perf_counter() - start)

        for request in {**chunks, **ended}:
            if request.output and request.error is None:
                self._scheduler.prefixes.store(request, ended=request in ended)
        failed = [r for r in ended if r.error is not None and r not in self._outbox.queues]
        self._finish(ended)
        return failed

    def _draft_and_verify(
        self, decoding: list[Request], chunks: dict[Request, int], width: int | None, stats: Stats
    ) -> Verified:
        drafted = None
        if decoding:
            drafted = self._read(decoding, self._link.draft(decoding, width), width or self._width)
            stats.drafted += sum(drafted.widths) - len(decoding)
        layers, meanwhile = self._link.hidden_layers, self._link.meanwhile(decoding)
        return self._verifier.verify(decoding, drafted, chunks, layers, meanwhile)

    def _read(self, requests: Sequence[Request], draft: object, width: int) -> Drafted:
        reader = DraftReader(self._width, width, self.model.vocab_size, self.cache.device)
        return reader.read(requests, draft)

    def _take_tokens(self, verified: Verified, stats: Stats) -> dict[Request, FinishReason]:
        """Add a step's tokens to their requests. Returns the requests that end, and why."""
        ended: dict[Request, FinishReason] = {}
        for request, (_, nodes, tokens, error, stopped) in verified.outcomes.items():
            request.num_cached += len(nodes)
            if tokens:
                stats.new_tokens += len(tokens)
                stats.accepted += len(tokens) - 1
                request.output += tokens
                self._outbox.post(request, tokens)
            if (rivals := self._sampler.rules[request].rivals) is not None:
                logprobs, row, path = verified.logprobs[request]
                logprobs.add_to(request, row, path[: len(tokens)], rivals)
            if error is not None:
                request.error, ended[request] = error, "error"
            elif stopped or not request.remaining:
                ended[request] = "stop" if stopped else "length"
        return ended

    def _follow_model(self) -> None:
        """Make sure that no graph and no stored prefix outlives the model that it came from."""
        if self.model is not self._verifier.model:
            self._lookahead.discard()
            self._verifier = Verifier(self.model, self.cache, self._sampler, use_graphs=self.graphs)
            self._lookahead, self._revision = Lookahead(self._verifier, self._guard), -1
        watch = self._verifier.watch
        watch.look()
        if self.cache.config.num_checkpoints and self._scheduler.may_admit:
            watch.probe()
        if self._revision != watch.revision:
            self.cache.clear_prefixes()
            self._revision = watch.revision

    def _require_own(self, request: Request) -> None:
        is_request = isinstance(request, Request)
        if not (is_request and (request.finish_reason or request in self._live)):
            raise StepError(f"{request!r} is not this worker's; pass what submit returned")

    def _require_all_read(self, requests: Collection[Request]) -> None:
        """Raise unless each unfinished request belongs either to a stream or to `requests`."""
        queues, live = self._outbox.queues, self._live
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
        self._finish({r: "cancelled" for r in requests if r in self._live})

    def _finish(self, reasons: dict[Request, FinishReason]) -> None:
        with ExitStack() as releases:  # One hook that raises must not stop the rest.
            for request, reason in reasons.items():
                request.finish_reason = reason
                self._sampler.remove(request)
                self._outbox.close(request)
                releases.callback(self._link.release, request)
                self._scheduler.remove(request)
            if reasons and not self._live:
                self._lookahead.discard()


def _error_of(failed: Sequence[Request]) -> StepError:
    others = f" ({len(failed) - 1} more ended with errors)" if len(failed) > 1 else ""
    return StepError(f"{failed[0]!r} has ended: {failed[0].error}{others}")
