"""The right answer: the recurrence token by token in float64, short enough to check by eye."""

import copy
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F

from hybridstate.kernels import decode_state, encode_state
from hybridstate.mixers import Mixer, MixerWeights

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
        return copy.copy(self)  # Its tensors are replaced, and never changed.

    def extend(
        self, x: Tensor, a: Tensor, b: Tensor | None, *, mixed: Tensor | None = None
    ) -> Tensor:
        """Take in these tokens and return their outputs, `[tokens, HV, V]`, unrounded.

        `mixed` replaces the convolution's result, to judge the recurrence alone.
        """
        windows = self._windows(x, None)
        outputs = []
        for token in self._tokens(windows, x, a, b, mixed):
            self.ssm, output = self._recur(self.ssm, *token)
            outputs.append(output)
        self.conv = windows[-1, :, 1:]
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
        windows = self._windows(x, parents)
        outputs: list[Tensor] = []
        after: list[Oracle] = []
        for t, token in enumerate(self._tokens(windows, x, a, b, mixed)):
            parent = t - 1 if parents is None else parents[t]
            after.append((self if parent < 0 else after[parent]).copy())
            after[t].conv = windows[t, :, 1:]
            after[t].ssm, output = self._recur(after[t].ssm, *token)
            outputs.append(output)
        return torch.stack(outputs), after

    def convolve(self, x: Tensor, *, parents: Sequence[int] | None = None) -> Tensor:
        """The convolution and SiLU of these tokens, in their dtype. The oracle stays."""
        return self._activate(self._windows(x, parents)).to(x.dtype)

    def _windows(self, x: Tensor, parents: Sequence[int] | None) -> Tensor:
        """Each token's last `W` inputs, its own included: `[tokens, conv_dim, W]`."""
        x = x.detach().to(self._precision)
        if parents is None:
            return torch.cat([self.conv.T.to(x.dtype), x]).unfold(0, self.mixer.conv_width, 1)
        windows: list[Tensor] = []
        for t, parent in enumerate(parents):
            earlier = self.conv if parent < 0 else windows[parent][:, 1:]
            windows.append(torch.cat([earlier, x[t, :, None]], 1))
        return torch.stack(windows)

    def _activate(self, windows: Tensor) -> Tensor:
        total, bias = (windows * self.weights.conv_weight).sum(2), self.weights.conv_bias
        return F.silu(total if bias is None else total + bias)

    @torch.no_grad()
    def _tokens(
        self, windows: Tensor, x: Tensor, a: Tensor, b: Tensor | None, mixed: Tensor | None
    ) -> Iterator[tuple[Tensor, ...]]:
        """All that does not depend on the state, per token, with a leading head dimension."""
        mixer, weights, heads = self.mixer, self.weights, self.mixer.value_heads
        mixed = self._activate(windows).to(x.dtype) if mixed is None else mixed
        q, k, v = mixer.split(mixed.to(self._precision))
        q, k = (x.repeat_interleave(heads // mixer.key_heads, 1) for x in (q, k))
        rate = weights.A_log.to(self._precision).exp()[:, None]
        raw = a.to(self._precision).reshape(len(a), heads, -1) + weights.dt_bias.reshape(heads, -1)
        dt, lower_bound = F.softplus(raw).clamp(*mixer.gates.dt_limit), mixer.gates.lower_bound
        g = -rate * dt if lower_bound is None else lower_bound * (rate * raw).sigmoid()
        if b is None:
            strength = dt
        else:
            q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
            q = q * mixer.key_dim**-0.5
            strength = b.to(self._precision).sigmoid()[..., None] * mixer.gates.beta_scale
        skip = torch.zeros_like(v) if weights.D is None else weights.D[:, None] * v
        columns = (x[..., None] for x in (q, k, v, strength))
        return zip(*columns, g.exp()[:, :, None], skip, strict=True)

    def _recur(self, state: Tensor, *token: Tensor) -> tuple[Tensor, Tensor]:
        """The state after one token, and that token's output."""
        q, k, v, strength, decay, skip = token
        state = state.to(decay.dtype) * decay
        d = strength * (v - _times(state, k) if self.mixer.delta_rule else v)
        state.addcmul_(d, k.mT)
        return self._round(state), _times(state, q)[..., 0] + skip

    def _round(self, state: Tensor) -> Tensor:
        if self._state_dtype.is_floating_point:
            return state.to(self._state_dtype).to(self._precision)
        return decode_state(encode_state(state, self._state_dtype)).to(self._precision)


def _times(state: Tensor, vector: Tensor) -> Tensor:
    """`state @ vector`. Below float64, autocast or the matmul precision could round a matmul."""
    if state.dtype == torch.float64:
        return state.bmm(vector)
    return (state * vector.mT).sum(-1, keepdim=True)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The L2 norm of the difference over that of `expected`; infinite if either holds NaN."""
    difference = (actual.to(expected.device).double() - expected.double()).norm()
    if difference == 0:
        return 0.0
    return float((difference / expected.double().norm()).nan_to_num(torch.inf, torch.inf))
