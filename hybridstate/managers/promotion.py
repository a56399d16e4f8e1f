"""Committing a step: the counts and leaves are checked, and put where the kernels can read them."""

import struct
from collections.abc import Callable, Sequence
from operator import countOf
from typing import Any

import numpy as np
import torch

from hybridstate.config import MAX_SLOTS
from hybridstate.errors import StepError, whole_number
from hybridstate.kernels import Buffers, Rows
from hybridstate.kernels import rows as table
from hybridstate.kernels.checks import INDEX_DTYPES, check_tensor
from hybridstate.kernels.functions import keep
from hybridstate.kernels.hardware import capturing
from hybridstate.kernels.rows import Accepted
from hybridstate.managers.layers import LayerOrder
from hybridstate.managers.packing import int64s
from hybridstate.managers.phases import Phase
from hybridstate.managers.requests import Lengths
from hybridstate.managers.step import StepRecord
from hybridstate.managers.steps import Steps
from hybridstate.managers.verdicts import PerRow, entries_of, entry_count, require_verdict
from hybridstate.memory import staging_buffers
from hybridstate.pools.staging import Staging


class Promoter:
    """Both calls return whether they committed anything, or captured a commit."""

    def __init__(self, buffers: Buffers, lengths: Lengths, steps: Steps, order: LayerOrder) -> None:
        self._buffers, self._lengths, self._steps, self._order = buffers, lengths, steps, order
        self._staging = Staging(staging_buffers(buffers.config)["promote_staging"], buffers.device)
        #: Kernels that move an accepted path together in buffers other than the rings.
        self.path_movers: list[Callable[[Buffers, Rows], None]] = []

    def promote(self, step: StepRecord, counts: PerRow | None, leaves: PerRow | None) -> bool:
        if not self._has_work(step):
            return False
        given = {"num_accepted": counts, "leaves": leaves, "slots": None}
        by_row = step.is_per_frame_row(counts if leaves is None else leaves)
        expected = len(step.launch.table) if by_row or not step.rows else step.sizes.num_waiting
        for name, values in given.items():
            if values is not None and (count := entry_count(name, values)) != expected:
                raise StepError(
                    f"{name} has {count} entries; give {expected}, one for each "
                    f"{'Verify row of the step' if step.rows else 'row of the frame'}, in order"
                )
        self._commit(step, given, 0 if by_row else None)
        return True

    def promote_sequences(self, step: StepRecord, sequences: range, *entries: Any) -> bool:
        """TensorRT-LLM's form, whose `entries` are the counts, the leaves and the slots."""
        if not self._has_work(step):
            return False
        missed = step.sizes.waits.copy()
        missed[sequences.start : sequences.stop] = False
        if np.count_nonzero(missed):
            raise StepError(
                f"the Verify rows of {step.packed.names(missed)} are not among sequences "
                f"{sequences.start} to {sequences.stop - 1}; put contexts first, and count every "
                "row in num_seqs"
            )
        self._commit(step, entries_of(sequences, *entries), sequences.start)
        return True

    def _has_work(self, step: StepRecord) -> bool:
        """Whether there is anything to promote. It raises if the step is not ready for that."""
        if step.phase is Phase.DROPPED:
            return False
        step.require_open()
        recording = step.is_recording()
        if recording or step.has_live_rows:
            self._order.require_all(step, recording)
        return recording or step.sizes.num_waiting > 0

    def _commit(self, step: StepRecord, given: dict[str, Any], first_row: int | None) -> None:
        """`given` holds the counts, leaves and slots, under the names that the caller used."""
        buffers, device = self._buffers, self._buffers.device
        require_verdict(given, has_trees=bool(step.packed.trees) or step.has_device_trees)
        on_host: dict[str, np.ndarray] = {}
        for name, values in given.items():
            if values is None:
                continue
            if isinstance(values, torch.Tensor) and (values.is_cuda or device.type == "cpu"):
                check_tensor(name, values, (values.numel(),), INDEX_DTYPES, device)
            else:
                on_host[name] = self._host_entries(name, values)
        decided = _kept_tokens(step, given, on_host, first_row) if on_host else None
        tensors = self._staged(given, on_host) if on_host else given.values()
        counts, leaves, slots = tensors
        try:
            keep(buffers, step.launch, Accepted(counts, leaves, slots, first_row))
            if on_host:
                self._staging.release()
            for move_paths in self.path_movers if step.launch.trees else ():
                move_paths(buffers, step.launch)
            if decided is not None:
                self._lengths.decide(*decided)
            if step.rows:
                self._steps.move(step, Phase.PROMOTED)
            elif step.frame is not None:
                step.frame.promotes = True
        except BaseException:
            self._steps.fail(step)
            raise

    def _host_entries(self, name: str, values: Any) -> np.ndarray:
        if capturing(self._buffers.device):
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

    def _staged(self, given: dict[str, Any], on_host: dict[str, np.ndarray]) -> list[Any]:
        """The given entries as tensors, with those of the host in pinned memory."""
        (staged, fields), tensors = self._staging.acquire(), list(given.values())
        for line, name in enumerate(given):
            if name in on_host:
                values = on_host[name][: fields.shape[1]]
                # Counts and leaves are in range by now. A slot must not wrap round into it.
                fields[line, : len(values)] = values if line < 2 else values.clip(-1, MAX_SLOTS)
                tensors[line] = staged[line, : len(values)]
        return tensors


def _kept_tokens(
    step: StepRecord, given: dict[str, Any], on_host: dict[str, np.ndarray], first_row: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Check the host's entries. Returns the rings, widths and kept tokens, if those are certain."""
    count_name, leaf_name, _ = given
    sizes = step.sizes
    # From here on, arrays have one entry for each Verify row whose request is still held.
    numbers = (sizes.waits & step.live if step.dropped else sizes.waits).nonzero()[0]
    rings, widths, kept = step.packed.rings, sizes.widths, None
    entries: np.ndarray | slice = slice(len(rings))
    if len(numbers) < len(rings):
        rings, widths = rings[numbers], widths[numbers]
        before = sizes.fields[numbers, table.VERIFIES_BEFORE]
        entries = before if first_row is None else numbers - first_row
    for name, lowest in ((count_name, 0), (leaf_name, -1)):
        if name in on_host:
            values = on_host[name][entries]
            wrong = (values < lowest) | (values > widths + lowest)
            if np.count_nonzero(wrong):
                entry = int(wrong.argmax())
                raise StepError(
                    f"{name} is {values[entry]} for request {step.rows[numbers[entry]].request!r}; "
                    f"it must be from {lowest} (keep nothing) to {widths[entry] + lowest}"
                )
            kept = values if name == count_name else _depths(step, numbers, values, kept)
    # Only the device knows if other arguments disagree, or if a replay is missing or has promoted.
    is_alone = sum(values is not None for values in given.values()) == 1
    if kept is None or not is_alone or (step.frame is not None and not step.ran):
        return None
    return rings, widths, kept


def _depths(
    step: StepRecord, numbers: np.ndarray, leaves: np.ndarray, counts: np.ndarray | None
) -> np.ndarray | None:
    """The tokens on the path to each leaf, if the host knows the trees. `counts` must agree."""
    if step.has_device_trees:
        return None
    trees, depths = step.packed.trees, leaves + 1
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
