"""The counts and leaves handed to `promote`, checked and put where the kernels can read them."""

import struct
from collections.abc import Sequence
from operator import countOf
from typing import Any

import numpy as np
import torch

from hybridstate.config import MAX_SLOTS
from hybridstate.errors import StepError, whole_number
from hybridstate.kernels import rows as table
from hybridstate.kernels.checks import INDEX_DTYPES, check_tensor
from hybridstate.kernels.functions import keep
from hybridstate.kernels.rows import Accepted
from hybridstate.managers.rows import int64s
from hybridstate.managers.step import Step, capturing
from hybridstate.managers.steps import Steps
from hybridstate.memory import REPORT_LAG
from hybridstate.pools.staging import Staging

Entries = torch.Tensor | np.ndarray | Sequence[int]


class Promoter:
    def __init__(self, steps: Steps) -> None:
        self._steps, self._buffers = steps, steps.buffers
        config = steps.buffers.config
        depth = REPORT_LAG + config.max_open_steps
        self._staging = Staging(
            depth, (len(Accepted._fields), config.max_requests), steps.buffers.device
        )

    def promote(self, step: Step, given: dict[str, Entries | None], first_row: int | None) -> None:
        """Commit `step`. `given` holds its counts, leaves and slots, by their arguments' names."""
        (count_name, counts), (leaf_name, leaves), _ = given.items()
        plan, frame, device = step._plan, step._frame, self._buffers.device
        if counts is None and leaves is None:
            raise StepError(f"give {count_name} or {leaf_name}, with an entry for each Verify row")
        if leaves is None and (plan.trees or step._has_device_trees):
            raise StepError(
                f"a count does not say which branch of a tree was accepted; pass {leaf_name}"
            )
        tensors: list[Any] = list(given.values())
        on_host: dict[str, np.ndarray] = {}
        for name, values in given.items():
            if isinstance(values, torch.Tensor) and (values.is_cuda or device.type == "cpu"):
                check_tensor(name, values, (values.numel(),), INDEX_DTYPES, device)
            elif values is not None:
                on_host[name] = self._host_entries(name, values)
        if not on_host:
            return keep(self._buffers, step._launch, Accepted._make([*tensors, first_row]))

        # From here on, arrays have one entry per Verify row whose request is still held.
        numbers = (plan.waits & step._live).nonzero()[0]
        entries = plan.fields[:, table.VERIFIES_BEFORE][numbers]
        if first_row is not None:
            entries = numbers - first_row
        widths, kept = plan.widths[numbers], None
        for name, lowest in ((count_name, 0), (leaf_name, -1)):
            if name in on_host:
                own = on_host[name][entries]
                _check_range(step, numbers, name, own, lowest, widths)
                kept = own if name == count_name else _depths(step, numbers, own, kept)

        staged, fields = self._staging.acquire()
        for line, name in enumerate(given):
            if name in on_host:
                values = on_host[name][: fields.shape[1]]
                # Counts and leaves are in range by now. A slot must not wrap round into it.
                fields[line, : len(values)] = values if line < 2 else values.clip(-1, MAX_SLOTS)
                tensors[line] = staged[line, : len(values)]
        keep(self._buffers, step._launch, Accepted._make([*tensors, first_row]))
        self._staging.release()
        # Only the device knows if other arguments disagree, or a replay is missing or has promoted.
        alone = sum(tensor is not None for tensor in tensors) == 1
        if kept is not None and alone and (frame is None or step._ran):
            self._steps.requests.lengths.decide(plan.rings[numbers], widths, kept)

    def _host_entries(self, name: str, values: Any) -> np.ndarray:
        if capturing(self._buffers):
            raise StepError(f"a captured promote reads {name} at each replay; pass a device tensor")
        if not isinstance(values, Sequence):
            values = values.tolist()
        if countOf(map(type, values), int) < len(values):
            values = [
                whole_number(f"each of {name}", v, -(2**31), 2**31, StepError) for v in values
            ]
        try:
            return int64s(values)
        except struct.error:
            raise StepError(f"{name} holds a number far outside any row") from None


def entry_count(name: str, values: Any) -> int:
    is_array = isinstance(values, (torch.Tensor, np.ndarray))
    if not (values.ndim == 1 if is_array else isinstance(values, Sequence)):
        shape = f"shape {list(values.shape)}" if is_array else repr(values)
        raise StepError(f"{name} must be a list or a one-dimensional tensor, not {shape}")
    return len(values)


def _check_range(
    step: Step, numbers: np.ndarray, name: str, values: np.ndarray, lowest: int, widths: np.ndarray
) -> None:
    wrong = (values < lowest) | (values > widths + lowest)
    if np.count_nonzero(wrong):
        entry = int(wrong.argmax())
        raise StepError(
            f"{name} is {values[entry]} for request {step.rows[numbers[entry]].request!r}; it must "
            f"be from {lowest} (keep nothing) to {widths[entry] + lowest}"
        )


def _depths(
    step: Step, numbers: np.ndarray, leaves: np.ndarray, counts: np.ndarray | None
) -> np.ndarray | None:
    """The tokens on the path to each leaf, if the host knows the trees. `counts` must agree."""
    if step._has_device_trees:
        return None
    trees, depths = step._plan.trees, leaves + 1
    for entry, number in enumerate(numbers.tolist() if trees else ()):
        if number in trees and leaves[entry] >= 0:
            depths[entry] = trees[number][leaves[entry]].bit_count()
    if counts is not None and np.count_nonzero(depths != counts):
        entry = int((depths != counts).argmax())
        raise StepError(
            f"request {step.rows[numbers[entry]].request!r} accepts {counts[entry]} tokens; the "
            f"path to its leaf {leaves[entry]} has {depths[entry]}; pass one of them, or make them "
            "agree"
        )
    return depths
