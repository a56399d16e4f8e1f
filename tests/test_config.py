import math
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridstate import (
    Attention,
    CacheConfig,
    CapacityError,
    ConfigError,
    GatedDelta,
    KimiDelta,
    Mamba2,
)
from hybridstate.config import MAX_REQUESTS

DELTA = GatedDelta(2, 4, 16, 32)
MIXERS = [GatedDelta(16, 48, 128, 128), Mamba2(64, 80, 128, 2), KimiDelta(7, 64, 32)]


@pytest.mark.parametrize(
    ("kind", "arguments", "options", "message"),
    [
        (GatedDelta, (0, 4, 16, 16), {}, "GatedDelta.key_heads must be"),
        (GatedDelta, (3, 4, 16, 16), {}, r"value_heads \(4\) .* multiple of key_heads \(3\)"),
        (GatedDelta, (2, 4, 15, 16), {}, "key_dim .* 16 to 256"),
        (GatedDelta, (2, 4, 16, 257), {}, "value_dim .* 16 to 256"),
        (GatedDelta, (2, 4, 16.0, 16), {}, "key_dim must be a whole number"),
        (GatedDelta, (True, 4, 16, 16), {}, "key_heads must be a whole number"),
        (GatedDelta, (2, 4, 16, 16, 1), {}, "conv_width"),
        (GatedDelta, (2, 4, 16, 16), {"double_beta": 1}, "double_beta"),
        (Mamba2, (6, 16, 16, 4), {}, r"heads \(6\) .* multiple of groups \(4\)"),
        (Mamba2, (4, 16, 16), {"dt_limit": (2, 1)}, "dt_limit"),
        (Mamba2, (4, 16, 16), {"dt_limit": (0, math.nan)}, "dt_limit"),
        (Mamba2, (4, 16, 16), {"dt_limit": 1.0}, "dt_limit"),
        (KimiDelta, (4, 16, 16), {"gate_lower_bound": 0}, "gate_lower_bound must be negative"),
        (Attention, ([0], 0, 16), {}, "kv_heads"),
        (Attention, ([0], 2, 16), {"scale": -1.0}, "scale must be positive"),
        (Attention, ([0], 2, 16), {"sliding_window": 0}, "sliding_window"),
    ],
)
def test_a_bad_geometry_is_named(kind, arguments, options, message):
    with pytest.raises(ConfigError, match=message):
        kind(*arguments, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixer": "gdn"}, "mixer must be"),
        ({"mixer": None}, "mixer=None and layers"),
        ({"layers": []}, "at least one layer"),
        ({"layers": 4}, "must list layer numbers"),
        ({"layers": [1, 1]}, "layer 1 twice"),
        ({"layers": [-1]}, "each of layers"),
        ({"max_requests": 0}, "max_requests"),
        ({"max_width": 33}, "max_width"),
        ({"history": 7}, "history .* from 8"),
        ({"num_slots": 63}, "num_slots .* from 64"),
        ({"num_slots": 64, "num_checkpoints": 1}, "num_slots .* from 65"),
        ({"max_step_tokens": 7}, "max_step_tokens"),
        ({"max_open_steps": 0}, "max_open_steps"),
        ({"checkpoint_interval": 7}, "checkpoint_interval"),
        ({"dtype": torch.float64}, "dtype must be"),
        ({"state_dtype": "float32"}, "state_dtype must be"),
        ({"rollback": "replay"}, "rollback must be"),
        ({"low_parts": "no"}, "low_parts"),
        ({"low_parts": False, "mixer": GatedDelta(1, 1, 16, 16, double_beta=True)}, "low_parts on"),
        ({"stochastic_rounding": True}, "for 16-bit states"),
        ({"attention": {}}, "attention must be"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        CacheConfig(**{"mixer": DELTA, "layers": [0]} | options)


def test_a_config_is_a_frozen_value():
    layers = [0, 1]
    config = CacheConfig(DELTA, layers, max_requests=np.int64(3))
    layers.append(2)
    assert {config} == {CacheConfig(DELTA, range(2), max_requests=3, history=16)}
    with pytest.raises(FrozenInstanceError):
        config.max_width = 4


def test_split_follows_each_mixers_order_of_sections():
    q, k, v = DELTA.split(torch.arange(DELTA.conv_dim))
    assert [(t.shape, t[0, 0]) for t in (q, k, v)] == [((2, 16), 0), ((2, 16), 32), ((4, 32), 64)]
    c, b, x = Mamba2(4, 32, 16, 2).split(torch.arange(192))
    assert [(t.shape, t[0, 0]) for t in (x, b, c)] == [((4, 32), 0), ((2, 16), 128), ((2, 16), 160)]


def test_replace_derives_afresh_and_keeps_what_was_chosen():
    def sizes(config):
        return config.history, config.num_slots, config.max_step_tokens

    config = CacheConfig(DELTA, [0])
    larger = replace(config, max_width=16, max_requests=1000, num_checkpoints=5)
    assert (sizes(config), sizes(larger)) == ((16, 64, 8192), (32, 1005, 16000))
    assert replace(larger, max_width=8, max_requests=64, num_checkpoints=0) == config
    chosen = replace(config, history=24, num_slots=2000, max_step_tokens=512)
    assert sizes(replace(chosen, max_width=16, max_requests=1000)) == (24, 2000, 512)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    mixer=st.sampled_from(MIXERS),
    rank=st.integers(0, 2),
    rollback=st.sampled_from(["ring", "snapshot"]),
    width=st.integers(1, 32),
    checkpoints=st.sampled_from([0, 3]),
    budget=st.integers(2**30, 2**37),
)
def test_fit_leaves_no_room_for_another_request(mixer, rank, rollback, width, checkpoints, budget):
    whole = CacheConfig(mixer, range(6), 1, width, rollback=rollback, num_checkpoints=checkpoints)
    fitted = whole.shard(rank, 3).fit(budget)
    one_more = replace(fitted, max_requests=fitted.max_requests + 1)
    assert fitted.memory().total_bytes <= budget < one_more.memory().total_bytes
    assert fitted.fit(fitted.memory().total_bytes) == fitted


def test_the_limits_of_fit():
    config = CacheConfig(DELTA, [0], max_requests=1)
    least = config.memory().total_bytes
    assert config.fit(least) == config.fit(float(least)) == config
    with pytest.raises(CapacityError, match=f"needs {least:,} bytes"):
        config.fit(least - 1)
    for budget in (-1, math.nan, "20GiB"):
        with pytest.raises(ConfigError, match="budget_bytes"):
            config.fit(budget)
    assert config.fit(2**60).max_requests == MAX_REQUESTS
    assert replace(config, num_slots=10, num_checkpoints=3).fit(2**60).max_requests == 7


def sizes_of(config):
    return {spec.name: spec.bytes for spec in config.memory().buffers}


def test_one_rank_of_a_27b_model():
    whole = CacheConfig(MIXERS[0], range(48), 1, 8, torch.bfloat16, torch.bfloat16)
    config = whole.shard(0, 3)
    assert config.mixer == GatedDelta(6, 18, 128, 128)
    ring, snapshot = sizes_of(config), sizes_of(replace(config, rollback="snapshot"))
    assert snapshot["snapshots"] == 226_492_416
    assert ring["ring_d"] + ring["ring_k"] + ring["ring_g"] <= 9_500_000
    assert {"conv_ring", "folded", "committed"} <= ring.keys()
    assert "snapshots" not in ring and "ring_d" not in snapshot
    assert sizes_of(replace(config, low_parts=False))["ring_d"] == ring["ring_d"] // 2


@pytest.mark.parametrize("mixer", MIXERS)
def test_a_request_costs_what_the_plan_says_and_a_spare_slot_pays_for_no_ring(mixer):
    def owned(config):
        return sum(spec.bytes for spec in config.memory().buffers if spec.per != "cache")

    config = CacheConfig(mixer, [0, 1], max_requests=5)
    assert owned(config) == 5 * config.memory().bytes_per_request
    state = 4 * mixer.value_heads * mixer.value_dim * mixer.key_dim + 2 * 3 * mixer.conv_dim
    assert owned(replace(config, num_slots=6)) - owned(config) == 2 * state


def test_the_plan_prints_every_buffer_and_the_total():
    plan = CacheConfig(DELTA, [0]).memory()
    rows = {line.split()[0]: line.split()[-1] for line in str(plan).splitlines()}
    for spec in plan.buffers:
        allocated = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        assert rows[spec.name] == f"{allocated.nbytes:,}"
    assert rows["total"] == f"{plan.total_bytes:,}"


def test_no_mixer_means_no_state():
    assert not any(spec.layered for spec in CacheConfig(None, []).memory().buffers)
