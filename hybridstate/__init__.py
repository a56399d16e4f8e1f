"""The recurrent state of hybrid models during speculative decoding: verify, then promote."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybridstate.config import CacheConfig
    from hybridstate.errors import (
        CapacityError,
        ConfigError,
        HybridStateError,
        StateFileError,
        StepError,
        TransferError,
    )
    from hybridstate.managers import (
        Extend,
        Frame,
        HybridCacheManager,
        Offloaded,
        RecurrentCacheManager,
        SlotCacheManager,
        SlotPolicy,
        SlotStep,
        Step,
        Verify,
    )
    from hybridstate.memory import BufferSpec, MemoryPlan
    from hybridstate.mixers import Attention, GatedDelta, KimiDelta, Mamba2, MixerWeights
    from hybridstate.state import RequestState

__all__ = [
    "Attention",
    "BufferSpec",
    "CacheConfig",
    "CapacityError",
    "ConfigError",
    "Extend",
    "Frame",
    "GatedDelta",
    "HybridCacheManager",
    "HybridStateError",
    "KimiDelta",
    "Mamba2",
    "MemoryPlan",
    "MixerWeights",
    "Offloaded",
    "RecurrentCacheManager",
    "RequestState",
    "SlotCacheManager",
    "SlotPolicy",
    "SlotStep",
    "StateFileError",
    "Step",
    "StepError",
    "TransferError",
    "Verify",
]

# An engine imports this package to find its plugin, even when the plugin is switched off. So
# nothing is loaded, torch included, until one of these names is used.
_EXPORTING_MODULES = ("errors", "mixers", "memory", "config", "state", "managers")
_PUBLIC_MODULES = ("kernels", "parallel")


def __getattr__(name: str) -> Any:
    if name == "generate":  # It needs transformers, so `import *` must not ask for it.
        from hybridstate.integrations.transformers import generate

        return generate
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for module in _EXPORTING_MODULES if name in __all__ else ():
        if value := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
            globals()[name] = value
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_PUBLIC_MODULES, "generate"})
