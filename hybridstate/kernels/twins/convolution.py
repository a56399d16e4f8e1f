"""The causal convolution, whose last inputs sit in a ring."""

from collections.abc import Sequence

import torch

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.rows import Rows
from hybridstate.kernels.twins.batch import Batch, checkpoints, zero_padding
from hybridstate.mixers import MixerWeights

Tensor = torch.Tensor
PROMPT_BLOCK = 64  # tokens at a time, so that the work stays in the CPU's cache


def window_entries(batch: Batch, end: Tensor, taps: int, length: int) -> tuple[Tensor, Tensor]:
    """The index in a convolution ring of each row's `taps` inputs before position `end`."""
    return batch.ring[:, None], (end[:, None] - taps + batch.count(taps)) % length


def _activate(inputs: Sequence[Tensor], taps: Tensor, bias: Tensor | None) -> Tensor:
    total = inputs[0] * taps[0]
    for earlier, tap in zip(inputs[1:], taps[1:], strict=True):
        total += earlier * tap
    if bias is not None:
        total += bias
    # Not F.silu, whose last bit depends on where an element lies in its tensor.
    return total.div_(total.neg().exp_().add_(1))


@torch.no_grad()
def convolve(
    buffers: Buffers, layer: int, rows: Rows, weights: MixerWeights, x: Tensor, out: Tensor
) -> None:
    ring, back = buffers["conv_ring"][layer], buffers._mixer.conv_width - 1
    length, taps = ring.shape[1], weights.conv_weight.T.contiguous().float()
    zero_padding(rows, out)

    batch = Batch.of(rows, table.VERIFY | table.EXTEND)
    if len(batch):
        size = int(batch.width.max())
        tokens, exists = batch.tokens(size)
        nodes, row = batch.count(size), batch.count(len(batch))[:, None]
        inputs = torch.cat(
            [ring[window_entries(batch, batch.position, back, length)], x[tokens]], 1
        )
        parents = torch.where(batch.lineage(size) & (nodes < nodes[:, None]), nodes, -1).amax(2)
        before = torch.cat([(batch.count(back) - 1).expand(len(batch), -1), parents + back], 1)
        sources = [(nodes + back).expand_as(parents)]
        for _ in range(back):
            sources.insert(0, before.gather(1, sources[0]))
        result = _activate([inputs[row, source] for source in sources], taps, weights.conv_bias)
        out[tokens[exists]] = result[exists].to(out.dtype)
        entries = (batch.position[:, None] + nodes) % length
        ring[batch.ring[:, None].expand_as(entries)[exists], entries[exists]] = x[tokens[exists]]

    for prompt in Batch.of(rows, table.PROMPT).each():
        first, width = int(prompt.first), int(prompt.width)
        earlier = ring[window_entries(prompt, prompt.position, back, length)][0]
        inputs = torch.cat([earlier, x[first : first + width]])
        for start in range(0, width, PROMPT_BLOCK):
            block = inputs[start : start + back + PROMPT_BLOCK].float()
            size = len(block) - back
            shifted = [block[tap : tap + size] for tap in range(back + 1)]
            out[first + start :][:size] = _activate(shifted, taps, weights.conv_bias)
        ring[window_entries(prompt, prompt.position + width, back, length)] = inputs[None, width:]
        for kept, slot in checkpoints(buffers, rows, prompt):
            buffers["conv"][layer, slot] = inputs[kept : kept + back].T
