"""torch's ambient settings change nothing about configs, states, files, slices and layouts."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch

from hybridstate import Attention, CacheConfig, GatedDelta, RequestState, parallel
from hybridstate.integrations import layouts
from hybridstate.state import shapes_of, tensors_of
from hybridstate.testing import random_tokens, random_weights


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "float64": lambda: default_dtype(torch.float64),
    "meta": lambda: torch.device("meta"),
    "autocast-bfloat16": lambda: torch.autocast("cpu", torch.bfloat16),
    "autocast-float16": lambda: torch.autocast("cpu", torch.float16),
    "inference": torch.inference_mode,
    "no-grad": torch.no_grad,
}
each_setting = pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
MIXER = GatedDelta(2, 4, 16, 32)
CONFIG = CacheConfig(MIXER, [0], attention=Attention([1], 2, 16))
DTYPES = {"conv": torch.float16, "ssm": torch.bfloat16, "keys": torch.float16}


def sample(num_tokens):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: torch.randn(shape, generator=generator).to(DTYPES.get(name, torch.float32))
        for name, shape in shapes_of(CONFIG, num_tokens, paged=True).items()
    }
    return RequestState(num_tokens=num_tokens, **tensors)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_setting
@pytest.mark.parametrize("num_tokens", [0, 3])
def test_a_state_comes_back_from_a_file_ranks_and_layouts(setting, num_tokens, tmp_path):
    state, plan = sample(num_tokens), CONFIG.fit(2**30).memory()
    with setting():
        assert replace(CONFIG).fit(2**30).memory() == plan
        state.save(tmp_path / "state")
        loaded = RequestState.load(tmp_path / "state")
        parts = [parallel.slice_state(CONFIG, loaded, rank, 3) for rank in range(3)]
        joined = parallel.join_states(CONFIG, parts)
        fla = layouts.to_fla(joined, CONFIG, state_v_first=False)
        blocks = layouts.to_vllm(layouts.from_fla(fla, CONFIG, 0, state_v_first=False), CONFIG)
        converted = layouts.from_vllm(blocks, CONFIG, 0)
    assert_equal(tensors_of(joined), tensors_of(state))
    assert_equal((converted.conv, converted.ssm), (state.conv, state.ssm))


@each_setting
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_and_inputs_come_back_from_ranks(setting, dtype):
    weights, inputs = random_weights(MIXER, dtype=dtype), random_tokens(MIXER, 3, dtype=dtype)
    with setting():
        ranks = [parallel.head_range(MIXER, rank, 3) for rank in range(3)]
        joined = (
            parallel.join_weights(
                MIXER, [parallel.slice_weights(MIXER, weights, r) for r in ranks]
            ),
            parallel.join_inputs(MIXER, [parallel.slice_inputs(MIXER, *inputs, r) for r in ranks]),
        )
    assert_equal((vars(joined[0]), joined[1]), (vars(weights), inputs))


@each_setting
def test_a_transformers_cache_is_filled_under_one_setting_and_used_under_another(setting):
    transformers = pytest.importorskip("transformers")
    kinds = ["linear_attention", "full_attention"]
    model = transformers.Qwen3_5TextConfig(num_hidden_layers=2, layer_types=kinds)
    state = sample(3)
    state = replace(state, ssm=state.ssm.half(), values=state.values.half())
    for filling, reading in ((setting, nullcontext), (nullcontext, setting)):
        cache = transformers.DynamicCache(config=model)
        with filling():
            layouts.to_transformers(state, CONFIG, cache)
        with reading():
            back = layouts.from_transformers(cache, CONFIG, 3)
        assert_equal(tensors_of(back), tensors_of(state))
        cache.update_recurrent_state(torch.zeros(1, 4, 16, 32, dtype=torch.float16), 0)
