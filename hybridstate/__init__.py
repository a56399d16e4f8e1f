"""The recurrent state of hybrid models during speculative decoding: verify, then promote."""

from hybridstate.config import CacheConfig
from hybridstate.errors import (
    CapacityError,
    ConfigError,
    HybridStateError,
    StateFileError,
    StepError,
)
from hybridstate.memory import BufferSpec, MemoryPlan
from hybridstate.mixers import Attention, GatedDelta, KimiDelta, Mamba2, MixerWeights

__all__ = [
    "Attention",
    "BufferSpec",
    "CacheConfig",
    "CapacityError",
    "ConfigError",
    "GatedDelta",
    "HybridStateError",
    "KimiDelta",
    "Mamba2",
    "MemoryPlan",
    "MixerWeights",
    "StateFileError",
    "StepError",
]
