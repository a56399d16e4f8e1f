"""Which draft tokens the target agrees with. Nothing here waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hybridstate.errors import ConfigError, StepError, whole_number
from hybridstate.spec.sampling import Sampling, draw
from hybridstate.spec.tensors import Integers, integers
from hybridstate.spec.tree import Tree

StopTokens = torch.Tensor | Sequence[int]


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
    return _accept(drafts, targets, _tree(parents, drafts), None, widths, stop_tokens, remaining)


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
    """
    drafts = _draft_tokens(draft_tokens)
    tree = _tree(parents, drafts)
    if not isinstance(sampling, Sampling | None):
        raise ConfigError(f"sampling must be a Sampling or None, not {sampling!r}")
    _check_floats("target_logits", target_logits, drafts, None)
    if noise is None:
        noise = torch.rand(*drafts.shape, 2, generator=generator, device=drafts.device)
    _check_floats("noise", noise, drafts, 2)
    weights = (sampling or Sampling()).probabilities(target_logits)
    if draft_probs is not None:
        _check_floats("draft_probs", draft_probs, drafts, target_logits.shape[-1])
        _reject(weights, drafts, draft_probs, tree, noise[..., 0], _in_row(drafts, widths))
    eligible = None
    if tree is not None:
        # Twins have draws of their own, and taking the luckier would favour the drafts.
        twins = (drafts[..., None] == drafts[:, None]) & (
            tree.parents[..., None] == tree.parents[:, None]
        )
        eligible = ~twins.tril(-1).any(-1)
    targets = draw(weights, noise[..., 1])
    return _accept(drafts, targets, tree, eligible, widths, stop_tokens, remaining)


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


def _accept(
    drafts: torch.Tensor,
    targets: torch.Tensor,
    tree: Tree | None,
    eligible: torch.Tensor | None,
    widths: Integers | None,
    stop_tokens: StopTokens,
    remaining: Integers | int | None,
) -> Acceptance:
    nodes = torch.arange(drafts.shape[1], device=drafts.device)
    depths = nodes if tree is None else tree.depths
    if tree is None:
        wanted = targets.roll(1, 1)
    else:
        wanted = targets.gather(1, tree.parents.long().clamp(min=0))
    good = drafts == wanted
    if isinstance(stop_tokens, torch.Tensor):
        stops = integers("stop_tokens", stop_tokens, (None,), drafts.device)
        good &= (drafts[..., None] != stops).all(-1)
    else:
        for stop in token_ids("stop_tokens", stop_tokens):
            good &= drafts != stop
    good[:, :1].fill_(True)
    if eligible is not None:
        good &= eligible
    if widths is not None:
        good &= _in_row(drafts, widths)
    if isinstance(remaining, int):
        good &= depths < whole_number("remaining", remaining, 0, 2**31 - 1, StepError)
    elif remaining is not None:
        good &= depths < integers("remaining", remaining, (len(drafts),), drafts.device)[:, None]

    if tree is None:
        counts = good.cumprod(1).sum(1)
        leaves, path = counts - 1, nodes.expand_as(drafts)
    else:
        alive = (good[:, None] | ~tree.mask).all(-1) & tree.mask[..., 0]
        counts, leaves = (depths + 1).where(alive, 0).max(1)
        on_path = tree.mask.gather(1, leaves[:, None, None].expand(-1, 1, len(nodes)))[:, 0]
        path = nodes.where(on_path, len(nodes) - 1).sort().values
        leaves = leaves.where(counts > 0, -1)
    kept = nodes < counts[:, None]
    tokens = targets.gather(1, path).where(kept, -1)
    bonus = tokens.gather(1, (counts.long() - 1).clamp(min=0)[:, None])[:, 0]
    results = (counts, leaves, path.where(kept, -1), bonus, tokens)
    return Acceptance(*(result.to(drafts.dtype) for result in results))


def token_ids(name: str, tokens: object, vocab_size: int = 2**31) -> list[int]:
    """`tokens` as a list of ids below `vocab_size`."""
    if hasattr(tokens, "tolist"):
        tokens = tokens.tolist()
    if not isinstance(tokens, Sequence | set | frozenset) or isinstance(tokens, str):
        raise StepError(f"{name} must be a list of token ids, not a {type(tokens).__name__}")
    label = f"each token of {name}"
    return [
        token
        if type(token) is int and 0 <= token < vocab_size
        else whole_number(label, token, 0, vocab_size - 1, StepError)
        for token in tokens
    ]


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
        return torch.ones_like(drafts, dtype=torch.bool)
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
