"""What surrounds every call on a manager: one thread at a time, and a repair after a failure."""

import weakref
from collections.abc import Callable
from functools import wraps
from threading import get_ident
from typing import Any, TypeVar, cast

import torch

from hybridstate.errors import HybridStateError, StepError
from hybridstate.kernels import Buffers
from hybridstate.kernels.hardware import capturing

Method = TypeVar("Method", bound=Callable[..., Any])


class Guard:
    """Our own errors are refusals, which have changed nothing. Any other exception, such as a
    KeyboardInterrupt, may have come at any line, so the guard then calls `repair`.
    """

    def __init__(self, buffers: Buffers, repair: Callable[[], None] | None = None) -> None:
        self.device = buffers.device
        #: Whether a kernel runs whole or not at all. Python code can be interrupted halfway.
        self.has_atomic_kernels = self.device.type == "cuda" and buffers.backend == "triton"
        #: The exceptions after which a layer may be run again.
        self.refusals: tuple[type[BaseException], ...] = (HybridStateError,)
        if self.has_atomic_kernels:  # A layer allocates before it changes any state.
            self.refusals += (torch.OutOfMemoryError,)
        # Steps refer to the guard, and must not keep a dropped cache's memory alive through it.
        self._repair = weakref.WeakMethod(repair) if repair else None
        self._needs_repair = False
        # A lock would not say whether this thread had taken it when an interrupt arrived.
        self._inside: dict[str, int] = {}
        #: Runs before every call. With it, a worker takes back a step that it has started early.
        self.before_call: Callable[[], None] | None = None

    def run(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        inside, thread = self._inside, get_ident()
        if inside.get("thread") == thread:  # A hook is calling back into its manager.
            return function(*arguments, **options)
        try:
            if inside.setdefault("thread", thread) != thread:
                raise StepError(
                    "another thread is inside a call on this cache; make all calls from one "
                    "thread, or hold a lock around them"
                )
            if self._needs_repair:
                self.repair()
            if self.before_call:
                self.before_call()
            result = function(*arguments, **options)
            del inside["thread"]
        except BaseException as error:
            if inside.get("thread") == thread:
                try:
                    if not isinstance(error, HybridStateError):
                        self.repair()
                finally:
                    del inside["thread"]
            raise
        return result

    def repair(self) -> None:
        """Make the books right again. If this is interrupted too, the next call starts it anew."""
        repair = self._repair and self._repair()
        if repair and not capturing(self.device):  # No call that can be captured moves the books.
            self._needs_repair = True
            repair()
            self._needs_repair = False

    def refuse_capture(self, call: str) -> None:
        if capturing(self.device):
            raise StepError(f"{call} cannot be captured in a graph; call it between replays")


def guarded(method: Method) -> Method:
    """Run a manager's method under the manager's `_guard`."""

    @wraps(method)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():  # The compiled graph calls this again when it runs.
            return method(self, *arguments, **options)
        return self._guard.run(method, self, *arguments, **options)

    return cast(Method, call)


def between_replays(method: Method) -> Method:
    """`guarded`, for a method that a CUDA graph cannot capture."""

    @wraps(method)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        self._guard.refuse_capture(method.__name__)
        return method(self, *arguments, **options)

    return guarded(cast(Method, call))
