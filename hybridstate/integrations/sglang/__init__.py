"""The plugin for SGLang. SGLang calls `register` in each of its processes; see docs/sglang.md."""

from hybridstate.integrations.plugins import hook_into

__all__ = ["register"]

RELEASE = "1.0.1"


def register() -> None:
    """Hook hybridstate into SGLang if `HYBRIDSTATE=1`. If that fails, SGLang does not start."""
    hook_into("SGLang", RELEASE)
