"""The distribution that tokens are drawn from."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real

import torch

from hybridstate.errors import ConfigError, whole_number

#: Stands for the token after logits that are not finite. No draft matches it.
NO_TOKEN = -1
#: Dividing by a lower temperature would overflow, so it counts as 0.
LOWEST_TEMPERATURE = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p, as in transformers.

    A temperature of 0 is greedy. A `top_k` of 0 or None keeps every token.
    """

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
            whole_number("top_k", self.top_k, 0, 2**31)

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Float32 probabilities over the last dimension. Logits that are not finite give NaN."""
        logits = logits.float()
        if self.temperature < LOWEST_TEMPERATURE:
            peak, token = logits.max(-1, keepdim=True)
            return torch.zeros_like(logits).scatter_(-1, token, peak - peak + 1)
        logits = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        if self.top_k and self.top_k < logits.shape[-1]:
            logits = logits.where(logits >= logits.topk(self.top_k).values[..., -1:], -math.inf)
        probabilities = logits.softmax(-1)
        if self.top_p < 1:
            ranked, order = probabilities.sort(descending=True, stable=True)
            ranked = ranked.where(ranked.cumsum(-1) - ranked < self.top_p, 0)
            probabilities = probabilities.scatter(-1, order, ranked / ranked.sum(-1, keepdim=True))
        return probabilities


def check_sampling(sampling: object) -> None:
    if not isinstance(sampling, Sampling | None):
        raise ConfigError(f"sampling must be a Sampling or None, not {sampling!r}")


def uniform_noise(
    rows: int, width: int, generator: torch.Generator | None, device: torch.device
) -> torch.Tensor:
    """Two numbers for each node: one to try its draft, and one to draw the token after it."""
    return torch.rand(rows, width, 2, generator=generator, dtype=torch.float32, device=device)


def likeliest(logits: torch.Tensor) -> torch.Tensor:
    """The index of each row's largest logit, or `NO_TOKEN` if that logit is not finite."""
    peak, token = logits.max(-1)
    return token.masked_fill_((peak - peak).isnan(), NO_TOKEN)  # isfinite takes four kernels.


def draw(weights: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    """An index for each row, by inverting its distribution at `uniform`. NaN gives `NO_TOKEN`."""
    # Rounding in a parallel sum must not let a token of no weight be drawn.
    totals = weights.cumsum(-1).where(weights > 0, 0)
    whole = totals.amax(-1)
    token = (totals >= (whole * (1 - uniform))[..., None]).to(torch.uint8).argmax(-1)
    return token.masked_fill_(whole == 0, NO_TOKEN)
