"""Batches of draft trees. Nothing here waits for the device."""

from collections.abc import Callable
from functools import cached_property

import torch

from hybridstate.errors import StepError, whole_number
from hybridstate.spec.tensors import Integers, integers

MAX_NODES = 4096


class Tree:
    """`parents` is `[B, T]`, with -1 at the root and each parent before its children.

    A later node whose parent is -1 is padding: it hangs from nothing and is never accepted.
    Parents on the host are checked. On a GPU that would wait, so a bad one counts as -1.
    Results have the dtype of `parents`.
    """

    _checks_on_host = True

    def __init__(self, parents: Integers) -> None:
        parents = integers("parents", parents, (None, None))
        size = whole_number("a tree's nodes", parents.shape[1], 1, MAX_NODES, StepError)
        self._nodes = torch.arange(size, dtype=parents.dtype, device=parents.device)
        sound = (parents >= -1) & (parents < self._nodes)
        if self._checks_on_host and parents.device.type == "cpu" and not sound.all():
            row, node = (~sound).nonzero()[0].tolist()
            raise StepError(
                f"node {node} of row {row} has parent {int(parents[row, node])}; "
                "the root's parent is -1, and every other parent comes before its child"
            )
        self.parents = parents.where(sound, -1)

    @classmethod
    def from_mask(cls, mask: torch.Tensor) -> "Tree":
        """The tree of a boolean `[B, T, T]` in which a node sees itself and its ancestors."""
        if not (
            isinstance(mask, torch.Tensor)
            and mask.dtype == torch.bool
            and mask.ndim == 3
            and mask.shape[1] == mask.shape[2] > 0
        ):
            raise StepError("mask must be a torch.bool tensor of shape [rows, nodes, nodes]")
        nodes = torch.arange(mask.shape[1], device=mask.device)
        tree = cls(nodes.where(mask.tril(-1), -1).amax(-1))
        if mask.device.type == "cpu" and not torch.equal(tree.mask, mask):
            raise StepError(
                "mask is not a tree's: each node must see itself, one earlier parent, "
                "what that parent sees, and nothing else"
            )
        return tree

    @cached_property
    def mask(self) -> torch.Tensor:
        """`[B, T, T]`: whether node j is node i or one of its ancestors."""
        nodes = self._nodes
        reach = ((self.parents[..., None] == nodes) | (nodes[:, None] == nodes)).float()
        for _ in range(max(len(nodes) - 2, 0).bit_length()):  # Each product doubles the reach.
            reach = (reach @ reach).clamp_(max=1)
        return reach > 0

    @cached_property
    def depths(self) -> torch.Tensor:
        """`[B, T]`, 0 at the root."""
        return self.mask.sum(-1, dtype=self.parents.dtype) - 1

    @cached_property
    def first_child(self) -> torch.Tensor:
        """`[B, T]`, -1 at a leaf."""
        return self._first(self.parents[:, None, :] == self._nodes[:, None])

    @cached_property
    def next_sibling(self) -> torch.Tensor:
        """`[B, T]`, -1 at a last child."""
        own = self.parents[..., None]
        return self._first(((self.parents[:, None, :] == own) & (own >= 0)).triu(1))

    def best(self, scores: torch.Tensor, size: int) -> tuple["Tree", torch.Tensor]:
        """The tree of the `size` best nodes, and their numbers in this one, `[B, size]`.

        `scores` is `[B, T]`, such as each path's log probability. A node counts as no better than
        its ancestors, so the choice is always a tree.
        """
        size = whole_number("size", size, 1, len(self._nodes), StepError)
        if not isinstance(scores, torch.Tensor) or scores.shape != self.parents.shape:
            raise StepError(f"scores must be a tensor of shape {list(self.parents.shape)}")
        scores = scores.float().nan_to_num(nan=-torch.inf)
        scores = scores[:, None, :].where(self.mask, torch.inf).amin(-1)
        scores = scores.where(self.mask[..., 0], -torch.inf)
        ranked = scores.argsort(dim=-1, descending=True, stable=True)  # An ancestor wins a tie.
        chosen = ranked[:, :size].sort().values
        old = self.parents.gather(1, chosen).long()
        parents = torch.searchsorted(chosen, old).where(old >= 0, -1)
        return Tree(parents.to(self.parents.dtype)), chosen.to(self.parents.dtype)

    def _first(self, found: torch.Tensor) -> torch.Tensor:
        first = self._nodes.where(found, len(self._nodes)).amin(-1)
        return first.where(first < len(self._nodes), -1)


class UncheckedTree(Tree):
    """A tree in which a bad parent counts as -1 on every device, so that it spoils only its row."""

    _checks_on_host = False


def grow_tree(
    roots: torch.Tensor,
    expand: Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor],
    *,
    depth: int,
    top_k: int,
    width: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and parents, `[B, width]`, of the likeliest nodes under `roots`, as EAGLE-2 picks.

    `expand(level, tokens, parents)` gets the nodes explored so far and returns the logits after
    the newest: `[B, 1, vocabulary]` at level 0, then `[B, top_k, vocabulary]`. Each of those
    offers its `top_k` children, and the best `top_k` of them all are explored next.
    """
    depth = whole_number("depth", depth, 1, MAX_NODES, StepError)
    top_k = whole_number("top_k", top_k, 1, MAX_NODES, StepError)
    total = whole_number("the nodes offered", offered(depth, top_k), 1, MAX_NODES, StepError)
    width = whole_number("width", width, 1, total, StepError)
    tokens = integers("roots", roots, (None,)).long()[:, None]
    parents = torch.full_like(tokens, -1)
    if top_k == 1:
        chain = torch.arange(-1, width - 1, device=tokens.device).expand(len(tokens), -1)
        for level in range(width - 1):
            logits = expand(level, tokens, chain[:, : level + 1])
            tokens = torch.cat([tokens, logits.argmax(-1)], 1)
        return tokens, chain

    scores = torch.zeros_like(tokens, dtype=torch.float32)
    offers = [(tokens, parents, scores)]
    newest, count = torch.zeros_like(tokens), 1  # `newest` holds nodes' numbers among the offers.
    for level in range(depth):
        gains, children = expand(level, tokens, parents).float().log_softmax(-1).topk(top_k)
        children, scores = children.flatten(1), (scores[..., None] + gains).flatten(1)
        offers.append((children, newest[..., None].expand(-1, -1, top_k).flatten(1), scores))
        scores, best = scores.topk(top_k)
        parents = torch.cat([parents, tokens.shape[1] - newest.shape[1] + best // top_k], 1)
        tokens = torch.cat([tokens, children.gather(1, best)], 1)
        newest, count = count + best, count + children.shape[1]
    tokens, parents, scores = (torch.cat(column, 1) for column in zip(*offers, strict=True))
    tree, chosen = Tree(parents).best(scores, width)
    return tokens.gather(1, chosen), tree.parents


def offered(depth: int, top_k: int) -> int:
    """The nodes that `grow_tree` chooses from, the root included."""
    return 1 + top_k + (depth - 1) * top_k**2
