import random

import pytest
import torch

from hybridstate import ConfigError, StepError
from hybridstate.spec import Sampling, Tree, accept_greedy, accept_sampled


def walk(drafts, targets, parents, width, stops, remaining):
    paths = {0: [0]} if width and remaining else {}
    for node in range(1, width):
        above, token = parents[node], drafts[node]
        agreed = above in paths and token == targets[above] and token not in stops
        if agreed and len(paths[above]) < remaining:
            paths[node] = [*paths[above], node]
    return max(paths.values(), key=len, default=[])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("size", [1, 2, 7])
@pytest.mark.parametrize("shape", ["chain", "tree"])
@pytest.mark.parametrize("stops", ["none", "list", "tensor"])
def test_greedy_acceptance_matches_a_walk(dtype, size, shape, stops, device):
    chance, rows = random.Random(size), range(300)

    def table(pick):
        return [[pick(node) for node in range(size)] for _ in rows]

    def tensor(values):
        return torch.tensor(values, dtype=dtype, device=device)

    drafts, targets = (table(lambda _: chance.choice([0, 0, 0, 0, 1, 2])) for _ in range(2))
    parents = table(lambda i: chance.randrange(i) if i and shape == "tree" else i - 1)
    widths, remaining = ([chance.randint(0, size) for _ in rows] for _ in range(2))
    stop_list = [] if stops == "none" else [2, 9]
    result = accept_greedy(
        tensor(drafts),
        tensor(targets),
        tensor(parents) if shape == "tree" else None,
        widths=tensor(widths),
        stop_tokens=tensor(stop_list) if stops == "tensor" else stop_list,
        remaining=tensor(remaining),
    )
    paths = [
        walk(drafts[r], targets[r], parents[r], widths[r], stop_list, remaining[r]) for r in rows
    ]
    tokens = [[targets[r][node] for node in paths[r]] for r in rows]
    assert result.num_accepted.tolist() == [len(path) for path in paths]
    assert result.leaves.tolist() == [[-1, *path][-1] for path in paths]
    assert result.bonus.tolist() == [[-1, *run][-1] for run in tokens]
    assert result.path.tolist() == [(path + [-1] * size)[:size] for path in paths]
    assert result.tokens.tolist() == [(run + [-1] * size)[:size] for run in tokens]
    assert {value.dtype for value in vars(result).values()} == {dtype}


def test_padding_nodes_are_never_accepted():
    result = accept_greedy([[5, 1, 1, 1]], [[1, 1, 1, 1]], [[-1, -1, 1, 2]], remaining=9)
    assert result.path.tolist() == [[0, -1, -1, -1]]


@pytest.mark.parametrize(
    "change",
    [
        {"target_tokens": [[1, 2, 3]]},
        {"draft_tokens": torch.zeros(1, 2)},
        {"parents": [[-1, 0, 0]]},
        {"remaining": [1, 2]},
        {"remaining": -1},
        {"widths": [[1]]},
        {"stop_tokens": 3},
    ],
)
def test_arguments_that_do_not_fit_are_named(change):
    with pytest.raises(StepError, match=next(iter(change))):
        accept_greedy(**{"draft_tokens": [[1, 2]], "target_tokens": [[2, 3]], **change})


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"temperature": torch.nan}, {"top_k": -1}, {"top_p": 0}]
)
def test_bad_sampling_is_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Sampling(**options)


SAMPLINGS = [Sampling(), Sampling(0.7, top_k=3), Sampling(1.3, top_p=0.8)]


@pytest.mark.parametrize("sampling", [*SAMPLINGS, Sampling(0.5, top_k=9, top_p=0.6)])
def test_probabilities_are_those_of_transformers(sampling):
    transformers = pytest.importorskip("transformers")
    logits = expected = torch.randn(20, 40, generator=torch.Generator().manual_seed(0))
    for warper in (
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or 40),
        transformers.TopPLogitsWarper(sampling.top_p),
    ):
        expected = warper(None, expected)
    torch.testing.assert_close(sampling.probabilities(logits), expected.softmax(-1))


def chi_square_per_degree(accept, sampling, parents, drawn, device):
    """Of the first three tokens of a Markov chain, made by one speculative step and plain ones."""
    rows, vocabulary = 20_000, 4
    chance = torch.Generator().manual_seed(1)
    logits, draft_logits = torch.randn(2, vocabulary, vocabulary, generator=chance)
    target, proposal = sampling.probabilities(logits), (logits + draft_logits).softmax(-1)
    drafts = torch.zeros(rows, len(parents), dtype=torch.int64)
    for node, above in list(enumerate(parents))[1:]:
        drafts[:, node] = proposal[drafts[:, above]].multinomial(1, generator=chance)[:, 0]
    chain = parents == list(range(-1, len(parents) - 1))
    result = accept(
        drafts.to(device),
        logits[drafts].to(device),
        None if chain else torch.tensor([parents] * rows, device=device),
        sampling=sampling,
        draft_probs=proposal[drafts[:, parents]].to(device) if drawn else None,
        noise=torch.rand(*drafts.shape, 2, generator=chance).to(device),
    )
    tokens = result.tokens[:, :3].cpu()
    assert 0.1 < (tokens[:, 1] >= 0).float().mean() < 0.99
    for at in (1, 2):
        plain = target[tokens[:, at - 1]].multinomial(1, generator=chance)[:, 0]
        tokens[:, at] = tokens[:, at].where(tokens[:, at] >= 0, plain)
    seen = torch.bincount((tokens * torch.tensor([16, 4, 1])).sum(1), minlength=64)
    expected = rows * torch.einsum("a,ab,bc->abc", target[0], target, target).flatten()
    if seen[expected == 0].any():
        return torch.inf
    return float(((seen - expected) ** 2 / expected)[expected > 0].mean())


SHAPES = [[-1, 0, 1], [-1, 0, 0, 0, 1, 2, 2]]


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("parents", SHAPES)
@pytest.mark.parametrize("drawn", [False, True])
def test_sampled_acceptance_keeps_the_distribution(sampling, parents, drawn, device):
    assert chi_square_per_degree(accept_sampled, sampling, parents, drawn, device) < 2.2


@pytest.mark.parametrize("parents", SHAPES)
def test_a_biased_acceptance_fails_the_same_test(parents, device):
    def lenient(*tensors, noise, **options):
        noise = noise * torch.tensor([0.8, 1.0], device=device)
        return accept_sampled(*tensors, noise=noise, **options)

    assert chi_square_per_degree(lenient, Sampling(), parents, True, device) > 2.2


def test_drafts_from_the_target_itself_are_all_accepted(device):
    logits = torch.randn(50, 1, 6, generator=torch.Generator().manual_seed(0)).expand(-1, 4, -1)
    probs = logits.softmax(-1).to(device)
    drafts = probs[:, 0].multinomial(4, replacement=True)
    result = accept_sampled(drafts, logits.to(device), draft_probs=probs * 0.999)
    assert result.num_accepted.tolist() == [4] * 50


def test_nothing_reads_a_value_on_the_host():
    """Tensors on the meta device have no values, so any wait for one would raise."""
    numbers = torch.zeros(3, 4, dtype=torch.int32, device="meta")
    logits, counts = torch.zeros(3, 4, 9, device="meta"), numbers[:, 0]
    cuts = {"widths": counts, "remaining": counts, "stop_tokens": counts}
    drawn = {"sampling": Sampling(top_k=4, top_p=0.9), "draft_probs": logits}
    tree, _ = Tree.from_mask(Tree(numbers).mask).best(logits[..., 0], 4)
    for parents in (None, tree):
        assert accept_greedy(numbers, numbers, parents, **cuts).path.shape == (3, 4)
        assert accept_sampled(numbers, logits, parents, **cuts, **drawn).bonus.is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("parents", [None, [[-1, 0, 0, 2]] * 64])
def test_acceptance_replays_from_a_graph(parents):
    parents = parents and torch.tensor(parents, device="cuda")
    drafts = torch.zeros(64, 4, dtype=torch.int32, device="cuda")
    logits, probs = torch.rand(2, 64, 4, 3, device="cuda")
    noise, remaining = torch.rand(64, 4, 2, device="cuda"), torch.full((64,), 3, device="cuda")

    def both():
        cuts = {"stop_tokens": [2], "remaining": remaining}
        drawn = {"sampling": Sampling(top_k=2, top_p=0.9), "draft_probs": probs, "noise": noise}
        greedy = accept_greedy(drafts, logits.argmax(-1), parents, **cuts)
        sampled = accept_sampled(drafts, logits, parents, **cuts, **drawn)
        return torch.stack([greedy.tokens, sampled.tokens])

    both()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = both()
    drafts.random_(3)
    graph.replay()
    assert torch.equal(replayed, both())
