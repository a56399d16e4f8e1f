"""Chooses the target's token after each node, and accepts the guesses that agree with it."""

from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from hybridstate.spec.accept import accepted_path, sample_targets, sums_to_one
from hybridstate.spec.batch import ChoiceBatch, DecodeBatch, Grid
from hybridstate.spec.choice import noise
from hybridstate.spec.choice.candidates import Candidates
from hybridstate.spec.choice.history import History
from hybridstate.spec.choice.logprobs import Logprobs
from hybridstate.spec.choice.settings import Settings
from hybridstate.spec.sampling import likeliest
from hybridstate.spec.tree import Tree, UncheckedTree

# The columns of `ChoiceBatch.draws`.
KEY, POSITION, LINE = range(3)


class Judged(NamedTuple):
    #: A token for each row, or if there were drafts, what `Judge.accept` describes.
    verdicts: Tensor
    logprobs: Logprobs | None


class Judge(NamedTuple):
    """The work that any of a step's rows need. Steps with equal judges share a CUDA graph."""

    backend: str
    #: None unless some row has penalties.
    history: History | None
    #: How many of the likeliest tokens to report, or None if no row wants log-probabilities.
    rivals: int | None

    def choose(self, batch: ChoiceBatch, logits: Tensor) -> Judged:
        """One token for each row of `logits`, which is `[rows, vocabulary]`."""
        logits = logits[:, None]
        targets = (
            likeliest(logits) if batch.settings is None else self._draw(batch, logits, 0, None)
        )
        return self._judged(targets[:, 0], logits, targets)

    def accept(self, batch: DecodeBatch, grid: Grid, logits: Tensor) -> Judged:
        """Each row of the verdicts is a count, the token after each node, and a path.

        A chain has no path. The count is 0 if the row's draft is unsound.
        """
        tree = None if batch.parents is None else UncheckedTree(batch.parents)
        allowed = grid.present
        if batch.settings is None:
            targets = likeliest(logits)
        else:
            nodes = torch.arange(logits.shape[1], device=logits.device)
            depths = nodes if tree is None else tree.depths
            draft = grid.tokens, (nodes[:, None] >= nodes)[None] if tree is None else tree.mask
            if batch.probs is None:
                targets = self._draw(batch, logits, depths, draft)
            else:
                candidates = self._candidates(batch, logits, draft)
                targets, allowed = _reject_and_draw(batch, grid, tree, depths, candidates)
        counts, _, path = accepted_path(grid.tokens, targets, tree, allowed)
        if tree is None or batch.parents is None:
            return self._judged(torch.cat([counts[:, None], targets], 1), logits, targets)
        is_tree = (tree.mask[..., 0] | ~grid.present).all(1) & (batch.parents[:, 0] == -1)
        verdicts = torch.cat([counts.where(is_tree, 0)[:, None], targets, path], 1)
        return self._judged(verdicts, logits, targets)

    def _draw(
        self,
        batch: ChoiceBatch,
        logits: Tensor,
        depths: Tensor | int,
        draft: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        candidates = self._candidates(batch, logits, draft)
        lanes = torch.arange(candidates.lanes, device=logits.device)
        return candidates.draw(_uniform(batch, depths, lanes))

    def _candidates(
        self, batch: ChoiceBatch, logits: Tensor, draft: tuple[Tensor, Tensor] | None
    ) -> Candidates:
        assert batch.settings is not None and batch.draws is not None
        # Triton is imported only when it is used, since it may be missing.
        kernels = import_module(f"{__package__}.{'gpu' if self.backend == 'triton' else 'twins'}")
        settings = Settings.columns(batch.settings)
        if self.history is not None:
            logits = self.history.scores(logits, batch.draws[:, LINE], settings, draft, kernels)
        return Candidates(logits, settings, kernels)

    def _judged(self, verdicts: Tensor, logits: Tensor, targets: Tensor) -> Judged:
        if self.rivals is None:
            return Judged(verdicts, None)
        return Judged(verdicts, Logprobs.of(logits, targets, self.rivals))


def _uniform(batch: ChoiceBatch, depths: Tensor | int, lanes: Tensor) -> Tensor:
    """The noise of the token after each node."""
    assert batch.draws is not None
    return noise.uniform(batch.draws[:, KEY], batch.draws[:, POSITION, None] + depths, lanes)


def _reject_and_draw(
    batch: DecodeBatch, grid: Grid, tree: Tree | None, depths: Tensor, candidates: Candidates
) -> tuple[Tensor, Tensor]:
    """Rejection sampling, for guesses that came with their distributions."""
    assert batch.probs is not None and batch.settings is not None
    # Negative lanes are apart from those of a race. Siblings share a position, but not a lane.
    uniform = _uniform(
        batch, depths, -1 - torch.arange(1 + grid.tokens.shape[1], device=depths.device)
    )
    pairs = torch.stack([uniform.diagonal(dim1=1, dim2=2), uniform[..., -1]], -1)
    pairs = pairs.float().clamp(max=1 - 2**-24)  # Rounding must not reach 1.
    # A greedy row ignores its probabilities, as it does in a step of greedy rows alone.
    samples = Settings.columns(batch.settings).top_p[:, 0] > 0
    sound = sums_to_one(batch.probs, grid.present) | ~samples
    targets, allowed = sample_targets(
        grid.tokens, candidates.probabilities(), tree, batch.probs, pairs, grid.present & samples
    )
    return targets, allowed.where(samples, grid.present) & sound
