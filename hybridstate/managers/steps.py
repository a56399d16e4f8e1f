"""The order of a step's calls: begin, each layer, then promote or abort."""

from typing import NamedTuple

import numpy as np

from hybridstate.errors import CapacityError, StepError
from hybridstate.kernels import Buffers, Rows
from hybridstate.kernels import rows as table
from hybridstate.kernels.functions import raise_faults
from hybridstate.managers.requests import BROKEN, READY, UNFINISHED, UNPROMOTED, Requests
from hybridstate.managers.rows import Plan, Planner, stage_rows
from hybridstate.managers.step import CONVOLVE, RECUR, STAGE_NAMES, Frame, Step, capturing
from hybridstate.memory import REPORT_LAG
from hybridstate.pools.free_list import FreeList
from hybridstate.pools.staging import Staging, upload

DROPPED = "was dropped, since all its requests were freed"


class Report(NamedTuple):
    """What to read from a staged table once the device has written back to it."""

    serial: int
    rings: np.ndarray
    offered: np.ndarray
    last_row: int


class Steps:
    """A cache's open steps. `stages` maps each layer to the stages that a step must run."""

    def __init__(self, buffers: Buffers, requests: Requests, stages: dict[int, int]) -> None:
        config = buffers.config
        self.buffers, self.requests, self.stages = buffers, requests, stages
        self.planner = Planner(config, requests.rings)
        self.serial = 0
        self.newest: Step | None = None
        #: Steps whose table the device may still act on: unfinished ones, and each frame's.
        self._open: dict[int, Step] = {}
        self._lanes = FreeList(config.max_open_steps)
        #: The serial number of the last step that each lane's table was filled for.
        self._filled_for = [0] * config.max_open_steps
        self._tables = buffers["step_rows"].unbind()
        self._frame_rows_used = 0
        self._first_layer = min(stages, default=None)
        shape = (config.max_requests + 1, self._tables[0].shape[1])
        self._staging = Staging(REPORT_LAG, shape, buffers.device)
        self._reports: list[Report | None] = [None] * REPORT_LAG
        self._checked_at = 0

    def frame(self, num_rows: int, width: int, trees: bool, checkpoints: bool) -> Frame:
        rows = self.buffers["frame_rows"][self._frame_rows_used :][:num_rows]
        if len(rows) < num_rows:
            raise CapacityError(
                f"this cache's frames may have {len(self.buffers['frame_rows']):,} rows in all and "
                f"have {self._frame_rows_used:,}; reuse a frame instead of making one per step"
            )
        self._frame_rows_used += num_rows
        rows[:, table.KIND] = table.PADDING
        frame = Frame(self, rows, width, trees, checkpoints)
        frame.step._fill(0, self.planner.empty, frame._launch, None)
        frame.step._ended = "has not begun; call begin_step([], frame=frame) first"
        return frame

    def admit(self, plan: Plan, frame: Frame | None) -> None:
        """Raise unless `begin` can take this step."""
        if capturing(self.buffers):
            raise StepError(
                "begin_step cannot be captured; call begin_step([], frame=frame) before the "
                "capture, and begin_step(rows, frame=frame) before each replay"
            )
        self._read_report()
        self.requests.require_ready(plan.rings)
        if frame is None:
            return self._make_room()
        if not isinstance(frame, Frame) or frame.step._steps() is not self:
            raise StepError("frame must come from this cache's frame()")
        frame._check_fits(plan)
        last = frame.step
        if last._serial in self._open and not last._ended:
            rings = last._plan.rings
            self.requests.require_ready(rings[self._own(last)])

    def begin(self, plan: Plan, frame: Frame | None) -> Step:
        buffers, requests, config = self.buffers, self.requests, self.buffers.config
        count = len(plan.rows) if frame is None else frame.num_rows
        staged, fields = self._staging.acquire()
        stage_rows(plan, requests.slots[plan.rings], fields[:count], frame.width if frame else 0)
        if frame is None:
            step, lane = Step(self, None), self._lanes.take()
            self._filled_for[lane] = self.serial + 1
            marked = bool(plan.checkpoints) or config.checkpoint_interval is not None
            rows = self._tables[lane][:count]
            launch = Rows(
                rows, plan.num_tokens, plan.kinds, plan.num_prompts, bool(plan.trees), marked
            )
        else:
            step, lane, launch = frame.step, None, frame._launch
            self._open.pop(step._serial, None)
        buffers.kernels.begin(buffers, staged[: count + 1], launch, bool(frame and self.stages))
        self.serial += 1
        offered = requests.lengths.offer(plan.rings, plan.widths, plan.finals)
        self._reports[self._staging.turn] = Report(self.serial, plan.rings, offered, count)
        self._staging.release()
        step._fill(self.serial, plan, launch, lane)
        requests.step[plan.rings] = self.serial
        self.newest = self._open[self.serial] = step
        self._update(step)
        return step

    def recording(self, step: Step) -> bool:
        """Whether a graph is being captured, which only a frame without rows may be part of."""
        if not capturing(self.buffers):
            return False
        if step._frame is None or step.rows:
            raise StepError(
                "capture with a frame and no rows, begin_step([], frame=cache.frame(...)); "
                "otherwise every replay would repeat these requests' tokens"
            )
        return True

    def require_own(self, step: Step) -> None:
        if not isinstance(step, Step) or step._steps() is not self:
            raise StepError("step must come from this cache's begin_step")

    def require_open(self, step: Step) -> None:
        self.require_own(step)
        if step._ended:
            whose = f" of {step._names(step._plan.widths > 0)}" if step.rows else ""
            raise StepError(f"the step{whose} {step._ended}")

    def require_table(self, step: Step) -> None:
        """A step that needs no promote is never ended, but gives its table up once it has run."""
        self.require_open(step)
        if step._frame is None and step._serial not in self._filled_for:
            raise StepError("the step is over; ask for its positions before the next step begins")

    def enter(self, step: Step, layer: int, stages: int) -> Rows:
        """The rows with which to run these stages of a layer, if they may run now."""
        self.require_open(step)
        recording, ran, launch = self.recording(step), step._ran.get(layer, 0), step._launch
        if stages == RECUR and not ran & CONVOLVE:
            raise StepError(
                f"layer {layer} has not convolved this step; call convolve before recur"
            )
        if layer in step._borrowed and stages & (CONVOLVE | RECUR):
            launch = launch._replace(kinds=launch.kinds & ~(table.EXTEND | table.PROMPT))
        elif ran & stages and len(step.rows) > step._num_waiting:
            raise StepError(
                f"layer {layer} has already taken in the final tokens of "
                f"{step._names(~step._plan.waits)}; only a step of Verify rows may rerun a layer"
            )
        if step._frame is not None:
            # The first stage of the first layer tells the device that the frame is being run.
            first = self.stages[layer] & -self.stages[layer] if layer == self._first_layer else 0
            if stages & first if recording else not step._started:
                self.buffers.kernels.start_run(self.buffers, launch)
                step._started = not recording
        return launch

    def leave(self, step: Step, layer: int, stages: int) -> None:
        """Record that these stages have run."""
        was_complete, was_first = step._ran == self.stages, not step._ran
        stale = RECUR if stages == CONVOLVE else 0
        step._ran[layer] = step._ran.get(layer, 0) & ~stale | stages
        step._started, complete = True, step._ran == self.stages
        self.use_shapes(step)
        done = complete and not was_complete
        if step._frame is not None and capturing(self.buffers):
            captured = step._frame._captured
            captured[layer] = captured.get(layer, 0) | stages
            done = stages & self._last_stage(layer) != 0
        launch, config = step._launch, self.buffers.config
        if done and launch.checkpoints and launch.kinds & table.EXTEND and config.mixer:
            self.buffers.kernels.checkpoint(self.buffers, launch._replace(kinds=table.EXTEND))
        if complete or was_first:
            self._update(step)

    def use_shapes(self, step: Step) -> None:
        """Note that it is too late for `set_parents`. A run without rows is only a warm-up."""
        step._shapes_used |= bool(step.rows) or capturing(self.buffers)

    def _last_stage(self, layer: int) -> int:
        return RECUR if layer == max(self.buffers.config.layers, default=None) else 0

    def require_layers(self, step: Step) -> None:
        frame = step._frame
        ran = frame._captured if frame is not None and capturing(self.buffers) else step._ran
        if ran == self.stages or (ran is step._ran and self._has_run(step)):
            return
        layer = next(layer for layer, due in self.stages.items() if ran.get(layer) != due)
        left = self.stages[layer] & ~ran.get(layer, 0)
        names = " and ".join(name for stage, name in STAGE_NAMES.items() if left & stage)
        whose = f" of {step._names(step._live)}" if step._live.any() else ""
        raise StepError(
            f"the step{whose} cannot be promoted: layer {layer} has not run {names}; "
            "run every layer, or abort the step"
        )

    def end(self, step: Step, how: str) -> None:
        step._ended = how
        self._update(step)

    def abort(self, step: Step) -> None:
        plan, requests = step._plan, self.requests
        own = self._own(step)
        if not (step._frame is not None and step._frame._captured_promote):
            waiting = own & plan.waits
            requests.lengths.decide(plan.rings[waiting], plan.widths[waiting], 0)
        if step._frame is not None:
            step._launch.table[:, table.KIND] = table.PADDING
            self.buffers["owed"].index_fill_(0, upload(plan.rings[own], self.buffers.device), 0)
        self.end(step, "was aborted; begin a new one")
        requests.status[plan.rings[own & ~plan.waits]] = BROKEN

    def release(self, ring: int) -> None:
        """Take a request that is freed or rewritten out of any step that could still touch it."""
        if (step := self._open.get(int(self.requests.step[ring]))) is not None:
            step._drop(ring)
        self.requests.step[ring], self.requests.status[ring] = 0, READY

    def check(self) -> None:
        self._checked_at = self.serial
        raise_faults(self.buffers, self._blame)

    def _blame(self, ring: int, fault: int) -> str:
        if ring not in self.requests.ids:
            return "a request that has since been freed"
        if fault & table.NOT_RUN:  # any final tokens of that step are missing from its state
            self.release(ring)
            self.requests.status[ring] = BROKEN
        return f"request {self.requests.ids[ring]!r}"

    def _read_report(self) -> None:
        """Read what the device wrote back at the `begin` whose staging is next to be reused."""
        fields, report = self._staging.acquire()[1], self._reports[self._staging.turn]
        if report is not None:
            self._reports[self._staging.turn] = None
            starts = fields[: len(report.rings), table.POSITION].astype(np.int64)
            self.requests.lengths.learn(report.rings, report.offered, starts, report.serial)
            if fields[report.last_row, 0] and report.serial > self._checked_at:
                self.check()

    def _make_room(self) -> None:
        if self._lanes:
            return
        unfinished = [step for step in self._open.values() if step._frame is None]
        for step in unfinished:
            if not step._live.any():
                return self.end(step, DROPPED)
        raise CapacityError(
            f"{len(unfinished)} steps are unfinished, the oldest with "
            f"{unfinished[0]._names(unfinished[0]._live)}; run and promote them, abort them, or "
            "raise max_open_steps"
        )

    def _own(self, step: Step) -> np.ndarray:
        """The rows whose request is still held, and has entered no later step."""
        if step._serial == self.serial and step._serial in self._open:
            return step._live
        return self.requests.step[step._plan.rings] == step._serial

    def _has_run(self, step: Step) -> bool:
        """A captured frame's layers count as run: the device checks that the replay comes."""
        replays = step._frame is not None and not step._ran and step._frame._captured == self.stages
        return replays or step._ran == self.stages

    def _update(self, step: Step) -> None:
        """Set the status of the step's requests, and give its table back once it is over."""
        plan, frame, requests = step._plan, step._frame, self.requests
        has_run = bool(step._ended) or self._has_run(step)
        promotes_itself = frame is not None and frame._captured_promote and not step._ran
        promoted = bool(step._ended) or (has_run and promotes_itself)
        own = self._own(step)
        requests.status[plan.rings[own]] = READY if promoted else UNPROMOTED
        if not promoted and step._num_waiting < len(plan.rows):
            requests.status[plan.rings[own & ~plan.waits]] = READY if has_run else UNFINISHED
        if step._lane is not None and has_run and (promoted or not step._num_waiting):
            self._lanes.give(step._lane)
            step._lane = None
            del self._open[step._serial]
