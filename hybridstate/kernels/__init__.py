"""Stateless functions on tensors, for an engine that keeps its own manager.

A step is `begin`; then `convolve`, `verify` and `prefill` in each layer; then `commit`. They check
shapes and ranges, but not the order of calls: that is the managers' job.
"""

from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.compiling import warmup
from hybridstate.kernels.functions import begin, check, commit, fold, reset
from hybridstate.kernels.integers import decode_state, encode_state
from hybridstate.kernels.layers import convolve, prefill, verify
from hybridstate.kernels.rows import Rows

__all__ = [
    "Buffers",
    "Rows",
    "begin",
    "check",
    "commit",
    "convolve",
    "decode_state",
    "encode_state",
    "fold",
    "prefill",
    "reset",
    "verify",
    "warmup",
]
