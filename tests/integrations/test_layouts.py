from dataclasses import replace

import pytest
import torch

from hybridstate import CacheConfig, ConfigError, Extend, GatedDelta, KimiDelta, Mamba2, StepError
from hybridstate.integrations.layouts import (
    from_fla,
    from_transformers,
    from_vllm,
    to_fla,
    to_transformers,
    to_vllm,
)
from hybridstate.state import origin_of
from hybridstate.testing import relative_error
from tests.harness.catalogue import Case
from tests.harness.token_driver import (
    TokenDriver,
    assert_same_state,
    start_request,
)

GDN = GatedDelta(1, 2, 16, 32)
OPTIONS = {"dtype": torch.float32, "max_requests": 1, "max_step_tokens": 32}
COMMON = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "pad_token_id": None}
COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": None}
COMMON |= {"eos_token_id": None, "initializer_range": 0.2}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
# Square states, whose transposition no shape would show.
MODELS = {
    "Qwen3_5ForCausalLM": TWO_LAYERS
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "head_dim": 32}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "NemotronHForCausalLM": {"hybrid_override_pattern": "M*", "head_dim": 16, "chunk_size": 16}
    | {"mamba_num_heads": 2, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 1},
    "KimiLinearForCausalLM": TWO_LAYERS
    | {"linear_num_heads": 2, "linear_head_dim": 16, "mlp_layer_types": ["dense", "dense"]},
}
TOKENS = torch.arange(3, 27)[None] * 5 % 64


def some_state(mixer):
    config = CacheConfig(mixer, [1, 3], **OPTIONS)
    state = start_request(TokenDriver(Case(config)())).check("a")
    return replace(state, origin=origin_of(config, False)), config


def tiny_model(name):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**COMMON, **MODELS[name])).eval().requires_grad_(False)
    for title, parameter in model.named_parameters():
        if title.endswith(("A_log", "dt_bias")):  # slow decay, so that the state matters
            parameter.fill_(-1.5)
    config = CacheConfig.from_model(model.config, num_pages=4, **OPTIONS)
    return model, config, lambda: transformers.DynamicCache(config=model.config)


def run(model, tokens, cache, **options):
    return model(tokens, past_key_values=cache, use_cache=True, **options).logits


@pytest.mark.parametrize("name", list(MODELS)[:2])
def test_a_state_from_transformers_is_the_one_that_we_compute(name):
    from hybridstate.integrations.transformers import make_worker

    model, config, new = tiny_model(name)
    run(model, TOKENS, theirs := new())
    state = from_transformers(theirs, config, 24)
    worker = make_worker(model, **OPTIONS)
    worker.cache.allocate("a")
    step = worker.cache.begin_step([Extend("a", 24)])
    worker.model(worker.cache, step, TOKENS[0], torch.tensor([23]))
    ours = worker.cache.read("a")
    for field in ("conv", "ssm", "keys", "values"):
        assert relative_error(getattr(state, field), getattr(ours, field)) < 1e-5


@pytest.mark.parametrize("name", MODELS)
def test_transformers_goes_on_from_a_converted_state(name):
    model, config, new = tiny_model(name)
    run(model, TOKENS[:, :20], theirs := new())
    rebuilt = new()
    if config.attention.latent:
        with pytest.raises(ConfigError, match="attention=None"):
            from_transformers(theirs, config, 20)
        config = replace(config, attention=None)
        rebuilt.update(theirs.layers[1].keys, theirs.layers[1].values, 1)
    state = from_transformers(theirs, config, 20)
    to_transformers(state, config, rebuilt)
    assert_same_state(from_transformers(rebuilt, config, 20), state)
    for tokens in (TOKENS[:, 20:21], TOKENS[:, 21:]):
        assert relative_error(run(model, tokens, rebuilt), run(model, tokens, theirs)) < 1e-6


def test_a_padded_row_and_what_is_refused():
    model, config, new = tiny_model("Qwen3_5ForCausalLM")
    mask = torch.arange(24) >= torch.tensor([[0], [9]])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    run(model, TOKENS.expand(2, -1), batch := new(), attention_mask=mask, position_ids=positions)
    run(model, TOKENS[:, 9:], alone := new())
    padded, state = (
        from_transformers(batch, config, 15, row=1),
        from_transformers(alone, config, 15),
    )
    assert (
        max(relative_error(padded.ssm, state.ssm), relative_error(padded.keys, state.keys)) < 1e-5
    )
    for call, match in (
        (lambda: from_transformers(alone, config, 16), "15 tokens"),
        (lambda: from_transformers(alone, config, 14), "15 tokens"),
        (lambda: from_transformers(batch, config, 15, row=2), "row must be"),
        (lambda: from_transformers(new(), config, 0), "run the model"),
        (lambda: from_transformers(None, config, 0), "DynamicCache"),
        (lambda: to_transformers(state, config, alone), "in use"),
        (lambda: to_transformers(replace(state, keys=None), config, new()), "state.keys"),
    ):
        with pytest.raises(StepError, match=match):
            call()


@pytest.mark.parametrize("mixer", [GDN, KimiDelta(2, 16, 32), Mamba2(2, 32, 16)], ids=str)
@pytest.mark.parametrize("state_v_first", [False, True])
def test_flash_linear_attention(mixer, state_v_first):
    state, config = some_state(mixer)
    layers = to_fla(state, config, state_v_first=state_v_first)
    ssm, windows = layers[3]["recurrent_state"], layers[3]["conv_state"]
    keys_first = mixer.delta_rule and not state_v_first
    assert torch.equal(ssm[0], state.ssm[1].mT if keys_first else state.ssm[1])
    if mixer.delta_rule:
        assert [window.shape[1] for window in windows] == [16 * mixer.key_heads] * 2 + [64]
        windows = torch.cat(windows, 1)
        with pytest.raises(StepError, match="another model or layout"):
            from_fla(layers, config, 26, state_v_first=not state_v_first)
    assert torch.equal(windows[0, :, 1:], state.conv[1])
    assert_same_state(from_fla(layers, config, 26, state_v_first=state_v_first), state)
    ssm.zero_()
    assert state.ssm[1].any()


def test_vllm():
    state, config = some_state(GDN)
    assert_same_state(from_vllm(to_vllm(state, config), config, 26), state)
    layers = to_vllm(state, config, num_spec=3)
    assert layers[3][0].shape == (6, GDN.conv_dim)
    assert torch.equal(layers[3][0][:3], state.conv[1].T)
    assert torch.equal(layers[3][1], state.ssm[1])
    moved = {number: (conv.roll(2, 0), ssm) for number, (conv, ssm) in layers.items()}
    assert_same_state(from_vllm(moved, config, 26, num_accepted=3), state)
    for blocks, accepted, match in (
        (moved, None, "pass num_accepted"),
        (moved, 5, "from 1 to 4"),
        ({1: layers[1]}, 1, "layer 3 has no"),
        ({number: (conv.T, ssm) for number, (conv, ssm) in layers.items()}, 1, "DS"),
    ):
        with pytest.raises(StepError, match=match):
            from_vllm(blocks, config, 26, num_accepted=accepted)
