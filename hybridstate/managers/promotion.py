"""The counts and leaves handed to `promote`, checked and put where the kernels can read them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hybridstate.errors import StepError, whole_number
from hybridstate.kernels.checks import INDEX_DTYPES, check_tensor
from hybridstate.kernels.functions import keep
from hybridstate.kernels.rows import Accepted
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
        trees = step._device_trees or plan.trees or (frame is not None and frame._captured_trees)
        if trees and leaves is None:
            raise StepError(
                f"a count does not say which branch of a tree was accepted; pass {leaf_name}"
            )
        on_host: dict[str, np.ndarray] = {}
        for name, values in given.items():
            if isinstance(values, torch.Tensor) and (values.is_cuda or device.type == "cpu"):
                check_tensor(name, values, (values.numel(),), INDEX_DTYPES, device)
            elif values is not None:
                on_host[name] = self._host_entries(name, values)
        entries = slice(None) if first_row is None else np.flatnonzero(plan.waits) - first_row
        for name, lowest in ((count_name, 0), (leaf_name, -1)):
            if name in on_host:
                _check_range(step, name, on_host[name][entries], lowest)
        known = None
        if count_name in on_host and leaf_name in on_host:
            _check_agree(step, on_host[count_name][entries], on_host[leaf_name][entries])
        if len(on_host) == sum(values is not None for values in given.values()) == 1:
            known = _kept(step, on_host, count_name, entries)

        tensors: list[Any] = list(given.values())
        if on_host:
            staged, fields = self._staging.acquire()
            for line, name in enumerate(given):
                if name in on_host:
                    values = on_host[name][: fields.shape[1]]
                    fields[line, : len(values)] = values
                    tensors[line] = staged[line, : len(values)]
        keep(self._buffers, step._launch, Accepted(tensors[0], tensors[1], tensors[2], first_row))
        if on_host:
            self._staging.release()
        # A replay may be missing or may have promoted already, and only the device knows.
        if known is not None and (frame is None or step._ran):
            live = step._live[plan.waits]
            rings, widths = plan.rings[plan.waits], plan.widths[plan.waits]
            self._steps.requests.lengths.decide(rings[live], widths[live], known[live])

    def _host_entries(self, name: str, values: Entries) -> np.ndarray:
        if capturing(self._buffers):
            raise StepError(f"a captured promote reads {name} at each replay; pass a device tensor")
        if isinstance(values, torch.Tensor | np.ndarray):
            values = values.tolist()
        if not isinstance(values, Sequence):
            raise StepError(f"{name} must be a list or a tensor of whole numbers, not {values!r}")
        if not set(map(type, values)) <= {int}:
            values = [
                whole_number(f"each of {name}", v, -(2**31), 2**31, StepError) for v in values
            ]
        try:
            return np.fromiter(values, np.int64, len(values))
        except OverflowError:
            raise StepError(f"{name} holds a number far outside any row") from None


def entry_count(name: str, values: object) -> int:
    if getattr(values, "ndim", 1) != 1 or not hasattr(values, "__len__"):
        shape = f"shape {list(values.shape)}" if hasattr(values, "shape") else repr(values)
        raise StepError(f"{name} must be a list or a one-dimensional tensor, not {shape}")
    return len(values)


def _check_range(step: Step, name: str, values: np.ndarray, lowest: int) -> None:
    plan = step._plan
    highest = plan.widths[plan.waits] + lowest
    wrong = ((values < lowest) | (values > highest)) & step._live[plan.waits]
    if wrong.any():
        entry = int(wrong.argmax())
        raise StepError(
            f"{name} is {values[entry]} for request {step._requests(plan.waits)[entry]!r}; it must "
            f"be from {lowest} (keep nothing) to {highest[entry]}"
        )


def _depths(step: Step, leaves: np.ndarray) -> np.ndarray | None:
    """The tokens on the path to each Verify row's leaf, where the host knows the trees."""
    if step._device_trees or (step._frame is not None and step._frame._captured_trees):
        return None
    plan, counts = step._plan, leaves + 1
    for entry, row in enumerate(np.flatnonzero(plan.waits).tolist() if plan.trees else ()):
        if row in plan.trees and step._live[row] and leaves[entry] >= 0:
            counts[entry] = plan.trees[row][leaves[entry]].bit_count()
    return counts


def _kept(
    step: Step, on_host: dict[str, np.ndarray], count_name: str, entries: slice | np.ndarray
) -> np.ndarray | None:
    ((name, values),) = on_host.items()
    return values[entries] if name == count_name else _depths(step, values[entries])


def _check_agree(step: Step, counts: np.ndarray, leaves: np.ndarray) -> None:
    depths, waits = _depths(step, leaves), step._plan.waits
    if depths is not None and (wrong := (depths != counts) & step._live[waits]).any():
        entry = int(wrong.argmax())
        raise StepError(
            f"request {step._requests(waits)[entry]!r} accepts {counts[entry]} tokens; the path "
            f"to its leaf {leaves[entry]} has {depths[entry]}; pass one of them, or make them agree"
        )
