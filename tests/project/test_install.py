"""The package installs and runs outside its checkout.

To need no download, the new environment borrows this one's dependencies.
"""

import json
import shutil
import site
import sys
import venv
from pathlib import Path

import pytest

from tests.harness.repository import PACKAGE, ROOT, SOURCES, run, without_gpu

pytestmark = without_gpu

PIP = (sys.executable, "-m", "pip")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
MODEL = {
    "model_type": "mamba2",
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "expand": 2,
    "num_heads": 8,
    "head_dim": 16,
    "state_size": 16,
    "n_groups": 1,
    "conv_kernel": 4,
}


@pytest.fixture
def source(tmp_path):
    """A copy to build in, since building leaves files behind."""
    copy = tmp_path / "source"
    shutil.copytree(PACKAGE, copy / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


def install(what, folder):
    """Install into a new environment, check that it is whole, and return its command."""
    venv.create(folder / "env", symlinks=True)
    programs, (packages,) = folder / "env/bin", folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = programs / "python"
    run(*PIP, "--python", python, "install", "--ignore-installed", *OFFLINE, what, cwd=folder)

    find = "import importlib.util as u; print(u.find_spec('hybridstate').origin)"
    assert Path(run(python, "-c", find, cwd=folder).stdout.strip()).parents[1] == packages
    files = [path.relative_to(ROOT) for path in (*SOURCES, PACKAGE / "py.typed")]
    assert not [file for file in files if not (packages / file).exists()]
    return programs / "hybridstate"


def test_from_a_wheel(source, tmp_path):
    run(*PIP, "wheel", *OFFLINE, source, cwd=tmp_path)
    command = install(next(tmp_path.glob("*.whl")), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    plan = json.loads(run(command, "plan", "config.json", "--json", cwd=tmp_path).stdout)
    assert plan["layers"] == [0, 1, 2]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_from_a_git_url(source, tmp_path):
    pytest.importorskip("transformers")
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in ("init", "add .", "commit --no-gpg-sign -m source"):
        run(*git, *arguments.split(), cwd=source)
    command = install(f"git+{source.as_uri()}", tmp_path)
    assert "gave the same tokens" in run(command, "demo", "--seconds", "1", cwd=tmp_path).stdout


def test_the_script_sets_nothing_up_for_a_mistake(tmp_path):
    script = shutil.copy(ROOT / "run", tmp_path)
    assert "--oldest" in run(script, "--help").stdout
    assert "no command 'tests'" in run(script, "tests", status=2).stderr
    assert "Python 3.11 or later" in run(script, "demo", status=2, PYTHON="false").stderr
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
