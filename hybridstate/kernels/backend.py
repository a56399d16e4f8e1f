"""What a back end does. `kernels.gpu` does it in Triton, and `kernels.twins` in torch.

A back end trusts its arguments, which its callers have checked. `layer` is always a place in the
buffers, and not the model's layer number. Each function serves the rows whose kind is in
`rows.kinds`, and leaves the others alone.
"""

import functools
from typing import Protocol

from torch import Tensor

from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.rows import Accepted, LayerInputs, Rows
from hybridstate.kernels.slots import SlotBatch, SlotBuffers, Tables, Verdicts
from hybridstate.mixers import MixerWeights


class Backend(Protocol):
    # Beginning a step.

    def begin(self, buffers: Buffers, staged: Tensor, rows: Rows, replayed: bool) -> None:
        """Copy `staged` to the table, and record each row's start in both.

        `staged` has one more row, which receives the faults that the device has seen.
        """

    def set_parents(self, buffers: Buffers, rows: Rows, parents: Tensor, by_row: bool) -> None:
        """Make trees of the Verify rows. `parents` has a line for every row, or for those alone."""

    def start_run(self, buffers: Buffers, rows: Rows) -> None:
        """Note that a frame's layers are running, and turn rows whose step is over into padding."""

    # Running a layer.

    def convolve(
        self,
        buffers: Buffers,
        layer: int,
        rows: Rows,
        weights: MixerWeights,
        x: Tensor,
        out: Tensor,
    ) -> None:
        """Run the causal convolution, and keep its newest inputs in the ring."""

    def verify(
        self,
        buffers: Buffers,
        layer: int,
        rows: Rows,
        weights: MixerWeights,
        inputs: LayerInputs,
        out: Tensor,
        x: Tensor | None,
    ) -> None:
        """Run the recurrence for rows of at most `max_width` tokens.

        With `x`, convolve it first. The q, k and v of `inputs` are then room for the results.
        """

    def prefill(
        self,
        buffers: Buffers,
        layer: int,
        rows: Rows,
        weights: MixerWeights,
        inputs: LayerInputs,
        out: Tensor,
    ) -> None:
        """Run the recurrence for longer rows, and store their states."""

    def adopt(self, buffers: Buffers, layer: int, rows: Rows) -> None:
        """Take what each row's slot holds as its window and state after its tokens."""

    # Committing a step, in every layer at once.

    def accept(self, buffers: Buffers, rows: Rows, accepted: Accepted) -> None:
        """Move each Verify row's cursor past its accepted path, and record the path in its row."""

    def gather_paths(self, buffers: Buffers, rows: Rows) -> None:
        """Move the ring entries of each tree's accepted path next to each other."""

    def restore_snapshots(self, buffers: Buffers, rows: Rows) -> None:
        """Copy the snapshot of each row's last accepted node to its slot."""

    def checkpoint(self, buffers: Buffers, rows: Rows) -> None:
        """Write the checkpoints that the rows' kept tokens cross."""

    def fold(
        self, buffers: Buffers, layers: range, rows: Rows, into: tuple[Tensor, Tensor] | None
    ) -> None:
        """Write each row's window and state at its start: in its slot, or in its line of `into`."""

    # The same jobs on an engine's own slots.

    def begin_slots(self, buffers: SlotBuffers, tables: Tables, batch: SlotBatch) -> None:
        """Fill the tables from the engine's batch, and restart each ring that is not its slot's."""

    def accept_slots(self, buffers: SlotBuffers, tables: Tables, verdicts: Verdicts) -> None:
        """Move the cursor of each row that still awaits this commit, and record its path."""

    def plan_folds(
        self, buffers: SlotBuffers, tables: Tables, slots: Tensor, into: Tensor, mask: Tensor | None
    ) -> None:
        """Fill the tables with what `write_slots` must do to put each slot's state in `into`."""

    def write_slots(self, buffers: SlotBuffers, tables: Tables, kinds: int) -> None:
        """For rows of these kinds, write the state at the row's checkpoint to that one's slot."""


def backend_of(buffers: Buffers) -> Backend:
    return _load(buffers.backend)


@functools.cache
def _load(name: str) -> Backend:
    """Triton is imported only when it is used, since it may be missing."""
    if name == "triton":
        from hybridstate.kernels import gpu

        return gpu
    from hybridstate.kernels import twins

    return twins
