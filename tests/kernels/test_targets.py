"""Every Triton kernel compiles for every supported GPU, and fits its shared memory."""

import json
import re
import sys

import pytest

from tests.harness.repository import SOURCES, run, without_gpu

pytest.importorskip("triton")

#: The most that one program may use. NVIDIA's smaller GPUs are like sm_86.
SHARED_KIB = {"sm_86": 99, "sm_90": 227, "sm_100": 227, "gfx942": 64}
#: Each case leaves out the one of these two kernels that its shape does not use.
WHOLE, SERIAL = "_verify", "_verify_serially"
SNAPSHOTS = "_verify_with_snapshots _restore_snapshots"
#: It also leaves out the prompt kernels for other GPUs, shapes or mixers.
NARROW = "_solve_chunks _scan_chunks"
BY_TOKEN, BY_CHANNEL = "solve_by_token", "solve_by_channel"
SEGMENTS = "summarize_segments link_segments"
WIDE = f"{BY_TOKEN} {BY_CHANNEL} {SEGMENTS} scan_wide_chunks advance_checkpoints"


@without_gpu
@pytest.mark.parametrize(
    ("case", "unused"),
    [
        ("sm_86 kda 128 float16 32", f"{WHOLE} {WIDE}"),
        ("sm_90 gdn 128", f"{SERIAL} {NARROW} {BY_CHANNEL}"),
        ("sm_90 mamba 64 --state-dtype int16", f"{SERIAL} {SNAPSHOTS} {NARROW} {BY_CHANNEL}"),
        ("sm_90 kda 64 --state-dtype int8", f"{SERIAL} {SNAPSHOTS} {NARROW} {BY_TOKEN}"),
        ("sm_100 kda 32", f"{SERIAL} {WIDE}"),
        ("gfx942 mamba 32 float32", f"{SERIAL} {WIDE}"),
    ],
)
def test_every_kernel_compiles(case, unused):
    target = case.split()[0]
    done = run(sys.executable, "-m", "tests.kernels.compile_kernels", *case.split())
    report = json.loads(done.stdout)

    text = "".join(path.read_text() for path in SOURCES)
    kernels = re.findall(r"^@kernel\ndef (\w+)", text, re.MULTILINE)
    assert sorted([*report, *unused.split()]) == sorted(kernels)
    assert max(report.values()) <= 1024 * SHARED_KIB[target], report
    assert report.get("summarize_segments", 0) <= 1024 * 113, "two must share a processor"


@without_gpu
def test_verify_has_layouts_for_the_smallest_heads_and_for_random_configs():
    done = run(sys.executable, "-m", "tests.kernels.lay_out", "12")
    assert int(done.stdout) >= 12
