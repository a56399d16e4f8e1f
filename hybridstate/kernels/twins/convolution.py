"""The causal convolution, whose last inputs sit in a ring."""

from collections.abc import Sequence

import torch

from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.rows import Rows
from hybridstate.kernels.twins.precision import in_full_precision
from hybridstate.kernels.twins.table import HostRow, checkpoints, entries, rows_of, zero_padding
from hybridstate.mixers import MixerWeights

Tensor = torch.Tensor
PROMPT_BLOCK = 64  # tokens at a time, so that the work stays in the CPU's cache


def load_inputs(buffers: Buffers, layer: int, row: HostRow, end: int) -> Tensor:
    """The `conv_width - 1` inputs before position `end`, oldest first."""
    ring, back = buffers["conv_ring"][layer, row.ring], buffers.mixer.conv_width - 1
    return ring.index_select(0, entries(end - back, back, len(ring), ring.device))


def store_inputs(buffers: Buffers, layer: int, row: HostRow, inputs: Tensor) -> None:
    """Keep as many as fit of the inputs that end where the row does."""
    ring, end = buffers["conv_ring"][layer, row.ring], row.position + row.width
    count = min(len(inputs), len(ring))
    ring.index_copy_(0, entries(end - count, count, len(ring), ring.device), inputs[-count:])


def _activate(inputs: Sequence[Tensor], taps: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    total = inputs[0] * taps[0]
    for earlier, tap in zip(inputs[1:], taps[1:], strict=True):
        total += earlier * tap
    if bias is not None:
        total += bias
    # Not F.silu, whose last bit depends on where an element lies in its tensor.
    return total.div_(total.neg().exp_().add_(1))


def _along_ancestors(row: HostRow, inputs: Tensor, back: int) -> list[Tensor]:
    """What each tap reads for each node of a tree. `inputs` starts `back` before the root."""
    before = [*range(-1, back - 1), *(parent + back for parent in row.parents())]
    sources = [list(range(back, len(inputs)))]
    for _ in range(back):
        sources.insert(0, [before[source] for source in sources[0]])
    return [inputs[source] for source in sources]


@in_full_precision
def convolve(
    buffers: Buffers, layer: int, rows: Rows, weights: MixerWeights, x: Tensor, out: Tensor
) -> None:
    taps = [tap.contiguous().float() for tap in weights.conv_weight.unbind(1)]
    back = len(taps) - 1
    zero_padding(rows, out)
    for row in rows_of(rows, rows.kinds & (table.VERIFY | table.EXTEND | table.PROMPT)):
        own = x[row.tokens]
        inputs = torch.cat([load_inputs(buffers, layer, row, row.position), own])
        for start in range(0, row.width, PROMPT_BLOCK):
            block = inputs[start : start + back + PROMPT_BLOCK].float()
            size, first = len(block) - back, row.first + start
            if row.shape == table.TREE:
                shifted = _along_ancestors(row, block, back)
            else:
                shifted = [block[tap : tap + size] for tap in range(back + 1)]
            out[first : first + size] = _activate(shifted, taps, weights.conv_bias)
        store_inputs(buffers, layer, row, own)
        for kept, slot in checkpoints(buffers, rows, row) if row.kind == table.PROMPT else ():
            buffers["conv"][layer, slot] = inputs[kept : kept + back].T
