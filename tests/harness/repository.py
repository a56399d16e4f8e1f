"""Where the project's files are, and how these tests run a program of their own."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "hybridstate"
SOURCES = sorted(PACKAGE.rglob("*.py"))

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="CI does this without a GPU")


def run(*command, cwd=ROOT, status=0, **variables):
    """Run a command without the interpreter or the caller's PYTHONPATH, and check its status."""
    hidden = ("TRITON_INTERPRET", "PYTHONPATH", "GIT_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    env["OMP_NUM_THREADS"] = "1"  # other tests have the other cores
    done = subprocess.run(
        command, cwd=cwd, env=env | variables, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == status, (done.stdout + done.stderr)[-4000:]
    return done
