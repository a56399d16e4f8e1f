"""From logits to tokens, in torch and in Triton."""

import sys
from dataclasses import replace
from importlib import import_module

import pytest
import torch

from hybridstate import ConfigError
from hybridstate.spec import Request, Sampling, accept_sampled
from hybridstate.spec.choice import noise
from hybridstate.spec.choice.candidates import Candidates
from hybridstate.spec.choice.history import History
from hybridstate.spec.choice.settings import Settings
from hybridstate.spec.tree import Tree
from tests.harness.repository import run
from tests.spec.reference import distribution, transformers

FILTERS = [
    Sampling(0),
    Sampling(),
    Sampling(0.7, top_k=20, top_p=0.8),
    Sampling(top_k=1),
    Sampling(2, top_k=300),
    Sampling(top_k=10**6, top_p=0.5),
    Sampling(1.5, top_p=0.95),
    Sampling(top_p=1e-9),
    Sampling(0.8, min_p=0.05),
    Sampling(top_k=50, top_p=0.9, min_p=0.2),
    Sampling(1e-20),
    Sampling(1e20, top_k=3),
]


@pytest.fixture(params=["twins", "triton"])
def kernels(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return import_module(f"hybridstate.spec.choice.{request.param.replace('triton', 'gpu')}")


def settings_of(samplings, device):
    return Settings.columns(torch.tensor([*map(Settings.of, samplings)], device=device).float())


def random_logits(*shape):
    return 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("vocabulary", [5, 4500])
def test_each_row_has_its_own_filters_of_transformers(vocabulary, kernels, device):
    logits = random_logits(len(FILTERS), 1, vocabulary)
    logits[..., 1] = -torch.inf
    found = Candidates(logits.to(device), settings_of(FILTERS, device), kernels).probabilities()
    for sampling, row, own in zip(FILTERS, logits[:, 0], found[:, 0].cpu(), strict=True):
        due = distribution(sampling, row, [0], [])
        torch.testing.assert_close(own, due, rtol=1e-4, atol=1e-20)
        torch.testing.assert_close(sampling.probabilities(row), due, rtol=1e-4, atol=1e-20)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_equal_scores_are_cut_as_a_stable_sort_cuts_them(dtype, kernels, device):
    logits = random_logits(len(FILTERS), 2, 700).clamp(max=5).round().to(dtype)
    found = Candidates(logits.to(device), settings_of(FILTERS, device), kernels).probabilities()
    due = torch.stack([*map(Sampling.probabilities, FILTERS, logits)])
    torch.testing.assert_close(found.cpu(), due, rtol=1e-4, atol=1e-20)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_kernels_draw_the_twins_tokens_from_a_whole_vocabulary(dtype):
    logits = random_logits(len(FILTERS), 8, 248_320).to("cuda", dtype)
    settings, tokens = settings_of(FILTERS, "cuda"), []
    for name in ("twins", "gpu"):
        candidates = Candidates(logits, settings, import_module(f"hybridstate.spec.choice.{name}"))
        chance = torch.Generator("cuda").manual_seed(0)
        shape = (*logits.shape[:2], candidates.lanes)
        tokens.append(candidates.draw(torch.rand(shape, generator=chance, device="cuda")))
    assert torch.equal(*tokens)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes in numpy.
def test_scores_that_are_not_finite_give_no_token_and_padding_does_no_harm(kernels, device):
    logits = random_logits(2, 4, 300).to(device)
    logits[:, 0, 7], logits[:, 1, 200], logits[:, 2] = torch.nan, torch.inf, -torch.inf
    table = torch.tensor([Settings.of(FILTERS[2]), [0] * 8], device=device)
    candidates = Candidates(logits, Settings.columns(table), kernels)
    tokens = candidates.draw(torch.full((2, 4, candidates.lanes), 0.5, device=device))
    assert (
        tokens[:, :3].eq(-1).all() and tokens[0, 3] >= 0 and tokens[1, 3] == logits[1, 3].argmax()
    )


def test_a_race_with_keyed_noise_keeps_the_distribution(device):
    """Over neighbouring seeds and positions, with equal scores and several chunks."""
    sampling, logits = Sampling(2, top_p=0.6), random_logits(300).round().to(device)
    keys = torch.tensor([*map(noise.key_of, range(50))], device=device)
    positions = torch.arange(200, device=device).expand(50, -1)
    twins = import_module("hybridstate.spec.choice.twins")
    candidates = Candidates(logits.expand(50, 200, -1), settings_of([sampling], device), twins)
    lanes = torch.arange(candidates.lanes, device=device)
    tokens = candidates.draw(noise.uniform(keys, positions, lanes))
    seen, due = tokens.flatten().bincount(minlength=300), 10_000 * sampling.probabilities(logits)
    assert not seen[due == 0].any()
    assert ((seen - due) ** 2 / due)[due > 0].mean() < 1.8
    chance_of_a_repeat = float((due / 10_000).square().sum())
    for repeats in (tokens[1:] == tokens[:-1], tokens[:, 1:] == tokens[:, :-1]):
        assert float(repeats.float().mean()) == pytest.approx(chance_of_a_repeat, rel=0.2)


def test_each_node_has_the_penalties_of_its_own_path(kernels, device):
    samplings = [
        Sampling(repetition_penalty=1.7, presence_penalty=0.6, frequency_penalty=-0.3),
        Sampling(),
        Sampling(repetition_penalty=0.5, frequency_penalty=2),
    ]
    prompt, output, tokens = [1, 1, 2, 2100], [2, 3, 3], [3, 3, 4, 1, 4, 4]
    paths = [[], [3], [4], [3, 1], [4, 4], [4, 4, 4]]
    mask = Tree(torch.tensor([[-1, 0, 0, 1, 2, 4]] * 3, device=device)).mask
    history, request = History(2, 2200, device), Request(0, prompt, 9, output[:1])
    history.update([stale := Request(1, [5], 9, [6])])
    history.remove(stale)
    history.update([request])
    request.output += output[1:]
    history.update([request])

    logits = random_logits(3, 6, 2200).bfloat16()
    lines = torch.tensor([history.lines[request]] * 3, device=device)
    draft = torch.tensor([tokens] * 3, device=device), mask
    scores = history.scores(
        logits.to(device), lines, settings_of(samplings, device), draft, kernels
    )
    for sampling, row, own in zip(samplings, logits, scores.softmax(-1).cpu(), strict=True):
        due = [
            distribution(sampling, row[n], prompt, output + path) for n, path in enumerate(paths)
        ]
        torch.testing.assert_close(own, torch.stack(due), rtol=1e-4, atol=1e-20)


def test_the_kernels_compile_for_a_gpu():
    pytest.importorskip("triton")
    done = run(sys.executable, "-m", "tests.spec.compile_choice")
    assert done.stdout.split() == ["_penalise", "_find_cutoff"]


@pytest.mark.parametrize(
    "name, value",
    [
        ("min_p", 1.1),
        ("min_p", "0.1"),
        ("repetition_penalty", 0),
        ("presence_penalty", float("nan")),
        ("frequency_penalty", None),
    ],
)
def test_a_setting_out_of_range_is_named(name, value):
    with pytest.raises(ConfigError, match=name):
        Sampling(**{name: value})


def test_penalties_are_refused_where_the_earlier_tokens_are_unknown():
    with pytest.raises(ConfigError, match="earlier tokens"):
        accept_sampled([[0]], torch.zeros(1, 1, 4), sampling=Sampling(presence_penalty=1))


def test_a_generation_config_is_read_as_transformers_reads_it():
    def read(**fields):
        return Sampling.from_model(transformers.GenerationConfig(**fields))

    qwen = Sampling(
        0.7, top_k=20, top_p=0.8, min_p=0.1, repetition_penalty=1.1, presence_penalty=1.5
    )
    assert read(do_sample=True, **vars(qwen)) == qwen
    assert read(do_sample=True) == Sampling(top_k=50)
    assert read(do_sample=True, top_k=0) == replace(Sampling(), top_k=0)
    assert read(repetition_penalty=1.2) == Sampling(0, repetition_penalty=1.2)
    with pytest.warns(UserWarning, match="typical_p"):
        read(do_sample=True, typical_p=0.5)
    with pytest.raises(ConfigError, match="generation_config"):
        Sampling.from_model("Qwen/Qwen3.5-9B")
