from dataclasses import fields, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridstate import (
    Attention,
    CacheConfig,
    ConfigError,
    Extend,
    GatedDelta,
    KimiDelta,
    Mamba2,
    RecurrentCacheManager,
    RequestState,
    Verify,
)
from hybridstate.parallel import (
    HeadRange,
    conv_channels,
    head_range,
    join_inputs,
    join_outputs,
    join_states,
    join_weights,
    kv_head_range,
    pipeline_stage,
    slice_inputs,
    slice_state,
    slice_weights,
)
from hybridstate.testing import random_tokens, random_weights, relative_error

DELTA = GatedDelta(5, 10, 16, 24, double_beta=True)
MIXERS = [
    DELTA,
    GatedDelta(2, 6, 24, 16),
    Mamba2(10, 24, 16, groups=5),
    Mamba2(10, 24, 16, groups=2, dt_limit=(0.1, 0.5)),
    Mamba2(7, 16, 24, groups=1),
    KimiDelta(5, 16, 24, gate_lower_bound=-5.0),
]
FP32 = {"dtype": torch.float32}


def ranges(mixer, ranks):
    return [head_range(mixer, rank, ranks) for rank in range(ranks)]


def random_state(mixer):
    conv = torch.randn(2, mixer.conv_dim, mixer.conv_width - 1)
    return RequestState(conv, torch.randn(2, mixer.value_heads, mixer.value_dim, mixer.key_dim), 9)


def same(left, right):
    return left is right if right is None else torch.equal(left, right)


def test_uneven_ranks_and_repeated_groups():
    assert ranges(GatedDelta(16, 48, 128, 128), 3) == [
        HeadRange(range(0, 6), range(0, 18)),
        HeadRange(range(6, 11), range(18, 33)),
        HeadRange(range(11, 16), range(33, 48)),
    ]
    assert ranges(Mamba2(10, 16, 16, groups=2), 3) == [
        HeadRange(range(0, 1), range(0, 3)),
        HeadRange(range(0, 1), range(3, 5)),
        HeadRange(range(1, 2), range(5, 10)),
    ]
    assert [list(kv_head_range(2, rank, 4)) for rank in range(4)] == [[0], [0], [1], [1]]
    assert [list(kv_head_range(4, rank, 3)) for rank in range(3)] == [[0, 1], [2], [3]]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 9), st.integers(1, 6), st.data())
def test_each_value_head_is_on_one_rank_with_its_own_key_head(groups, ratio, data):
    mixer = Mamba2(groups * ratio, 16, 16, groups)
    held = ranges(mixer, data.draw(st.integers(1, mixer.heads)))
    assert [head for heads in held for head in heads.values] == list(range(mixer.heads))
    for heads in held:
        local_ratio = len(heads.values) // len(heads.keys)
        for local, head in enumerate(heads.values):
            assert heads.keys[local // local_ratio] == head // ratio


def test_each_section_of_the_convolution_is_split_on_its_own():
    mixer = GatedDelta(2, 4, 16, 32)
    assert conv_channels(mixer, head_range(mixer, 1, 2)) == [
        range(16, 32),
        range(48, 64),
        range(128, 192),
    ]


def test_a_shard_changes_only_the_heads():
    attention = Attention([1], 2, 64, scale=0.5)
    config = CacheConfig(MIXERS[3], [0, 2], 5, 4, history=24, attention=attention)
    assert config.shard(0, 1) == config
    assert config.shard(1, 3) == replace(
        config,
        mixer=Mamba2(2, 24, 16, groups=1, dt_limit=(0.1, 0.5)),
        attention=Attention([1], 1, 64, scale=0.5),
    )
    assert CacheConfig(None, [], attention=attention).shard(0, 2).attention.kv_heads == 1


def test_a_pipeline_stage_keeps_the_models_layer_numbers():
    config = CacheConfig(DELTA, [0, 1, 3, 4], attention=Attention([2, 5], 2, 64))
    stage = pipeline_stage(config, range(3, 6))
    assert (stage.mixer, stage.layers, stage.attention.layers) == (DELTA, (3, 4), (5,))
    assert pipeline_stage(config, [0]).attention is None
    assert pipeline_stage(config, [2]).mixer is None


@pytest.mark.parametrize("mixer", MIXERS, ids=str)
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_slices_join_to_the_same_bits(mixer, ranks):
    held, weights, state = ranges(mixer, ranks), random_weights(mixer), random_state(mixer)
    joined = join_weights(mixer, [slice_weights(mixer, weights, heads) for heads in held])
    assert all(same(getattr(joined, f.name), getattr(weights, f.name)) for f in fields(weights))
    x, a, b = random_tokens(mixer, 3)
    for inputs in ((x, a, b), (x, a.flatten(1), b)):
        joined = join_inputs(mixer, [slice_inputs(mixer, *inputs, heads) for heads in held])
        assert all(map(same, joined, inputs))
    config = CacheConfig(mixer, [0, 1])
    parts = [slice_state(config, state, rank, ranks) for rank in range(ranks)]
    joined = join_states(config, parts)
    assert same(joined.conv, state.conv) and same(joined.ssm, state.ssm) and joined.num_tokens == 9
    parts[0].ssm.zero_()
    assert state.ssm.all() and joined.ssm.all()


@pytest.mark.parametrize("mixer", [DELTA, None], ids=str)
@pytest.mark.parametrize(("kv_heads", "last"), [(4, 3), (2, 1), (1, 0)])
def test_a_states_keys_and_values_follow_the_kv_heads(mixer, kv_heads, last):
    config = CacheConfig(mixer, [0, 1] if mixer else [], attention=Attention([2], kv_heads, 8))
    keys, values = torch.randn(2, 1, 9, kv_heads, 8)
    recurrent = random_state(mixer) if mixer else RequestState(torch.empty(0), torch.empty(0), 9)
    state = replace(recurrent, keys=keys, values=values)
    parts = [slice_state(config, state, rank, 3) for rank in range(3)]
    for rank, part in enumerate(parts):
        assert part.values.shape[2] == config.shard(rank, 3).attention.kv_heads
    assert same(parts[2].keys, keys[:, :, last:])
    joined = join_states(config, parts)
    assert same(joined.keys, keys) and same(joined.values, values) and same(joined.ssm, state.ssm)
    with pytest.raises(ConfigError, match="pass a config that has their attention"):
        slice_state(replace(config, attention=None), state, 0, 3)


class Ranks:
    """One request in one layer, on a cache per rank, seen from outside as the whole mixer."""

    def __init__(self, config, weights, ranks):
        self.config, self.mixer, self.held = config, config.mixer, ranges(config.mixer, ranks)
        self.weights = [slice_weights(self.mixer, weights, heads) for heads in self.held]
        self.caches = [
            RecurrentCacheManager(config.shard(rank, ranks), device="cpu") for rank in range(ranks)
        ]
        for cache in self.caches:
            cache.allocate("a")

    def run(self, row, inputs, accepted):
        outputs = []
        for cache, weights, heads in zip(self.caches, self.weights, self.held, strict=True):
            step = cache.begin_step([row])
            outputs.append(
                cache.forward(step, 0, weights, *slice_inputs(self.mixer, *inputs, heads))
            )
            cache.promote(step, accepted)
        return join_outputs(self.mixer, outputs)

    def read(self):
        return join_states(self.config, [cache.read("a") for cache in self.caches])

    def write(self, state):
        for rank, cache in enumerate(self.caches):
            cache.write("a", slice_state(self.config, state, rank, len(self.caches)))


@pytest.mark.parametrize("mixer", MIXERS, ids=str)
@pytest.mark.parametrize(("before", "after"), [(3, 3), (2, 4)])
def test_ranks_joined_equal_one_rank_also_after_moving_to_other_ranks(mixer, before, after):
    generator = torch.Generator().manual_seed(0)
    config = CacheConfig(mixer, [0], 1, 4, max_step_tokens=64, **FP32)
    weights = random_weights(mixer, generator=generator, **FP32)
    one, first, second = (Ranks(config, weights, ranks) for ranks in (1, before, after))

    def compare(ranks, row, tokens, accepted):
        inputs = random_tokens(mixer, tokens, generator=generator, **FP32)
        assert (
            relative_error(ranks.run(row, inputs, accepted), one.run(row, inputs, accepted)) < 2e-6
        )
        state, expected = ranks.read(), one.read()
        assert relative_error(state.ssm, expected.ssm) < 2e-6
        assert same(state.conv, expected.conv) and state.num_tokens == expected.num_tokens

    compare(first, Extend("a", 21), 21, [])
    compare(first, Verify("a", 4), 4, [3])
    second.write(first.read())
    compare(second, Verify("a", 4), 4, [2])
    assert second.read().num_tokens == 26


@pytest.mark.parametrize(
    ("rank", "ranks", "message"),
    [
        (2, 2, "rank must be .* 0 to 1"),
        (-1, 2, "rank must be"),
        (0, 0, "ranks must be"),
        (0, 2.0, "ranks must be"),
        (0, 11, "11 ranks cannot share 10 value heads"),
    ],
)
def test_a_bad_rank_is_refused(rank, ranks, message):
    with pytest.raises(ConfigError, match=message):
        CacheConfig(DELTA, [0]).shard(rank, ranks)


def test_parts_that_do_not_belong_together_are_refused():
    config, state = CacheConfig(DELTA, [0, 1]), random_state(DELTA)
    first, second = (slice_state(config, state, rank, 2) for rank in range(2))
    for parts, message in [
        ([], "nothing to join"),
        ([first], "conv of rank 0 of 1 must have size 400"),
        ([second, first], "ranks in order"),
        ([first, replace(second, num_tokens=8)], r"\[9, 8\] tokens"),
        ([first, replace(second, ssm=second.ssm.half())], "rank 1 has .*float16"),
        ([first, replace(second, ssm=second.ssm[:1])], "same other dimensions"),
    ]:
        with pytest.raises(ConfigError, match=message):
            join_states(config, parts)
    with pytest.raises(ConfigError, match="conv of the whole mixer must have size 400"):
        slice_state(config, first, 0, 2)
    for heads in (1, HeadRange(range(6), range(12)), HeadRange(range(1), range(8, 10))):
        with pytest.raises(ConfigError, match="heads must come from head_range"):
            slice_weights(DELTA, random_weights(DELTA), heads)
    weights = [slice_weights(DELTA, random_weights(DELTA), heads) for heads in ranges(DELTA, 2)]
    with pytest.raises(ConfigError, match="D of rank 1 of 2 must be a tensor"):
        join_weights(DELTA, [replace(weights[0], D=weights[0].A_log), weights[1]])


def test_a_joined_state_has_the_origin_entries_of_every_rank():
    config = CacheConfig(GatedDelta(2, 2, 16, 16), [0])
    whole = RequestState(torch.zeros(1, 96, 3), torch.zeros(1, 2, 16, 16), 1)

    def joined(*origins):
        parts = [slice_state(config, replace(whole, origin=o), r, 2) for r, o in enumerate(origins)]
        return join_states(config, parts).origin

    assert joined(None, None) is None
    assert joined({"a": "1"}, {"a": "1", "b": "2"}) == {"a": "1", "b": "2"}
    with pytest.warns(UserWarning, match="'finetune'.* 'v1' .* 'v2'"):
        assert joined({"finetune": "v1"}, {"finetune": "v2"}) == {"finetune": "v1"}
    with pytest.raises(ConfigError, match="different models or stages"):
        joined({"layers": "[0]"}, {"layers": "[1]"})
