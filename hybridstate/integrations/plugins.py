"""What the engines' plugins share: their switches, and how they stop a start.

An engine imports this module whether or not the plugin is on, so it loads nothing heavy.
"""

import os
from importlib import metadata

SWITCH = "HYBRIDSTATE"
ON, OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


class Refusal(SystemExit):
    """Stops the engine's start. Engines log a plugin's `Exception` and go on without it."""

    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(refusal_text(cause, cure))


def refusal_text(cause: str, cure: str) -> str:
    return f"hybridstate cannot run: {cause}; {cure}, or unset {SWITCH} to start without it"


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value.strip().lower() not in ON + OFF:
        raise Refusal(f"{variable} is {value!r}", "set it to 1 or 0")
    return value.strip().lower() in ON


def require_release(engine: str, release: str) -> None:
    """A plugin relies on an engine's internals, so it runs only in the release that was tested."""
    found = metadata.version(engine)
    if (
        found.partition("+")[0] != release
    ):  # a local build, such as 1.0.1+cu130, has the same source
        raise Refusal(
            f"it supports {engine} {release}, and this is {found}",
            f"pip install {engine}=={release}",
        )
