import copy
from functools import partial

import pytest
import torch

from hybridstate import ConfigError, StepError
from hybridstate.integrations.transformers import generate, make_worker, stream
from hybridstate.spec import MTPDrafter, Sampling, Stats, SuffixDrafter
from tests.harness.tiny_models import (
    COMMON,
    MAX_WIDTH,
    PROMPTS,
    expected,
    greedy,
    tiny_head,
    tiny_model,
    transformers,
    variant,
)


def test_the_model_is_left_as_it_was():
    model = copy.deepcopy(tiny_model("qwen3_5_vision")).train()

    def state():
        modules = [(type(m), m.training, len(vars(m)["_forward_hooks"])) for m in model.modules()]
        return modules, model.config.to_dict(), repr(vars(model.config.text_config))

    before, weights = state(), copy.deepcopy(model.state_dict())
    generate(model, PROMPTS[:2], 4, SuffixDrafter())
    assert state() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert greedy(model.eval(), PROMPTS[1:2], 4) == [expected("qwen3_5_vision")[1][:4]]


def test_streaming_stops_at_the_models_own_end_token(device):
    model, right = copy.deepcopy(tiny_model("qwen3_5", device)), expected("qwen3_5")
    model.generation_config.eos_token_id = end = right[0][3]
    updates = list(stream(model, PROMPTS[:2], 8, max_width=MAX_WIDTH))
    assert updates[:2] == [(0, right[0][:1]), (1, right[1][:1])]
    first = [token for index, tokens in updates if index == 0 for token in tokens]
    assert first == right[0][: right[0].index(end) + 1]


def test_a_drafter_serves_one_call_after_another_but_not_two_at_once():
    model, drafter = tiny_model("qwen3_5"), MTPDrafter(tiny_head("qwen3_5", "cpu"))
    updates = stream(model, PROMPTS[:1], 4, drafter)
    next(updates)
    with pytest.raises(ConfigError, match="busy"):
        generate(model, PROMPTS[:1], 4, drafter)
    updates.close()
    tokens = generate(model, PROMPTS[:3], 4, drafter, max_requests=2)
    assert tokens == [row[:4] for row in expected("qwen3_5")[:3]]


def test_each_prompt_may_have_its_own_options_on_a_kept_worker():
    model, right = tiny_model("qwen3_5"), expected("qwen3_5")[1]
    worker, prompts = make_worker(model, max_tokens=8), [PROMPTS[1]] * 3
    run = partial(generate, model, max_new_tokens=4, worker=worker)
    options = {"sampling": [None, Sampling(), None], "stop_tokens": [[], None, right[1:2]]}
    plain, drawn, stopped = run(
        prompts, seed=[None, 7, None], logprobs=[0, None, 2], return_requests=True, **options
    )
    assert (plain.output, plain.finish_reason, len(plain.logprobs)) == (right[:4], "length", 4)
    assert (stopped.output, stopped.finish_reason) == (right[:2], "stop")
    assert [next(iter(likeliest)) for likeliest in stopped.top_logprobs] == right[:2]
    assert run(prompts[:1], sampling=Sampling(), seed=7) == [drawn.output] != [plain.output]
    assert run(prompts, stop_tokens=right[:1]) == [right[:1]] * 3


def test_one_seed_gives_every_prompt_and_sample_its_own_tokens():
    model, stats = tiny_model("qwen3_5"), Stats()
    options = {"sampling": Sampling(), "seed": 0, "n": 2}
    outputs = generate(model, [PROMPTS[1]] * 2, 4, stats=stats, **options)
    assert (len(set(map(tuple, outputs))), stats.reused_tokens) == (4, 2)
    updates = stream(model, [PROMPTS[1]] * 2, 4, return_requests=True, **options)
    assert {index: request.output for index, _, request in updates} == dict(enumerate(outputs))


def test_nothing_to_do():
    assert generate(tiny_model("qwen3_5"), []) == []
    assert generate(tiny_model("qwen3_5"), torch.tensor([[1], [2]]), 0) == [[], []]


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h"])
def test_bfloat16_mostly_agrees(family):
    model = copy.deepcopy(tiny_model(family)).bfloat16()
    prompts = torch.tensor(PROMPTS[3]).view(30, 10).tolist()
    pairs = zip(
        generate(model, prompts, 2, SuffixDrafter()), greedy(model, prompts, 2), strict=True
    )
    assert sum(ours == theirs for ours, theirs in pairs) >= 24


@pytest.mark.parametrize("prompts", ["text", ["text"], [1, 2], [[]], [[256]], None])
def test_bad_prompts_are_refused(prompts):
    with pytest.raises(StepError, match="prompt"):
        generate(tiny_model("qwen3_5"), prompts)


def test_what_cannot_run_is_refused_by_name():
    with torch.device("meta"):
        unloaded = transformers.LlamaForCausalLM(transformers.LlamaConfig(**COMMON))
    for model, message in [
        (unloaded, "one device"),
        (tiny_model("qwen3_5").model, "language-model head"),
        ("Qwen/Qwen3.5-9B", "AutoModelForCausalLM"),
    ]:
        with pytest.raises(ConfigError, match=message):
            generate(model, [[1]])
    with pytest.raises(ConfigError, match=r"'do_sample' is not an option; .*Sampling"):
        generate(tiny_model("qwen3_5"), [[1]], do_sample=True)


DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
LONG = DYNAMIC | {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}


@pytest.mark.parametrize(
    "family, changes, message",
    [
        ("qwen3_5", {"is_causal": False}, "must be causal"),
        ("gemma", {"use_bidirectional_attention": True}, "must be causal"),
        ("qwen3_5", {"rope_parameters": DYNAMIC}, "dynamic rotary"),
        ("llama", {"rope_parameters": LONG}, "longrope rotary"),
    ],
)
def test_a_model_in_which_a_token_depends_on_later_ones_is_refused(family, changes, message):
    with pytest.raises(ConfigError, match=message):
        generate(variant(family, **changes), [[1]])
