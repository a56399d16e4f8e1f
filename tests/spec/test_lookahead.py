"""Plain decoding starts each step before it has read the last, and gives the same results."""

import copy
from itertools import cycle

import pytest
import torch

from hybridstate import StepError
from hybridstate.integrations.transformers import make_worker
from hybridstate.spec import Drafter, Sampling, ahead
from hybridstate.spec.lookahead import Lookahead
from hybridstate.spec.verifier import Verifier
from hybridstate.spec.width import WidthTuner
from tests.harness.tiny_models import MAX_WIDTH, PROMPTS, assert_idle, expected, tiny_model
from tests.spec.test_sampler import SAMPLINGS, new_worker
from tests.spec.toys import Counting, counted, counting_worker

pytestmark = pytest.mark.usefixtures("captures")


@pytest.fixture
def events(monkeypatch):
    """Has the number of rows of each step that is started, and "wait" for each wait behind one."""
    seen, start, wait = [], Verifier.start, ahead.Download.wait
    monkeypatch.setattr(Verifier, "start", lambda *a: seen.append(len(a[1])) or start(*a))
    monkeypatch.setattr(ahead.Download, "wait", lambda own: seen.append("wait") or wait(own))
    return seen


def test_the_results_are_the_same_through_stops_arrivals_and_preemptions(
    events, device, monkeypatch
):
    def run():
        worker, right = new_worker(device, page_size=1, num_pages=48), expected("qwen3_5")
        requests = [
            worker.submit(PROMPTS[1], 24, stop_tokens=[right[1][7]]),
            worker.submit(PROMPTS[0], 24, logprobs=2),
            worker.submit(PROMPTS[1], 24, sampling=SAMPLINGS[0], seed=0, logprobs=0),
        ]
        for _ in range(4):
            worker.step()
        requests += worker.submit_samples(PROMPTS[2][:4], 9, 2, sampling=SAMPLINGS[1], seed=1)
        worker.run()
        assert [r.output for r in requests[:2]] == [right[1][:8], right[0][:24]]
        assert worker.stats.preemptions
        assert_idle(worker)
        return [r.output for r in requests], [value for r in requests for value in r.logprobs]

    monkeypatch.setattr("hybridstate.spec.scheduler.HEADROOM", 0)
    tokens, logprobs = run()
    assert events.count("wait") > 12
    monkeypatch.setattr(Lookahead, "is_possible", False)
    assert run() == (tokens, pytest.approx(logprobs, abs=1e-4))


def test_each_step_starts_before_the_wait_for_the_last_and_none_is_repeated(events, device):
    worker = counting_worker(device)
    stopping, short, long = (
        worker.submit([0], limit, stop_tokens=stops)
        for limit, stops in [(9, [2]), (4, []), (5, [])]
    )
    updates = [worker.step() for _ in range(5)]
    assert events == [3, 3, "wait", 2, "wait", 1, "wait", "wait"]
    assert updates[1:3] == [{stopping: [2], short: [2], long: [2]}, {short: [3], long: [3]}]
    assert (long.output, worker.stats.steps, worker.stats.decode_rows) == (counted(0, 5), 5, 8)
    assert_idle(worker)


def test_a_new_request_waits_for_no_more_than_the_step_under_way(device):
    worker = counting_worker(device)
    first = worker.submit([0], 20)
    for _ in range(3):
        worker.step()
    second = worker.submit([9], 20)
    assert [worker.step(), worker.step()] == [{first: [4]}, {first: [5], second: [10]}]


@pytest.mark.parametrize("options", [{"num_checkpoints": 4}, {"rollback": "snapshot"}])
def test_some_caches_take_turns(options, events, device):
    worker = counting_worker(device, config=options)
    request = worker.submit([0], 6)
    worker.run()
    assert (request.output, events) == (counted(0, 6), [])


def test_a_change_to_the_model_holds_from_the_very_next_step(device):
    def run(graphs):
        model = copy.deepcopy(tiny_model("qwen3_5", device))
        worker = make_worker(model, max_tokens=128, max_width=MAX_WIDTH, graphs=graphs)
        request = worker.submit(PROMPTS[1], 12, sampling=Sampling(0, frequency_penalty=0.1))
        for _ in range(4):
            worker.step()
        with torch.no_grad():
            model.lm_head.weight.neg_()
        worker.run()
        assert_idle(worker)
        return request.output

    assert run(graphs=True) == run(graphs=False)


def test_a_worker_can_warm_up_cancel_and_sleep_while_a_step_is_under_way(device):
    worker = new_worker(device, max_requests=2)
    leaving, staying = (worker.submit(prompt, 20) for prompt in PROMPTS[:2])
    for interruption in (worker.warmup, lambda: worker.cancel(leaving), worker.cache.check):
        for _ in range(3):
            worker.step()
        interruption()
    worker.step()
    worker.cancel()
    assert staying.output == expected("qwen3_5")[1][:10]
    assert_idle(worker)
    del interruption
    worker.sleep()


@pytest.mark.parametrize("call", ["flush", "read", "fork"])
def test_a_program_finds_the_cache_between_two_steps(call, events, device):
    worker = new_worker(device)
    cache, request = worker.cache, worker.submit(PROMPTS[1], 12)
    for _ in range(3):
        worker.step()
    assert events == [1, 1, "wait", 1, "wait"]
    getattr(cache, call)(*{"flush": [], "read": [request], "fork": [request, "copy"]}[call])
    assert cache.length(request) == len(PROMPTS[1]) + 2
    worker.run()
    assert (request.output, len(events)) == (expected("qwen3_5")[1][:12], 5)


def test_logits_that_are_not_finite_end_only_their_request(device):
    worker = counting_worker(device)
    worker.model.logits[4] = torch.nan
    spoilt, sound = (worker.submit([n], 9, sampling=Sampling(presence_penalty=1)) for n in (0, 9))
    with pytest.raises(StepError, match="not finite"):
        worker.run()
    worker.run()
    assert (spoilt.output, sound.output) == (counted(0, 4), counted(9, 9))
    assert_idle(worker)


def test_a_drafter_that_is_not_asked_still_gets_each_tokens_own_state(events, device, monkeypatch):
    class Checking(Drafter):
        needs_hidden, seen = True, 0

        def draft(self, requests):
            return [counted(request.output[-1], 1) for request in requests]

        def after_accept(self, committed):
            tokens = [token for run in committed.tokens for token in run]
            assert committed.hidden[:, 0].tolist() == tokens
            self.seen += len(tokens)

    def forward(model, cache, step, tokens, keep, call=Counting.__call__):
        states[: len(tokens), 0] = tokens  # As in a graph, each step writes to the same memory.
        return call(model, cache, step, tokens, keep)[0], states

    states, widths = torch.zeros(64, 1, device=device), cycle([1] * 6 + [4, 4])
    monkeypatch.setattr(Counting, "__call__", forward)
    monkeypatch.setattr(WidthTuner, "choose", lambda tuner, bucket: next(widths))
    worker = counting_worker(device, Checking(), adapt_width=True)
    requests = [worker.submit([start], 20, stop_tokens=[4]) for start in (0, 5, 10)]
    worker.run()
    assert [r.output for r in requests] == [counted(0, 4), counted(5, 20), counted(10, 20)]
    assert worker.drafter.seen == 3 + 19 + 19
    assert events.count("wait") > 10 and worker.stats.accepted


@pytest.mark.gpu
def test_a_step_waits_neither_for_the_next_nor_for_its_inputs(stall):
    worker = counting_worker("cuda")
    worker.model.during = lambda: stall(10**8)
    request = worker.submit([0], 6, sampling=SAMPLINGS[0], logprobs=3)
    for _ in range(2):
        worker.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        worker.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.cuda.current_stream().query()
    worker.run()
    assert request.output == counted(0, 6)
