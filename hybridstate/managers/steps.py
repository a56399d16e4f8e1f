"""A cache's open steps: their tables, their beginning and end, and what the device reports."""

from typing import NamedTuple

import numpy as np

from hybridstate.errors import CapacityError, StepError, whole_number
from hybridstate.kernels import Buffers, Rows
from hybridstate.kernels import rows as table
from hybridstate.kernels.backend import backend_of
from hybridstate.kernels.functions import raise_faults
from hybridstate.kernels.hardware import capturing
from hybridstate.managers.guard import Guard
from hybridstate.managers.packing import PackedRows, Packer
from hybridstate.managers.phases import CLOSED, STATUSES, Phase, closed_error, moved
from hybridstate.managers.requests import Requests, Status
from hybridstate.managers.step import Frame, FrameRecord, Step, StepRecord
from hybridstate.memory import REPORT_LAG, staging_buffers
from hybridstate.pools.free_list import FreeList
from hybridstate.pools.staging import Staging, first_rows_of, upload


class Report(NamedTuple):
    """What to read from a staged table once the device has written back to it."""

    serial: int
    rings: np.ndarray
    offered: np.ndarray
    #: The row after the step's own, where the device says whether it has seen any fault.
    fault_row: int


class Steps:
    """`stages` maps each layer to the stages that a step must run there.

    A step without a frame borrows a *lane*, which is one of `max_open_steps` tables.
    """

    def __init__(
        self, buffers: Buffers, guard: Guard, requests: Requests, stages: dict[int, int]
    ) -> None:
        config = buffers.config
        self._buffers, self._guard, self._requests, self.stages = buffers, guard, requests, stages
        self.packer, self._kernels = Packer(config, requests), backend_of(buffers)
        #: By serial number, the steps that the device may still act on: unfinished or in a frame.
        self._open: dict[int, StepRecord] = {}
        #: How the newest step ended, once it is no longer among those.
        self._newest_end: tuple[Phase, PackedRows] | None = None
        self._tables = [first_rows_of(lane) for lane in buffers["step_rows"]]
        self._lanes = FreeList(config.max_open_steps)
        #: The serial number of the last step that each lane's table was filled for.
        self._filled_for = [0] * config.max_open_steps
        self._frame_rows_used = 0
        self._staging = Staging(staging_buffers(config)["step_staging"], buffers.device)
        self._reports: list[Report | None] = [None] * REPORT_LAG
        #: The staging buffer that `admit` has waited for, and that `begin` fills.
        self._fields = self._staging.acquire()[1]
        self._checked_at = 0

    def frame(self, num_rows: int, width: int, trees: bool, checkpoints: bool) -> Frame:
        config, all_rows = self._buffers.config, self._buffers["frame_rows"]
        num_rows = whole_number("num_rows", num_rows, 1, config.max_requests, CapacityError)
        width = whole_number("width", width, 1, config.max_width, CapacityError)
        if num_rows * width > config.max_step_tokens:
            raise CapacityError(
                f"the frame has {num_rows * width:,} tokens and max_step_tokens is "
                f"{config.max_step_tokens:,}; make it smaller, or raise max_step_tokens"
            )
        rows = all_rows[self._frame_rows_used :][:num_rows]
        if len(rows) < num_rows:
            raise CapacityError(
                f"this cache's frames may have {len(all_rows):,} rows in all and "
                f"have {self._frame_rows_used:,}; reuse a frame instead of making one per step"
            )
        rows[:, table.KIND] = table.PADDING
        checkpoints = checkpoints or config.checkpoint_interval is not None
        launch = Rows(rows, num_rows * width, table.WINDOWS, 0, trees, checkpoints, width)
        frame = FrameRecord(self._buffers, self._guard, launch, width)
        frame.step.fill(0, self.packer.pack(()), launch, None)
        self._frame_rows_used += num_rows
        return frame

    def own(self, step: Step) -> StepRecord:
        if not isinstance(step, StepRecord) or step.guard is not self._guard:
            raise StepError("step must come from this cache's begin_step")
        return step

    def newest(self) -> StepRecord | None:
        """The step that began last, or None if it has finished without needing a promote."""
        if step := self._open.get(self._requests.lengths.serial):
            return step
        if self._newest_end is None:
            raise StepError("there is no step to promote; call begin_step first")
        phase, packed = self._newest_end
        if phase in (Phase.PROMOTED, Phase.ABORTED):
            raise closed_error(phase, packed.names())
        return None

    def admit(self, packed: PackedRows, frame: Frame | None) -> FrameRecord | None:
        """Raise unless `begin` can take these rows."""
        if capturing(self._buffers.device):
            raise StepError(
                "begin_step cannot be captured; call begin_step([], frame=frame) before the "
                "capture, and begin_step(rows, frame=frame) before each replay"
            )
        self._read_report()
        self._requests.require_ready(packed.rings)
        if packed.starts:
            self._require_starts(packed)
        if frame is None:
            if not self._lanes:
                self._find_abandoned()
            return None
        if not isinstance(frame, FrameRecord) or frame.step.guard is not self._guard:
            raise StepError("frame must come from this cache's frame()")
        frame.require_fit(packed)
        last = frame.step
        if last.phase not in CLOSED and any(STATUSES[last.phase]):
            self._requests.require_ready(last.packed.rings[self._current_rows(last)])
        return frame

    def begin(self, packed: PackedRows, frame: FrameRecord | None) -> StepRecord:
        """Open the step that `admit` has just allowed."""
        buffers, requests, sizes = self._buffers, self._requests, packed.sizes
        serial = requests.lengths.serial + 1
        if frame is None:
            if not self._lanes:
                self.move(self._find_abandoned(), Phase.DROPPED)
            step, count = StepRecord(buffers, self._guard, None), len(packed.rows)
            lane = self._lanes.pop()
            self._filled_for[lane] = serial
            marked = bool(packed.checkpoints) or buffers.config.checkpoint_interval is not None
            rows, trees = self._tables[lane](count), bool(packed.trees)
            launch = Rows(
                rows, sizes.num_tokens, sizes.kinds, sizes.num_prompts, trees, marked, sizes.widest
            )
        else:
            step, count, lane, launch = frame.step, frame.num_rows, None, frame.launch
        staged, fields = self._staging.first_rows(count + 1), self._fields[:count]
        packed.stage(requests.slots[packed.rings], fields, frame.width if frame else 0)
        try:
            if frame is not None:
                self._open.pop(step.serial, None)
            offered = requests.lengths.offer(packed.rings, sizes.widths, sizes.widest, sizes.finals)
            step.fill(serial, packed, launch, lane)
            self._kernels.begin(buffers, staged, launch, bool(frame and self.stages))
            self._reports[self._staging.turn] = Report(serial, packed.rings, offered, count)
            self._staging.release()
            requests.last_step[packed.rings] = serial
            self._open[serial] = step
            self.move(step, self._first_phase(frame))
        except BaseException:
            self._lose(step, launch, packed.rings)
            raise
        return step

    def move(self, step: StepRecord, to: Phase) -> None:
        """Change a step's phase, and with it the status of its requests and the use of its lane."""
        sizes, status = step.sizes, self._requests.status
        (was_verify, was_extend), (of_verify, of_extend) = STATUSES[step.phase], STATUSES[to]
        step.phase = moved(step.phase, to)
        if sizes.num_waiting and of_verify != was_verify:
            status[step.packed.rings[self._current_rows(step, waiting=True)]] = of_verify
        if sizes.finals is not None and of_extend != was_extend:
            status[step.packed.rings[self._current_rows(step, waiting=False)]] = of_extend
        if step.lane is not None and self._is_finished(step):
            self._lanes.append(step.lane)
            self._close(step)

    def require_table(self, step: StepRecord) -> None:
        """A step that needs no promote stays open, but gives its table up once it has run."""
        step.require_open()
        if step.frame is None and step.serial not in self._filled_for:
            raise StepError("the step is over; ask for its positions before the next step begins")

    def abort(self, step: StepRecord) -> None:
        """The Verify rows keep nothing, and the requests of the Extend rows are lost."""
        packed, sizes, frame = step.packed, step.sizes, step.frame
        rings = packed.rings[self._current_rows(step)]
        try:
            if not (frame is not None and frame.promotes):
                waiting = self._current_rows(step, waiting=True)
                self._requests.lengths.decide(packed.rings[waiting], sizes.widths[waiting], 0)
            if frame is not None:
                step.launch.table[:, table.KIND] = table.PADDING
                self._buffers["owed"].index_fill_(0, upload(rings, self._buffers.device), 0)
            self.move(step, Phase.ABORTED)
        except BaseException:
            self._lose(step, step.launch, rings)
            raise

    def fail(self, step: StepRecord) -> None:
        """End a step after an exception that may have left its requests' states half changed."""
        if step.rows:
            self._lose(step, step.launch, step.packed.rings[self._current_rows(step)])

    def release(self, ring: int) -> None:
        """Take a request that is freed or rewritten out of any step that could still touch it."""
        if step := self._open.get(int(self._requests.last_step[ring])):
            step.drop(ring)
        self._requests.last_step[ring] = 0

    def check(self) -> None:
        self._checked_at = self._requests.lengths.serial
        raise_faults(self._buffers, self._blame)

    def rebuild(self) -> None:
        """Drop the rows of requests that are gone or lost, and take back finished steps' lanes."""
        requests = self._requests
        for ring in np.flatnonzero(requests.last_step).tolist():
            if ring not in requests.ids or requests.status[ring] == Status.LOST:
                self.release(ring)
        for step in list(self._open.values()):
            if step.frame is None and self._is_finished(step):
                self._close(step)
        self._lanes = FreeList(len(self._filled_for), {step.lane for step in self._open.values()})

    def _first_phase(self, frame: FrameRecord | None) -> Phase:
        if frame is not None and frame.captured == self.stages:
            return Phase.REPLAYED_AND_PROMOTED if frame.promotes else Phase.REPLAYED
        return Phase.BEGUN if self.stages else Phase.RAN

    def _close(self, step: StepRecord) -> None:
        if self._is_newest(step):
            self._newest_end = step.phase, step.packed
        step.lane = None
        del self._open[step.serial]

    def _is_newest(self, step: StepRecord) -> bool:
        return step.serial == self._requests.lengths.serial

    @staticmethod
    def _is_finished(step: StepRecord) -> bool:
        return step.phase in CLOSED or (not step.sizes.num_waiting and step.phase is Phase.RAN)

    def _current_rows(self, step: StepRecord, waiting: bool | None = None) -> np.ndarray | slice:
        """An index of the rows whose request is still held, and has entered no later step.

        `waiting` narrows it to the Verify rows, or to the Extend rows.
        """
        sizes = step.sizes
        is_every_row = waiting is None or sizes.num_waiting == len(step.rows) * waiting
        if self._is_newest(step) and step.serial in self._open and not step.dropped:
            return slice(None) if is_every_row else sizes.waits == waiting
        current = self._requests.last_step[step.packed.rings] == step.serial
        return current if is_every_row else current & (sizes.waits == waiting)

    def _lose(self, step: StepRecord, launch: Rows, rings: np.ndarray) -> None:
        """Whatever phase the step was in or between, it is over, and these requests are lost."""
        self._requests.status[rings] = Status.LOST
        step.phase = Phase.ABORTED
        if step.frame is not None:
            launch.table[:, table.KIND] = table.PADDING

    def _require_starts(self, packed: PackedRows) -> None:
        requests, starts = self._requests, list(packed.starts.values())
        rings = packed.rings[list(packed.starts)]
        lower = requests.lengths.lower[rings]
        is_known = not np.count_nonzero(lower != requests.lengths.upper(rings))
        lengths = (lower if is_known else requests.settle()[rings]).tolist()
        if set(map(type, starts)) == {int} and starts == lengths:
            return
        for ring, start, length in zip(rings.tolist(), starts, lengths, strict=True):
            name = f"request {requests.ids[ring]!r}"
            if whole_number(f"the start of {name}", start, 0, 2**62, StepError) != length:
                raise StepError(
                    f"the row of {name} starts at {start:,}, but its state holds {length:,} "
                    "tokens, and cannot skip or repeat any; start the row at its length, or "
                    "allocate the request from a state that has the length you need"
                )

    def _find_abandoned(self) -> StepRecord:
        """An open step whose requests have all been freed, so that its lane can be reused."""
        unfinished = [step for step in self._open.values() if step.frame is None]
        for step in unfinished:
            if not step.has_live_rows:
                return step
        raise CapacityError(
            f"{len(unfinished)} steps are unfinished, the oldest with "
            f"{unfinished[0].packed.names(unfinished[0].live)}; run and promote them, abort them, "
            "or raise max_open_steps"
        )

    def _read_report(self) -> None:
        """Read what the device wrote back at the `begin` whose staging is next to be reused."""
        self._fields = fields = self._staging.acquire()[1]
        report = self._reports[self._staging.turn]
        if report is not None:
            self._reports[self._staging.turn] = None
            starts = fields[: len(report.rings), table.POSITION].astype(np.int64)
            self._requests.lengths.learn(report.rings, report.offered, starts, report.serial)
            if fields[report.fault_row, 0] and report.serial > self._checked_at:
                self.check()

    def _blame(self, ring: int, fault: int) -> str:
        if ring not in self._requests.ids:
            return "a request that has since been freed"
        if fault & table.NOT_RUN:  # Any final tokens of that step are missing from its state.
            self._requests.status[ring] = Status.LOST
            self.release(ring)
        return f"request {self._requests.ids[ring]!r}"
