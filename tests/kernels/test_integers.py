"""States of int16 and int8: the format, and every way into and out of a cache that holds one."""

from dataclasses import replace

import pytest
import torch

from hybridstate import (
    CacheConfig,
    ConfigError,
    Extend,
    RequestState,
    SlotCacheManager,
    StepError,
    Verify,
)
from hybridstate.integrations import layouts
from hybridstate.kernels import decode_state, encode_state
from hybridstate.testing import SCENARIOS, SLOT_SCENARIOS, relative_error, workloads
from hybridstate.testing.driver import Driver
from hybridstate.testing.scenarios import same_state
from tests.harness.catalogue import GDN, INTEGERS, cases, triton_cases

both_dtypes = pytest.mark.parametrize("dtype", [torch.int16, torch.int8], ids=str)
SMALL = INTEGERS[:2]


def rows_of_every_size(*shape):
    """Normal rows, each times a power of two from float32's whole range."""
    generator = torch.Generator().manual_seed(0)
    powers = torch.empty(*shape[:-1], 1).uniform_(-100, 125, generator=generator)
    return torch.randn(shape, generator=generator) * powers.exp2()


def run_steps(driver, count):
    width = driver.config.max_width
    for _ in range(count):
        driver.step([Verify("a", width)], [width])


@both_dtypes
@pytest.mark.parametrize("size", [16, 17, 256])
def test_each_value_is_within_a_unit_of_its_rows_scale_and_rounds_only_once(dtype, size):
    values = rows_of_every_size(4000, size)
    stored = encode_state(values, dtype)
    decoded = decode_state(stored)
    assert (stored.dtype, stored.shape, decoded.dtype) == (dtype, values.shape, torch.float32)
    # A scale has three bits of fraction, so it is at most an eighth too large.
    unit = values.abs().amax(1, keepdim=True) / (torch.iinfo(dtype).max - 1) * 1.125
    errors = (decoded - values).abs() / unit
    assert errors[:, :11].max() <= 1 and errors[:, 11:].max() <= 0.5
    assert torch.equal(decode_state(encode_state(decoded, dtype)), decoded)


def test_the_bytes_of_a_row():
    """Engines keep these bytes, so the format must not change by accident."""
    values = torch.tensor([0.0, 0.3, -2.0, 2.2, *[0.0] * 7, 0.26, -0.74, 63.0, -63.0, 1.0])
    # The scale is 0.5, whose code is 0b01111110000.
    integers = [0, 0, -4, 4, 1, 1, 1, 1, 1, 1, 0, 1, -1, 126, -126, 2]
    assert encode_state(values, torch.int8).tolist() == integers
    assert decode_state(torch.tensor(integers, dtype=torch.int8)).mul(2).tolist() == integers


@both_dtypes
def test_zero_is_zero_bytes_and_a_row_that_is_not_finite_is_nan(dtype):
    values = torch.ones(6, 16)
    values[0], values[1], values[2] = 0, 1e-44, 3e38
    values[3:, 14] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    stored = encode_state(values, dtype)
    decoded = decode_state(stored)
    assert not stored[0].any() and not decoded[0].any()
    assert decoded[1].abs().max() < 2e-38 and relative_error(decoded[2], values[2]) < 0.01
    assert decoded[3:].isnan().all()


def test_what_cannot_work_is_refused():
    config = CacheConfig(GDN, [0], state_dtype=torch.int16)
    for changes, message in [
        ({"rollback": "snapshot"}, "use rollback='ring'"),
        ({"stochastic_rounding": True}, "states of floats"),
        ({"state_dtype": torch.int32}, "torch.int16 or torch.int8, not"),
        ({"dtype": torch.int16}, "dtype must be .* or torch.float32, not"),
    ]:
        with pytest.raises(ConfigError, match=message):
            replace(config, **changes)
    stored = torch.zeros(2, 16, dtype=torch.int8)
    for call, message in [
        (lambda: decode_state(stored[:, :8]), "whole rows"),
        (lambda: decode_state(stored.int()), "int16, int8 or floats"),
        (lambda: encode_state(stored, torch.int8), "encoded already"),
    ]:
        with pytest.raises(StepError, match=message):
            call()


@cases("kda-int16", interpret=())
def test_raw_integers_are_neither_lent_nor_taken(case):
    cache = case()
    slot = cache.allocate("a")
    with pytest.raises(StepError, match="decode_state"):
        cache.write("a", replace(cache.read("a"), ssm=cache.buffers["ssm"][:, slot]))
    step = cache.begin_step([Extend("a", 2)])
    with pytest.raises(StepError, match="cannot be borrowed"), cache.borrow(step, 3):
        pass


@cases(*INTEGERS, interpret=SMALL)
def test_the_kernels_read_and_round_as_the_format_says(case):
    """A prompt that neither decays nor writes takes every row through floats and back."""

    def no_decay(weights):
        weights.A_log.fill_(-200)
        if weights.conv_bias is not None:
            weights.conv_bias.zero_()

    cache = case(layers=[3])
    driver = Driver(cache, edit_weights=no_decay)
    slot, width = cache.allocate("a"), cache.config.max_width
    zero, stored = cache.read("a"), cache.buffers["ssm"][:, slot]
    values = rows_of_every_size(*stored.shape).to(case.device)
    values[..., 0, :] = 0
    cache.write("a", replace(zero, ssm=values))
    before = cache.read("a").ssm
    assert torch.equal(before, decode_state(encode_state(values, stored.dtype)))
    (silence,) = driver.draw("a", width + 1)
    silence = driver.upload([None if x is None else x * 0 for x in silence])
    cache.forward(cache.begin_step([Extend("a", width + 1)]), 3, driver.weights[3], *silence)
    after = cache.read("a").ssm
    # Most rows keep their scale and so their bits. The others move to a neighbouring scale.
    assert (after == before).all(-1).float().mean() > 0.8 and not stored[..., 0, :].any()
    unit = before.abs().amax(-1, keepdim=True) / (torch.iinfo(stored.dtype).max - 1) * 1.125
    assert ((after - before).abs() <= unit).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes on NaN
@cases(*INTEGERS, interpret=SMALL[:1])
def test_a_value_that_is_not_finite_stays_visible_through_a_fold(case):
    cache = case(layers=[3])
    driver, width = Driver(cache), cache.config.max_width
    slot = cache.allocate("a")
    for number in range(cache.config.history // width + 1):
        x, a, b = driver.upload(driver.draw("a", width)[0])
        step = cache.begin_step([Extend("a", width)])
        q, k, v = cache.config.mixer.split(cache.convolve(step, 3, driver.weights[3], x))
        if number == 0:
            v[0, 0, 5] = torch.inf
        out = cache.recur(step, 3, driver.weights[3], q, k, v, a, b)
    spoiled = decode_state(cache.buffers["ssm"][0, slot]).isnan()
    assert spoiled[0, 5].all() and spoiled.sum() == spoiled.shape[-1]
    assert out[:, 0, 5].isnan().all() and out.isnan().sum() == width


@cases(*INTEGERS, interpret=SMALL[1:])
def test_every_way_out_and_back_in_keeps_the_values(case, tmp_path):
    driver = Driver(cache := case())
    driver.allocate("a", "b")
    driver.step([Extend("a", 9)])
    run_steps(driver, 1)
    state = driver.check("a")
    assert state.ssm.dtype == torch.float32

    state.save(tmp_path / "state")
    blocks = layouts.to_vllm(state, cache.config)
    for copy in (
        state,
        replace(state, ssm=state.ssm.double()),
        RequestState.load(tmp_path / "state"),
        layouts.from_vllm(blocks, cache.config, state.num_tokens),
    ):
        cache.write("b", copy)
        assert same_state(cache.read("b"), state)
    cache.allocate("c", copy_from=cache.slot("a"), num_tokens=state.num_tokens)
    assert same_state(cache.read("c"), state)
    cache.restore(cache.offload(["a"]))
    assert same_state(cache.read("a"), state)
    cache.flush()
    assert same_state(cache.read("a"), state)
    run_steps(driver, 1)
    driver.check("a")


@cases("attention-only", interpret=())
def test_a_cache_with_no_recurrent_layer_takes_the_dtype_too(case):
    cache = case(state_dtype=torch.int8)
    cache.allocate("a")
    cache.write("a", cache.read("a"))
    cache.restore(cache.offload(["a"]))
    assert cache.read("a").ssm.dtype == torch.float32


@cases(*SMALL, interpret=())
def test_checkpoints_in_prompts_and_drafts(case):
    driver = Driver(case(checkpoint_interval=6, num_checkpoints=8), every_token=True)
    driver.allocate("a")
    driver.step([Extend("a", 14)])
    run_steps(driver, 3)
    history, found = driver.expected["a"].history(), driver.cache.checkpoints("a")
    assert sorted(found) == [6, 12, 18, 24]
    for position, slot in found.items():
        driver.cache.allocate(position, copy_from=slot, num_tokens=position)
        driver.check_state("a checkpoint", driver.cache.read(position), history[position - 1])
    driver.finish()


@cases(*INTEGERS, interpret=SMALL)
def test_drafts_go_on_through_folds(case):
    driver = Driver(case())
    driver.allocate("a")
    run_steps(driver, case.config.history // case.config.max_width + 2)
    assert driver.cache.buffers["folded"][:, 0].all()
    driver.finish()


@triton_cases("kda-serial")
def test_a_window_that_runs_a_token_at_a_time(case):
    driver = Driver(case(state_dtype=torch.int16))
    driver.allocate("a")
    run_steps(driver, 2)
    driver.finish()


@cases(*SMALL, interpret=())
@pytest.mark.parametrize("workload", [workloads.slow_decay, workloads.extreme_gates])
def test_unusual_gates(case, workload):
    workload(case(), 12).finish()


@cases("kda-int16", interpret=())
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_conformance_kit(case, scenario):
    scenario(case)


@cases("mamba-int8", interpret=())
@pytest.mark.parametrize("scenario", SLOT_SCENARIOS)
def test_the_conformance_kit_on_an_engines_slots(case, scenario):
    scenario(lambda: case(SlotCacheManager))
