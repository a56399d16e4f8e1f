"""Whose kernels run the prompts inside an engine."""

import pytest
import torch

from hybridstate import CacheConfig, GatedDelta, KimiDelta, Mamba2
from hybridstate.integrations import plugins, ranks
from hybridstate.kernels import hardware

QWEN, NEMOTRON, KIMI = GatedDelta(16, 32, 128, 128), Mamba2(64, 64, 128, 8), KimiDelta(32, 128, 128)


@pytest.fixture
def runs_prompts(monkeypatch):
    def on_a_gpu(mixer, capability=90, dtype=torch.bfloat16):
        monkeypatch.setattr(hardware, "describe", lambda _: hardware.Hardware(capability, 132))
        config = CacheConfig(mixer, [0], max_requests=1, dtype=dtype)
        return ranks.runs_prompts(config, torch.device("cuda"))

    return on_a_gpu


@pytest.mark.parametrize("value", ["", " Auto\r"])
def test_by_default_ours_run_where_they_are_the_faster(runs_prompts, monkeypatch, value):
    monkeypatch.setenv(plugins.PROMPTS, value)
    assert runs_prompts(NEMOTRON) and runs_prompts(KIMI)
    assert not runs_prompts(QWEN)
    assert not runs_prompts(KIMI, capability=100)
    assert not runs_prompts(KIMI, dtype=torch.float16)
    assert not runs_prompts(Mamba2(128, 80, 128, 8))


def test_the_variable_decides_if_it_is_set(runs_prompts, monkeypatch):
    monkeypatch.setenv(plugins.PROMPTS, "1")
    assert runs_prompts(QWEN, capability=80)
    monkeypatch.setenv(plugins.PROMPTS, "off")
    assert not runs_prompts(NEMOTRON)
    monkeypatch.setenv(plugins.PROMPTS, "ours")
    with pytest.raises(SystemExit, match="HYBRIDSTATE_PROMPTS is 'ours'; set it to 1 or 0"):
        runs_prompts(NEMOTRON)


def test_integers_never_reach_an_engines_prompt_kernels(runs_prompts, monkeypatch):
    monkeypatch.setenv(plugins.STATE_DTYPE, "int8")
    assert runs_prompts(QWEN, capability=80)
    monkeypatch.setenv(plugins.PROMPTS, "0")
    with pytest.raises(SystemExit, match="HYBRIDSTATE_PROMPTS=0 needs states of floats"):
        runs_prompts(QWEN)
