import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridstate import StepError
from hybridstate.spec import Tree, grow_tree

trees = st.integers(1, 32).flatmap(
    lambda size: st.tuples(
        st.just(-1), *(st.integers(max(0, i - 3), i - 1) for i in range(1, size))
    )
)


def lineage(parents, node):
    return [] if node < 0 else [*lineage(parents, parents[node]), node]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(trees, st.sampled_from([torch.int32, torch.int64]))
def test_a_tree_matches_its_definition(parents, dtype):
    tree, nodes = Tree(torch.tensor([parents], dtype=dtype)), range(len(parents))
    assert tree.depths.tolist() == [[len(lineage(parents, i)) - 1 for i in nodes]]
    assert tree.mask.tolist() == [[[j in lineage(parents, i) for j in nodes] for i in nodes]]
    children = [next((j for j in nodes if parents[j] == i), -1) for i in nodes]
    siblings = [next((j for j in nodes[i + 1 :] if parents[j] == parents[i]), -1) for i in nodes]
    assert tree.first_child.tolist() == [children]
    assert tree.next_sibling.tolist() == [siblings]
    assert tree.depths.dtype == tree.first_child.dtype == tree.next_sibling.dtype == dtype
    assert Tree.from_mask(tree.mask).parents.tolist() == [list(parents)]


@pytest.mark.parametrize("size", range(1, 35))
def test_the_mask_of_a_chain_reaches_the_root(size, device):
    tree = Tree(torch.arange(-1, size - 1, device=device)[None])
    assert torch.equal(tree.mask[0].cpu(), torch.ones(size, size).tril().bool())


@pytest.mark.parametrize(
    "parents", [[[0, 0]], [[-1, 1]], [[-1, 2, 0]], [[-1, -2]], [-1, 0], [[-1.0]], [[-1], []], "ab"]
)
def test_bad_parents_are_refused(parents):
    with pytest.raises(StepError, match="parent"):
        Tree(parents)


@pytest.mark.parametrize("mask", [torch.ones(1, 3, 3).bool(), torch.eye(3)[None], [[True]]])
def test_a_mask_that_is_no_tree_is_refused(mask):
    with pytest.raises(StepError, match="mask"):
        Tree.from_mask(mask)


def test_the_best_nodes_stay_a_tree_through_ties_and_rising_scores(device):
    tree = Tree(torch.tensor([[-1, 0, 0, 1, 2]] * 3, device=device))
    scores = [[0, -2, -1, -3, -1.5], [0, 0, 0, 0, 0], [0, -9, -1, 5, torch.nan]]
    best, nodes = tree.best(torch.tensor(scores, device=device), 3)
    assert nodes.tolist() == [[0, 2, 4], [0, 1, 2], [0, 1, 2]]
    assert best.parents.tolist() == [[-1, 0, 1], [-1, 0, 0], [-1, 0, 0]]


@pytest.mark.parametrize("depth, top_k, width", [(3, 1, 4), (1, 3, 4), (3, 2, 6), (4, 3, 12)])
def test_a_grown_tree_holds_the_paths_of_a_beam_search(depth, top_k, width, device):
    table = torch.randn(9, 9, 9, generator=torch.Generator().manual_seed(0)).log_softmax(-1)

    def expand(level, tokens, parents):
        before = tokens.gather(1, parents.clamp(min=0))
        return table.to(device)[before, tokens][:, -(top_k if level else 1) :]

    def score(path):
        steps = zip((path[0], *path), path, path[1:], strict=False)
        return sum(float(table[step]) for step in steps)

    def likeliest(paths, count):
        return sorted(paths, key=score, reverse=True)[:count]

    roots = torch.arange(9, device=device)
    tokens, parents = grow_tree(roots, expand, depth=depth, top_k=top_k, width=width)
    for root, (row, above) in enumerate(zip(tokens.tolist(), parents.tolist(), strict=True)):
        beam = seen = [(root,)]
        for _ in range(depth):
            offers = (likeliest([(*path, t) for t in range(9)], top_k) for path in beam)
            offers = list(itertools.chain(*offers))
            beam, seen = likeliest(offers, top_k), seen + offers
        paths = {tuple(row[node] for node in lineage(above, leaf)) for leaf in range(width)}
        assert paths == set(likeliest(seen, width))
