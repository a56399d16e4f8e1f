"""Once set up, a cache does not allocate, compile or wait for the device."""

import gc
import random
from dataclasses import replace

import pytest
import torch

from hybridstate import Extend, RecurrentCacheManager, Verify
from hybridstate.testing.driver import Driver, cut
from hybridstate.testing.replay import Replay
from hybridstate.testing.workloads import random_counts, random_row, typical
from tests.harness.catalogue import COMMON, CONFIGS, cases, gpu_cases, triton_cases
from tests.harness.compilations import compiled_after


@cases(*COMMON, interpret=())
def test_a_budget_is_met_to_the_byte(case):
    config = case.config.fit(3_000_000)
    cache, plan = RecurrentCacheManager(config, case.device, backend=case.backend), config.memory()
    held = sum(cache.buffers[spec.name].untyped_storage().nbytes() for spec in plan.buffers)
    one_more = replace(config, max_requests=config.max_requests + 1)
    assert held == plan.total_bytes <= 3_000_000 < one_more.memory().total_bytes


def requested(kind="current"):
    return torch.cuda.memory_stats()[f"requested_bytes.all.{kind}"]


@gpu_cases("gdn", "kda-snapshot")
def test_the_gpu_holds_the_plan_and_nothing_more(case):
    torch.zeros(1, device="cuda")
    gc.collect()
    before = requested()
    cache = case()
    cache.warmup()
    gc.collect()
    assert requested() - before == cache.config.memory().total_bytes


class Traffic:
    """Changing batch sizes, widths and lengths, with every tensor made beforehand."""

    def __init__(self, case):
        self.driver = driver = Driver(case())
        self.cache, mixer = driver.cache, driver.config.mixer
        self.inputs = list(map(driver.upload, driver.draw("any", 512)))
        self.out = self.inputs[0][0].new_empty(512, mixer.value_heads, mixer.value_dim)
        self.leaves = [driver.tensor([0] * 8, dtype) for dtype in (torch.int32, torch.int64)]
        self.parents = driver.tensor([[-1] + [0] * 7] * 8)
        self.frame = self.cache.frame(8, 8, trees=True)
        driver.allocate(*range(7))

    def serve(self):
        rng, cache = random.Random(3), self.cache
        for number in range(60):
            frame, names = self.frame if number % 4 == 0 else None, rng.sample(range(7), 7)
            prompt = 0 if frame else 70
            rows = [random_row(rng, name, 8, prompt) for name in names[: rng.randint(1, 7)]]
            if number % 10 == 1:
                rows = [Extend(names[0], rng.randint(9, 512))]
            counts, step = random_counts(rng, rows), cache.begin_step(rows, frame=frame)
            if number % 5 == 0:
                step.set_parents(self.parents[: len(counts)])
            span = slice(step.num_tokens)
            for (layer, weights), tokens in zip(
                self.driver.weights.items(), self.inputs, strict=True
            ):
                cache.forward(step, layer, weights, *cut(tokens, span), out=self.out[span])
            if number % 3 == 0:
                cache.promote(step, leaves=[count - 1 for count in counts])
            elif number % 5 and not any(row.parents for row in rows):
                cache.promote(step, self.leaves[number % 2][: len(counts)])
            else:
                cache.promote(step, leaves=self.leaves[number % 2][: len(counts)])
            cache.free(names[0])
            cache.fork(names[1], names[0]) if number % 2 else cache.allocate(names[0])
            cache.flush(names[2:4])


@cases("gdn", interpret=())
def test_the_traffic_of_these_tests_is_no_misuse(case):
    traffic = Traffic(case)
    traffic.serve()
    traffic.cache.check()
    assert all(traffic.cache.read(name).ssm.isfinite().all() for name in range(7))


@gpu_cases(*COMMON)
def test_serving_never_waits_for_the_device(case):
    traffic = Traffic(case)
    traffic.cache.warmup()
    torch.cuda.set_sync_debug_mode("error")
    try:
        traffic.serve()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    traffic.cache.check()


@gpu_cases(*COMMON)
def test_serving_allocates_nothing(case):
    traffic = Traffic(case)
    traffic.cache.warmup()
    before = requested("allocated")
    traffic.serve()
    assert requested("allocated") == before


@gpu_cases(*COMMON)
def test_nothing_compiles_after_warmup(case, monkeypatch):
    traffic = Traffic(case)
    compiled = compiled_after(traffic.cache.warmup, monkeypatch)
    traffic.serve()
    traffic.cache.read(0)
    assert compiled == []


@gpu_cases("gdn128-bf16-state")
def test_no_batch_size_compiles_after_warmup(case, monkeypatch):
    driver = Driver(case(layers=[3], max_requests=500))
    cache, tokens = driver.cache, driver.upload(driver.draw("any", 500)[0])
    compiled = compiled_after(cache.warmup, monkeypatch)
    for count in range(1, 501):
        cache.allocate(count)
        step = cache.begin_step([Extend(name, 1) for name in cache.requests])
        cache.forward(step, 3, driver.weights[3], *cut(tokens, slice(count)))
    assert compiled == []


@gpu_cases("gdn")
def test_few_launches_are_remembered(case, monkeypatch):
    monkeypatch.setattr("hybridstate.kernels.gpu.launch.REMEMBERED_LAUNCHES", 5)
    cache = case()
    typical(cache, 8).finish()
    assert 0 < len(cache.buffers.launched) <= 5


@triton_cases("gdn", "mamba-snapshot")
def test_warmup_leaves_requests_as_they_are(case, monkeypatch):
    """The padding that it runs names ring 0 and slot 0, so those must be in use."""
    driver = Driver(case(max_requests=1))
    driver.allocate("a")
    driver.step([Extend("a", 3)])
    compiled = compiled_after(driver.cache.warmup, monkeypatch)
    driver.step([Verify("a", 4)], [2])
    driver.finish()
    assert compiled == []


@gpu_cases("gdn", "mamba-snapshot")
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
def test_the_host_may_run_far_ahead_on_another_stream(case, graph, stall):
    """The device stalls while steps with lists of counts queue up; no staging may be reused."""
    driver, rng = Driver(case()), random.Random(4)
    driver.allocate(*range(4))
    driver.cache.warmup()
    replay = Replay(driver, driver.cache.frame(4, 8, trees=True)) if graph else None
    inputs = driver.draw("any", 32)
    on_device, queued = list(map(driver.upload, inputs)), []
    for targets, sources in zip(replay.inputs if graph else (), on_device, strict=False):
        for target, source in zip(targets, sources, strict=True):
            if target is not None:
                target.copy_(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(24):
            stall(5_000_000)
            rows = [random_row(rng, name, 8) for name in rng.sample(range(4), 3)]
            trial, counts = driver.begin(rows, replay and replay.frame), random_counts(rng, rows)
            span = slice(trial.step.num_tokens)
            trial.inputs = [cut(tokens, span) for tokens in inputs]
            if graph:
                replay.replay()
                results = [(mixed.clone(), out.clone()) for mixed, out in replay.results]
            else:
                results = driver.forward(trial.step, [cut(tokens, span) for tokens in on_device])
            driver.cache.promote(trial.step, leaves=[count - 1 for count in counts])
            queued.append((trial, results, counts))
    torch.cuda.synchronize()
    for trial, results, counts in queued:
        driver.keep(driver.judge(trial, results), counts)
    driver.finish()


@pytest.mark.gpu
def test_triton_is_the_default_on_a_gpu():
    assert RecurrentCacheManager(CONFIGS["gdn"], "cuda").backend == "triton"


@cases("gdn", interpret=())
def test_autograd_modes_make_no_difference(case):
    with torch.inference_mode():
        driver = Driver(case())
        driver.allocate("a")
        driver.step([Extend("a", 20)])
    driver.step([Verify("a", 4)], [2])
    trial = driver.begin([Verify("a", 4)])
    inputs = [[x.clone().requires_grad_() for x in driver.upload(own)] for own in trial.inputs]
    driver.promote(driver.judge(trial, driver.forward(trial.step, inputs)), [3])
    assert not driver.check("a").ssm.requires_grad
    driver.finish()
