"""What lets a drafter start on the next step before the host knows how this one went."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hybridstate.pools.staging import upload
from hybridstate.spec.batch import Grid
from hybridstate.spec.drafter import Draft
from hybridstate.spec.request import Request


class Accepted(NamedTuple):
    """Each row's accepted path, on the device. Its entries beyond the count have no meaning."""

    counts: Tensor
    #: `[rows, width]`, and the target's `[rows, width, hidden]` at those tokens.
    tokens: Tensor
    hidden: Tensor | None
    #: The token after each path, with which the next draft starts.
    roots: Tensor

    @classmethod
    def of(cls, verdicts: Tensor, grid: Grid, hidden: Tensor | None) -> "Accepted":
        """`verdicts` are those of `Judge.accept`, without padding.

        A row that has failed gets harmless values, since its request is about to end.
        """
        rows, width = len(verdicts), grid.tokens.shape[1]
        counts, targets = verdicts[:, 0].clamp(min=1), verdicts[:, 1 : 1 + width]
        columns = [grid.tokens[:rows], grid.places.view(-1, width)[:rows], targets]
        if verdicts.shape[1] > 1 + width:
            columns = [column.gather(1, verdicts[:, 1 + width :]) for column in columns]
        tokens, places, targets = columns
        roots = targets.gather(1, counts[:, None] - 1)[:, 0].clamp(min=0)
        return cls(counts, tokens, None if hidden is None else hidden[places], roots)


#: Work for the host while the device runs a step. It gets None unless a graph judged drafts.
Meanwhile = Callable[[Accepted | None], None]


class EarlyDraft:
    """A draft that was made before it was asked for."""

    def __init__(self, requests: Sequence[Request], draft: Draft) -> None:
        self._rows, self._draft = {request: row for row, request in enumerate(requests)}, draft

    def select(self, requests: Sequence[Request], width: int) -> Draft | None:
        """The rows of these requests, if it has them all and at this width."""
        rows, tokens = [self._rows.get(request, -1) for request in requests], self._draft.tokens
        if -1 in rows or tokens.shape[1] != width:
            return None
        if rows == list(range(len(tokens))):
            return self._draft
        index, parents = upload(rows, tokens.device), self._draft.parents
        return Draft(tokens[index], None if parents is None else parents[index])


class Download:
    """A copy to the host that can be waited for without waiting for the work queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._done = tensor.to("cpu", non_blocking=True), None
        if tensor.is_cuda:
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._copy
