"""Every Triton kernel compiles for every supported GPU, and fits its shared memory."""

import json
import re
import sys

import pytest

from tests.harness.repository import ROOT, SOURCES, run, without_gpu

pytest.importorskip("triton")

#: The most that one program may use.
SHARED_KIB = {"sm_80": 163, "sm_90": 227, "sm_100": 227, "gfx942": 64}


@without_gpu
@pytest.mark.parametrize(
    "case",
    ["sm_80 kda 32 float16", "sm_90 mamba 32 float32", "sm_100 gdn 64", "gfx942 gdn 128"],
)
def test_every_kernel_compiles(case):
    target, *config = case.split()
    script = "tests/kernels/compile_kernels.py"
    shared = json.loads(run(sys.executable, script, target, *config, PYTHONPATH=str(ROOT)).stdout)

    text = "".join(path.read_text() for path in SOURCES)
    assert sorted(shared) == sorted(re.findall(r"^@kernel\ndef (\w+)", text, re.MULTILINE))
    assert not {name: size for name, size in shared.items() if size > 1024 * SHARED_KIB[target]}
