"""The steps of a `SlotCacheManager`, and the lanes whose tables they fill."""

from collections.abc import Sequence

import torch

from hybridstate.errors import StepError
from hybridstate.kernels import rows as table
from hybridstate.kernels.rows import Rows
from hybridstate.kernels.slots import Tables
from hybridstate.managers.phases import CLOSED, Phase, closed_error, moved


class Lane:
    """A table for each group, at fixed addresses. Every step that begins here overwrites them."""

    def __init__(self, fields: torch.Tensor, first_ticket: int) -> None:
        self._fields, self._first_ticket = fields, first_ticket
        #: How many steps the host has begun here. It does not see those that a graph begins.
        self.num_steps = 0
        #: Whether a graph has captured a layer that reads these tables.
        self.is_captured = False
        #: Whether any step here has had them, so that one which a graph began may have them.
        self.had_trees = self.had_checkpoints = False

    def tables(self, start: int, stop: int) -> Tables:
        return Tables(self._fields[:, start:stop], self._first_ticket + start)


class SlotStep:
    """One pass of an engine's batch through the layers. `SlotCacheManager.begin_step` makes it."""

    #: The first dimension of the step's inputs and outputs, padding included.
    num_tokens: int


class SlotStepRecord(SlotStep):
    """What the manager knows of a step. It never sees a promote take effect, so it ends at RAN."""

    def __init__(self, lane: Lane, rows: list[Rows], captured: bool) -> None:
        lane.num_steps += 1
        lane.had_trees |= rows[0].trees
        lane.had_checkpoints |= rows[0].checkpoints
        self.num_tokens, self.lane, self.phase = rows[0].num_tokens, lane, Phase.BEGUN
        #: The rows as each group's layers see them.
        self.rows_by_group = rows
        self._number, self._captured = lane.num_steps, captured
        #: The layers of the present pass.
        self._ran: set[int] = set()

    @property
    def is_replaced(self) -> bool:
        """Whether its lane holds a later step. A captured step comes back with each replay."""
        return self._number != self.lane.num_steps and not self._captured

    def require_may_run(self, layer: int) -> None:
        if self.phase in CLOSED:
            raise closed_error(self.phase)
        if self.is_replaced:
            raise StepError(
                "a later step has taken this step's lane; run a step's layers before the next "
                "begin_step, or give the two steps different lanes"
            )
        has_prompts = self.rows_by_group[0].kinds & table.PROMPT
        if has_prompts and (self.phase is Phase.RAN or layer in self._ran):
            raise StepError(
                f"layer {layer} has already taken in this step's prompts; only a step whose rows "
                "are at most max_width wide may run a layer again"
            )

    def note_run(self, layer: int, num_layers: int) -> bool:
        """Record that a layer has run. Returns whether it was the last of a pass."""
        self._ran.add(layer)
        if len(self._ran) < num_layers:
            return False
        self._ran, self.phase = set(), moved(self.phase, Phase.RAN)
        return True

    def require_has_run(self, layers: Sequence[int]) -> None:
        """If no layer ran, a graph that was captured on this lane may have run them all."""
        if self.phase in CLOSED:
            raise closed_error(self.phase)
        if not (self.phase is Phase.RAN or (self.lane.is_captured and not self._ran)):
            missing = next(layer for layer in layers if layer not in self._ran)
            raise StepError(
                f"the step cannot be promoted, since layer {missing} has not run; call forward "
                "for every layer first"
            )
