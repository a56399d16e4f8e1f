"""The width follows the batch and the acceptance, and changes no token."""

from itertools import cycle

import numpy as np
import pytest
import torch

from hybridstate.spec import Drafter
from hybridstate.spec.width import TRIAL_STEPS, WidthTuner
from tests.harness.tiny_models import PROMPTS, assert_idle, expected
from tests.spec.test_sampler import new_worker
from tests.spec.toys import Ahead, Counting, counted, counting_worker

#: A simulated step's time at widths 1, 2 and 4, by its rows. Wide steps cost more in a large batch.
SECONDS = {1: (10, 12, 15.5), 32: (12, 14.5, 18.7), 512: (38, 66, 125)}


def simulate(tuner, rows, chance, steps):
    """The speed that the tuner reaches, and that of each fixed width."""
    random, costs = np.random.default_rng(0), dict(zip((1, 2, 4), SECONDS[rows], strict=True))
    tokens = seconds = 0
    for _ in range(steps):
        width = tuner.choose(rows)
        counts = random.geometric(1 - chance, rows).clip(max=width)
        nodes = np.nonzero(np.arange(width) < counts[:, None])[1]
        tuner.learn(rows, width, nodes.tolist(), costs[width] * random.uniform(0.97, 1.03))
        tokens, seconds = tokens + len(nodes), seconds + costs[width]
    fixed = {w: sum(chance**depth for depth in range(w)) / cost for w, cost in costs.items()}
    return tokens / rows / seconds, fixed


@pytest.mark.parametrize("chance", [0, 0.1, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("rows", SECONDS)
def test_it_is_never_much_slower_than_plain_decoding_or_the_best_width(rows, chance):
    speed, fixed = simulate(WidthTuner(4), rows, chance, 1500)
    assert speed > 0.97 * fixed[1]
    assert speed > 0.95 * max(fixed.values())


def test_it_follows_a_change_of_acceptance_or_of_batch():
    tuner = WidthTuner(4)
    for rows, chance in [(32, 0), (32, 0.9), (512, 0.6), (32, 0.6), (32, 0)]:
        simulate(tuner, rows, chance, 700)
        speed, fixed = simulate(tuner, rows, chance, 300)
        assert speed > 0.95 * max(fixed.values())


@pytest.mark.parametrize("slow_step", [1, 2, 7])
def test_one_slow_step_does_not_condemn_a_width(slow_step):
    tuner, widths = WidthTuner(2), []
    for step in range(40):
        widths.append(tuner.choose(1))
        tuner.learn(1, widths[-1], range(widths[-1]), 100 if step == slow_step else 1)
    assert widths.count(1) == TRIAL_STEPS


def test_a_worker_stops_drafting_when_that_is_slower(monkeypatch):
    class Slow(Ahead):
        def draft(self, requests):
            now[0] += 10
            return super().draft(requests)

    def tick():
        now[0] += 1

    now = [0]
    monkeypatch.setattr("hybridstate.spec.worker.perf_counter", lambda: now[0])
    worker = counting_worker("cpu", Slow(), adapt_width=True)
    worker.model.during, request = tick, worker.submit([0], 120)
    worker.run()
    assert request.output == counted(0, 120)
    assert worker.stats.drafted < 24


def test_tokens_that_are_held_back_reach_the_drafter_with_their_own_states(device, monkeypatch):
    class Checking(Drafter):
        needs_hidden, seen, calls = True, 0, 0

        def after_accept(self, committed):
            tokens = [token for run in committed.tokens for token in run]
            assert committed.hidden[:, 0].tolist() == tokens
            assert max(map(len, committed.tokens)) <= self.width
            self.seen, self.calls = self.seen + len(tokens), self.calls + 1

    def forward(model, cache, step, tokens, keep, call=Counting.__call__):
        states[: len(tokens), 0] = tokens  # As in a graph, each step writes to the same memory.
        return call(model, cache, step, tokens, keep)[0], states

    states = torch.zeros(64, 1, device=device)
    monkeypatch.setattr(Counting, "__call__", forward)
    monkeypatch.setattr(WidthTuner, "choose", lambda tuner, bucket: 1)
    monkeypatch.setattr("hybridstate.spec.scheduler.HEADROOM", 0)
    worker = counting_worker(device, Checking(), {"num_pages": 12}, adapt_width=True)
    requests = [worker.submit([start], 9 + start) for start in (0, 5, 10, 15, 20)]
    worker.run()
    assert worker.drafter.seen == sum(len(request.output) - 1 for request in requests)
    assert worker.stats.preemptions and worker.drafter.calls < worker.stats.steps / 2


def test_tokens_that_are_held_back_are_handed_over_while_a_step_runs(device, monkeypatch):
    class Noting(Drafter):
        def after_accept(self, committed):
            calls.append((len(committed.tokens[0]), len(forwards) - worker.stats.steps))

    calls, forwards = [], []
    monkeypatch.setattr(WidthTuner, "choose", lambda tuner, bucket: 1)
    worker = counting_worker(device, Noting(), adapt_width=True, graphs=False)
    worker.model.during = lambda: forwards.append(None)
    worker.submit([0], 11)
    worker.run()
    # Twice a step had been launched and not yet counted. The rest came when the request ended.
    assert calls == [(4, 1), (4, 1), (2, 0)]


@pytest.mark.parametrize("kind", ["suffix", "mtp tree", "model"])
def test_any_widths_give_the_same_tokens_from_warm_graphs(kind, captures, device, monkeypatch):
    places = cycle([0, 0, -1, 1, 0, 0, 0, 0, 0, 0, -2])
    monkeypatch.setattr(WidthTuner, "choose", lambda tuner, bucket: tuner.widths[next(places)])
    worker = new_worker(device, kind, adapt_width=True, max_requests=2, num_checkpoints=4)
    worker.warmup()
    warmed = len(captures)
    requests = [worker.submit(prompt, 7 + 6 * n) for n, prompt in enumerate(PROMPTS[:3])]
    while not worker.idle:
        worker.step()
    assert [r.output for r in requests] == [expected("qwen3_5")[n][: 7 + 6 * n] for n in range(3)]
    assert len(captures) == warmed
    assert_idle(worker)
