"""A draft that is made from the device's verdicts is the one that the host would have asked for."""

import pytest
import torch

from hybridstate import StepError
from hybridstate.integrations.transformers import CachedModel
from hybridstate.spec import Sampling, SpecWorker, ahead, neural
from hybridstate.spec.neural import NeuralDrafter
from tests.harness.tiny_models import PROMPTS, assert_idle, expected, tiny_model
from tests.spec.test_sampler import drafter_of, new_worker


def record_drafts(worker):
    drafts, draft = [], worker.drafter.draft

    def recording(requests):
        own = draft(requests)
        parents = None if own.parents is None else own.parents.tolist()
        drafts.append(([request.number for request in requests], own.tokens.tolist(), parents))
        return own

    worker.drafter.draft = recording
    return drafts


@pytest.fixture
def events(monkeypatch):
    """Has "grow" for each draft that is made, and "wait" for each wait behind an early one."""
    seen, grow, wait = [], neural.grow_tree, ahead.Download.wait
    monkeypatch.setattr(neural, "grow_tree", lambda *a, **k: seen.append("grow") or grow(*a, **k))
    monkeypatch.setattr(ahead.Download, "wait", lambda own: seen.append("wait") or wait(own))
    return seen


@pytest.mark.parametrize("kind", ["mtp", "mtp tree", "model tree"])
def test_the_drafts_are_the_same_through_stops_arrivals_and_preemptions(
    kind, captures, events, device, monkeypatch
):
    def run():
        worker = new_worker(device, kind, page_size=1, num_pages=56, max_requests=4)
        drafts, right = record_drafts(worker), expected("qwen3_5")
        requests = [
            worker.submit(PROMPTS[1], 24, stop_tokens=[right[1][7]]),
            worker.submit(PROMPTS[0], 24),
            worker.submit(PROMPTS[1], 24, sampling=Sampling(0.1), seed=0),
        ]
        for _ in range(4):
            worker.step()
        requests.append(worker.submit(PROMPTS[2][:4], 20))
        worker.run()
        assert [r.output for r in requests[:2]] == [right[1][:8], right[0][:24]]
        assert worker.stats.accepted and worker.stats.preemptions
        assert_idle(worker)
        return drafts, [request.output for request in requests]

    monkeypatch.setattr("hybridstate.spec.scheduler.HEADROOM", 0)
    early = run()
    assert events.count("wait") > len(early[0]) * 0.7
    monkeypatch.setattr(NeuralDrafter, "can_draft_ahead", lambda drafter, requests: False)
    assert run() == early


def test_a_step_makes_one_draft_and_does_so_before_it_waits(captures, events, device):
    worker = new_worker(device, "mtp")
    leaving, _ = (worker.submit(PROMPTS[1], 50) for _ in range(2))
    for _ in range(2):
        worker.step()
    events.clear()
    worker.step()
    worker.cancel(leaving)
    worker.step()
    assert events == ["grow", "wait"] * 2


def test_a_cache_that_stores_prefixes_drafts_only_when_asked(captures, events, device):
    worker = new_worker(device, "mtp", num_checkpoints=4)
    worker.submit(PROMPTS[1], 6)
    worker.run()
    assert events == ["grow"] * worker.stats.graph_steps


def test_logits_that_are_not_finite_end_only_their_request(captures, events, device):
    class Spoiling(CachedModel):
        def __call__(self, cache, step, tokens, keep):
            logits, hidden = super().__call__(cache, step, tokens, keep)
            logits[:1] += poison
            hidden[:1] += poison
            return logits, hidden

    poison, model = torch.zeros((), device=device), Spoiling(tiny_model("qwen3_5", device))
    worker = SpecWorker(model, new_worker(device).cache, drafter_of("mtp", device))
    spoilt, sound = (worker.submit(PROMPTS[1], 12) for _ in range(2))
    worker.step()
    poison.fill_(torch.nan)
    with pytest.raises(StepError, match="not finite"):
        worker.step()
    assert events[-1] == "wait"
    poison.zero_()
    worker.run()
    assert (spoilt.finish_reason, sound.output) == ("error", expected("qwen3_5")[1][:12])
    assert_idle(worker)


@pytest.mark.gpu
def test_a_step_returns_while_the_next_draft_still_runs(stall):
    worker = new_worker("cuda", "mtp")
    request, draft_ahead = worker.submit(PROMPTS[1], 12), worker.drafter.draft_ahead
    for _ in range(3):
        worker.step()
    worker.drafter.draft_ahead = lambda *given: (draft_ahead(*given), stall(10**9))
    worker.step()
    assert not torch.cuda.current_stream().query()
    del worker.drafter.draft_ahead
    worker.run()
    assert request.output == expected("qwen3_5")[1][:12]
