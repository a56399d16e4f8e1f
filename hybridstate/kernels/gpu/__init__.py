"""The Triton back end. Each launcher sits under its kernel, and has a twin in `kernels.twins`."""

from hybridstate.kernels.gpu.convolution import convolve
from hybridstate.kernels.gpu.cursors import accept, begin, set_parents, start_run
from hybridstate.kernels.gpu.prefill import prefill
from hybridstate.kernels.gpu.slot_begin import begin_slots
from hybridstate.kernels.gpu.slot_commit import accept_slots, plan_folds, write_slots
from hybridstate.kernels.gpu.states import (
    adopt,
    checkpoint,
    fold,
    gather_paths,
    restore_snapshots,
)
from hybridstate.kernels.gpu.verify import verify

__all__ = [
    "accept",
    "accept_slots",
    "adopt",
    "begin",
    "begin_slots",
    "checkpoint",
    "convolve",
    "fold",
    "gather_paths",
    "plan_folds",
    "prefill",
    "restore_snapshots",
    "set_parents",
    "start_run",
    "verify",
    "write_slots",
]
