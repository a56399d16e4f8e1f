"""The recurrent state of hybrid models during speculative decoding: verify, then promote."""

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
    "StateFileError",
    "Step",
    "StepError",
    "TransferError",
    "Verify",
]
