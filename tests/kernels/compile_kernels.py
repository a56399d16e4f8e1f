"""Compiles every Triton kernel for a GPU that need not be there, and prints its shared memory.

python -m tests.kernels.compile_kernels TARGET MIXER HEAD_SIZE [DTYPE [WIDTH]]
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hybridstate import (
    Attention,
    CacheConfig,
    GatedDelta,
    HybridCacheManager,
    KimiDelta,
    Mamba2,
    SlotCacheManager,
)
from hybridstate.kernels import Buffers


def make_config(mixer, size, dtype="bfloat16", width=8):
    size = int(size)
    mixers = {
        "gdn": GatedDelta(1, 2, size, size),
        "mamba": Mamba2(2, size, size),
        "kda": KimiDelta(2, size, size),
    }
    sizes = {"max_step_tokens": 64, "num_pages": 16, "attention": Attention([1], 1, size)}
    return CacheConfig(mixers[mixer], [0], 1, int(width), getattr(torch, dtype), **sizes)


def compile_all(target, config):
    """Each kernel's shared memory, for the first of its variants that `warmup` launches."""
    cuda = target.startswith("sm_")
    gpu = GPUTarget("cuda", int(target[3:]), 32) if cuda else GPUTarget("hip", target, 64)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: gpu,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    shared, run = {}, triton.runtime.JITFunction.run

    def only_compile(kernel, *arguments, **options):
        if kernel.__name__ not in shared:
            compiled = run(kernel, *arguments, **options | {"warmup": True})
            assert compiled.asm["cubin" if cuda else "hsaco"]
            shared[kernel.__name__] = compiled.metadata.shared

    with (
        mock.patch.object(triton.runtime.JITFunction, "run", only_compile),
        mock.patch("hybridstate.kernels.buffers._choose_backend", return_value="triton"),
    ):
        for rollback in ("ring", "snapshot"):
            HybridCacheManager(replace(config, rollback=rollback), "cpu").warmup(heads=8)
        on_slots, pools = SlotCacheManager(config, "cpu"), Buffers(config, "cpu")
        on_slots.bind(pools["conv"], pools["ssm"])
        on_slots.warmup()
    return shared


if __name__ == "__main__":
    print(json.dumps(compile_all(sys.argv[1], make_config(*sys.argv[2:]))))
