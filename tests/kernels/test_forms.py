"""Verify has a form for each width and size of step. They agree, and their rings mix freely."""

import itertools
import sys
from dataclasses import replace

import pytest
import torch

from hybridstate import CacheConfig, Extend, GatedDelta, RecurrentCacheManager, Verify
from hybridstate.testing.driver import Driver
from hybridstate.testing.replay import Replay, capture
from hybridstate.testing.scenarios import same_state
from tests.harness.catalogue import cases, gpu_cases, triton_cases

WIDE = ("kda-bounded", "gdn-doubled", "gdn-doubled-fp32", "kda-256x24")
#: These have the published models' heads, whose forms change with the load.
TUNED = ("gdn128-bf16", "gdn128-bf16-state", "gdn128-int16", "gdn128-int8", "mamba128-bf16-state")


@triton_cases("gdn", "mamba", "kda", *WIDE)
def test_a_narrow_row_has_the_same_bits_beside_a_wide_one(case):
    alone, beside = Driver(case()), Driver(case())
    alone.allocate("a")
    beside.allocate("a", "wide")
    wide = Verify("wide", case.config.max_width)
    for width in (1, 4, 3) if case.interpreted else (1, 4, 3, 8, 5, 2, 7, 8, 1, 6, 4, 4):
        row = Verify("a", width)
        own = alone.step([row], [width]).outputs["a"]
        assert torch.equal(own, beside.step([wide, row], [2, width]).outputs["a"])
    assert same_state(alone.check("a"), beside.check("a"))


@gpu_cases(*TUNED)
def test_a_row_has_the_same_bits_at_every_load(case):
    """With two heads in a row, these frames fill an H100 and crowd it."""
    alone, among = Driver(case()), Driver(case(max_requests=300, max_step_tokens=2400))
    alone.allocate("a")
    among.allocate("a")
    for size, width in itertools.product((100, 300), (4, 8)):
        padded = Replay(among, among.cache.frame(size, width))
        for count in (width, 1, width, 3, width, width, 2, width):
            step = [Verify("a", width)], [count]
            assert torch.equal(alone.step(*step).outputs["a"], padded.step(*step).outputs["a"])
    assert same_state(alone.check("a"), among.check("a"))


@triton_cases("gdn")
def test_a_late_fold_gives_the_bits_of_an_early_one(case, monkeypatch):
    from hybridstate.kernels.gpu.verify_forms import choose_form

    def run(folds_late):
        def choose(*step):
            shape, form = choose_form(*step)
            return shape, replace(form, folds_late=folds_late)

        monkeypatch.setattr(sys.modules["hybridstate.kernels.gpu.verify"], "choose_form", choose)
        driver = Driver(case())
        driver.allocate("a")
        outputs = [driver.step([Verify("a", 8)], [count]).outputs["a"] for count in (8, 5, 8, 2)]
        assert driver.cache.buffers["folded"][0, 0].max() == 13
        return torch.stack(outputs), driver.check("a")

    (early, early_state), (late, late_state) = run(False), run(True)
    assert torch.equal(early, late) and same_state(early_state, late_state)


@cases("gdn-doubled", interpret=())
def test_narrow_steps_in_a_wide_cache_read_a_short_history(case):
    driver = Driver(case())
    driver.allocate("a")
    folded = []
    for width in [32, 1, 8, 8, 1, 16, 32, 1]:
        driver.step([Verify("a", width)], [width])
        folded.append(int(driver.cache.buffers["folded"][0, 0].max()))
    assert folded == [0, 32, 32, 32, 49, 49, 66, 98]
    driver.finish()


@pytest.mark.parametrize(
    ("width", "state_dtype", "history"),
    [(1, torch.float32, 16), (12, torch.float32, 24), (32, torch.int16, 48), (4, torch.int8, 32)],
)
def test_the_default_history(width, state_dtype, history):
    config = CacheConfig(GatedDelta(1, 1, 16, 16), [0], 1, width, state_dtype=state_dtype)
    assert config.history == history


@gpu_cases("gdn128-bf16", "gdn128-int16", "kda")
def test_layers_that_overlap_in_a_graph_give_the_bits_of_eager_calls(case):
    """Nothing runs between these layers, and each reads what the one before it has just written."""
    size, width, layers = 64, 4, range(6)
    drawn = Driver(case(layers=layers))
    mixer, weights = drawn.config.mixer, drawn.weights
    _, a, b = drawn.upload(drawn.draw("gates", size * width)[0])
    tokens = [drawn.upload(drawn.draw("x", size * width)[0])[0] for _ in range(9)]

    def run(in_graph):
        cache = case(RecurrentCacheManager, layers=layers, max_requests=size, max_step_tokens=256)
        cache.warmup()
        frame, x = cache.frame(size, width), tokens[0].repeat(len(layers) + 1, 1, 1)
        rows = [Extend(name, width) for name in range(size)]
        for row in rows:
            cache.allocate(row.request)

        def step():
            for layer in layers:
                out = mixer.split(x[layer + 1])[2]
                cache.forward(frame.step, layer, weights[layer], x[layer], a, b, out=out)

        graph, outputs = torch.cuda.CUDAGraph(), []
        if in_graph:
            cache.begin_step([], frame=frame)
            with capture(graph, cache.device):
                step()
        for inputs in tokens:
            x[0].copy_(inputs)
            cache.begin_step(rows, frame=frame)
            graph.replay() if in_graph else step()
            outputs.append(x.clone())
        return torch.stack(outputs)

    assert torch.equal(run(in_graph=True), run(in_graph=False))
