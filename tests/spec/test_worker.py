import copy
import random
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch

from hybridstate import (
    CacheConfig,
    CapacityError,
    ConfigError,
    GatedDelta,
    MixerWeights,
    RecurrentCacheManager,
    StepError,
)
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
    expected,
    sibling,
    tiny_head,
    tiny_model,
)


@pytest.fixture
def new_worker(device):
    def make(drafter=None, **options):
        options = {"max_tokens": 384, "max_width": MAX_WIDTH, "max_requests": 4, **options}
        return make_worker(tiny_model("qwen3_5", device), drafter, **options)

    return make


def right(request):
    return expected("qwen3_5")[PROMPTS.index(request.prompt)]


class Knowing(Drafter):
    """Drafts the right tokens: all that fit, or a random number with a wrong one among them."""

    width = MAX_WIDTH

    def __init__(self, chance=None):
        self.chance, self.seen = chance, {}

    def draft(self, requests):
        drafts = [right(request)[len(request.output) :][: self.width - 1] for request in requests]
        for draft in drafts if self.chance else ():
            draft[self.chance.randrange(len(draft))] ^= 1
            del draft[self.chance.randint(0, len(draft)) :]
        return drafts

    def after_accept(self, committed):
        for request, tokens in zip(committed.requests, committed.tokens, strict=True):
            self.seen.setdefault(request, []).extend(tokens)
            assert self.seen[request] == request.tokens(0, request.num_cached)

    after_prompt = after_accept

    def release(self, request):
        self.seen.pop(request, None)


def drafter_of(kind, device):
    if kind == "mtp":
        return MTPDrafter(tiny_head("qwen3_5", device, 2), depth=2, top_k=2)
    if kind == "model":
        return DraftModelDrafter(CachedModel(sibling(tiny_model("qwen3_5", device))), depth=2)
    return Knowing(random.Random(0)) if kind == "ragged" else None


@pytest.mark.parametrize("rollback", ["ring", "snapshot"])
@pytest.mark.parametrize("reason", ["stop", "length"])
def test_output_and_state_end_inside_an_accepted_run(reason, rollback, new_worker):
    prompt, tokens = PROMPTS[2], expected("qwen3_5")[2][:4]
    assert tokens[-1] not in tokens[:-1]
    states = []

    class Reading(Knowing):
        def after_accept(self, committed):
            states.append(worker.cache.read(committed.requests[0]))

        def after_prompt(self, committed):
            if len(committed.tokens[0]) > len(prompt):
                self.after_accept(committed)

    stops = tokens[-1:] if reason == "stop" else []
    worker = new_worker(Reading(), stop_tokens=stops, rollback=rollback)
    request = worker.submit(prompt, 50 if stops else 4)
    worker.run()
    assert (request.output, request.finish_reason, worker.stats.steps) == (tokens, reason, 2)
    worker.submit(prompt + tokens[:-1], 1)
    worker.run()
    cut, whole = states
    assert cut.num_tokens == whole.num_tokens == len(prompt) + 3
    torch.testing.assert_close((cut.conv, cut.ssm), (whole.conv, whole.ssm))
    assert_idle(worker)


@pytest.mark.parametrize("kind", ["none", "ragged", "mtp", "model"])
@pytest.mark.parametrize("page_size", [1, 16])
def test_any_mix_of_finishing_cancelling_and_refusal_ends_idle(kind, page_size, new_worker, device):
    chance, requests = random.Random(page_size), []
    options = {"page_size": page_size, "num_pages": 160 // page_size, "max_step_tokens": 40}
    worker = new_worker(drafter_of(kind, device), stop_tokens=range(4), **options)
    for _ in range(50):
        if chance.random() < 0.5:
            requests.append(worker.submit(chance.choice(PROMPTS[:3]), chance.randint(0, 20)))
        if requests and chance.random() < 0.2:
            worker.cancel(chance.choice(requests[-4:]))
        if chance.random() < 0.1:
            with pytest.raises(CapacityError, match="num_pages"):
                worker.submit(PROMPTS[3], 5)
        worker.step()
    worker.run()
    assert_idle(worker)
    assert {"length", "cancelled"} <= {request.finish_reason for request in requests}
    for request in requests:
        assert request.output == right(request)[: len(request.output)]
        assert request.finish_reason != "length" or not request.remaining
    assert not getattr(worker.drafter, "seen", None)


@pytest.mark.parametrize(
    "place, error",
    [
        ("cache.attend", RuntimeError),
        ("cache.attend", KeyboardInterrupt),
        ("cache.promote", KeyboardInterrupt),
        ("cache.allocate", RuntimeError),
        ("drafter.draft", RuntimeError),
        ("drafter.after_prompt", RuntimeError),
        ("drafter.after_accept", KeyboardInterrupt),
        ("drafter.cache.attend", RuntimeError),
    ],
)
def test_an_error_anywhere_leaves_the_worker_idle_and_usable(
    place, error, new_worker, device, monkeypatch
):
    worker = new_worker(drafter_of("model", device), max_requests=2, max_open_steps=1)
    requests = [worker.submit(PROMPTS[0], 20)]
    worker.step()
    requests += [worker.submit(prompt, 20) for prompt in PROMPTS[1:3]]
    *path, name = place.split(".")
    owner = worker
    for part in path:
        owner = getattr(owner, part)

    def fail(*arguments, **options):
        raise error("planted")

    with monkeypatch.context() as patch, pytest.raises(error, match="planted"):
        patch.setattr(owner, name, fail)
        worker.run()
    assert [request.finish_reason for request in requests] == ["error"] * 3
    assert_idle(worker)
    request = worker.submit(PROMPTS[1], 6)
    worker.run()
    assert request.output == right(request)[:6]


def test_closing_a_stream_cancels_its_requests(new_worker):
    worker = new_worker(SuffixDrafter())
    request, updates = worker.submit(PROMPTS[1], 20), worker.stream()
    assert next(updates) == (request, right(request)[:1])
    updates.close()
    assert request.finish_reason == "cancelled"
    assert_idle(worker)


@pytest.mark.parametrize(
    "draft, message",
    [
        (lambda make: [], "one per request"),
        (lambda make: None, "one per request"),
        (lambda make: [[1, 2, 3, 4]], "width"),
        (lambda make: [[256]], "each token"),
        (lambda make: Draft(make([[0] * 5])), "width"),
        (lambda make: Draft(make([[0.0, 1.0]])), "int32 or int64"),
        (lambda make: Draft(make([[0, 1]]), widths=[3]), "widths"),
        (lambda make: Draft(make([[0, 1]]), probs=make([0.5])), "probs"),
        (lambda make: Draft(make([[0, 1, 2]]), make([[-1, 0, -1]])), "parent"),
        (lambda make: Draft(make([[0, 1, 2]]), make([[-1, 2, 0]])), "parent"),
        (lambda make: Draft(make([[0, 1, 2]]), make([[0, 0, 0]])), "parent"),
    ],
)
def test_a_bad_draft_is_named_and_leaves_nothing_behind(draft, message, new_worker, device):
    drafter = Drafter()
    drafter.draft = lambda requests: draft(partial(torch.tensor, device=device))
    worker = new_worker(drafter)
    worker.submit(PROMPTS[0], 5)
    with pytest.raises(StepError, match=message):
        worker.run()
    assert_idle(worker)


def test_ragged_device_trees_with_wild_tokens(new_worker, device):
    class Ragged(Drafter):
        width = 6

        def draft(self, requests):
            rows = [[0, 999, *right(request)[len(request.output) :][:2]] for request in requests]
            widths = [1 + (request.number + len(request.output)) % 4 for request in requests]
            parents = [[-1, 0, 0, 2][:width] + [-1] * (4 - width) for width in widths]
            tensor = partial(torch.tensor, dtype=torch.int32, device=device)
            return Draft(tensor(rows), tensor(parents), widths=widths)

    worker = new_worker(Ragged())
    requests = [worker.submit(prompt, 16) for prompt in PROMPTS[:3]]
    worker.run()
    assert [request.output for request in requests] == [right(request)[:16] for request in requests]
    assert worker.stats.accepted > 0


def test_bad_requests_and_options_change_nothing(new_worker):
    worker = new_worker()
    for prompt, limit in [([], 1), ([256], 1), ([-1], 1), ("hi", 1), ([1.0], 1), ([1], -1)]:
        with pytest.raises(StepError):
            worker.submit(prompt, limit)
    with pytest.raises(StepError, match="not this worker's"):
        worker.cancel(new_worker().submit([1], 1))
    with pytest.raises(ConfigError, match="max_width"):
        SpecWorker(worker.model, worker.cache, SuffixDrafter(width=MAX_WIDTH + 1))
    with pytest.raises(ConfigError, match="Drafter"):
        SpecWorker(worker.model, worker.cache, "suffix")
    assert worker.step() == {}
    assert_idle(worker)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("kind", ["none", "ragged", "mtp", "model"])
def test_graphs_give_the_eager_tokens(kind, warm, captures, new_worker, device):
    worker = new_worker(drafter_of(kind, device))
    if warm:
        worker.warmup()
        assert_idle(worker)
    at_start = len(captures)
    requests = [worker.submit(prompt, 6 + 5 * n) for n, prompt in enumerate(PROMPTS)]
    worker.run()
    assert [r.output for r in requests] == [right(r)[: r.max_new_tokens] for r in requests]
    assert worker.stats.graph_steps == worker.stats.steps - 1
    assert (len(captures) == at_start) == warm
    assert_idle(worker)


@pytest.mark.gpu
def test_a_step_waits_for_the_device_once(new_worker, monkeypatch):
    monkeypatch.setattr(MTPDrafter, "can_draft_ahead", lambda drafter, requests: False)
    worker = new_worker(MTPDrafter(tiny_head("qwen3_5", "cuda")))
    worker.submit(PROMPTS[2], 50)
    for _ in range(3):
        worker.step()
    with pytest.warns(UserWarning) as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            worker.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.gpu
def test_a_model_that_waits_runs_eagerly_and_says_so(new_worker):
    class Waiting(CachedModel):
        def __call__(self, cache, step, tokens, keep):
            tokens.tolist()
            return super().__call__(cache, step, tokens, keep)

    worker = SpecWorker(Waiting(tiny_model("qwen3_5", "cuda")), new_worker().cache, Knowing())
    request = worker.submit(PROMPTS[2], 20)
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        worker.run()
    assert (request.output, worker.graphs) == (right(request)[:20], False)


@pytest.mark.gpu
def test_graphs_are_captured_on_the_gpu_of_the_cache():
    for index in range(torch.cuda.device_count()):
        worker = make_worker(tiny_model("qwen3_5", f"cuda:{index}"), max_width=MAX_WIDTH)
        request = worker.submit(PROMPTS[1], 6)
        worker.run()
        assert (request.output, worker.stats.graph_steps) == (right(request)[:6], 5)


@pytest.mark.gpu
def test_a_replay_follows_weights_that_move_while_a_request_runs():
    model = copy.deepcopy(tiny_model("qwen3_5", "cuda"))
    worker = make_worker(model, max_width=MAX_WIDTH)
    request = worker.submit(PROMPTS[1], 8)
    for _ in range(3):
        worker.step()
    for parameter in model.parameters():
        old, parameter.data = parameter.data, parameter.data.clone()
        old.fill_(torch.nan)
    worker.run()
    assert request.output == right(request)[:8]


class Bigram:
    """Its logits depend on the last token alone. It runs one recurrent layer, as it must."""

    vocab_size = 3
    cache_config = CacheConfig(GatedDelta(2, 4, 16, 32), [0], dtype=torch.float32)

    def __init__(self, device):
        self.logits = torch.tensor([[0, 1, 0.5], [1, -1, 0], [0.3, 0, -0.2]], device=device)
        self.zeros = partial(torch.zeros, device=device)
        self.weights = MixerWeights(self.zeros(192, 4), self.zeros(4), self.zeros(4))

    def __call__(self, cache, step, tokens, keep):
        gates = self.zeros(len(tokens), 4)
        cache.forward(step, 0, self.weights, self.zeros(len(tokens), 192), gates, gates)
        return self.logits[tokens[keep]], None


class Drawing(Drafter):
    width = 3

    def __init__(self, device, parents):
        self.device, self.parents, self.chance = device, parents, torch.Generator().manual_seed(0)

    def draft(self, requests):
        probs = torch.tensor([0.6, 0.3, 0.1]).expand(len(requests), 3, 3)
        tokens = probs[:, 0].multinomial(3, replacement=True, generator=self.chance)
        parents = self.parents and torch.tensor([self.parents] * len(requests), device=self.device)
        return Draft(tokens.to(self.device), parents, probs=probs.to(self.device))


@pytest.mark.parametrize("kind", ["suffix", "chain", "tree"])
def test_a_sampling_worker_keeps_the_distribution_and_its_seed(kind, device):
    model, sampling = Bigram(device), Sampling(0.8, top_p=0.85)
    cache = RecurrentCacheManager(replace(model.cache_config, max_requests=32), device)

    def sample(seed, count):
        drafter = Drawing(device, [-1, 0, 0] if kind == "tree" else None)
        drafter = SuffixDrafter(width=3) if kind == "suffix" else drafter
        worker = SpecWorker(model, cache, drafter, sampling=sampling, seed=seed)
        requests = [worker.submit([0], count) for _ in range(32)]
        worker.run()
        assert 0 < worker.stats.accepted < worker.stats.drafted
        return [request.tokens() for request in requests]

    pairs = Counter(pair for row in sample(0, 100) for pair in pairwise(row))
    seen = torch.tensor([[pairs[a, b] for b in range(3)] for a in range(3)])
    due = seen.sum(1, keepdim=True) * sampling.probabilities(model.logits).cpu()
    assert not seen[due == 0].any()
    assert ((seen - due) ** 2 / due)[due > 0].sum() < 21  # 5 degrees of freedom, p = 0.001
    assert sample(1, 6) == sample(1, 6) != sample(2, 6)
