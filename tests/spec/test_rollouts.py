"""Several samples of a prompt, sleep, and a drafter that reads inner layers."""

import copy
import random
import warnings
import weakref

import pytest
import torch

from hybridstate import CapacityError, ConfigError, HybridCacheManager, StepError
from hybridstate.integrations.transformers import generate, make_worker
from hybridstate.spec import Drafter, DraftModelDrafter, MTPDrafter, Sampling, SpecWorker
from tests.harness.tiny_models import MAX_WIDTH, PROMPTS, assert_idle, greedy, tiny_head, tiny_model
from tests.spec.test_sampler import SAMPLINGS, new_worker
from tests.spec.toys import Ahead, Counting, counted, counting_worker

PROMPT = PROMPTS[2][:21]


@pytest.mark.parametrize("kind", ["none", "mtp", "model"])
def test_samples_run_their_prompt_once_and_are_what_each_would_be_alone(kind, device):
    forked, apart = (new_worker(device, kind, page_size=8) for _ in range(2))
    options = {"sampling": SAMPLINGS[1]}
    samples = [
        r for p in (PROMPT, PROMPT[5:]) for r in forked.submit_samples(p, 6, 3, seed=0, **options)
    ]
    singles = [apart.submit(r.prompt, 6, seed=r.seed, **options) for r in samples]
    forked.run()
    apart.run()
    assert [r.output for r in samples] == [r.output for r in singles]
    assert len({tuple(r.output) for r in samples}) == 6
    assert (forked.stats.prompt_tokens, forked.stats.reused_tokens) == (20 + 15 + 6, 2 * (20 + 15))
    assert forked.stats.steps == apart.stats.steps + 1
    assert forked.stats.accepted == apart.stats.accepted
    assert_idle(forked)


def test_a_fork_gives_the_drafter_the_state_that_it_would_have_computed(device):
    worker = new_worker(device, "mtp")
    first, second = worker.submit_samples(PROMPT, 6, 2)
    worker.step()
    worker.step()
    for stage in range(2):
        ours, theirs = (worker.drafter.cache.read((request, stage)) for request in (first, second))
        torch.testing.assert_close((ours.keys, ours.values), (theirs.keys, theirs.values))


@pytest.mark.parametrize("places, tokens_run", [(1, 5 * 9), (2, 8 + 5), (4, 8 + 5)])
def test_samples_that_do_not_fit_at_once_wait_for_the_same_prompt(places, tokens_run, device):
    worker = counting_worker(device, Ahead(), {"max_requests": places})
    samples = worker.submit_samples(range(9), 6, 5)
    worker.run()
    assert [sample.output for sample in samples] == [counted(8, 6)] * 5
    assert worker.stats.prompt_tokens == tokens_run
    assert_idle(worker)


@pytest.mark.parametrize("checkpoints", [0, 6])
def test_any_mix_of_samples_cancels_and_preemptions_ends_idle(checkpoints, device, monkeypatch):
    monkeypatch.setattr("hybridstate.spec.scheduler.HEADROOM", 0)
    chance, requests = random.Random(checkpoints), []
    config = {"num_pages": 16, "max_step_tokens": 32, "num_checkpoints": checkpoints}
    drafter = DraftModelDrafter(Counting(device), depth=2)
    worker = counting_worker(device, drafter, config, adapt_width=True, graphs=False)
    for _ in range(150):
        if chance.random() < 0.15:
            prompt, limit = range(chance.choice([1, 2, 9, 32])), chance.randint(0, 20)
            requests += worker.submit_samples(
                prompt, limit, chance.randint(1, 5), sampling=SAMPLINGS[0]
            )
        if (live := [r for r in requests if not r.finish_reason]) and chance.random() < 0.15:
            worker.cancel(chance.choice(live[:4]))
        worker.step()
    worker.run()
    assert worker.stats.preemptions and worker.stats.reused_tokens
    assert all(r.output == counted(r.prompt[-1], len(r.output)) for r in requests)
    assert {r.finish_reason for r in requests} == {"length", "cancelled"}
    assert_idle(worker)


def test_a_worker_that_sleeps_holds_no_buffer_and_wakes_to_new_weights(captures, device):
    model, drafter = (
        copy.deepcopy(tiny_model("qwen3_5", device)),
        MTPDrafter(tiny_head("qwen3_5", device)),
    )
    worker = make_worker(model, drafter, max_tokens=64, max_width=MAX_WIDTH, num_checkpoints=4)
    penalised = Sampling(0, repetition_penalty=2)
    before = generate(model, [PROMPT], 6, worker=worker, sampling=penalised)
    held = [weakref.ref(cache.buffers["keys"]) for cache in (worker.cache, drafter.cache)]
    with warnings.catch_warnings(action="error"):
        worker.sleep()
    worker.sleep()
    assert [buffer() for buffer in held] == [None, None]
    assert worker.idle and worker.graphs and worker.step() == {}
    for call in (lambda: worker.submit([1], 1), worker.warmup, lambda: worker.cache):
        with pytest.raises(StepError, match="call wake"):
            call()

    model.lm_head.weight.data.neg_()
    worker.wake()
    worker.wake()
    after = generate(model, [PROMPT], 6, worker=worker, sampling=penalised)
    assert before != after == greedy(model, [PROMPT], 6, repetition_penalty=2.0)
    assert_idle(worker)


@pytest.mark.gpu
def test_sleep_returns_the_memory_to_the_device():
    worker, reserved = new_worker("cuda", "mtp", max_tokens=2**16), []
    for _ in range(2):
        worker.wake()
        worker.submit(PROMPT, 6, sampling=SAMPLINGS[0])
        worker.run()
        awake = torch.cuda.memory_reserved()
        worker.sleep()
        reserved.append(torch.cuda.memory_reserved())
        assert awake - reserved[-1] >= 2**29  # The keys and values of the target and the drafter.
    assert reserved[1] <= reserved[0]


def test_sleep_says_what_keeps_it_from_freeing_the_memory(device):
    worker = counting_worker(device)
    worker.submit([0], 2)
    with pytest.raises(StepError, match="unfinished"):
        worker.sleep()
    worker.run()
    cache = worker.cache
    with pytest.warns(UserWarning, match="held elsewhere"):
        worker.sleep()
    own = type("Own", (HybridCacheManager,), {})(cache.config, device)
    with pytest.raises(ConfigError, match="another Own"):
        SpecWorker(worker.model, own).sleep()


def test_a_worker_that_cannot_wake_sleeps_on(device, monkeypatch):
    def refuse(worker):
        raise CapacityError("no room")

    worker = counting_worker(device, Ahead())
    worker.sleep()
    with monkeypatch.context() as patch, pytest.raises(CapacityError):
        patch.setattr(worker.drafter, "attach", refuse)
        worker.wake()
    with pytest.raises(StepError, match="call wake"):
        worker.submit([0], 5)
    worker.wake()
    request = worker.submit([0], 5)
    worker.run()
    assert request.output == counted(0, 5)


class Reading(Drafter):
    hidden_layers = (1, 0)

    def __init__(self, right):
        self.right, self.states = right, []

    def draft(self, requests):
        return [[*self.right[len(requests[0].output) :][:2], 0]]

    def after_accept(self, committed):
        self.states.append(committed.inner)

    after_prompt = after_accept


@pytest.mark.parametrize("adapt_width", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5_vision", "nemotron_h"])
def test_a_drafter_gets_the_inner_layers_that_it_asks_for(family, adapt_width, captures, device):
    model, count = tiny_model(family, device), 30 if adapt_width else 8
    drafter = Reading(*greedy(model, [PROMPT], count))
    generate(model, [PROMPT], count, drafter, max_width=MAX_WIDTH, adapt_width=adapt_width)
    tokens = torch.tensor([PROMPT + drafter.right[:-1]], device=device)
    # transformers leaves hooks on a model that it has read hidden states from.
    states = copy.deepcopy(model)(tokens, output_hidden_states=True).hidden_states
    due = torch.stack([states[2][0], states[1][0]], 1)
    torch.testing.assert_close(torch.cat(drafter.states), due, rtol=1e-4, atol=1e-4)


def test_inner_layers_that_cannot_be_given_are_named():
    drafter = Reading([])
    drafter.hidden_layers = [3]
    with pytest.raises(ConfigError, match="hidden_layers must be a whole number from 0 to 2"):
        generate(tiny_model("qwen3_5"), [[1]], 2, drafter)
    worker = counting_worker("cpu", drafter)
    worker.submit([1], 2)
    with pytest.raises(ConfigError, match="no method tap"):
        worker.run()
