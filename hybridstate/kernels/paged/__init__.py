"""Attention over paged keys and values. `twins` and `gpu` have the same functions.

Node i of a row is stored at `position + i`, whatever its depth, until its path is moved together.
"""

import importlib
from types import ModuleType

from hybridstate.kernels.buffers import Buffers

MAX_HEAD_DIM = 256


def backend_of(buffers: Buffers) -> ModuleType:
    name = {"triton": "gpu", "torch": "twins"}[buffers.backend]
    return importlib.import_module(f"{__name__}.{name}")
