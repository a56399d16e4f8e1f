"""Prompts and options are read as they were meant, or the message names the cure."""

import copy
import warnings
from dataclasses import replace

import pytest
import torch

from hybridstate import CapacityError, ConfigError, HybridCacheManager, StepError
from hybridstate.integrations.transformers import generate, make_worker, stream
from hybridstate.spec import SpecWorker
from tests.harness.tiny_models import PROMPTS as ALL_PROMPTS
from tests.harness.tiny_models import assert_idle, expected, tiny_model, transformers

PROMPTS = ALL_PROMPTS[:2]
(ONE,), (TWO, THREE) = PROMPTS


def right(count=3):
    return [row[:count] for row in expected("qwen3_5")[:2]]


@pytest.mark.parametrize("form", [list, torch.tensor])
@pytest.mark.parametrize("row, mask", [([0, ONE], [0, 1]), ([ONE, 0], [1, 0])])
def test_a_mask_takes_the_padding_out(row, mask, form):
    model, ids, masks = tiny_model("qwen3_5"), form([row, [TWO, THREE]]), form([mask, [1, 1]])
    assert generate(model, ids, 3, attention_mask=masks) == right()
    encoded = transformers.BatchEncoding({"input_ids": ids, "attention_mask": masks})
    assert generate(model, encoded, 3) == right()
    assert generate(model, {"input_ids": ids[0], "attention_mask": masks[0]}, 3) == right()[:1]


@pytest.mark.parametrize("mask", [[[1]], [[1], [1]], [[1], [1, 2]], [[1], None], [1, 1], "yes"])
def test_a_mask_that_does_not_fit_is_refused(mask):
    with pytest.raises(StepError, match="attention_mask"):
        generate(tiny_model("qwen3_5"), PROMPTS, attention_mask=mask)


@pytest.mark.parametrize("field", ["pad_token_id", "eos_token_id"])
@pytest.mark.parametrize(
    "prompts, padded",
    [
        ([[9, 1, 2], [1, 2, 3]], True),
        ([[1, 2, 9], [1, 2, 3]], True),
        ([[9, 9, 1]], True),
        ([[9, 1, 2], [9, 2, 3]], False),
        ([[9, 1], [1, 2, 3]], False),
        ([[1, 9, 2], [1, 2, 3]], False),
    ],
)
def test_padding_without_a_mask_is_warned_of(prompts, padded, field, monkeypatch):
    model = tiny_model("qwen3_5")
    monkeypatch.setattr(model.generation_config, field, 9)
    with warnings.catch_warnings(record=True, action="always") as seen:
        generate(model, prompts, 0)
    assert any("attention_mask" in str(warning.message) for warning in seen) == padded


def test_an_image_is_not_run_as_text(monkeypatch):
    model = tiny_model("qwen3_5_vision")
    monkeypatch.setattr(model.config, "image_token_id", 9)
    worker = make_worker(model, max_tokens=8)
    with pytest.raises(StepError, match="image_token_id"):
        generate(model, [[1], [1, 9]], 2, worker=worker)
    assert_idle(worker)
    with pytest.raises(StepError, match="pixel_values"):
        generate(model, {"input_ids": [[1]], "pixel_values": torch.zeros(1)})


def test_a_size_that_looks_like_a_limit_on_output_is_warned_of():
    model = tiny_model("qwen3_5")
    for options in ({"max_tokens": 8}, {"max_tokens": 512}, {"max_length": 512}):
        with pytest.warns(UserWarning, match="max_new_tokens, which is 128"):
            stream(model, PROMPTS, **options)
    with warnings.catch_warnings(action="error"):
        stream(model, PROMPTS, 3, max_tokens=64, max_length=64)


@pytest.mark.parametrize(
    "options, error, cure",
    [
        ({"temperature": 0.7}, ConfigError, "Sampling"),
        ({"presence_penalty": 1.5}, ConfigError, "Sampling"),
        ({"num_return_sequences": 2}, ConfigError, "pass n"),
        ({"logprobs": 0}, ConfigError, "return_requests"),
        ({"seed": [1, 2, 3]}, ConfigError, "one for each"),
        ({"stop_tokens": [[1]]}, ConfigError, "one for each"),
        ({"stop_strings": "end"}, ConfigError, "tokenizer"),
        ({"eos_token_id": 3}, ConfigError, "stop_tokens"),
        ({"input_ids": [[1]]}, ConfigError, "as prompts"),
        ({"max_new_tokens": 300_000}, CapacityError, "max_length"),
        ({"layers": [0]}, ConfigError, "contradicts the model"),
        ({"attention": None}, ConfigError, "contradicts the model"),
    ],
)
def test_an_error_names_its_cure(options, error, cure):
    with pytest.raises(error, match=cure):
        generate(tiny_model("qwen3_5"), PROMPTS, **options)


def test_a_cache_that_contradicts_the_model_is_refused():
    model = tiny_model("qwen3_5")
    worker = make_worker(model, max_tokens=8)
    config = worker.cache.config
    assert generate(model, PROMPTS, 3, mixer=config.mixer, layers=[0, 2]) == right()
    for change in (
        {"mixer": replace(config.mixer, double_beta=True)},
        {"attention": replace(config.attention, sliding_window=2)},
    ):
        with pytest.raises(ConfigError, match="contradicts the model"):
            make_worker(model, **change)
        by_hand = SpecWorker(worker.model, HybridCacheManager(replace(config, **change), "cpu"))
        with pytest.raises(ConfigError, match="contradicts the model"):
            generate(model, PROMPTS, 3, worker=by_hand)
    with pytest.raises(ConfigError, match="CachedModel"):
        SpecWorker(model, worker.cache)


def test_a_sharded_model_is_refused():
    model = copy.deepcopy(tiny_model("qwen3_5"))
    model.lm_head.weight.device_mesh = "as a DTensor has"
    with pytest.raises(ConfigError, match="sharded"):
        generate(model, PROMPTS)


def test_a_chat_may_leave_each_stream_with_break():
    model = tiny_model("qwen3_5")
    worker = make_worker(model, max_tokens=8)
    for limit in (1, 1, 4, 4):
        updates = stream(model, PROMPTS[:1], limit, worker=worker)  # This drops the last one.
        assert next(updates) == (0, right(1)[0])
    updates.close()
    stream(model, PROMPTS, worker=worker, max_new_tokens=4).close()
    assert_idle(worker)
