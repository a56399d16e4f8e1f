"""The log-probabilities of chosen tokens, under the model's own distribution."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybridstate.spec.request import Request

#: The most tokens in an entry of `Request.top_logprobs`. A step finds this many or none.
MAX_LOGPROBS = 20


class Logprobs(NamedTuple):
    """Both are `[rows, nodes, 1 + rivals]`: the chosen token, and then the likeliest."""

    tokens: Tensor
    values: Tensor

    @classmethod
    def of(cls, logits: Tensor, chosen: Tensor, rivals: int) -> "Logprobs":
        tokens = chosen.clamp(min=0)[..., None]
        if rivals:
            tokens = torch.cat([tokens, logits.topk(min(rivals, logits.shape[-1])).indices], -1)
        return cls(tokens, logits.log_softmax(-1, dtype=torch.float32).gather(-1, tokens))

    def to_host(self) -> "HostLogprobs":
        """Start the copy. It is complete after the next wait for the device."""
        return HostLogprobs(*(tensor.to("cpu", non_blocking=True).numpy() for tensor in self))


class HostLogprobs(NamedTuple):
    tokens: np.ndarray
    values: np.ndarray

    def add_to(self, request: Request, row: int, nodes: Sequence[int], rivals: int) -> None:
        """Give a request the entries of the tokens that were chosen after these nodes."""
        chosen = self.values[row, :, 0].tolist()
        request.logprobs += [chosen[node] for node in nodes]
        if rivals:
            tokens, values = (array[row, :, 1 : 1 + rivals].tolist() for array in self)
            request.top_logprobs += [dict(zip(tokens[n], values[n], strict=True)) for n in nodes]
        else:
            request.top_logprobs += [{} for _ in nodes]
