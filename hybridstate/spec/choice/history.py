"""The tokens that each request with penalties has seen, counted on the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybridstate.pools.staging import upload
from hybridstate.spec.ambient import lasting_zeros
from hybridstate.spec.choice.settings import Settings
from hybridstate.spec.choice.twins import with_penalties
from hybridstate.spec.request import Request


class History:
    """A line of marks for each request: twice a token's count in the output, plus one if it is in
    the prompt. A preempted request keeps its line.
    """

    def __init__(self, requests: int, vocab_size: int, device: torch.device) -> None:
        self.marks = lasting_zeros(requests, vocab_size, dtype=torch.int32, device=device)
        #: Each request's line, and how much of its output is counted there.
        self.lines: dict[Request, int] = {}
        self._counted: dict[Request, int] = {}
        self._spare_lines = list(range(requests))

    def update(self, requests: Sequence[Request]) -> None:
        """Count what these requests have produced since they were last counted."""
        cells, device = [], self.marks.device
        for request in requests:
            if request not in self.lines:
                self.lines[request] = self._spare_lines.pop()
                line = self.marks[self.lines[request]]
                line.zero_().index_fill_(0, upload(request.prompt, device), 1)
            start = self.lines[request] * self.marks.shape[1]
            cells += [start + token for token in request.output[self._counted.get(request, 0) :]]
            self._counted[request] = len(request.output)
        if cells:
            twos = self.marks.new_full((len(cells),), 2)
            self.marks.view(-1).index_add_(0, upload(cells, device), twos)

    def add_unread(self, requests: Sequence[Request], tokens: Tensor) -> None:
        """Just after `update`, count the next token of each of these requests that has a line."""
        found = [(row, self.lines[r]) for row, r in enumerate(requests) if r in self.lines]
        rows, lines = upload(found, self.marks.device).unbind(1)
        self.marks[lines, tokens[rows]] += 2
        for request in filter(self.lines.__contains__, requests):
            self._counted[request] += 1

    def remove(self, request: Request) -> None:
        if request in self.lines:
            self._spare_lines.append(self.lines.pop(request))
            self._counted.pop(request, None)

    def scores(
        self,
        logits: Tensor,
        lines: Tensor,
        settings: Settings,
        draft: tuple[Tensor, Tensor] | None,
        kernels: Any,
    ) -> Tensor:
        """The logits after their penalties. A node also counts the guesses on its own path.

        `draft` is the tokens, `[rows, nodes]`, and the mask of each node's ancestors and itself.
        """
        scores = kernels.penalise(logits, self.marks, lines, settings)
        if draft is None:
            return scores
        # The root is part of the output, so it is counted already.
        guesses, on_path = draft[0][:, 1:], draft[1][:, :, None, 1:]
        repeats = (on_path & (guesses[:, None, :, None] == guesses[:, None, None])).sum(-1)
        marks = self.marks[lines[:, None], guesses][:, None] + 2 * repeats
        index = guesses[:, None].expand_as(marks)
        return scores.scatter_(-1, index, with_penalties(logits.gather(-1, index), marks, settings))
