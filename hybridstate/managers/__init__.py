"""Requests, steps, and every check on how they are used."""

from hybridstate.managers.hybrid import HybridCacheManager
from hybridstate.managers.lanes import SlotStep
from hybridstate.managers.offload import Offloaded
from hybridstate.managers.recurrent import RecurrentCacheManager
from hybridstate.managers.rows import Extend, Verify
from hybridstate.managers.slots import SlotCacheManager
from hybridstate.managers.step import Frame, Step
from hybridstate.pools.slots import SlotPolicy

__all__ = [
    "Extend",
    "Frame",
    "HybridCacheManager",
    "Offloaded",
    "RecurrentCacheManager",
    "SlotCacheManager",
    "SlotPolicy",
    "SlotStep",
    "Step",
    "Verify",
]
