"""The right answer: the recurrence token by token in float64, short enough to check by eye."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from hybridstate.mixers import GatedDelta, KimiDelta, Mamba2, Mixer, MixerWeights

Tensor = torch.Tensor


class Oracle:
    """One request's state in one layer: `.conv`, `[conv_dim, W - 1]`, and `.ssm`, `[HV, V, K]`.

    The numerical contract's yardsticks are this same loop with `precision=torch.float32`, or with
    its state rounded to `state_dtype` after each token.
    """

    def __init__(
        self,
        mixer: Mixer,
        weights: MixerWeights,
        *,
        precision: torch.dtype = torch.float64,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        self.mixer, self.weights = mixer, weights
        self._precision, self._state_dtype = precision, state_dtype or precision
        zeros = weights.A_log.detach().to(precision).new_zeros
        self.conv = zeros(mixer.conv_dim, mixer.conv_width - 1)
        self.ssm = zeros(mixer.value_heads, mixer.value_dim, mixer.key_dim)

    def copy(self) -> "Oracle":
        return copy.copy(self)  # its tensors are replaced, never changed

    @torch.no_grad()
    def extend(
        self, x: Tensor, a: Tensor, b: Tensor | None, *, mixed: Tensor | None = None
    ) -> Tensor:
        """Take in these tokens and return their outputs, `[tokens, HV, V]`, unrounded.

        `mixed` replaces the convolution's result, to judge the recurrence alone.
        """
        outputs = []
        for t in range(len(x)):
            convolved = self._convolve(x[t])
            q, k, v = self.mixer.split(
                (convolved if mixed is None else mixed[t]).to(self._precision)
            )
            outputs.append(self._recur(q, k, v, a[t], None if b is None else b[t]))
        return torch.stack(outputs)

    def verify(
        self,
        x: Tensor,
        a: Tensor,
        b: Tensor | None,
        *,
        parents: Sequence[int] | None = None,
        mixed: Tensor | None = None,
    ) -> tuple[Tensor, list["Oracle"]]:
        """The outputs of a chain or a tree, and an oracle after each node; this one stays."""
        outputs: list[Tensor] = []
        after: list[Oracle] = []
        for t, parent in enumerate(range(-1, len(x) - 1) if parents is None else parents):
            after.append((self if parent < 0 else after[parent]).copy())
            token = [None if values is None else values[t : t + 1] for values in (b, mixed)]
            outputs.append(after[t].extend(x[t : t + 1], a[t : t + 1], token[0], mixed=token[1]))
        return torch.cat(outputs), after

    def _convolve(self, x: Tensor) -> Tensor:
        inputs = torch.cat([self.conv, x[:, None]], 1).to(self._precision)
        self.conv = inputs[:, 1:]
        total = (inputs * self.weights.conv_weight).sum(1)
        if self.weights.conv_bias is not None:
            total = total + self.weights.conv_bias
        return F.silu(total).to(x.dtype)

    def _recur(self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor | None) -> Tensor:
        mixer, weights, heads = self.mixer, self.weights, self.mixer.value_heads
        q, k = (x.repeat_interleave(heads // mixer.key_heads, 0)[:, None] for x in (q, k))
        rate = weights.A_log.to(self._precision).exp()[:, None]
        raw = a.to(self._precision).reshape(heads, -1) + weights.dt_bias.reshape(heads, -1)
        dt = F.softplus(raw)
        if isinstance(mixer, Mamba2):
            dt = dt.clamp(*mixer.dt_limit)
        g = -rate * dt
        if isinstance(mixer, KimiDelta) and mixer.gate_lower_bound is not None:
            g = mixer.gate_lower_bound * (rate * raw).sigmoid()
        state = self.ssm.to(self._precision) * g.exp()[:, None]
        if b is None:
            d = dt * v
        else:
            q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
            q = q * mixer.key_dim**-0.5
            doubled = isinstance(mixer, GatedDelta) and mixer.double_beta
            beta = b.to(self._precision).sigmoid()[:, None] * (2 if doubled else 1)
            d = beta * (v - (state * k).sum(-1))
        state = state + d[:, :, None] * k
        self.ssm = state.to(self._state_dtype).to(self._precision)
        out = (state * q).sum(-1)
        return out if weights.D is None else out + weights.D[:, None] * v


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The L2 norm of the difference over that of `expected`; infinite if either holds NaN."""
    difference = (actual.to(expected.device).double() - expected.double()).norm()
    if difference == 0:
        return 0.0
    return float((difference / expected.double().norm()).nan_to_num(torch.inf, torch.inf))
