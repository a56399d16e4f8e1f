"""The log-probabilities of chosen tokens, under the model's own distribution."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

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

    def to_host(self) -> "Logprobs":
        """Start the copy. It is complete after the next wait for the device."""
        return Logprobs(*(tensor.to("cpu", non_blocking=True) for tensor in self))

    def read(
        self, row: int, nodes: Sequence[int], rivals: int
    ) -> list[tuple[float, dict[int, float]]]:
        """For each of these nodes, the value of its chosen token, and those of its likeliest."""
        tokens, values = (tensor.numpy()[row, :, : 1 + rivals].tolist() for tensor in self)
        return [
            (values[node][0], dict(zip(tokens[node][1:], values[node][1:], strict=True)))
            for node in nodes
        ]
