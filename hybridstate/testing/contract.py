"""The numerical contract: how far a cache may be from the oracle."""

import math
from typing import Literal, NamedTuple

import torch

from hybridstate.config import CacheConfig

Tensor = torch.Tensor

FP32_BOUND = 2e-6
HALF_BOUND = 2e-5
NO_LOW_PARTS_BOUND = 5e-3
INT16_BOUND = 3e-4
# Multiples of a yardstick's error.
OF_ROUNDED_OUTPUT = 1.05
OF_ROUNDING_LOOP = 1.1
OF_FP32_LOOP = 2.0
#: Rounding at random has twice the variance of rounding to the nearest.
STOCHASTIC_FACTOR = math.sqrt(2)

#: A few numbers can stray from the contract by chance, but not this far, as one wrong token does.
GROSS_FACTOR = 8.0
GROSS_FLOOR = 1e-4
#: Squares below this are float32's underflow, not error.
UNDERFLOW = 1e-60


class Measured(NamedTuple):
    """A relative L2 error, and the most that the contract allows."""

    error: float
    bound: float

    @property
    def holds(self) -> bool:
        return self.error <= self.bound


def require_contract(errors: dict[str, Measured]) -> None:
    for kind, (error, bound) in errors.items():
        if not error <= bound:
            raise AssertionError(
                f"the {kind} breaks the contract: its error is {error:.3e}, above {bound:.3e}"
            )


class Meter:
    """Collects a cache's errors in its states or in its outputs.

    Each float32 state must meet the contract alone. Outputs and other states are judged together,
    since their bounds are about rounding noise, which only many numbers can measure.
    """

    def __init__(self, config: CacheConfig, kind: Literal["state", "output"]) -> None:
        self._config, self._kind = config, kind
        self._alone = kind == "state" and config.state_dtype == torch.float32
        self._sums, self._count = [0.0] * 4, 0
        self._worst = Measured(0.0, self._measure(0, 0, 0, 0).bound)

    def add(self, what: str, actual: Tensor, exact: Tensor, loop: Tensor | None) -> None:
        """Count `actual`, and raise at once if it is plainly wrong. `loop` is the yardstick's."""
        dtype, exact = actual.dtype, exact.double()
        others = actual, exact.to(dtype), (exact if loop is None else loop).to(dtype)
        errors = torch.stack([other.double() - exact for other in others] + [exact])
        squares = errors.square_().flatten(1).sum(1).nan_to_num_(math.inf, math.inf).tolist()
        self._sums = [total + square for total, square in zip(self._sums, squares, strict=True)]
        self._count += exact.numel()
        alone = self._measure(*squares)
        if alone.error * self._worst.bound > self._worst.error * alone.bound:
            self._worst = alone
        # One token's output may be small by cancellation, which its error is not.
        usual = [total * exact.numel() / max(self._count, 1) for total in self._sums]
        coarse = self._measure(squares[0], *map(max, squares[1:], usual[1:]))
        if not coarse.error <= max(GROSS_FACTOR * coarse.bound, GROSS_FLOOR) < math.inf:
            raise AssertionError(
                f"{what} is wrong: its relative error is {alone.error:.2e}, and the contract "
                f"allows {alone.bound:.2e}"
            )

    def result(self) -> Measured:
        return self._worst if self._alone else self._measure(*self._sums)

    def _measure(self, error: float, rounding: float, loop: float, norm: float) -> Measured:
        config = self._config
        error, rounding, loop = (
            math.sqrt(square / max(norm, UNDERFLOW)) if square > UNDERFLOW else 0.0
            for square in (error, rounding, loop)
        )
        if config.dtype == torch.float32:
            bound = FP32_BOUND
        elif not config.low_parts:
            bound = NO_LOW_PARTS_BOUND
        else:
            bound = HALF_BOUND if self._kind == "state" else OF_ROUNDED_OUTPUT * rounding
        if config.state_dtype == torch.int16:
            bound = max(bound, INT16_BOUND)
        if config.state_dtype != torch.float32:
            factor = STOCHASTIC_FACTOR if config.stochastic_rounding else 1
            bound = max(bound, OF_ROUNDING_LOOP * factor * loop)
        elif self._kind == "state" or config.dtype == torch.float32:
            bound = max(bound, OF_FP32_LOOP * loop)
        return Measured(error, bound)
