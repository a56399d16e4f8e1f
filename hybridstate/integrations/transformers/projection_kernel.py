"""Several linear layers on the same few tokens, in one Triton kernel."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

TOKENS = tl.constexpr(16)
TILE = {"BN": 64, "BK": 128, "num_stages": 4, "num_warps": 4}


@triton.jit(do_not_specialize=["tokens"])
def _project(
    hidden: tl.tensor, weights: tl.tuple, outputs: tl.tuple, tokens: tl.tensor,
    SIZES: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes `BN` outputs of one layer. Each layer's programs follow the last one's."""
    weight, output, size, first = weights[0], outputs[0], SIZES[0], tl.program_id(0) * BN
    for layer in tl.static_range(1, len(SIZES)):
        is_later = first >= size
        first = tl.where(is_later, first - tl.cdiv(size, BN) * BN, first)
        weight = tl.where(is_later, weights[layer], weight)
        output = tl.where(is_later, outputs[layer], output)
        size = tl.where(is_later, SIZES[layer], size)
    row, token = first + tl.arange(0, BN)[:, None], tl.arange(0, TOKENS)[None, :]
    total = tl.zeros((BN, TOKENS), tl.float32)
    for start in range(0, K, BK):
        column = start + tl.arange(0, BK)
        across, down = column[None, :], column[:, None]
        tile = tl.load(weight + row.to(tl.int64) * K + across, (row < size) & (across < K), 0.0)
        inputs = tl.load(hidden + token * K + down, (token < tokens) & (down < K), 0.0)
        total = tl.dot(tile, inputs, total)
    tl.store(output + token * size + row, total, (row < size) & (token < tokens))


def project(hidden: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """`linear(hidden, weight)` for each of the contiguous weights, and up to `TOKENS` tokens."""
    sizes, width = tuple(map(len, weights)), hidden.shape[-1]
    outputs = [hidden.new_empty(*hidden.shape[:-1], size) for size in sizes]
    with torch.cuda.device_of(hidden):  # Triton launches on the current device.
        _project[(sum(triton.cdiv(size, TILE["BN"]) for size in sizes),)](
            hidden.contiguous(), tuple(weights), tuple(outputs), hidden.numel() // width,
            sizes, width, **TILE,
        )  # fmt: skip
    return outputs
