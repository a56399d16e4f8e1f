"""Keeps a worker's bookkeeping whole: one thread at a time, and no Ctrl-C in the middle of it."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from hybridstate.errors import StepError

#: A second Ctrl-C this many seconds after the first is not held, so a hung model can be stopped.
PATIENCE = 1.0


class HeldInterrupt:
    """Within this context, Ctrl-C waits for `deliver` or for the end of the context."""

    _handler: Any = None
    _arrived_at: float | None = None

    def __enter__(self) -> "HeldInterrupt":
        # Python runs signal handlers only on the main thread, so the others need no protection.
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._hold)
        return self

    def __exit__(self, *error: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            self.deliver()

    def deliver(self, frame: FrameType | None = None) -> None:
        """Run the program's own handler if a Ctrl-C is waiting. It usually raises."""
        if self._arrived_at is not None:
            self._arrived_at = None
            self._handler(signal.SIGINT, frame)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._arrived_at is None:
            self._arrived_at = time.monotonic()
        elif time.monotonic() - self._arrived_at > PATIENCE:
            self.deliver(frame)


class CallGuard:
    """Lets one call at a time into a worker."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: int | None = None
        self._postponed: deque[Callable[[], None]] = deque()

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    @contextmanager
    def call(self, name: str, *, within_step: bool = False) -> Iterator[HeldInterrupt]:
        """Guard the call `name`. With `within_step`, a drafter's hook may make it too."""
        with HeldInterrupt() as interrupt:
            if self._lock.acquire(blocking=False):
                try:
                    self._catch_up()
                    yield interrupt
                finally:
                    self._leave()
            elif self._thread != threading.get_ident():
                raise StepError(
                    f"{name} was called while another thread is inside this worker; put a lock "
                    "around the worker's calls, or give each thread its own worker"
                )
            elif within_step:
                yield interrupt
            else:
                raise StepError(f"{name} was called from inside a step; call it between steps")

    def when_free(self, action: Callable[[], None]) -> None:
        """Run `action` now, or after the call in progress. A finaliser may use it at any moment."""
        with HeldInterrupt():
            self._postponed.append(action)
            if self._lock.acquire(blocking=False):
                self._leave()

    def _catch_up(self) -> None:
        self._thread = threading.get_ident()
        while self._postponed:
            self._postponed.popleft()()

    def _leave(self) -> None:
        try:
            self._catch_up()
        finally:
            self._thread = None
            self._lock.release()
