"""New tokens on their way to whoever reads them."""

from collections import deque
from collections.abc import Iterable

from hybridstate.spec.request import Request

Update = tuple[Request, list[int]]


class Outbox:
    """A request's tokens go to the stream that owns it, or else wait for `SpecWorker.step`."""

    def __init__(self) -> None:
        self.unread: dict[Request, list[int]] = {}
        #: The queue of the stream that owns each unfinished request. No tokens means an error.
        self.queues: dict[Request, deque[Update]] = {}

    def subscribe(self, requests: Iterable[Request]) -> deque[Update]:
        queue: deque[Update] = deque()
        for request in requests:
            if request in self.unread:
                queue.append((request, self.unread.pop(request)))
            self.queues[request] = queue
            if request.finish_reason is not None:
                self.close(request)
        return queue

    def post(self, request: Request, tokens: list[int]) -> None:
        if request in self.queues:
            self.queues[request].append((request, tokens))
        else:
            self.unread.setdefault(request, []).extend(tokens)

    def close(self, request: Request) -> None:
        """Note that a request has ended. If it failed, the stream that owns it must hear."""
        queue = self.queues.pop(request, None)
        if queue is not None and request.error is not None:
            queue.append((request, []))

    def take(self) -> dict[Request, list[int]]:
        unread, self.unread = self.unread, {}
        return unread
