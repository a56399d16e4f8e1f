"""A request's own options decide its tokens, whatever its neighbours and its drafter."""

from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch

from hybridstate import CacheConfig, ConfigError, RecurrentCacheManager, StepError
from hybridstate.integrations.transformers import CachedModel, make_worker
from hybridstate.spec import (
    Draft,
    Drafter,
    DraftModelDrafter,
    MTPDrafter,
    Sampling,
    SpecWorker,
    SuffixDrafter,
)
from tests.harness.tiny_models import (
    MAX_WIDTH,
    PROMPTS,
    assert_idle,
    greedy,
    sibling,
    tiny_head,
    tiny_model,
)
from tests.spec.reference import FITS, misfit
from tests.spec.toys import Ahead, counted, counting_worker

PENALTIES = {"repetition_penalty": 1.4, "presence_penalty": 0.5, "frequency_penalty": 0.4}
SAMPLINGS = [
    Sampling(0.5, top_k=20, top_p=0.8, **PENALTIES),
    Sampling(0.3, min_p=0.05, frequency_penalty=-0.5),
    Sampling(0.6, top_p=0.7),
]
DRAFTERS = ["none", "suffix", "mtp tree", "model"]


def drafter_of(kind, device):
    shape = {"depth": 2, "top_k": 2 if "tree" in kind else 1}
    if "mtp" in kind:
        return MTPDrafter(tiny_head("qwen3_5", device, 2), **shape)
    if "model" in kind:
        return DraftModelDrafter(CachedModel(sibling(tiny_model("qwen3_5", device))), **shape)
    return SuffixDrafter() if kind == "suffix" else None


def new_worker(device, kind="none", **options):
    options = {"max_tokens": 128, "max_width": MAX_WIDTH, **options}
    return make_worker(tiny_model("qwen3_5", device), drafter_of(kind, device), **options)


@torch.no_grad()
def transformers_logits(request):
    logits = tiny_model("qwen3_5")(torch.tensor([request.tokens()[:-1]])).logits[0]
    return logits[len(request.prompt) - 1 :]


@pytest.mark.parametrize("kind", DRAFTERS)
def test_tokens_and_logprobs_are_those_of_transformers(kind, captures, device):
    worker = new_worker(device, kind, seed=DRAFTERS.index(kind), max_requests=9)
    requests = [
        request
        for sampling, rivals in zip(SAMPLINGS, (0, 3, 20), strict=True)
        for request in worker.submit_samples(PROMPTS[1], 16, 3, sampling=sampling, logprobs=rivals)
    ]
    worker.run()
    assert kind == "none" or 0 < worker.stats.accepted < worker.stats.drafted
    logits_of = cache(transformers_logits)
    assert misfit(requests, logits_of) < FITS
    for request, rivals in zip(requests[::3], (0, 3, 20), strict=True):
        due = logits_of(request).log_softmax(-1)
        assert request.logprobs == pytest.approx(due[range(16), request.output].tolist(), abs=1e-4)
        for found, row in zip(request.top_logprobs, due, strict=True):
            assert [*found.values()] == pytest.approx(row.topk(rivals).values.tolist(), abs=1e-4)
            assert [*found.values()] == pytest.approx(row[[*found]].tolist(), abs=1e-4)
    assert_idle(worker)


class Bigram:
    """It has no layers and few tokens, so that many can be drawn, and paths repeat them."""

    vocab_size = 6
    cache_config = CacheConfig(None, [], 128, dtype=torch.float32)

    def __init__(self, device):
        self.logits = torch.randn(6, 6, generator=torch.Generator().manual_seed(0)).to(device)

    def __call__(self, cache, step, tokens, keep):
        return self.logits[tokens[keep]], None


class Drawing(Drafter):
    """Draws its guesses, and says from what."""

    width = 5

    def __init__(self, device, parents):
        self.device, self.parents, self.chance = device, parents, torch.Generator().manual_seed(0)

    def draft(self, requests):
        probs = torch.tensor([0.4, 0.25, 0.15, 0.1, 0.05, 0.05]).expand(len(requests), 5, 6)
        tokens = probs[:, 0].multinomial(5, replacement=True, generator=self.chance)
        parents = self.parents and torch.tensor([self.parents] * len(requests), device=self.device)
        return Draft(tokens.to(self.device), parents, probs=probs.to(self.device))


@pytest.mark.parametrize("parents", [None, [-1, 0, 0, 1, 2]])
def test_rejection_sampling_keeps_the_distribution_with_penalties(parents, device):
    model, sampling = Bigram(device), Sampling(1.2, top_k=5, top_p=0.95, min_p=0.02, **PENALTIES)
    worker = SpecWorker(
        model,
        RecurrentCacheManager(model.cache_config, device),
        Drawing(device, parents),
        graphs=False,
    )
    requests = worker.submit_samples([0], 8, 200, sampling=sampling, seed=0)
    plain = worker.submit([0], 8, sampling=Sampling(0, **PENALTIES))
    worker.run()

    def logits_of(request):
        return model.logits[request.tokens()[:-1]]

    assert worker.stats.acceptance_length > 1.5
    assert misfit([*requests, plain], logits_of) < FITS
    for request in requests:  # The test must be able to see a penalty that is a little wrong.
        request.sampling = replace(sampling, frequency_penalty=0.8, top_k=0, top_p=1, min_p=0)
    assert misfit(requests, logits_of) > FITS


@cache
def alone(device, number):
    worker = new_worker(device, graphs=False)
    request = worker.submit(PROMPTS[2][:30], 12, sampling=SAMPLINGS[number], seed=number)
    worker.run()
    return request.output


@pytest.mark.parametrize("kind", ["none", "suffix", "mtp", "model tree"])
def test_a_seed_alone_decides_the_tokens(kind, captures, device, monkeypatch):
    monkeypatch.setattr("hybridstate.spec.scheduler.HEADROOM", 0)
    pages = 4 * (30 + (drafter_of(kind, device) or SuffixDrafter(width=1)).width)
    worker = new_worker(device, kind, page_size=1, num_pages=pages, max_step_tokens=48)
    submit = partial(worker.submit, PROMPTS[2][:30], 12)
    plain = submit(sampling=Sampling(0, repetition_penalty=3))
    requests = {n: submit(sampling=SAMPLINGS[n], seed=n) for n in (2, 1, 0)}
    worker.run()
    assert worker.stats.preemptions and worker.stats.graph_steps
    assert {n: r.output for n, r in requests.items()} == {n: alone(device, n) for n in range(3)}
    assert [plain.output] == greedy(
        tiny_model("qwen3_5"), [plain.prompt], 12, repetition_penalty=3.0
    )


def test_an_output_goes_on_from_its_own_start_with_the_same_seed(device):
    worker, due = new_worker(device), alone(device, 2)
    request = worker.submit(PROMPTS[2][:30] + due[:5], 7, sampling=SAMPLINGS[2], seed=2)
    worker.run()
    assert request.output == due[5:]


def test_a_request_without_a_seed_gets_one_that_repeats_it(device):
    def first_two(**options):
        worker = counting_worker(device, sampling=Sampling(100), **options)
        requests = [worker.submit([0], 8) for _ in range(2)]
        again = worker.submit([0], 8, seed=requests[1].seed)
        worker.run()
        assert requests[0].output != requests[1].output == again.output
        return [request.output for request in requests]

    assert first_two(seed=1) == first_two(seed=1) != first_two(seed=2)
    torch.manual_seed(0)
    first, second = first_two(), first_two()
    torch.manual_seed(0)
    assert first_two() == first != second


def test_greedy_and_sampled_requests_share_one_graph(captures, device):
    worker = counting_worker(device, Ahead())
    worker.warmup(sampling=Sampling(presence_penalty=1), logprobs=1)
    warmed = len(captures)
    plain = worker.submit([0], 9)
    others = [worker.submit([0], 9, sampling=own, logprobs=5) for own in SAMPLINGS[:2]]
    worker.run()
    assert [request.output for request in (plain, *others)] == [counted(0, 9)] * 3
    assert (len(captures), worker.stats.graph_steps) == (warmed, worker.stats.steps - 1)
    assert (plain.logprobs, plain.seed, len(others[0].logprobs)) == ([], None, 9)


@pytest.mark.gpu
def test_a_step_with_every_option_waits_only_for_its_own_tokens():
    worker = new_worker("cuda", "mtp tree")
    worker.submit(PROMPTS[1], 50)
    worker.submit(PROMPTS[1], 50, sampling=SAMPLINGS[0], logprobs=3)
    for _ in range(3):
        worker.step()
    torch.cuda.set_sync_debug_mode("error")  # It allows a wait for an event, but not for a stream.
    try:
        worker.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert worker.stats.graph_steps == 3


LETTERS = SimpleNamespace(decode=lambda tokens: "".join(f"{token}," for token in tokens))


@pytest.mark.parametrize("drafter", [None, Ahead])
@pytest.mark.parametrize(
    "options, count, reason",
    [
        ({}, 12, "stop"),
        ({"stop_tokens": []}, 20, "length"),
        ({"stop_tokens": [14, 15]}, 14, "stop"),
        ({"stop_strings": "5,6,7"}, 7, "stop"),
        ({"stop_strings": ["4,", "2,3"]}, 3, "stop"),
        ({"stop_strings": ["9,1"]}, 10, "stop"),
        ({"stop_strings": ["0,1,2"]}, 12, "stop"),  # The prompt does not count.
        ({"stop_strings": ["20"], "stop_tokens": []}, 20, "stop"),
    ],
)
def test_a_request_ends_at_its_own_first_stop(options, count, reason, drafter, device):
    worker = counting_worker(device, drafter and drafter(), stop_tokens=[12])
    request = worker.submit([0], 20, tokenizer=LETTERS, logprobs=0, **options)
    other = worker.submit([0], 20)
    worker.run()
    assert (request.output, request.finish_reason) == (counted(0, count), reason)
    assert request.num_cached == len(request.logprobs) == count
    assert other.output == counted(0, 12)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"sampling": 0.7}, "Sampling"),
        ({"seed": -1}, "seed"),
        ({"logprobs": True}, "logprobs"),
        ({"logprobs": 21}, "logprobs"),
        ({"stop_tokens": "end"}, "stop_tokens"),
        ({"stop_strings": "end"}, "tokenizer"),
        ({"stop_strings": [""], "tokenizer": LETTERS}, "stop_strings"),
        ({"stop_strings": [3], "tokenizer": LETTERS}, "stop_strings"),
        ({"n": 0}, "n must"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(options, message):
    worker = counting_worker("cpu")
    with pytest.raises((ConfigError, StepError), match=message):
        worker.submit_samples([0], 5, **{"n": 2} | options)
    assert worker.idle and worker.submit([0], 0).number == 0
