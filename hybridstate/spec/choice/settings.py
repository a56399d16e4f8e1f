"""A `Sampling` as the numbers that the device reads."""

import math
from typing import Any, NamedTuple

import torch

from hybridstate.spec.sampling import Sampling, is_greedy

#: A token of less weight is never drawn. This keeps every bound finite.
LEAST_WEIGHT = 1e-30


class Settings(NamedTuple):
    """One request's numbers, or the columns of a step's table. A row of zeros is greedy."""

    #: One over the temperature.
    scale: Any
    top_k: Any
    top_p: Any
    #: How far below the best score a token has any weight, and how far below it `min_p` cuts.
    reach: Any
    margin: Any
    repetition: Any
    presence: Any
    frequency: Any

    @classmethod
    def of(cls, sampling: Sampling) -> "Settings":
        own = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        if is_greedy(sampling):
            return cls(1, 0, 0, 0, 0, *own)
        temperature = min(float(sampling.temperature), 1 / LEAST_WEIGHT)
        reach = -temperature * math.log(LEAST_WEIGHT)
        margin = -temperature * math.log(max(sampling.min_p, LEAST_WEIGHT))
        return cls(1 / temperature, sampling.top_k or 0, sampling.top_p, reach, margin, *own)

    @classmethod
    def columns(cls, table: torch.Tensor) -> "Settings":
        """Views of a float32 `[rows, settings]`, each `[rows, 1, 1]` to go with the logits."""
        return cls(*table[:, None, None].unbind(-1))
