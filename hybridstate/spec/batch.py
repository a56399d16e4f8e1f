"""A step's decoding rows: whatever a drafter returned, checked and laid out for the device."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch

from hybridstate.errors import StepError, whole_number
from hybridstate.spec.drafter import Draft
from hybridstate.spec.request import Request
from hybridstate.spec.runner import StepBatch
from hybridstate.spec.tensors import integers, token_ids

# The columns of `DecodeBatch.table`. Guesses that came from the host follow the root.
FIRST, WIDTH, ROOT = range(3)
#: The draft of a row that decodes plainly, which needs no checking.
NO_GUESS = ()


@dataclass(kw_only=True)
class ChoiceBatch(StepBatch):
    """How each row's tokens are chosen. Both are None if every row takes its likeliest."""

    #: Float32 `[rows, settings]`, with a `Settings` in each row.
    settings: torch.Tensor | None = None
    #: `[rows, 3]`: the key of a row's noise, its next token's position, and its line of history.
    draws: torch.Tensor | None = None


@dataclass(kw_only=True)
class DecodeBatch(ChoiceBatch):
    """The tensors of the decoding rows. A row of zeros is padding."""

    #: All that the host knows of each row. It stays there until one copy takes it to its reader.
    table: torch.Tensor
    #: `[rows, width - 1]`: guesses that came from the device.
    guesses: torch.Tensor | None = None
    #: `[rows, width, vocabulary]`: what the guesses were drawn from.
    probs: torch.Tensor | None = None


class Drafted(NamedTuple):
    """The decoding rows as the host sees them."""

    batch: DecodeBatch
    #: The tokens in each row, and the most that a row of this batch could have.
    widths: list[int]
    width: int
    #: What is wrong with each bad draft, by row. Such a row holds only its root.
    errors: dict[int, str]


class Grid:
    """A `DecodeBatch` as `[rows, width]` cells for acceptance, and packed for the model."""

    def __init__(self, table: torch.Tensor, guesses: torch.Tensor | None) -> None:
        known = table[:, ROOT:]
        self.tokens = known if guesses is None else torch.cat([known, guesses], 1)
        nodes = torch.arange(self.tokens.shape[1], device=table.device)
        #: Whether each cell holds a token, and where that is among the packed tokens.
        self.present = nodes < table[:, WIDTH, None]
        self.places = (table[:, FIRST, None] + nodes).where(self.present, 0).flatten()

    def packed(self, length: int) -> torch.Tensor:
        places = self.places.where(self.present.flatten(), length)
        return self.tokens.new_zeros(length + 1).scatter_(0, places, self.tokens.flatten())[:length]


class DraftReader:
    """Turns what `Drafter.draft` returned into rows. It raises only if the whole is malformed.

    A draft may have up to `most` nodes, and the step takes the first `width` of them.
    """

    def __init__(self, most: int, width: int, vocab_size: int, device: torch.device) -> None:
        self._most, self._width, self._vocab_size, self._device = most, width, vocab_size, device

    def read(self, requests: Sequence[Request], draft: object) -> Drafted:
        if isinstance(draft, Draft):
            return self._from_device(requests, draft)
        if not isinstance(draft, Sequence) or len(draft) != len(requests):
            raise StepError(
                f"draft() must return a Draft, or {len(requests)} lists of tokens: one per request"
            )
        guesses: list[Sequence[int]] = [NO_GUESS] * len(requests)
        errors = {}
        for row, guess in enumerate(draft):
            try:
                guesses[row] = guess if guess is NO_GUESS else self._checked(guess)
            except StepError as error:
                errors[row] = str(error)
        widths = [1 + len(guess) for guess in guesses]
        width = self._width if max(widths) > 1 else 1
        table = self._table(requests, widths, guesses, width - 1)
        return Drafted(DecodeBatch(table=table), widths, width, errors)

    def _checked(self, guess: object) -> list[int]:
        tokens = token_ids("a draft", guess, self._vocab_size)
        if len(tokens) >= self._most:
            raise StepError(
                f"a draft has {len(tokens)} tokens, and the drafter's width of {self._most} "
                f"allows {self._most - 1}; draft fewer or raise width"
            )
        return tokens[: self._width - 1]

    def _from_device(self, requests: Sequence[Request], draft: Draft) -> Drafted:
        rows, device = len(requests), self._device
        tokens = integers("Draft.tokens", draft.tokens, (rows, None), device)
        size = whole_number("the width of Draft.tokens", tokens.shape[1], 1, self._most, StepError)
        widths, errors = [size] * rows, {}
        if draft.widths is not None:
            given = draft.widths.tolist() if hasattr(draft.widths, "tolist") else draft.widths
            if not isinstance(given, Collection) or len(given) != rows:
                raise StepError(f"Draft.widths must be a list of {rows} numbers: one per request")
            for row, width in enumerate(given):
                try:
                    widths[row] = whole_number("each of Draft.widths", width, 1, size, StepError)
                except StepError as error:
                    widths[row], errors[row] = 1, str(error)
        if size > self._width:
            widths = [min(width, self._width) for width in widths]
        table = self._table(requests, widths)
        if self._width == 1:
            return Drafted(DecodeBatch(table=table), widths, 1, errors)
        # A token outside the vocabulary would stop the device. Any other guess is safe.
        guesses = self._fit(tokens.long())[:, 1:].clamp(0, self._vocab_size - 1)
        batch = DecodeBatch(table=table, guesses=guesses)
        if draft.parents is not None:
            parents = integers("Draft.parents", draft.parents, (rows, size), device)
            batch.parents = self._fit(parents.long()).contiguous()
        if (probs := draft.probs) is not None:
            shape = (rows, size, self._vocab_size)
            is_floats = isinstance(probs, torch.Tensor) and probs.is_floating_point()
            if not is_floats or probs.shape != shape:
                raise StepError(f"Draft.probs must be a float tensor of shape {list(shape)}")
            batch.probs = self._fit(probs.to(device))
        return Drafted(batch, widths, self._width, errors)

    def _fit(self, tensor: torch.Tensor) -> torch.Tensor:
        """Cut or pad a draft to the step's width, so that one graph serves every draft."""
        if (size := tensor.shape[1]) >= self._width:
            return tensor[:, : self._width]
        padding = tensor.new_zeros(len(tensor), self._width - size, *tensor.shape[2:])
        return torch.cat([tensor, padding], 1)

    def _table(
        self,
        requests: Sequence[Request],
        widths: list[int],
        guesses: Sequence[Sequence[int]] = (),
        columns: int = 0,
    ) -> torch.Tensor:
        cells, first = [], 0
        for request, width, guess in zip(requests, widths, guesses or repeat(()), strict=False):
            cells += [first, width, request.output[-1], *guess]
            cells += [0] * (columns - len(guess))
            first += width
        return staged(np.array(cells, np.int64).reshape(len(requests), -1), self._device)


def roots_only(
    requests: Sequence[Request], device: torch.device, roots: torch.Tensor | None
) -> DecodeBatch:
    """Rows without guesses. Their tokens are `roots`, or else the last of each output."""
    cells = [(row, 1, request.output[-1]) for row, request in enumerate(requests)]
    table = staged(np.array(cells, np.int64), device)
    if roots is not None:
        table = table.to(device, non_blocking=True)
        table[:, ROOT] = roots
    return DecodeBatch(table=table)


def staged(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """A tensor on the host that can be copied to `device` without waiting."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor
