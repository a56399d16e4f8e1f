"""The tokens that top-k, top-p and min-p leave, and a draw among them."""

from typing import Any

import torch
from torch import Tensor, nn

from hybridstate.spec.choice.settings import Settings
from hybridstate.spec.sampling import NO_TOKEN

#: The vocabulary is read in chunks of this many tokens.
CHUNK = 128


class Candidates:
    """Each filter keeps the scores from some cutoff up, so no order among them is needed.

    Where top-p ends among equal scores it keeps the first, as `Sampling.probabilities` does.
    `kernels` is the module `gpu` or `twins`.
    """

    def __init__(self, scores: Tensor, settings: Settings, kernels: Any) -> None:
        self._vocabulary, self._scale = scores.shape[-1], settings.scale
        if missing := -self._vocabulary % CHUNK:
            scores = nn.functional.pad(scores, (0, missing), value=-torch.inf)
        self._chunks = scores.unflatten(-1, (-1, CHUNK))
        peaks = self._chunks.amax(-1).float()
        self._peak = peaks.amax(-1, keepdim=True)
        self._cutoff, goal, above, ties = kernels.find_cutoff(self._chunks, peaks, settings)

        tie_weight = ((self._cutoff - self._peak) * self._scale).exp()
        wanted = ((goal - above.sum(-1, keepdim=True)) / tie_weight).ceil().clamp(min=1)
        #: For each chunk, how many of its scores at the cutoff are kept, and all that it weighs.
        self._ties = (wanted - (ties.cumsum(-1) - ties)).clamp(min=0).minimum(ties)
        self._chunk_weights = above + self._ties * tie_weight
        #: The random numbers that `draw` needs for each node.
        self.lanes = CHUNK + peaks.shape[-1]

    def draw(self, uniform: Tensor) -> Tensor:
        """A token for each node: first a chunk, and then one of its tokens.

        Both are races, in which each runs for an exponential time divided by its weight. Unlike a
        search of the running total, a race seldom changes its winner when the logits round anew.
        """
        times = uniform.log().neg().float()
        chunk = (self._chunk_weights / times[..., CHUNK:]).argmax(-1, keepdim=True)
        scores = self._chunks.gather(2, chunk[..., None].expand(-1, -1, 1, CHUNK))
        weights = self._weights(scores, self._ties.gather(2, chunk))[:, :, 0]
        token = chunk[..., 0] * CHUNK + (weights / times[..., :CHUNK]).argmax(-1)
        return token.where(self._peak[..., 0].isfinite(), NO_TOKEN)

    def probabilities(self) -> Tensor:
        """`[rows, nodes, vocabulary]`. Scores that are not finite give NaN."""
        weights = self._weights(self._chunks, self._ties).flatten(2)[..., : self._vocabulary]
        return weights / weights.sum(-1, keepdim=True).where(self._peak.isfinite(), torch.nan)

    def _weights(self, chunks: Tensor, ties: Tensor) -> Tensor:
        scores, cutoff = chunks.float(), self._cutoff[..., None]
        tied = scores == cutoff
        kept = (scores > cutoff) | (tied & (tied.cumsum(-1, dtype=torch.int16) <= ties[..., None]))
        return ((scores - self._peak[..., None]) * self._scale[..., None]).exp().where(kept, 0)
