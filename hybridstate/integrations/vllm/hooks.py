"""Where the plugin enters every process of vLLM. Only a worker goes on to `worker_hooks`."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from hybridstate.errors import ConfigError
from hybridstate.integrations.plugins import SWITCH
from hybridstate.integrations.vllm.support import require_support
from hybridstate.integrations.vllm.wrapping import around


@functools.cache
def install() -> None:
    @around("vllm.v1.worker.worker_base.WorkerWrapperBase.init_device")
    def enter_worker(original: Callable[..., None], self: Any) -> None:
        require_support(self.vllm_config)
        original(self)
        # Importing vLLM's layers may start CUDA, which its other processes must not do.
        importlib.import_module(f"{__package__}.worker_hooks")

    @around("vllm.v1.request.Request.__init__")
    def refuse_sessions(
        original: Callable[..., None], self: Any, *args: Any, **kwargs: Any
    ) -> None:
        """A session's next input would run as a prompt on a state that lacks its ring's tokens."""
        original(self, *args, **kwargs)
        if self.resumable:
            raise ConfigError(
                "hybridstate cannot serve streaming input; send each turn as a request with the "
                f"whole text, or unset {SWITCH}"
            )
