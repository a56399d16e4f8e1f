"""Verify's speed rests on two things that a compiler may undo without changing any result."""

import json
import re
import sys

import pytest
import torch

from hybridstate import CacheConfig, GatedDelta, MixerWeights, RecurrentCacheManager
from tests.harness.repository import run, without_gpu

triton = pytest.importorskip("triton")

MIXER = GatedDelta(1, 2, 128, 128)
ROWS = 512
#: An H100's multiprocessor has this much, and keeps a KiB of it for each program.
SHARED_KIB = 228


@without_gpu
@pytest.mark.parametrize(("state", "programs"), [("float32", 3), ("int16", 4)])
def test_verify_fetches_its_state_without_waiting_and_shares_a_processor(state, programs):
    code = json.loads(run(sys.executable, "-m", __name__, state).stdout)
    assert code["fetched_bytes"] >= MIXER.key_dim * MIXER.value_dim * getattr(torch, state).itemsize
    assert programs * (code["shared_bytes"] + 1024) <= 1024 * SHARED_KIB


def print_verify(state_dtype):
    from tests.kernels.compile_kernels import pretend_gpu

    launch = triton.runtime.JITFunction.run

    def describe(kernel, *arguments, **options):
        if kernel.__name__ == "_verify":
            compiled = launch(kernel, *arguments, **options | {"warmup": True})
            copies = len(re.findall(r"cp\.async\.cg\.shared\.global.*0x10", compiled.asm["ptx"]))
            fetched = copies * 16 * 32 * compiled.metadata.num_warps
            print(json.dumps({"fetched_bytes": fetched, "shared_bytes": compiled.metadata.shared}))

    config = CacheConfig(MIXER, [0], max_requests=ROWS, max_width=4, state_dtype=state_dtype)
    x, gates = (torch.zeros(4 * ROWS, size, dtype=config.dtype) for size in (MIXER.conv_dim, 2))
    weights = MixerWeights(x[:4].T.contiguous(), gates[0], gates[0])
    with pretend_gpu("sm_90", describe):
        cache = RecurrentCacheManager(config, "cpu")
        cache.forward(cache.begin_step([], frame=cache.frame(ROWS, 4)), 0, weights, x, gates, gates)


if __name__ == "__main__":
    print_verify(getattr(torch, sys.argv[1]))
