"""Prompts of several chunks, for the configs that Hopper runs in wide ones."""

import math

import pytest
import torch

from hybridstate import Extend, Verify, memory
from hybridstate.memory import WIDE_CHUNK, has_wide_chunks
from hybridstate.testing import workloads
from hybridstate.testing.driver import Driver
from tests.harness.catalogue import CONFIGS, WIDE, triton_cases
from tests.kernels.test_bits import StridedDriver

DEFAULTS = ("gdn128-bf16", "mamba128-bf16", "kda128-bf16")
HALVED = ("gdn128-bf16", "kda128-bf16")


def assert_checkpoints(driver, positions):
    cache, history = driver.cache, driver.expected["a"].history()
    found = cache.checkpoints("a")
    assert set(found) == positions
    for position, slot in found.items():
        cache.allocate(position, copy_from=slot, num_tokens=position)
        driver.check_state("a checkpoint", cache.read(position), history[position - 1])
        cache.free(position)
    driver.finish()


def test_these_configs_have_wide_chunks():
    assert {name for name, config in CONFIGS.items() if has_wide_chunks(config)} == set(WIDE)


@triton_cases(*WIDE, interpret=(*DEFAULTS, "gdn128-int8", "kda64-no-low-parts", "mamba64-snapshot"))
def test_prompts_of_any_length_after_drafts(case):
    driver = Driver(case(layers=[3]))
    driver.allocate("a", "b", "c")
    driver.step([Extend("a", 2 * WIDE_CHUNK + 1), Verify("b", 4), Extend("c", WIDE_CHUNK)], [3])
    for _ in range(0 if case.interpreted else 4):
        driver.step([Verify("b", 4), Verify("c", 4)], [4, 3])
    driver.poison()
    driver.step([Extend("b", WIDE_CHUNK - 1), Extend("a", 1), Extend("c", 17)])
    driver.finish()


@triton_cases(*WIDE, interpret=(*DEFAULTS, "gdn128-no-low-parts", "kda64-no-low-parts"))
@pytest.mark.parametrize("workload", ["repeated_keys", "extreme_gates", "slow_decay"])
def test_hard_prompts(case, workload):
    run = getattr(workloads, workload)
    run(case(layers=[3]), 0, requests=1, prompt=140 if case.interpreted else 500).finish()


@triton_cases("kda128-bf16")
@pytest.mark.parametrize("rate", [1, 4, 16, 64])
def test_channels_that_decay_at_very_different_rates(case, rate):
    """Each rate stops the halving of a chunk's blocks at another size."""

    def spread(weights):
        weights.A_log.fill_(math.log(rate))
        weights.dt_bias.copy_(torch.linspace(-12, 0, weights.dt_bias.numel()))

    driver = Driver(case(layers=[3]), edit_weights=spread, slow_decay=True)
    driver.allocate("a")
    driver.step([Extend("a", 100)])
    driver.finish()


@triton_cases(*DEFAULTS, "gdn128-int16", interpret=["mamba128-bf16", "gdn128-int16"])
@pytest.mark.parametrize(("interval", "own"), [(64, 3), (65, 130), (None, 127), (None, 136)])
def test_checkpoints_between_chunks_and_inside_them(case, interval, own):
    cache = case(layers=[3], checkpoint_interval=interval, num_checkpoints=4)
    driver = Driver(cache, every_token=True)
    driver.allocate("a")
    driver.step([Extend("a", 2)])
    driver.step([Extend("a", 134, checkpoint=(own, None))])
    assert_checkpoints(driver, {own, *(range(interval, 137, interval) if interval else ())})


@triton_cases(*DEFAULTS, interpret=["mamba128-bf16"])
def test_a_prompts_bits_depend_on_neither_neighbours_nor_strides(case):
    alone, crowd = Driver(case(layers=[3])), StridedDriver(case(layers=[3]))
    alone.allocate("a")
    crowd.allocate("before", "a", "after")
    expected = alone.step([Extend("a", 150)]).outputs["a"]
    rows = [Extend("before", 37), Extend("a", 150), Extend("after", 20)]
    assert torch.equal(crowd.step(rows).outputs["a"], expected)
    assert torch.equal(crowd.check("a").ssm, alone.check("a").ssm)


@pytest.fixture
def short_segments(case, monkeypatch):
    """The tokens in a segment. The interpreter has no time for real ones."""
    if case.interpreted:
        monkeypatch.setattr(memory, "SEGMENT_TOKENS", WIDE_CHUNK)
    return memory.prompt_cut(case.config).tokens


@triton_cases(*DEFAULTS, "gdn-no-low-parts", interpret=DEFAULTS)
def test_a_prompt_that_is_cut_into_segments(case, short_segments):
    """With slow decay, or else a segment would forget the state before it."""
    length = 4 * short_segments + 50

    def start():
        cache = case(layers=[3], max_step_tokens=length + 256)
        driver = Driver(cache, edit_weights=lambda weights: weights.A_log.sub_(6), slow_decay=True)
        driver.allocate("a", "b", "c")
        driver.step([Extend("a", 3)])
        return driver

    alone, crowd = start(), start()
    assert "prompt_segments" in alone.cache.buffers
    expected = alone.step([Extend("a", length)]).outputs["a"]
    rows = [Extend("b", 100), Extend("a", length), Extend("c", 1)]
    assert torch.equal(crowd.step(rows).outputs["a"], expected)
    assert torch.equal(crowd.check("a").ssm, alone.check("a").ssm)
    crowd.finish()


@triton_cases("gdn128-bf16", "kda128-bf16", "gdn128-int16", "gdn128-no-low-parts", interpret=HALVED)
def test_a_lone_prompt_in_halves_has_the_bits_of_a_whole_one(case, short_segments, monkeypatch):
    mixer = case.config.mixer
    monkeypatch.setattr(memory, "HALF_THE_PROCESSORS", mixer.value_heads * mixer.value_dim // 64)
    cut = memory.prompt_cut(case.config)
    assert cut.only_halves
    length = 2 * cut.tokens + 50

    def run(*before):
        cache = case(layers=[3], max_step_tokens=length + 256)
        driver = Driver(cache, edit_weights=lambda weights: weights.A_log.sub_(6), slow_decay=True)
        driver.allocate("a", "b")
        driver.step([Verify("a", 4)], [3])
        cache.buffers["prompt_segments"].zero_()
        output = driver.step([*before, Extend("a", length)]).outputs["a"]
        return bool(cache.buffers["prompt_segments"].any()), output, driver.check("a").ssm

    (was_cut, *halves), (crowd_was_cut, *whole) = run(Extend("b", 1)), run(Extend("b", 20))
    assert (was_cut, crowd_was_cut) == (True, False)
    assert all(map(torch.equal, halves, whole))


@triton_cases("mamba128-bf16", "gdn128-bf16")
def test_checkpoints_where_segments_meet(case, short_segments):
    length, own = 3 * short_segments, 2 * short_segments - 1
    sizes = {"max_step_tokens": length, "checkpoint_interval": short_segments}
    driver = Driver(case(layers=[3], num_checkpoints=4, **sizes), every_token=True)
    driver.allocate("a")
    driver.step([Extend("a", length, checkpoint=(own, None))])
    assert_checkpoints(driver, {own, *range(short_segments, length + 1, short_segments)})
