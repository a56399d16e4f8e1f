"""The plugin for SGLang. SGLang calls `register` in each of its processes; see docs/sglang.md."""

import traceback

from hybridstate.integrations.plugins import SWITCH, Refusal, is_on, require_release

__all__ = ["register"]

RELEASE = "1.0.1"


def register() -> None:
    """Hook hybridstate into SGLang if `HYBRIDSTATE=1`. If that fails, SGLang does not start."""
    if not is_on(SWITCH):
        return
    try:
        require_release("sglang", RELEASE)
        from hybridstate.integrations.sglang.hooks import install

        install()
    except Exception as error:
        traceback.print_exc()
        raise Refusal(
            f"hooking into SGLang failed with {error!r}",
            f"reinstall hybridstate and an unmodified sglang=={RELEASE}",
        ) from error
