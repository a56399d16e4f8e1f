"""Which draft tokens the target agrees with. Nothing here waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hybridstate.errors import StepError, whole_number
from hybridstate.spec.sampling import Sampling, check_sampling, draw, uniform_noise
from hybridstate.spec.tensors import Integers, integers, token_ids
from hybridstate.spec.tree import Tree

StopTokens = torch.Tensor | Sequence[int]
#: How far from 1 a draft's probabilities may sum. Rounding to 16 bits stays well within it.
SUM_TOLERANCE = 0.02
NOT_PROBABILITIES = (
    "must sum to 1 over the vocabulary; pass probabilities, not logits or log-probabilities"
)


@dataclass(frozen=True, eq=False)
class Acceptance:
    """Each row's accepted run, in the dtype and on the device of the draft tokens."""

    #: `[B]`: accepted nodes, the root included. It is also the number of new tokens.
    num_accepted: torch.Tensor
    #: `[B]`: the last accepted node, or -1.
    leaves: torch.Tensor
    #: `[B, T]`: the accepted nodes from the root down, padded with -1.
    path: torch.Tensor
    #: `[B]`: the target's token after the leaf, which is the next step's root, or -1.
    bonus: torch.Tensor
    #: `[B, T]`: the new tokens, which are the accepted drafts and the bonus, padded with -1.
    tokens: torch.Tensor


def accept_greedy(
    draft_tokens: Integers,
    target_tokens: Integers,
    parents: Tree | Integers | None = None,
    *,
    widths: Integers | None = None,
    stop_tokens: StopTokens = (),
    remaining: Integers | int | None = None,
) -> Acceptance:
    """The longest path on which each node is the target's token after its parent.

    `draft_tokens` is `[B, T]` with the root in column 0, and `target_tokens` holds the target's
    choice after each node. Without `parents` each row is a chain. Only a row's first `widths`
    nodes count. The new tokens end at the first of `stop_tokens`, or after `remaining` of them.
    """
    drafts = _draft_tokens(draft_tokens)
    targets = integers("target_tokens", target_tokens, drafts.shape, drafts.device)
    tree, present = _tree(parents, drafts), _in_row(drafts, widths)
    return _accept(drafts, targets, tree, present, stop_tokens, remaining)


def accept_sampled(
    draft_tokens: Integers,
    target_logits: torch.Tensor,
    parents: Tree | Integers | None = None,
    *,
    sampling: Sampling | None = None,
    draft_probs: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
    noise: torch.Tensor | None = None,
    widths: Integers | None = None,
    stop_tokens: StopTokens = (),
    remaining: Integers | int | None = None,
) -> Acceptance:
    """Like `accept_greedy`, with new tokens that follow `sampling` of `target_logits` exactly.

    `target_logits` is `[B, T, vocabulary]`. Drafts may come from anywhere. If each was drawn
    independently from a known distribution, pass that as its row of `draft_probs` (same shape;
    the root's is unused), and more are accepted. Chance comes from `generator`, or from `noise`,
    `[B, T, 2]` uniform in [0, 1), which lets a CUDA graph take it as an input.

    Where the logits are not finite, the run ends with the token -1. `draft_probs` that do not sum
    to 1 are refused on a CPU. On a GPU that would wait, so their row keeps nothing.
    """
    drafts = _draft_tokens(draft_tokens)
    tree, present = _tree(parents, drafts), _in_row(drafts, widths)
    check_sampling(sampling)
    _check_floats("target_logits", target_logits, drafts, None)
    if noise is None:
        noise = uniform_noise(len(drafts), drafts.shape[1], generator, drafts.device)
    _check_floats("noise", noise, drafts, 2)
    if noise.element_size() < 4:
        raise StepError("16-bit noise is too coarse for rare tokens; draw it as torch.float32")
    if draft_probs is not None:
        _check_floats("draft_probs", draft_probs, drafts, target_logits.shape[-1])
        drawn = present if tree is None else present & (tree.parents >= 0)
        sound = sums_to_one(draft_probs, drawn)
        if drafts.device.type == "cpu" and not sound.all():
            raise StepError(f"draft_probs {NOT_PROBABILITIES}")
        present = present & sound
    weights = (sampling or Sampling()).probabilities(target_logits)
    targets, allowed = sample_targets(drafts, weights, tree, draft_probs, noise, present)
    return _accept(drafts, targets, tree, allowed, stop_tokens, remaining)


def sums_to_one(draft_probs: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
    """`[B, 1]`: whether every present node after the root comes with a distribution."""
    near = (draft_probs[:, 1:].sum(-1, dtype=torch.float32) - 1).abs() < SUM_TOLERANCE
    return (near >= present[:, 1:]).all(1, keepdim=True)


def sample_targets(
    drafts: torch.Tensor,
    weights: torch.Tensor,
    tree: Tree | None,
    draft_probs: torch.Tensor | None,
    noise: torch.Tensor,
    present: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The token drawn from `weights` after each node, and the nodes that may be accepted."""
    if draft_probs is not None:
        _reject(weights, drafts, draft_probs, tree, noise[..., 0], present)
    if tree is not None:
        # Siblings with one token have draws of their own. Taking the luckier would favour drafts.
        siblings = tree.parents[..., None] == tree.parents[:, None]
        repeated = (siblings & (drafts[..., None] == drafts[:, None])).tril(-1).any(-1)
        present = present & ~repeated
    return draw(weights, noise[..., 1]), present


def _reject(
    weights: torch.Tensor,
    drafts: torch.Tensor,
    draft_probs: torch.Tensor,
    tree: Tree | None,
    uniform: torch.Tensor,
    present: torch.Tensor,
) -> None:
    """Try each node against its parent's `weights`, and leave there what remains to draw from.

    An accepted token leaves only itself, which no later sibling can change.
    """

    def attempt(left: torch.Tensor, nodes: slice | int, real: torch.Tensor) -> torch.Tensor:
        token = drafts[:, nodes, None].long().clamp(0, left.shape[-1] - 1)
        proposal = draft_probs[:, nodes].float()
        taken = uniform[:, nodes, None] * proposal.gather(-1, token) < left.gather(-1, token)
        excess = (left - proposal).clamp_(min=0)
        total = excess.sum(-1, keepdim=True)
        after = torch.zeros_like(left).scatter_(-1, token, 1.0)
        after = after.where(taken, (excess / total).where(total > 0, left))
        return after.where(real[..., None], left)

    if tree is None:
        weights[:, :-1] = attempt(weights[:, :-1], slice(1, None), present[:, 1:])
        return
    present = present & (tree.parents >= 0)
    above = tree.parents.long().clamp(min=0)
    for node in range(1, drafts.shape[1]):
        index = above[:, node, None, None].expand(-1, 1, weights.shape[-1])
        after = attempt(weights.gather(1, index)[:, 0], node, present[:, node])
        weights.scatter_(1, index, after[:, None])


def accepted_path(
    drafts: torch.Tensor, targets: torch.Tensor, tree: Tree | None, allowed: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each row's count, leaf and path. A leaf or a node beyond the count has no meaning."""
    nodes = torch.arange(drafts.shape[1], device=drafts.device)
    if tree is None:
        good = drafts == targets.roll(1, 1)
    else:
        good = drafts == targets.gather(1, tree.parents.long().clamp(min=0))
    good[:, :1].fill_(True)
    good &= allowed
    if tree is None:
        counts = good.cumprod(1).sum(1)
        return counts, counts - 1, nodes.expand_as(drafts)
    alive = (good[:, None] | ~tree.mask).all(-1) & tree.mask[..., 0]
    counts, leaves = (tree.depths + 1).where(alive, 0).max(1)
    on_path = tree.mask.gather(1, leaves[:, None, None].expand(-1, 1, len(nodes)))[:, 0]
    return counts, leaves, nodes.where(on_path, len(nodes) - 1).sort().values


def _accept(
    drafts: torch.Tensor,
    targets: torch.Tensor,
    tree: Tree | None,
    allowed: torch.Tensor,
    stop_tokens: StopTokens,
    remaining: Integers | int | None,
) -> Acceptance:
    """`allowed` is changed in place."""
    nodes = torch.arange(drafts.shape[1], device=drafts.device)
    depths, guessed = nodes if tree is None else tree.depths, allowed[:, 1:]
    if isinstance(stop_tokens, torch.Tensor):
        stops = integers("stop_tokens", stop_tokens, (None,), drafts.device)
        guessed &= (drafts[:, 1:, None] != stops).all(-1)
    else:
        for stop in token_ids("stop_tokens", stop_tokens):
            guessed &= drafts[:, 1:] != stop
    if isinstance(remaining, int):
        allowed &= depths < whole_number("remaining", remaining, 0, 2**31 - 1, StepError)
    elif remaining is not None:
        allowed &= depths < integers("remaining", remaining, (len(drafts),), drafts.device)[:, None]
    counts, leaves, path = accepted_path(drafts, targets, tree, allowed)
    if tree is not None:
        leaves = leaves.where(counts > 0, -1)
    kept = nodes < counts[:, None]
    tokens = targets.gather(1, path).where(kept, -1)
    bonus = tokens.gather(1, (counts.long() - 1).clamp(min=0)[:, None])[:, 0]
    results = (counts, leaves, path.where(kept, -1), bonus, tokens)
    return Acceptance(*(result.to(drafts.dtype) for result in results))


def _draft_tokens(draft_tokens: Integers) -> torch.Tensor:
    drafts = integers("draft_tokens", draft_tokens, (None, None))
    if drafts.shape[1] == 0:
        raise StepError("draft_tokens needs at least one column: the root")
    return drafts


def _tree(parents: Tree | Integers | None, drafts: torch.Tensor) -> Tree | None:
    if parents is None:
        return None
    if isinstance(parents, Tree):
        integers("parents", parents.parents, drafts.shape, drafts.device)
        return parents
    return Tree(integers("parents", parents, drafts.shape, drafts.device))


def _in_row(drafts: torch.Tensor, widths: Integers | None) -> torch.Tensor:
    if widths is None:
        return drafts.new_ones(drafts.shape, dtype=torch.bool)
    widths = integers("widths", widths, (len(drafts),), drafts.device)
    return torch.arange(drafts.shape[1], device=drafts.device) < widths[:, None]


def _check_floats(name: str, tensor: torch.Tensor, drafts: torch.Tensor, last: int | None) -> None:
    if not (
        isinstance(tensor, torch.Tensor)
        and tensor.is_floating_point()
        and tensor.device == drafts.device
        and tensor.shape[:-1] == drafts.shape
        and tensor.shape[-1] == (last or max(tensor.shape[-1], 1))
    ):
        shape = ", ".join(map(str, [*drafts.shape, last or "vocabulary"]))
        raise StepError(f"{name} must be a float tensor of shape [{shape}] on {drafts.device}")
