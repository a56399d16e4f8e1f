"""Gated DeltaNet's gates in one launch, for a kernel that leaves them to its caller."""

import torch
import triton
import triton.language as tl

from hybridstate import MixerWeights

Tensor = torch.Tensor
BLOCK = 1024


@triton.jit
def _gates(a, b, A_log, dt_bias, decay, beta, count, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, head = at < count, at % HEADS
    raw = tl.load(a + at, live, 0).to(tl.float32) + tl.load(dt_bias + head)
    dt = tl.maximum(raw, 0) + tl.log(1 + tl.exp(-tl.abs(raw)))
    tl.store(decay + at, tl.exp(-tl.exp(tl.load(A_log + head)) * dt), live)
    tl.store(beta + at, tl.sigmoid(tl.load(b + at, live, 0).to(tl.float32)), live)


def gates(a: Tensor, b: Tensor, weights: MixerWeights) -> tuple[Tensor, Tensor]:
    """`exp(g)` and beta in float32, from contiguous `[tokens, heads]`."""
    decay, beta = (torch.empty_like(a, dtype=torch.float32) for _ in range(2))
    tensors = a, b, weights.A_log, weights.dt_bias, decay, beta
    _gates[(triton.cdiv(a.numel(), BLOCK),)](*tensors, a.numel(), a.shape[1], BLOCK)
    return decay, beta
