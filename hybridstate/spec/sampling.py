"""The distribution that tokens are drawn from."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real

import torch

from hybridstate.errors import ConfigError, whole_number


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p, as in transformers. A temperature of 0 is greedy."""

    temperature: float = 1.0
    _: KW_ONLY
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise ConfigError(f"temperature must be 0 or more, not {self.temperature!r}")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise ConfigError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        if self.top_k is not None:
            whole_number("top_k", self.top_k, 1, 2**31)

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Float32 probabilities over the last dimension of `logits`."""
        logits = logits.float()
        if self.temperature < torch.finfo(torch.float32).tiny:
            return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)
        logits = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            logits = logits.where(logits >= logits.topk(self.top_k).values[..., -1:], -math.inf)
        probabilities = logits.softmax(-1)
        if self.top_p < 1:
            ranked, order = probabilities.sort(descending=True, stable=True)
            ranked = ranked.where(ranked.cumsum(-1) - ranked < self.top_p, 0)
            probabilities = probabilities.scatter(-1, order, ranked / ranked.sum(-1, keepdim=True))
        return probabilities


def draw(weights: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    """One index per row of `weights`, by inverting its distribution at `uniform`."""
    # Rounding in a parallel sum must not let a token of no weight be drawn.
    totals = weights.cumsum(-1).where(weights > 0, 0)
    level = totals.amax(-1, keepdim=True) * (1 - uniform[..., None])
    return (totals >= level).to(torch.uint8).argmax(-1)
