"""The steps of a `SlotCacheManager`, and the lanes whose tables they fill."""

import torch

from hybridstate.errors import StepError
from hybridstate.kernels import rows as table
from hybridstate.kernels.rows import Rows
from hybridstate.kernels.slots import Tables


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

    def __init__(self, lane: Lane, rows: list[Rows], captured: bool) -> None:
        lane.num_steps += 1
        lane.had_trees |= rows[0].trees
        lane.had_checkpoints |= rows[0].checkpoints
        self.num_tokens = rows[0].num_tokens
        self._lane, self._number, self._captured = lane, lane.num_steps, captured
        #: The rows as each group's layers see them.
        self._rows = rows
        #: The layers of the present pass, and whether an earlier pass ran them all.
        self._ran: set[int] = set()
        self._has_run = False

    @property
    def _is_replaced(self) -> bool:
        """Whether its lane holds a later step. A captured step comes back with each replay."""
        return self._number != self._lane.num_steps and not self._captured

    def _require_may_run(self, layer: int) -> None:
        if self._is_replaced:
            raise StepError(
                "a later step has taken this step's lane; run a step's layers before the next "
                "begin_step, or give the two steps different lanes"
            )
        if self._rows[0].kinds & table.PROMPT and (self._has_run or layer in self._ran):
            raise StepError(
                f"layer {layer} has already taken in this step's prompts; only a step whose rows "
                "are at most max_width wide may run a layer again"
            )

    def _note_run(self, layer: int, num_layers: int) -> bool:
        """Record that a layer has run. Returns whether it was the last of a pass."""
        self._ran.add(layer)
        if len(self._ran) < num_layers:
            return False
        self._ran, self._has_run = set(), True
        return True

    def _require_has_run(self, layers: tuple[int, ...]) -> None:
        """If no layer ran, a graph that was captured on this lane may have run them all."""
        if not (self._has_run or (self._lane.is_captured and not self._ran)):
            missing = next(layer for layer in layers if layer not in self._ran)
            raise StepError(
                f"the step cannot be promoted, since layer {missing} has not run; call forward "
                "for every layer first"
            )
