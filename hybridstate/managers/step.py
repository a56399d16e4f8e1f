"""A step in progress, and the frames that give one fixed addresses for CUDA graphs."""

import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np
import torch

from hybridstate.errors import CapacityError, StepError
from hybridstate.kernels import Buffers, Rows
from hybridstate.kernels import rows as table
from hybridstate.kernels.checks import check_parents
from hybridstate.kernels.traced import handle_of
from hybridstate.managers.rows import Plan, Row

if TYPE_CHECKING:
    from hybridstate.managers.steps import Steps

# The stages of a layer, as bits.
CONVOLVE = 1
RECUR = 2
ATTEND = 4
STAGE_NAMES = {CONVOLVE: "convolve", RECUR: "recur", ATTEND: "attend"}


def capturing(buffers: Buffers) -> bool:
    return buffers.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Step:
    """One pass of some rows through the layers. `begin_step` makes it."""

    #: The rows, in the order of their tokens.
    rows: tuple[Row, ...]
    #: The first dimension of the step's inputs and outputs, a frame's padding included.
    num_tokens: int

    def __init__(self, steps: "Steps", frame: "Frame | None") -> None:
        # Weak, so that dropping a cache frees its memory at once and not at the next collection.
        self._steps, self._frame, self.trace_handle = weakref.ref(steps), frame, handle_of(self)

    def _fill(self, serial: int, plan: Plan, launch: Rows, lane: int | None) -> None:
        self.rows, self.num_tokens = plan.rows, launch.num_tokens
        self._serial, self._plan, self._launch, self._lane = serial, plan, launch, lane
        self._num_waiting = int(np.count_nonzero(plan.waits))
        #: Rows whose request has not been freed or overwritten since.
        self._live = plan.widths > 0
        self._ran: dict[int, int] = {}
        self._borrowed: set[int] = set()
        self._started = False
        #: Whether a layer or `positions` has used the rows' shapes, in this step or in a graph.
        self._shapes_used = False
        self._device_trees = False
        self._ended: str | None = None

    def set_parents(self, parents: torch.Tensor) -> None:
        """Make every Verify row a tree, from a device tensor `[verify_rows, width]`.

        It may be captured, and comes before the first layer. A frame's step also takes
        `[num_rows, width]`, one line per row. Entries past a row's own width are ignored.
        """
        if (steps := self._steps()) is None:
            raise StepError("this step's cache is gone; keep the cache while its steps are in use")
        steps.require_open(self)
        buffers, frame, recording = steps.buffers, self._frame, steps.recording(self)
        if frame is not None and not frame.trees:
            raise StepError("this frame holds only chains; make it with trees=True")
        if self._shapes_used:
            raise StepError(
                "set_parents must come before the step's first layer and its positions"
                + ("; call begin_step([], frame=frame) before each capture" if recording else "")
            )
        by_row = self._by_row(parents)
        check_parents(buffers, parents, len(self._launch.table) if by_row else self._num_waiting)
        widest = self._plan.widths[self._plan.waits].max(initial=0)
        if frame is not None and recording:
            widest, frame._captured_trees = frame.width, True
        if parents.shape[1] < widest:
            raise StepError(
                f"parents has {parents.shape[1]} columns, but a row may be {widest} wide"
            )
        if len(parents):
            buffers.kernels.set_parents(buffers, self._launch, parents, by_row)
            self._launch, self._device_trees = self._launch._replace(trees=True), True

    @property
    def _has_device_trees(self) -> bool:
        return self._device_trees or (self._frame is not None and self._frame._captured_trees)

    def _by_row(self, values: object) -> bool:
        """Whether `values` has one entry for each of a frame's rows, not for each Verify row."""
        if self._frame is None or getattr(values, "ndim", 1) == 0:
            return False
        return hasattr(values, "__len__") and len(values) == self._frame.num_rows

    def _requests(self, rows: np.ndarray) -> list[Hashable]:
        return [self.rows[number].request for number in np.flatnonzero(rows)]

    def _names(self, rows: np.ndarray) -> str:
        requests = self._requests(rows)
        more = f" and {len(requests) - 4} more" if len(requests) > 4 else ""
        return ", ".join(map(repr, requests[:4])) + more

    def _drop(self, ring: int) -> None:
        """Turn a request's row into padding, which outputs zero and touches nothing."""
        for number in np.flatnonzero(self._plan.rings == ring).tolist():
            self._live[number] = False
            self._launch.table[number, table.KIND].fill_(table.PADDING)
        self._launch = self._launch._replace(kinds=self._launch.kinds | table.PADDING)


class Frame:
    """Fixed addresses and launch shapes for steps of up to `num_rows` rows of up to `width` tokens.

    Inputs and outputs always have `num_rows * width` tokens: the rows', packed, then padding.
    """

    num_rows: int
    width: int
    trees: bool
    #: The frame's one step, which `begin_step(rows, frame=frame)` refills and returns.
    step: Step

    def __init__(
        self, steps: "Steps", rows: torch.Tensor, width: int, trees: bool, checkpoints: bool
    ) -> None:
        self.num_rows, self.width, self.trees = len(rows), width, trees
        self._launch = Rows(rows, len(rows) * width, table.WINDOWS, 0, trees, checkpoints)
        self.step = Step(steps, self)
        self._captured: dict[int, int] = {}
        self._captured_promote = False
        self._captured_trees = False

    def _check_fits(self, plan: Plan) -> None:
        if len(plan.rows) > self.num_rows:
            raise CapacityError(
                f"the step has {len(plan.rows)} rows and the frame {self.num_rows}; use a larger "
                "frame, or none"
            )
        if np.count_nonzero(plan.widths > self.width):
            row = plan.rows[int(plan.widths.argmax())]
            raise CapacityError(
                f"request {row.request!r} has {row.width} tokens and the frame's width is "
                f"{self.width}; use a wider frame, or none"
            )
        if plan.trees and not self.trees:
            raise StepError("this frame holds only chains; make it with trees=True")
        if plan.trees and self._captured_trees:
            raise StepError("this frame's graph calls set_parents; leave parents out of its rows")
        if plan.checkpoints and not self._launch.checkpoints:
            raise StepError("this frame writes no checkpoints; make it with checkpoints=True")
