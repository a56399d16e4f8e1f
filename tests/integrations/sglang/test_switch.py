"""The plugin's entry point: it is off unless asked for, and never fails in silence."""

import importlib.metadata
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from hybridstate.integrations.sglang import RELEASE, register

ROOT = Path(__file__).parents[3]


@pytest.fixture
def installed(monkeypatch):
    """Pretend that a release of SGLang is installed, whose modules cannot be imported."""
    monkeypatch.setenv("HYBRIDSTATE", "1")
    monkeypatch.setitem(sys.modules, "sglang", None)
    return lambda release: monkeypatch.setattr(importlib.metadata, "version", lambda _: release)


def test_without_the_variable_it_loads_nothing_heavy():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["sglang.srt.plugins"]["hybridstate"]
    program = (
        f"import pkgutil, sys; pkgutil.resolve_name({target!r})(); "
        "assert not {'torch', 'numpy', 'triton', 'sglang'} & sys.modules.keys()"
    )
    variables = {name: value for name, value in os.environ.items() if name != "HYBRIDSTATE"}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=variables, check=True)


@pytest.mark.parametrize("value", ["", "0", "false", " Off\r"])
def test_these_values_leave_it_off(installed, monkeypatch, value):
    installed("0.1")
    monkeypatch.setenv("HYBRIDSTATE", value)
    assert register() is None


# SGLang catches every `Exception` of a plugin and starts without it, so these are `SystemExit`.
@pytest.mark.parametrize("value", ["1", "true", "YES", " 1\r"])
def test_another_release_stops_the_start(installed, monkeypatch, value):
    installed("1.0.2")
    monkeypatch.setenv("HYBRIDSTATE", value)
    with pytest.raises(SystemExit, match=f"this is 1.0.2; pip install sglang=={RELEASE}, or unset"):
        register()


def test_a_value_that_is_neither_on_nor_off_stops_the_start(monkeypatch):
    monkeypatch.setenv("HYBRIDSTATE", "ring")
    with pytest.raises(SystemExit, match="HYBRIDSTATE is 'ring'; set it to 1 or 0"):
        register()


@pytest.mark.parametrize("release", [RELEASE, f"{RELEASE}+cu130"])
def test_a_hook_that_cannot_be_placed_stops_the_start(installed, release):
    installed(release)
    with pytest.raises(SystemExit, match="hooking into SGLang failed with ModuleNotFoundError"):
        register()
