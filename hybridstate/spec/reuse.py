"""Where a prompt's state is worth keeping. A recurrent state cannot be cut back afterwards."""

from collections.abc import Hashable
from itertools import takewhile
from operator import eq

from hybridstate.managers import Extend, RecurrentCacheManager
from hybridstate.spec.request import Request

#: Prompts share a few first tokens by chance, and so short a prefix is not worth a checkpoint.
SHORTEST_SHARED = 8


class PrefixPolicy:
    """Keeps a prompt's state just before its last token, and where it parts from an earlier one.

    The first serves the same prompt again, whose last token must run to give logits. The second
    serves further prompts that begin alike, such as those with one system prompt.
    """

    def __init__(self, cache: RecurrentCacheManager) -> None:
        self._cache = cache
        #: The request that started last, and where it parted from those before it.
        self._latest: tuple[Request, int] | None = None

    def start(self, request: Request) -> None:
        """Add a request to the cache, from its longest stored prefix."""
        cache, namespace = self._cache, request.namespace
        usable = request.prompt[:-1] if cache.config.num_checkpoints else []
        shared = cache.shared_prefix(usable, namespace=namespace) if usable else 0
        request.num_cached = cache.allocate_from_prefix(request, usable, namespace=namespace)
        if not usable:
            return
        # A prompt that is still running is not stored yet, so the cache cannot compare with it.
        other, parted = self._latest or (request, 0)
        if other is request or other.output or other.finish_reason or other.namespace != namespace:
            parted = 0
        else:
            shared = max(shared, sum(takewhile(bool, map(eq, usable, other.prompt))))
        self._latest = request, shared
        wanted = {len(usable)}
        if shared >= SHORTEST_SHARED and shared != parted:
            wanted.add(shared)
        request.keep_at = tuple(sorted(length for length in wanted if length > request.num_cached))

    def store(self, request: Request, *, ended: bool) -> None:
        """Offer a request's states to later ones, after its prompt or at its end."""
        if self._cache.config.num_checkpoints:
            tokens = request.tokens(0, storable(request, ended=ended))
            self._cache.store_prefix(request, tokens, namespace=request.namespace)


def storable(request: Request, *, ended: bool) -> int:
    """The state after a whole prompt would take a checkpoint to save one token, so it is left."""
    return request.num_cached if ended else len(request.prompt) - 1


def chunk_size(request: Request, budget: int) -> int:
    """The prompt tokens to run next. A row keeps one state, so it ends before a second one."""
    start = request.num_cached
    size = min(budget, len(request.prompt) - start)
    crossed = [length for length in request.keep_at if start < length <= start + size]
    return crossed[0] - start if len(crossed) > 1 else size


def chunk_row(name: Hashable, request: Request, start: int, size: int, lag: int = 0) -> Extend:
    """The row for a chunk of a prompt, in a cache that leaves out its first `lag` tokens."""
    for length in request.keep_at:
        if start < length <= start + size:
            return Extend(name, size, checkpoint=(length - lag, None))
    return Extend(name, size)
