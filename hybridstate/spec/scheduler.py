"""The part of the worker that decides which requests are in the cache, and what runs next."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from hybridstate.config import MAX_LENGTH
from hybridstate.errors import CapacityError
from hybridstate.managers import HybridCacheManager, Offloaded, RecurrentCacheManager
from hybridstate.spec.link import DrafterLink
from hybridstate.spec.request import Request, Stats
from hybridstate.spec.reuse import PrefixPolicy, chunk_size

#: A request starts, or comes back, only if all could then grow by this many tokens.
HEADROOM = 64


@dataclass
class _Samples:
    """Requests with one prompt. One runs all of it but the last token, and the others fork that."""

    waiting: set[Request]
    source: Request | None = None


class Scheduler:
    """First come, first served. When pages run out, the youngest requests wait on the host.

    Shared pages count once for each request, since a drafter's cache may not share them.
    """

    def __init__(self, cache: RecurrentCacheManager, width: int, drafter: DrafterLink) -> None:
        self.cache, self.width, self._drafter = cache, width, drafter
        #: Every request that has not ended. Each is also waiting, running or preempted.
        self.live: dict[Request, None] = {}
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        #: Each running request, oldest first, and the pages that only its stored prefix holds.
        self.running: dict[Request, int] = {}
        #: Youngest first. Nothing new starts while any is here.
        self.preempted: dict[Request, Offloaded] = {}
        self._samples: dict[Request, _Samples] = {}
        self.prefixes, config = PrefixPolicy(cache), cache.config
        self.most_running = min(config.max_requests, config.max_step_tokens // width)
        self._paged = isinstance(cache, HybridCacheManager)

    @property
    def may_admit(self) -> bool:
        """Whether the oldest waiting request would start now."""
        if not self._has_place():
            return False
        return self._pages(next(iter(self.waiting)), HEADROOM) <= self._spare_pages(HEADROOM)

    def add(self, requests: Sequence[Request]) -> None:
        """Queue the samples of one prompt, or none of them."""
        request = requests[0]
        config, pages = self.cache.config, self._pages(request, MAX_LENGTH)
        what = f"a prompt of {len(request.prompt):,} tokens and {request.max_new_tokens:,} new ones"
        if pages and self._reach(request) > config.max_length:
            raise CapacityError(
                f"{what} may pass max_length={config.max_length:,}; raise it, or ask for less"
            )
        if pages > config.num_pages:
            raise CapacityError(
                f"{what} may need {pages:,} pages and the cache has {config.num_pages:,}; "
                "raise num_pages (or make_worker's max_tokens), or ask for fewer tokens"
            )
        self.live.update(dict.fromkeys(requests))
        self.waiting.update(dict.fromkeys(requests))
        if len(requests) > 1 and len(request.prompt) > 1:
            self._samples.update(dict.fromkeys(requests, _Samples(set(requests))))

    def remove(self, request: Request) -> None:
        """Forget a request, even one that an error caught on its way from one place to another."""
        if request in self.cache:
            self.cache.free(request)
        for place in (self.waiting, self.running, self.preempted, self.live):
            place.pop(request, None)
        if samples := self._samples.pop(request, None):
            samples.waiting.discard(request)

    def next_batch(self, stats: Stats) -> tuple[list[Request], dict[Request, int]]:
        """Every request that is decoding, and as many prompt tokens as fit beside them."""
        if self._has_place():
            stats.reused_tokens += self._admit()
        stats.preemptions += self._preempt()
        if self.preempted:
            self._resume()
        decoding = [request for request in self.running if request.output]
        budget = self.cache.config.max_step_tokens - len(decoding) * self.width
        chunks = {}
        for request in self.running:
            if budget and not request.output:
                size = chunk_size(request, budget)
                samples = self._samples.get(request)
                if samples and samples.waiting and samples.source is request:
                    size = min(size, len(request.prompt) - 1 - request.num_cached)
                if size:
                    chunks[request], budget = size, budget - size
        if not (decoding or chunks):
            # No fork has room beside its source, so that goes on, and the next sample starts anew.
            chunks[next(iter(self.running))] = 1
        return decoding, chunks

    def following(self, decoding: Sequence[Request]) -> list[Request]:
        """The next step's rows if none of these stops, or none if that step has more to do."""
        going_on = [request for request in decoding if request.remaining > 1]
        if len(decoding) < len(self.running) or self.preempted or self._spare_pages(1) < 0:
            return []
        may_start = self.waiting and (len(going_on) < len(decoding) or self.may_admit)
        return [] if may_start else going_on

    def _has_place(self) -> bool:
        return bool(self.waiting) and not self.preempted and len(self.running) < self.most_running

    def _preempt(self) -> int:
        spare = self._spare_pages(0)
        leaving = []
        for request in reversed(self.running):
            if spare >= 0:
                break
            leaving.append(request)
            spare += self._pages(request, 0) + self.running[request]
        if leaving:
            for request, offloaded in zip(leaving, self.cache.offload(leaving), strict=True):
                del self.running[request]
                self.preempted[request] = offloaded
            self._drafter.preempt(leaving)
        return len(leaving)

    def _resume(self) -> None:
        spare, returning = self._spare_pages(HEADROOM), []
        for request in reversed(self.preempted):
            spare -= self._pages(request, HEADROOM)
            if spare < 0:
                break
            returning.append(request)
        if returning:
            self.cache.restore([self.preempted[request] for request in returning])
            for request in returning:
                del self.preempted[request]
                self.running[request] = 0
            self._drafter.resume(returning)

    def _admit(self) -> int:
        """Start the waiting requests that fit. Returns how many of their tokens need not run."""
        config, spare, reused = self.cache.config, self._spare_pages(HEADROOM), 0
        for request in list(islice(self.waiting, self.most_running - len(self.running))):
            spare -= self._pages(request, HEADROOM)
            if spare < 0:
                break
            samples, kept = self._samples.get(request), 0
            source = samples.source if samples else None
            if source is None or source.output or source not in self.running:
                self.prefixes.start(source := request)
                kept = int(self._paged and request.num_cached % config.page_size > 0)
            elif source.num_cached == len(source.prompt) - 1:
                self.cache.fork(source, request)
                request.num_cached = source.num_cached
                self._drafter.fork(source, request)
            else:
                continue  # It keeps its place and its pages while its source runs the prompt.
            if samples:
                samples.source = source
                samples.waiting.remove(request)
            del self.waiting[request]
            self.running[request] = kept
            spare -= kept
            reused += request.num_cached
        return reused

    def _spare_pages(self, growth: int) -> int:
        if not self._paged:
            return 0
        held = sum(self._pages(request, growth) + kept for request, kept in self.running.items())
        return self.cache.config.num_pages - held

    def _reach(self, request: Request) -> int:
        return reach(len(request.prompt), request.max_new_tokens, self.width)

    def _pages(self, request: Request, growth: int) -> int:
        """For the request's prompt, its next row, and `growth` more tokens if it may have them."""
        tokens = max(len(request.prompt), request.num_cached) + self.width + growth
        return -(-min(tokens, self._reach(request)) // self.cache.config.page_size) * self._paged


def reach(prompt_tokens: int, max_new_tokens: int, width: int) -> int:
    """The most tokens that a request holds: its last row starts at its last token but one."""
    return prompt_tokens + (max_new_tokens - 2 + width if max_new_tokens > 1 else 0)
