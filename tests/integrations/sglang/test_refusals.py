"""What the plugin refuses with integer states, with stand-ins for SGLang's settings."""

import importlib
import sys
from types import SimpleNamespace as Fields

import pytest

from hybridstate import ConfigError

SUPPORT = "hybridstate.integrations.sglang.support"
MODEL = Fields(hf_config=Fields(architectures=["Qwen3_5ForCausalLM"]))


@pytest.fixture
def settings():
    phases = {f"linear_attn_{phase}_backend": None for phase in ("decode", "prefill", "verify")}
    return Fields(
        linear_attn_backend="triton",
        **phases,
        enable_mamba_cache_stochastic_rounding=False,
        backend="breakable",
    )


@pytest.fixture
def support(settings, monkeypatch):
    """The module, without the conflicts that do not depend on the states' dtype."""
    run = Fields(mamba=settings, graph=Fields(cuda_graph_config=Fields(prefill=settings)))
    others = dict.fromkeys(("get_disagg", "get_memory", "get_parallel", "get_spec"))
    context = Fields(get_exec=lambda: run, **others)
    monkeypatch.setitem(sys.modules, "sglang.srt.environ", Fields(envs=None))
    monkeypatch.setitem(sys.modules, "sglang.srt.runtime_context", context)
    monkeypatch.setattr(module := importlib.import_module(SUPPORT), "_conflicts", list)
    yield module
    del sys.modules[SUPPORT]


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("backend", "full", "leave --cuda-graph-backend-prefill out"),
        ("linear_attn_prefill_backend", "flashinfer", "prefill-backend flashinfer needs states of"),
        ("enable_mamba_cache_stochastic_rounding", True, "stochastic-rounding needs states of"),
    ],
)
def test_flags_that_need_floats(support, settings, monkeypatch, field, value, cause):
    setattr(settings, field, value)
    support.require_support(MODEL)
    monkeypatch.setenv("HYBRIDSTATE_STATE_DTYPE", "int16")
    with pytest.raises(ConfigError, match=f"(?=.*HYBRIDSTATE_STATE_DTYPE).*{cause}"):
        support.require_support(MODEL)
