"""The plugin for vLLM. vLLM calls `register` in each of its processes; see docs/vllm.md."""

from hybridstate.integrations.plugins import hook_into

__all__ = ["register"]

RELEASE = "0.35.0"


def register() -> None:
    """Hook hybridstate into vLLM if `HYBRIDSTATE=1`. If that fails, vLLM does not start."""
    hook_into("vLLM", RELEASE)
