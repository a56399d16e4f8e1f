"""A worker that reuses prefixes and preempts gives the tokens of one that does neither."""

import re
import runpy
from pathlib import Path

import pytest

from hybridstate import CapacityError, ConfigError, StepError
from hybridstate.integrations.transformers import CachedModel, generate, make_worker
from hybridstate.spec import DraftModelDrafter, MTPDrafter, Stats, SuffixDrafter
from tests.harness.tiny_models import (
    MAX_WIDTH,
    PROMPTS,
    assert_idle,
    greedy,
    sibling,
    tiny_head,
    tiny_model,
)

FAMILY = "qwen3_5"
DRAFTERS = {
    "none": lambda device: None,
    "suffix": lambda device: SuffixDrafter(),
    "mtp": lambda device: MTPDrafter(tiny_head(FAMILY, device, 2), depth=2, top_k=2),
    "model": lambda device: DraftModelDrafter(CachedModel(sibling(tiny_model(FAMILY, device)))),
}
OPTIONS = {"max_width": MAX_WIDTH, "max_step_tokens": 64, "page_size": 4}


def new_worker(kind, device, **options):
    return make_worker(tiny_model(FAMILY, device), DRAFTERS[kind](device), **OPTIONS, **options)


@pytest.mark.parametrize("kind", DRAFTERS)
def test_a_second_turn_does_not_recompute_the_first(kind, device):
    model = tiny_model(FAMILY, device)
    worker = new_worker(kind, device, num_checkpoints=16, checkpoint_interval=16)

    def turn(prompt, **options):
        stats = Stats()
        output = generate(model, [prompt], 12, worker=worker, stats=stats, **options)
        assert output == greedy(tiny_model(FAMILY), [prompt], 12)
        assert stats.prompt_tokens + stats.reused_tokens == len(prompt)
        return output[0], stats.reused_tokens

    first = PROMPTS[2]
    reply, reused = turn(first)
    assert reused == 0
    assert turn([*first, *reply, 5, 6])[1] == 63 + 11
    assert turn([*first, reply[0] ^ 1, 6])[1] == 62
    assert turn(first)[1] == 62
    assert turn(first, namespace="another tenant")[1] == 0
    assert_idle(worker)


@pytest.mark.parametrize("interval", [None, 16])
@pytest.mark.parametrize("kind", ["none", "mtp", "model"])
def test_the_prefixes_that_people_expect_to_hit(kind, interval, device):
    model, system = tiny_model(FAMILY, device), PROMPTS[3][:21]
    worker = new_worker(kind, device, num_checkpoints=32, checkpoint_interval=interval)
    own_cache, found = getattr(worker.drafter, "cache", None), []

    def reused(*prompts, namespace=None):
        stats = Stats()
        if own_cache is not None:
            tokens = prompts[0][kind == "mtp" : -1]
            found.append(own_cache.match_prefix(tokens, namespace=(namespace, 0)) + (kind == "mtp"))
        output = generate(model, prompts, 2, worker=worker, stats=stats, namespace=namespace)
        assert output == greedy(tiny_model(FAMILY), list(prompts), 2)
        return stats.reused_tokens

    assert reused([*system, 1, 2, 3]) == 0
    assert reused([*system, 1, 2, 3]) == 23
    assert reused([*system, 4, 5]) == (interval or 0)  # Here the prompts are first seen to part.
    assert reused([*system, 6]) == reused([*system, *PROMPTS[2]]) == 21
    assert reused([*system, 1, 2], [*system, 3, 4], [*system, 5, 6], namespace="batch") == 0
    assert reused([*system, 7, 8], namespace="batch") == 21
    if own_cache is not None:
        assert [found[turn] for turn in (1, 3, 4, 6)] == [23, 21, 21, 21]
    assert_idle(worker)


def test_a_draft_model_catches_up_with_a_prefix_that_only_the_target_stored(device):
    model = tiny_model(FAMILY, device)
    drafter = DraftModelDrafter(CachedModel(model))
    worker = make_worker(model, drafter, num_checkpoints=4, **OPTIONS)
    generate(model, [PROMPTS[3][:70]], 1, worker=worker)
    drafter.cache.clear_prefixes()
    generate(model, [PROMPTS[3][:72]], 13, worker=worker)
    assert (worker.stats.reused_tokens, worker.stats.acceptance_rate) == (70, 1)


@pytest.mark.parametrize("kind", ["suffix", "mtp", "model"])
def test_requests_wait_on_the_host_when_pages_run_out(kind, device, monkeypatch):
    monkeypatch.setattr("hybridstate.spec.scheduler.HEADROOM", 2)
    prompts = [PROMPTS[3][:length] for length in (9, 5, 14, 11)]
    worker = new_worker(kind, device, num_pages=14, max_requests=3, num_checkpoints=2)
    outputs = generate(tiny_model(FAMILY, device), prompts, 30, worker=worker)
    assert outputs == greedy(tiny_model(FAMILY), prompts, 30)
    assert worker.stats.preemptions > 0
    assert_idle(worker)

    for prompt in prompts:
        worker.submit(prompt, 30)
    worker.stats = Stats()
    while not worker.stats.preemptions:
        assert not worker.idle
        worker.step()
    worker.cancel()
    assert_idle(worker)


def test_a_request_that_needs_every_page_may_still_reuse_a_prefix(device):
    model, prompt = tiny_model(FAMILY, device), PROMPTS[3][:14]
    worker = new_worker("none", device, num_pages=4, num_checkpoints=2)
    generate(model, [prompt[:6]], 1, worker=worker)
    assert generate(model, [prompt], 3, worker=worker) == greedy(tiny_model(FAMILY), [prompt], 3)
    assert worker.stats.reused_tokens == 6
    assert_idle(worker)


def test_a_worker_that_does_not_suit_the_call_is_refused(device):
    model, worker = tiny_model(FAMILY, device), new_worker("none", device, num_pages=4)
    with pytest.raises(ConfigError, match="same model"):
        generate(tiny_model("llama", device), [[1]], worker=worker)
    with pytest.raises(ConfigError, match="give them to make_worker"):
        generate(model, [[1]], worker=worker, page_size=8)
    with pytest.raises(StepError, match="hashable"):
        generate(model, [[1]], 2, worker=worker, namespace=[])
    with pytest.raises(CapacityError, match="num_pages"):
        generate(model, [[1], [1] * 40], 2, worker=worker)
    assert_idle(worker)
    worker.submit([1], 1)
    with pytest.raises(StepError, match="unfinished"):
        generate(model, [[1]], 2, worker=worker)


def test_the_chat_example_reuses_each_turn(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples" / "chat.py")["main"]()
    reused = re.findall(r"(\d+) tokens reused", capsys.readouterr().out)
    assert reused == ["0", "137", "186"]
