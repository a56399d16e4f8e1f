"""What one request's layer should hold and give, and the checks of a cache against it."""

from typing import NamedTuple

import torch

from hybridstate.config import CacheConfig
from hybridstate.managers import Verify
from hybridstate.managers.rows import RequestRow
from hybridstate.mixers import MixerWeights
from hybridstate.testing.contract import Meter
from hybridstate.testing.oracle import Oracle

Tensor = torch.Tensor
#: One layer's `x`, `a` and `b` for some tokens.
LayerTokens = tuple[Tensor, Tensor, Tensor | None]


class Reference(NamedTuple):
    """The oracle and, where the contract refers to one, a token loop in lower precision."""

    exact: Oracle
    loop: Oracle | None

    @classmethod
    def zero(cls, config: CacheConfig, weights: MixerWeights, slow_decay: bool) -> "Reference":
        assert config.mixer is not None
        loop = None
        if slow_decay or config.state_dtype != torch.float32:
            loop = Oracle(
                config.mixer, weights, precision=torch.float32, state_dtype=config.state_dtype
            )
        return cls(Oracle(config.mixer, weights), loop)

    def follow(
        self,
        what: str,
        row: RequestRow,
        tokens: LayerTokens,
        mixed: Tensor,
        out: Tensor,
        meter: Meter,
    ) -> list["Reference"]:
        """Judge a row's convolution and outputs. Returns the state after each node, or the last.

        A token that is not finite, and its descendants, may have any output.
        """
        convolved = self.exact.convolve(tokens[0], parents=row.parents).float()
        gap = (mixed.float() - convolved).abs()
        near = gap <= torch.finfo(mixed.dtype).eps * convolved.abs() + 1e-5
        if not (near | ~convolved.isfinite()).all():
            raise AssertionError(f"the convolution of {what} is wrong by {gap.max():.2e}")
        given = None if mixed.dtype == torch.float32 else mixed
        exact, after = _run(self.exact, row, tokens, given)
        sound = exact.flatten(1).isfinite().all(1)
        if self.loop is None:
            meter.add(f"the output of {what}", out[sound], exact[sound], None)
            return [Reference(oracle, None) for oracle in after]
        loop, loops = _run(self.loop, row, tokens, given)
        meter.add(f"the output of {what}", out[sound], exact[sound], loop[sound])
        return list(map(Reference, after, loops))

    def judge(self, what: str, conv: Tensor, ssm: Tensor, meter: Meter) -> None:
        if not torch.equal(conv.double(), self.exact.conv):
            raise AssertionError(f"the convolution's window of {what} is wrong")
        loop = None if self.loop is None else self.loop.ssm
        meter.add(f"the state of {what}", ssm, self.exact.ssm, loop)


def _run(
    oracle: Oracle, row: RequestRow, tokens: LayerTokens, mixed: Tensor | None
) -> tuple[Tensor, list[Oracle]]:
    if isinstance(row, Verify):
        return oracle.verify(*tokens, parents=row.parents, mixed=mixed)
    oracle = oracle.copy()
    return oracle.extend(*tokens, mixed=mixed), [oracle]
