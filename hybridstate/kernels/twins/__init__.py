"""The torch back end: a twin of each Triton launcher, with the same signature."""

from hybridstate.kernels.twins.convolution import convolve
from hybridstate.kernels.twins.cursors import accept, begin, set_parents, start_run
from hybridstate.kernels.twins.recurrence import prefill, verify
from hybridstate.kernels.twins.slot_begin import begin_slots
from hybridstate.kernels.twins.slot_commit import accept_slots, plan_folds, write_slots
from hybridstate.kernels.twins.states import (
    adopt,
    checkpoint,
    fold,
    gather_paths,
    restore_snapshots,
)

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
