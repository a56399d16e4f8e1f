"""Wrapping one of vLLM's functions, which has no registry of hooks for that."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

Hook = TypeVar("Hook", bound=Callable[..., Any])


def around(target: str) -> Callable[[Hook], Hook]:
    """Wrap the function with this dotted name. The hook takes it, and then its arguments.

    It takes effect at once, and so only once, as a module is imported only once.
    """
    path, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(path)
    found = vars(owner)[name]
    original = found.__func__ if isinstance(found, classmethod) else found

    def place(hook: Hook) -> Hook:
        @functools.wraps(original)
        def wrapped(*arguments: Any, **options: Any) -> Any:
            return hook(original, *arguments, **options)

        setattr(owner, name, classmethod(wrapped) if isinstance(found, classmethod) else wrapped)
        return hook

    return place
