"""Requests, steps, and every check on how they are used."""

from hybridstate.managers.recurrent import RecurrentCacheManager
from hybridstate.managers.rows import Extend, Verify
from hybridstate.managers.step import Frame, Step

__all__ = ["Extend", "Frame", "RecurrentCacheManager", "Step", "Verify"]
