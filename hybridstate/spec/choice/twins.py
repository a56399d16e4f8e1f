"""What `gpu.py` does, in torch. It sorts the vocabulary, which is plain and slow."""

import torch
from torch import Tensor

from hybridstate.spec.choice.settings import Settings


def penalise(logits: Tensor, marks: Tensor, lines: Tensor, settings: Settings) -> Tensor:
    """Float32 scores. Row i has seen the tokens that `marks[lines[i]]` counts."""
    return with_penalties(logits, marks[lines][:, None], settings)


def with_penalties(logits: Tensor, marks: Tensor, settings: Settings) -> Tensor:
    """A token's mark is twice its count in the output, plus one if it is in the prompt."""
    logits, counts = logits.float(), marks >> 1
    factor = settings.repetition.where(marks > 0, 1)
    logits = torch.where(logits < 0, logits * factor, logits / factor)
    return logits - (settings.frequency * counts + settings.presence * (counts > 0))


def find_cutoff(chunks: Tensor, peaks: Tensor, settings: Settings) -> tuple[Tensor, ...]:
    """Where the filters cut scores of `[rows, nodes, chunks, size]`, given each chunk's best.

    Returns the lowest score that is kept, and the weight that top-p wants or else infinity. Then
    for each chunk, the weight of its scores above that cutoff, and the number of those equal to it.
    """
    chunks, peak = chunks.float(), peaks.amax(-1, keepdim=True)
    ranked = chunks.flatten(2).sort(descending=True).values
    size = ranked.shape[-1]
    top_k = settings.top_k.long().where(settings.top_k > 0, size).clamp(max=size)
    cutoff = ranked.gather(-1, (top_k - 1).expand_as(peak)).maximum(peak - settings.reach)

    totals = ((ranked - peak) * settings.scale).exp().where(ranked >= cutoff, 0).cumsum(-1)
    goal = (settings.top_p * totals[..., -1:]).where(settings.top_p < 1, torch.inf)
    last = (totals < goal).sum(-1, keepdim=True).clamp(max=size - 1)
    cutoff = cutoff.maximum(ranked.gather(-1, last)).maximum(peak - settings.margin)

    weights = ((chunks - peak[..., None]) * settings.scale[..., None]).exp()
    above = weights.where(chunks > cutoff[..., None], 0).sum(-1)
    return cutoff, goal, above, (chunks == cutoff[..., None]).sum(-1, dtype=torch.int32)
