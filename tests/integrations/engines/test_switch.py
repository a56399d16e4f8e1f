"""A plugin's entry point: it is off unless asked for, and never fails in silence."""

import importlib.metadata
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from hybridstate.integrations import plugins, sglang, vllm

ROOT = Path(__file__).parents[3]
GROUPS = {"sglang": "sglang.srt.plugins", "vllm": "vllm.general_plugins"}


@pytest.fixture(params=GROUPS)
def engine(request):
    return request.param


@pytest.fixture
def plugin(engine):
    return {"sglang": sglang, "vllm": vllm}[engine]


@pytest.fixture
def installed(engine, monkeypatch):
    """Pretend that a release of the engine is installed, whose modules cannot be imported."""
    monkeypatch.setenv("HYBRIDSTATE", "1")
    monkeypatch.setitem(sys.modules, engine, None)
    return lambda release: monkeypatch.setattr(importlib.metadata, "version", lambda _: release)


def test_without_the_variable_it_loads_nothing_heavy(engine):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    target = project["entry-points"][GROUPS[engine]]["hybridstate"]
    program = (
        f"import pkgutil, sys; pkgutil.resolve_name({target!r})(); "
        "assert not {'torch', 'numpy', 'triton', 'sglang', 'vllm'} & sys.modules.keys()"
    )
    variables = {name: value for name, value in os.environ.items() if name != "HYBRIDSTATE"}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=variables, check=True)


@pytest.mark.parametrize("value", ["", "0", "false", " Off\r"])
def test_these_values_leave_it_off(plugin, installed, monkeypatch, value):
    installed("0.1")
    monkeypatch.setenv("HYBRIDSTATE", value)
    assert plugin.register() is None


# SGLang catches every `Exception` of a plugin and starts without it, so these are `SystemExit`.
@pytest.mark.parametrize("value", ["1", "true", "YES", " 1\r"])
def test_another_release_stops_the_start(engine, plugin, installed, monkeypatch, value):
    installed("1.0.2")
    monkeypatch.setenv("HYBRIDSTATE", value)
    cure = f"pip install {engine}=={plugin.RELEASE}, or unset"
    with pytest.raises(SystemExit, match=f"this is 1.0.2; {cure}"):
        plugin.register()


def test_a_value_that_is_neither_on_nor_off_stops_the_start(plugin, monkeypatch):
    monkeypatch.setenv("HYBRIDSTATE", "ring")
    with pytest.raises(SystemExit, match="HYBRIDSTATE is 'ring'; set it to 1 or 0"):
        plugin.register()


@pytest.mark.parametrize(
    ("value", "name"),
    [("int16", "int16"), (" torch.INT8\r", "int8"), ("", None), ("auto", None)],
)
def test_the_states_dtype_is_read_as_people_type_it(monkeypatch, value, name):
    monkeypatch.setenv("HYBRIDSTATE_STATE_DTYPE", value)
    assert plugins.integer_states() == name


@pytest.mark.parametrize("value", ["int4", "uint8", "bfloat16", "1"])
def test_another_dtype_stops_the_start(plugin, installed, monkeypatch, value):
    installed(plugin.RELEASE)
    monkeypatch.setenv("HYBRIDSTATE_STATE_DTYPE", value)
    with pytest.raises(SystemExit, match=f"STATE_DTYPE is '{value}'; set it to int16 or int8, or"):
        plugin.register()


@pytest.mark.parametrize("build", ["", "+cu130"])
def test_a_hook_that_cannot_be_placed_stops_the_start(engine, plugin, installed, build):
    installed(plugin.RELEASE + build)
    with pytest.raises(SystemExit, match=f"(?i)hooking into {engine} failed with ModuleNotFound"):
        plugin.register()
