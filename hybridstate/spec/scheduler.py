"""Which requests hold a place in the cache, and which of their tokens run next."""

from collections import deque

from hybridstate.errors import CapacityError
from hybridstate.managers import HybridCacheManager, RecurrentCacheManager
from hybridstate.spec.request import Request


class Scheduler:
    """First come, first served. A request starts once the pages for its longest run are spare."""

    def __init__(self, cache: RecurrentCacheManager, width: int) -> None:
        self.cache = cache
        self.width = width
        self.waiting: deque[Request] = deque()
        #: Each running request and the pages promised to it.
        self.running: dict[Request, int] = {}
        config = cache.config
        self._most_running = min(config.max_requests, config.max_step_tokens // width)
        self._spare_pages = config.num_pages

    def requests(self) -> list[Request]:
        return [*self.running, *self.waiting]

    def add(self, request: Request) -> None:
        config, pages = self.cache.config, self._pages(request)
        what = f"a prompt of {len(request.prompt):,} tokens and {request.max_new_tokens:,} new ones"
        if pages > config.num_pages:
            raise CapacityError(
                f"{what} may need {pages:,} pages and the cache has {config.num_pages:,}; "
                "raise num_pages or ask for fewer tokens"
            )
        if pages and self._reach(request) > config.max_length:
            raise CapacityError(
                f"{what} may pass max_length={config.max_length:,}; raise it, or ask for less"
            )
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._spare_pages += self.running.pop(request)
            self.cache.free(request)
        else:
            self.waiting.remove(request)

    def next_batch(self) -> tuple[list[Request], dict[Request, int]]:
        """Every request that is decoding, and as many prompt tokens as fit beside them."""
        while self.waiting and self._has_room(self.waiting[0]):
            self._admit(self.waiting[0])
            self.waiting.popleft()
        decoding = [request for request in self.running if request.output]
        budget = self.cache.config.max_step_tokens - len(decoding) * self.width
        chunks = {}
        for request in self.running:
            if budget and not request.output:
                chunks[request] = min(budget, len(request.prompt) - request.num_cached)
                budget -= chunks[request]
        return decoding, chunks

    def _has_room(self, request: Request) -> bool:
        return len(self.running) < self._most_running and self._pages(request) <= self._spare_pages

    def _admit(self, request: Request) -> None:
        self.cache.allocate(request)
        self.running[request] = self._pages(request)
        self._spare_pages -= self.running[request]

    def _reach(self, request: Request) -> int:
        return reach(len(request.prompt), request.max_new_tokens, self.width)

    def _pages(self, request: Request) -> int:
        if not isinstance(self.cache, HybridCacheManager):
            return 0
        return -(-self._reach(request) // self.cache.config.page_size)


def reach(prompt_tokens: int, max_new_tokens: int, width: int) -> int:
    """The most tokens that a request holds: its last row starts at its last token but one."""
    return prompt_tokens + (max_new_tokens - 2 + width if max_new_tokens > 1 else 0)
