"""The distribution that tokens are drawn from."""

import math
import warnings
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Any

import torch

from hybridstate.errors import ConfigError, whole_number

#: Stands for the token after logits that are not finite. No draft matches it.
NO_TOKEN = -1
#: Dividing by a lower temperature would overflow, so it counts as 0.
LOWEST_TEMPERATURE = torch.finfo(torch.float32).tiny
#: The range of each of these settings.
_RANGES = {
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
#: What transformers takes for a `top_k` that a generation config leaves out.
_TRANSFORMERS_TOP_K = 50
#: Fields of a generation config that change its tokens, each with the value that turns it off.
_UNSUPPORTED = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale"], 1),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "top_h", "no_repeat_ngram_size"], 0),
    **dict.fromkeys(["min_length", "min_new_tokens"], 0),
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "suppress_tokens"], ()),
}


@dataclass(frozen=True)
class Sampling:
    """Penalties, then temperature, top-k, top-p and min-p, in transformers' order.

    A temperature of 0 is greedy. A `top_k` of 0 or None keeps every token.
    """

    temperature: float = 1.0
    _: KW_ONLY
    top_k: int | None = None
    top_p: float = 1.0
    #: Drops the tokens that are less likely than this share of the likeliest.
    min_p: float = 0.0
    #: Divides the logit of each token of the prompt or output, or multiplies a negative one.
    repetition_penalty: float = 1.0
    #: Taken from the logit of each token of the output: once, and once for each time it occurs.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise ConfigError(f"temperature must be 0 or more, not {self.temperature!r}")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise ConfigError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        if self.top_k is not None:
            whole_number("top_k", self.top_k, 0, 2**31)
        for name, (low, high) in _RANGES.items():
            value: Any = getattr(self, name)
            if not (isinstance(value, Real) and low <= float(value) <= high):
                raise ConfigError(f"{name} must be from {low} to {high}, not {value!r}")

    @classmethod
    def from_model(cls, model: Any) -> "Sampling":
        """What `model.generate` would use. `model` may also be a `GenerationConfig`."""
        config = getattr(model, "generation_config", model)
        if not hasattr(config, "do_sample"):
            raise ConfigError(
                f"a {type(model).__name__} has no generation_config; pass a transformers model"
            )
        if ignored := [
            n for n, off in _UNSUPPORTED.items() if (getattr(config, n, 0) or off) != off
        ]:
            warnings.warn(
                f"the generation config sets {', '.join(ignored)}, which Sampling leaves out",
                stacklevel=2,
            )
        given: dict[str, Any] = {f.name: getattr(config, f.name, None) for f in fields(cls)}
        given = {name: value for name, value in given.items() if value is not None}
        if config.do_sample:
            return cls(**{"top_k": _TRANSFORMERS_TOP_K, **given})
        return cls(0, **{name: given[name] for name in given if name.endswith("penalty")})

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Float32 probabilities over the last dimension. Logits that are not finite give NaN."""
        if has_penalties(self):
            raise ConfigError(
                "penalties depend on a request's earlier tokens, which only a worker knows; apply "
                "them to the logits yourself, and leave them out of this Sampling"
            )
        logits = logits.float()
        if is_greedy(self):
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
        if self.min_p:
            least = self.min_p * probabilities.amax(-1, keepdim=True)
            probabilities = probabilities.masked_fill(probabilities < least, 0)
            probabilities /= probabilities.sum(-1, keepdim=True)
        return probabilities


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < LOWEST_TEMPERATURE


def has_penalties(sampling: Sampling) -> bool:
    subtracts = sampling.presence_penalty or sampling.frequency_penalty
    return bool(subtracts) or sampling.repetition_penalty != 1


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
