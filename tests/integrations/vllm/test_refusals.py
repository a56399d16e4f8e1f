"""What the plugin refuses, with stand-ins for the few names of vLLM that it needs for that."""

import importlib
import sys
from types import SimpleNamespace as Fields
from unittest.mock import Mock

import pytest
import torch

from hybridstate import ConfigError, GatedDelta, KimiDelta, Mamba2, SlotCacheManager, StepError
from hybridstate.integrations import ranks

PACKAGE = "hybridstate.integrations.vllm"
CPU = torch.device("cpu")


@pytest.fixture
def load(monkeypatch):
    """Imports one of the plugin's modules, which is forgotten again after the test."""
    for name, module in {
        "vllm": Fields(envs=Fields(VLLM_BATCH_INVARIANT=False)),
        "vllm.platforms": Fields(current_platform=Fields(is_cuda=lambda: True)),
        "vllm.model_executor.layers.mamba.mamba_utils": Fields(is_conv_state_dim_first=bool),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    yield lambda name: importlib.import_module(f"{PACKAGE}.{name}")
    for name in ("support", "manager"):
        sys.modules.pop(f"{PACKAGE}.{name}", None)


def vllm_config(architecture="Qwen3_5ForCausalLM"):
    sizes = ("pipeline", "data", "decode_context", "prefill_context")
    return Fields(
        model_config=Fields(
            hf_config=Fields(architectures=[architecture]),
            dtype=torch.bfloat16,
            enable_sleep_mode=False,
            runner_type="generate",
        ),
        cache_config=Fields(use_replayssm=False),
        parallel_config=Fields(use_ubatching=False, **{f"{s}_parallel_size": 1 for s in sizes}),
        speculative_config=Fields(method="mtp", enable_adaptive_verification=False),
        kernel_config=Fields(monokernel=False),
        mamba_config=Fields(enable_stochastic_rounding=False),
        scheduler_config=Fields(max_num_seqs=3, max_num_batched_tokens=100),
        kv_transfer_config=None,
        num_speculative_tokens=3,
    )


def layer(
    conv_dim=96, state=(2, 16, 32), window_dtype=torch.bfloat16, state_dtype=torch.float32, **fields
):
    return Fields(
        get_state_shape=lambda: ((3, conv_dim), state),
        get_state_dtype=lambda: (window_dtype, state_dtype),
        **{"prefix": "layer", "activation": "silu", "beta_scale": 1.0} | fields,
    )


@pytest.mark.parametrize(
    ("part", "field", "value", "cause"),
    [
        ("", "kv_transfer_config", object(), "--kv-transfer-config .* reads state slots"),
        ("", "num_speculative_tokens", 32, "31 draft tokens, not 32"),
        ("model_config", "hf_config", Fields(architectures=["Llama"]), "not support Llama"),
        ("model_config", "enable_sleep_mode", True, "--enable-sleep-mode"),
        ("model_config", "runner_type", "pooling", "--runner pooling"),
        ("cache_config", "use_replayssm", True, "--use-replayssm"),
        ("parallel_config", "pipeline_parallel_size", 2, "--pipeline-parallel-size"),
        ("speculative_config", "method", "draft_model", "method draft_model"),
    ],
)
def test_flags(load, part, field, value, cause):
    config = vllm_config()
    load("support").require_support(config)
    setattr(getattr(config, part, config), field, value)
    with pytest.raises(ConfigError, match=f"hybridstate cannot run: .*{cause}.*unset HYBRIDSTATE"):
        load("support").require_support(config)


@pytest.mark.parametrize(
    ("architecture", "given", "mixer"),
    [
        ("Qwen3NextForCausalLM", layer(), GatedDelta(1, 2, 32, 16)),
        ("Qwen3_5ForCausalLM", layer(beta_scale=2.0), GatedDelta(1, 2, 32, 16, double_beta=True)),
        ("NemotronHForCausalLM", layer(160), Mamba2(2, 16, 32, groups=2)),
        ("KimiLinearForCausalLM", layer(192, (2, 32, 32)), KimiDelta(2, 32, 32)),
    ],
)
def test_the_config_has_the_ranks_geometry(load, architecture, given, mixer):
    config = load("manager").cache_config(vllm_config(architecture), [given] * 2, CPU)
    assert (config.mixer, config.max_requests, config.max_width) == (mixer, 3, 4)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (layer(window_dtype=torch.float32), "--mamba-ssm-cache-dtype"),
        (layer(activation="relu"), "ends in relu"),
        (layer(gate_lower_bound=-5.0), "bounded gate"),
    ],
)
def test_layers(load, given, cause):
    with pytest.raises(ConfigError, match=cause):
        load("manager").cache_config(vllm_config(), [given], CPU)


def test_integer_states_make_room_for_prompts_and_are_named_in_the_log(load, monkeypatch):
    monkeypatch.setenv("HYBRIDSTATE_STATE_DTYPE", "int16")
    given = layer(state_dtype=ranks.state_dtype(torch.float32))
    config = load("manager").cache_config(vllm_config(), [given], CPU)
    assert (config.state_dtype, config.max_step_tokens) == (torch.int16, 100)
    assert "states of int16," in ranks.active_line(config, SlotCacheManager.plan(config), "")


def test_integer_states_are_not_rounded_at_random(load, monkeypatch):
    config = vllm_config()
    config.mamba_config.enable_stochastic_rounding = True
    load("support").require_support(config)
    monkeypatch.setenv("HYBRIDSTATE_STATE_DTYPE", "int8")
    with pytest.raises(ConfigError, match="stochastic-rounding needs states of floats"):
        load("support").require_support(config)


def test_a_fault_holds_tokens_back_even_after_the_next_step_has_reported_it(load, monkeypatch):
    manager, construct = load("manager"), SlotCacheManager.__init__

    def on_twins(*arguments, backend, **options):
        construct(*arguments, backend="torch", **options)

    monkeypatch.setattr(SlotCacheManager, "__init__", on_twins)
    pools = torch.zeros(2, 3, 96, dtype=torch.bfloat16), torch.zeros(2, 2, 16, 32)
    layers = [layer(kv_cache=pools)]
    cache = manager.VLLMCacheManager(manager.cache_config(vllm_config(), layers, CPU), layers, CPU)
    cache.bind_pages({"layer": 0})
    cache.require_no_fault()
    beyond_the_pools = torch.tensor([2]), torch.tensor([0]), torch.tensor([0]), 1
    cache.begin_step(*beyond_the_pools)
    with pytest.raises(StepError, match="ring 0"):
        cache.begin_step(*beyond_the_pools)
    with pytest.raises(StepError, match="ring 0"):
        cache.require_no_fault()


def test_hooks_wrap_functions_and_class_methods(load, monkeypatch):
    class Shapes:
        @classmethod
        def shape(cls, width):
            return cls.__name__, width

    monkeypatch.setitem(sys.modules, "engine", module := Fields(Shapes=Shapes, run=Mock()))
    around = load("wrapping").around
    around("engine.Shapes.shape")(lambda original, cls, width: original(cls, width - 1))
    around("engine.run")(lambda original, name: name.upper())
    assert (Shapes.shape(4), module.run("a")) == (("Shapes", 3), "A")
    with pytest.raises(KeyError, match="gone"):
        around("engine.gone")
