"""The order of a step's layers: which may run now, and which have run."""

from collections.abc import Callable

import numpy as np
import torch

from hybridstate.errors import StepError
from hybridstate.kernels import Buffers, Rows
from hybridstate.kernels import rows as table
from hybridstate.kernels.backend import backend_of
from hybridstate.managers.guard import Guard
from hybridstate.managers.phases import CLOSED, COMPLETE, UNTOUCHED, Phase
from hybridstate.managers.requests import Requests
from hybridstate.managers.step import ATTEND, CONVOLVE, RECUR, STAGE_NAMES, Step, StepRecord
from hybridstate.managers.steps import Steps
from hybridstate.pools.staging import upload

Tensor = torch.Tensor
FINAL_KINDS = table.EXTEND | table.PROMPT


class LayerOrder:
    def __init__(self, buffers: Buffers, guard: Guard, requests: Requests, steps: Steps) -> None:
        self._buffers, self._guard, self._requests, self._steps = buffers, guard, requests, steps
        self._stages, self._kernels = steps.stages, backend_of(buffers)
        self._first_layer = min(steps.stages, default=None)
        self._last_recurrent_layer = max(buffers.config.layers, default=None)

    def run(
        self,
        given: Step,
        layer: int,
        stages: int,
        launch: Callable[[Rows], Tensor],
        out: Tensor | None,
    ) -> Tensor:
        """Call `launch` with the step's rows, if these stages of a layer may run now."""
        if stages != ATTEND:
            self._buffers.index_of(layer)
        step = self._steps.own(given)
        step.require_open()
        recording, ran, rows = step.is_recording(), step.ran.get(layer, 0), step.launch
        if stages == RECUR and not ran & CONVOLVE:
            raise StepError(
                f"layer {layer} has not convolved this step; call convolve before recur"
            )
        is_borrowed = layer in step.borrowed and stages != ATTEND
        if is_borrowed:
            rows = rows._replace(kinds=rows.kinds & ~FINAL_KINDS)
        elif ran & stages and step.sizes.finals is not None:
            raise StepError(
                f"layer {layer} has already taken in the final tokens of "
                f"{step.packed.names(~step.sizes.waits)}; only a step of Verify rows may rerun a "
                "layer"
            )
        try:
            if step.frame is not None:
                self._start_frame(step, layer, stages, recording)
            result = launch(rows)
            if is_borrowed and out is None:  # No kernel of ours has written the Extend rows.
                final = np.flatnonzero(np.repeat(~step.sizes.waits, step.sizes.widths))
                result.index_fill_(0, upload(final, self._buffers.device), 0)
            self._record(step, layer, stages, recording)
        except self._guard.refusals:
            raise
        except BaseException:
            self._give_up(step)
            raise
        return result

    def rows_for_positions(self, given: Step) -> Rows:
        step = self._steps.own(given)
        self._steps.require_table(step)
        step.shapes_used |= step.is_recording() or bool(step.rows)
        return step.launch

    def require_lendable(self, step: StepRecord, layer: int) -> None:
        self._buffers.index_of(layer)
        step.require_open()
        if not (dtype := self._buffers.config.state_dtype).is_floating_point:
            raise StepError(
                f"other kernels cannot read a state of {dtype}, so it cannot be borrowed; use "
                "forward, or a float state_dtype"
            )
        if step.frame is not None or step.launch.checkpoints:
            raise StepError(
                "a step with a frame or with checkpoints cannot be borrowed; use forward"
            )
        if layer in step.borrowed or step.ran.get(layer, 0) & (CONVOLVE | RECUR):
            raise StepError(
                f"layer {layer} has already run in this step; borrow it first, and once"
            )
        self._guard.refuse_capture("borrow")

    def lend(self, step: StepRecord, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        """Fold the Extend rows in one layer. Returns that layer's pools, and those rows' slots."""
        buffers, index = self._buffers, self._buffers.index_of(layer)
        slots = np.where(step.live, self._requests.slots[step.packed.rings], -1)[~step.sizes.waits]
        step.borrowed.add(layer)
        rows = step.launch._replace(kinds=FINAL_KINDS)
        self._kernels.fold(buffers, range(index, index + 1), rows, None)
        return buffers["conv"][index], buffers["ssm"][index], upload(slots, buffers.device).int()

    def take_back(self, step: StepRecord, layer: int) -> None:
        """Go on from what the borrower has left in the slots."""
        step.require_open()
        rows = step.launch._replace(kinds=FINAL_KINDS)
        self._kernels.adopt(self._buffers, self._buffers.index_of(layer), rows)
        self._record(step, layer, 0 if step.sizes.num_waiting else CONVOLVE | RECUR, False)

    def require_all(self, step: StepRecord, recording: bool) -> None:
        """Raise unless every layer has run, or has been captured if a graph is `recording`."""
        ran = step.frame.captured if step.frame and recording else step.ran
        if ran == self._stages if recording else step.phase in COMPLETE:
            return
        layer = next(layer for layer, due in self._stages.items() if ran.get(layer) != due)
        left = self._stages[layer] & ~ran.get(layer, 0)
        names = " and ".join(name for stage, name in STAGE_NAMES.items() if left & stage)
        whose = f" of {step.packed.names(step.live)}" if step.has_live_rows else ""
        raise StepError(
            f"the step{whose} cannot be promoted: layer {layer} has not run {names}; "
            "run every layer, or abort the step"
        )

    def _give_up(self, step: StepRecord) -> None:
        """End a step whose layer raised. Its Verify rows come to no harm from whole kernels."""
        if self._guard.has_atomic_kernels and step.rows and step.phase not in CLOSED:
            self._steps.abort(step)
        else:
            self._steps.fail(step)

    def _start_frame(self, step: StepRecord, layer: int, stages: int, recording: bool) -> None:
        """Tell the device that a frame is being run: once eagerly, or once in each replay."""
        if recording:
            first_stage = self._stages[layer] & -self._stages[layer]
            if layer == self._first_layer and stages & first_stage:
                self._kernels.start_run(self._buffers, step.launch)
        elif step.phase in UNTOUCHED:
            self._kernels.start_run(self._buffers, step.launch)
            self._steps.move(step, Phase.RUNNING)

    def _record(self, step: StepRecord, layer: int, stages: int, recording: bool) -> None:
        outdated = RECUR if stages == CONVOLVE else 0
        step.ran[layer] = step.ran.get(layer, 0) & ~outdated | stages
        # A run without rows is only a warm-up, after which `set_parents` may still be captured.
        step.shapes_used |= recording or bool(step.rows)
        phase = Phase.RAN if step.ran == self._stages else Phase.RUNNING
        launch, buffers = step.launch, self._buffers
        is_last = phase is Phase.RAN and step.phase is not phase
        if recording and step.frame is not None:
            step.frame.captured[layer] = step.frame.captured.get(layer, 0) | stages
            is_last = layer == self._last_recurrent_layer and stages & RECUR != 0
        if is_last and launch.checkpoints and launch.kinds & table.EXTEND and buffers.config.mixer:
            self._kernels.checkpoint(buffers, launch._replace(kinds=table.EXTEND))
        if phase is not step.phase:
            self._steps.move(step, phase)
