"""A step's decoding rows: whatever a drafter returned, checked and laid out for the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hybridstate.errors import StepError, whole_number
from hybridstate.pools.staging import upload
from hybridstate.spec.accept import token_ids
from hybridstate.spec.drafter import Draft
from hybridstate.spec.request import Request
from hybridstate.spec.tensors import integers


@dataclass(frozen=True)
class DecodeBatch:
    """Acceptance works on a grid of `[rows, width]`, and the model on the rows packed."""

    widths: list[int]
    width: int
    #: Per row: `numbers`, and perhaps `drafts`, `parents` and `probs`. See `Grid`.
    inputs: dict[str, torch.Tensor]


def decode_batch(
    requests: Sequence[Request], draft: object, width: int, vocab_size: int, device: torch.device
) -> DecodeBatch:
    inputs: dict[str, torch.Tensor] = {}
    guesses: list[list[int]]
    if isinstance(draft, Draft):
        widths, inputs = _device_draft(draft, len(requests), width, vocab_size, device)
        guesses, columns = [[]] * len(requests), 0
    else:
        guesses = _host_draft(draft, len(requests), width, vocab_size)
        widths = [1 + len(guess) for guess in guesses]
        width = width if max(widths) > 1 else 1
        columns = width - 1
    numbers, start = [], 0
    for request, size, guess in zip(requests, widths, guesses, strict=True):
        padding = [0] * (columns - len(guess))
        numbers.append([start, size, request.remaining, request.output[-1], *guess, *padding])
        start += size
    inputs["numbers"] = upload(numbers, device)
    return DecodeBatch(widths, width, inputs)


class Grid:
    """The device's view of a `DecodeBatch`. A row of zeros is padding."""

    def __init__(self, numbers: torch.Tensor, drafts: torch.Tensor | None) -> None:
        self.widths, self.remaining = numbers[:, 1], numbers[:, 2]
        self.tokens = numbers[:, 3:] if drafts is None else torch.cat([numbers[:, 3:], drafts], 1)
        nodes = torch.arange(self.tokens.shape[1], device=numbers.device)
        self.real = nodes < self.widths[:, None]
        #: Where each cell is among the packed tokens.
        self.places = (numbers[:, :1] + nodes).where(self.real, 0).flatten()

    def packed(self, length: int) -> torch.Tensor:
        places = self.places.where(self.real.flatten(), length)
        return self.tokens.new_zeros(length + 1).scatter_(0, places, self.tokens.flatten())[:length]


def _host_draft(draft: object, rows: int, width: int, vocab_size: int) -> list[list[int]]:
    if not isinstance(draft, Sequence) or len(draft) != rows:
        raise StepError(f"draft() must return a Draft, or {rows} lists of tokens: one per request")
    guesses = [token_ids("a draft", guess, vocab_size) for guess in draft]
    if (longest := max(map(len, guesses))) >= width:
        raise StepError(
            f"a draft has {longest} tokens, and the drafter's width of {width} allows {width - 1}; "
            "draft fewer or raise width"
        )
    return guesses


def _device_draft(
    draft: Draft, rows: int, width: int, vocab_size: int, device: torch.device
) -> tuple[list[int], dict[str, torch.Tensor]]:
    tokens = integers("Draft.tokens", draft.tokens, (rows, None), device)
    size = whole_number("the width of Draft.tokens", tokens.shape[1], 1, width, StepError)
    widths = [size] * rows
    if draft.widths is not None:
        widths = [whole_number("each of Draft.widths", n, 1, size, StepError) for n in draft.widths]
        if len(widths) != rows:
            raise StepError(f"Draft.widths has {len(widths)} entries for {rows} requests")
    # A token outside the vocabulary would stop the device. Any other guess is as safe as the next.
    inputs = {"drafts": tokens[:, 1:].long().clamp(0, vocab_size - 1)}
    if draft.parents is not None and width > 1:
        inputs["parents"] = integers("Draft.parents", draft.parents, (rows, size), device).long()
    if draft.probs is not None:
        shape = (rows, size, vocab_size)
        if not isinstance(draft.probs, torch.Tensor) or draft.probs.shape != shape:
            raise StepError(f"Draft.probs must be a tensor of shape {list(shape)}")
        inputs["probs"] = draft.probs
    if size < width:  # one shape, so one graph
        inputs = {name: _widen(tensor, width - size) for name, tensor in inputs.items()}
    return widths, inputs


def _widen(tensor: torch.Tensor, columns: int) -> torch.Tensor:
    return torch.cat([tensor, tensor.new_zeros(len(tensor), columns, *tensor.shape[2:])], 1)
