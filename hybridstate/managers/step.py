"""A step in progress, and the frames that give one fixed addresses for CUDA graphs.

Callers see a `Step` and a `Frame`. The objects are the subclasses here, whose other attributes are
for the managers alone.
"""

import weakref
from abc import abstractmethod

import numpy as np
import torch

from hybridstate.errors import CapacityError, StepError
from hybridstate.kernels import Buffers, Rows
from hybridstate.kernels import rows as table
from hybridstate.kernels.backend import backend_of
from hybridstate.kernels.checks import check_parents
from hybridstate.kernels.hardware import capturing
from hybridstate.kernels.traced import handle_of
from hybridstate.managers.guard import Guard
from hybridstate.managers.packing import PackedRows
from hybridstate.managers.phases import CLOSED, Phase, closed_error
from hybridstate.managers.rows import RequestRow

# The stages of a layer, as bits.
CONVOLVE = 1
RECUR = 2
ATTEND = 4
STAGE_NAMES = {CONVOLVE: "convolve", RECUR: "recur", ATTEND: "attend"}


class Step:
    """One pass of some rows through the layers. `begin_step` makes it."""

    #: The rows, in the order of their tokens.
    rows: tuple[RequestRow, ...]
    #: The first dimension of the step's inputs and outputs, a frame's padding included.
    num_tokens: int

    @abstractmethod
    def set_parents(self, parents: torch.Tensor) -> None:
        """Make every Verify row a tree, from a device tensor `[verify_rows, width]`.

        It may be captured, and comes before the first layer. A frame's step also takes
        `[num_rows, width]`, one line per row. Entries past a row's own width are ignored.
        """


class Frame:
    """Fixed addresses and launch shapes for steps of up to `num_rows` rows of up to `width` tokens.

    Inputs and outputs always have `num_rows * width` tokens: the rows', packed, then padding.
    """

    num_rows: int
    width: int
    trees: bool
    #: The frame's one step, which `begin_step(rows, frame=frame)` refills and returns.
    step: Step


class StepRecord(Step):
    def __init__(self, buffers: Buffers, guard: Guard, frame: "FrameRecord | None") -> None:
        # The reference is weak, so that dropping a cache frees its memory at once.
        self._buffers, self.guard, self.frame = weakref.ref(buffers), guard, frame
        self.phase, self.trace_handle = Phase.NEW, handle_of(self)

    def fill(self, serial: int, packed: PackedRows, launch: Rows, lane: int | None) -> None:
        self.phase, self.rows, self.num_tokens = Phase.NEW, packed.rows, launch.num_tokens
        self.serial, self.packed, self.sizes, self.launch = serial, packed, packed.sizes, launch
        #: The number of the table that it holds, unless it has a frame or has given it back.
        self.lane = lane
        #: The numbers of the rows whose request has since been freed or overwritten.
        self.dropped: list[int] = []
        #: The stages that each layer has run.
        self.ran: dict[int, int] = {}
        self.borrowed: set[int] = set()
        #: Whether a layer or `positions` has used the rows' shapes, in this step or in a graph.
        self.shapes_used = False
        self._set_parents_called = False

    @property
    def live(self) -> np.ndarray:
        """Which rows have not been dropped."""
        live = np.ones(len(self.rows), np.bool_)
        live[self.dropped] = False
        return live

    @property
    def has_live_rows(self) -> bool:
        return len(self.dropped) < len(self.rows)

    @property
    def has_device_trees(self) -> bool:
        return self._set_parents_called or (self.frame is not None and self.frame.sets_parents)

    def require_open(self) -> None:
        if self.phase in CLOSED:
            raise closed_error(self.phase, self.packed.names())

    def is_recording(self) -> bool:
        """Whether a graph is being captured, which only a frame without rows may be part of."""
        if not capturing(self.guard.device):
            return False
        if self.frame is None or self.rows:
            raise StepError(
                "capture with a frame and no rows, begin_step([], frame=cache.frame(...)); "
                "otherwise every replay would repeat these requests' tokens"
            )
        return True

    def is_per_frame_row(self, values: object) -> bool:
        """Whether `values` has one entry for each of a frame's rows, not for each Verify row."""
        if self.frame is None or getattr(values, "ndim", 1) == 0:
            return False
        return hasattr(values, "__len__") and len(values) == self.frame.num_rows

    def drop(self, ring: int) -> None:
        """Turn a request's row into padding, which outputs zero and touches nothing."""
        self.launch = self.launch._replace(kinds=self.launch.kinds | table.PADDING)
        for number in np.flatnonzero(self.packed.rings == ring).tolist():
            self.launch.table[number, table.KIND].fill_(table.PADDING)
            if number not in self.dropped:
                self.dropped.append(number)

    def set_parents(self, parents: torch.Tensor) -> None:
        if (buffers := self._buffers()) is None:
            raise StepError("this step's cache is gone; keep the cache while its steps are in use")
        self.guard.run(self._set_parents, buffers, parents)

    def _set_parents(self, buffers: Buffers, parents: torch.Tensor) -> None:
        self.require_open()
        frame, sizes, recording = self.frame, self.sizes, self.is_recording()
        if frame is not None:
            frame.require_trees()
        if self.shapes_used:
            raise StepError(
                "set_parents must come before the step's first layer and its positions"
                + ("; call begin_step([], frame=frame) before each capture" if recording else "")
            )
        by_row = self.is_per_frame_row(parents)
        check_parents(buffers, parents, len(self.launch.table) if by_row else sizes.num_waiting)
        widest = frame.width if frame and recording else sizes.widths[sizes.waits].max(initial=0)
        if parents.shape[1] < widest:
            raise StepError(
                f"parents has {parents.shape[1]} columns, but a row may be {widest} wide"
            )
        if frame is not None and recording:
            frame.sets_parents = True
        if len(parents):
            self.launch, self._set_parents_called = self.launch._replace(trees=True), True
            backend_of(buffers).set_parents(buffers, self.launch, parents, by_row)


class FrameRecord(Frame):
    step: StepRecord

    def __init__(self, buffers: Buffers, guard: Guard, launch: Rows, width: int) -> None:
        self.num_rows, self.width, self.trees = len(launch.table), width, launch.trees
        self.launch, self.step = launch, StepRecord(buffers, guard, self)
        # These three say what the frame's graph has captured: layers' stages, and two calls.
        self.captured: dict[int, int] = {}
        self.promotes = self.sets_parents = False

    def require_trees(self) -> None:
        if not self.trees:
            raise StepError("this frame holds only chains; make it with trees=True")

    def require_fit(self, packed: PackedRows) -> None:
        if len(packed.rows) > self.num_rows:
            raise CapacityError(
                f"the step has {len(packed.rows)} rows and the frame {self.num_rows}; use a larger "
                "frame, or none"
            )
        if packed.sizes.widest > self.width:
            row = packed.rows[int(packed.sizes.widths.argmax())]
            raise CapacityError(
                f"request {row.request!r} has {row.width} tokens and the frame's width is "
                f"{self.width}; use a wider frame, or none"
            )
        if packed.trees:
            self.require_trees()
        if packed.trees and self.sets_parents:
            raise StepError("this frame's graph calls set_parents; leave parents out of its rows")
        if packed.checkpoints and not self.launch.checkpoints:
            raise StepError("this frame writes no checkpoints; make it with checkpoints=True")
