"""Compiles every Triton kernel for a GPU that need not be there, and prints its shared memory.

python -m tests.kernels.compile_kernels --help
"""

import argparse
import contextlib
import json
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
from hybridstate.kernels.hardware import Hardware


def make_config(options):
    size = options.size
    mixers = {
        "gdn": GatedDelta(1, 2, size, size),
        "gdn-doubled": GatedDelta(1, 2, size, size, double_beta=True),
        "mamba": Mamba2(2, size, size),
        "kda": KimiDelta(2, size, size),
    }
    return CacheConfig(
        mixers[options.mixer],
        [0],
        max_requests=1,
        max_width=options.width,
        dtype=getattr(torch, options.dtype),
        state_dtype=getattr(torch, options.state_dtype),
        max_step_tokens=4096,
        num_pages=16,
        attention=Attention([1], 1, size),
        **({"history": options.history} if options.history else {}),
    )


@contextlib.contextmanager
def pretend_gpu(target, run):
    """Caches on the CPU take Triton's back end for this target, and `run` gets their launches."""
    capability = int(target[3:]) if target.startswith("sm_") else None
    gpu = GPUTarget("cuda", capability, 32) if capability else GPUTarget("hip", target, 64)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: gpu,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    with (
        mock.patch.object(triton.runtime.JITFunction, "run", run),
        mock.patch("hybridstate.kernels.buffers._choose_backend", return_value="triton"),
        mock.patch("hybridstate.kernels.hardware.describe", return_value=Hardware(capability, 132)),
    ):
        yield


def compile_all(target, config, every_form=False):
    """Each kernel's most shared memory."""
    shared, run = {}, triton.runtime.JITFunction.run

    def only_compile(kernel, *arguments, **options):
        name = kernel.__name__
        if every_form or name not in shared:
            compiled = run(kernel, *arguments, **options | {"warmup": True})
            assert compiled.asm["cubin" if target.startswith("sm_") else "hsaco"]
            shared[name] = max(compiled.metadata.shared, shared.get(name, 0))

    with pretend_gpu(target, only_compile):
        for rollback in ("ring", "snapshot") if config.state_dtype.is_floating_point else ("ring",):
            HybridCacheManager(replace(config, rollback=rollback), "cpu").warmup(heads=8)
        on_slots, pools = SlotCacheManager(config, "cpu"), Buffers(config, "cpu")
        on_slots.bind(pools["conv"], pools["ssm"])
        on_slots.warmup()
    return shared


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="such as sm_90 or gfx942")
    parser.add_argument("mixer", choices=["gdn", "gdn-doubled", "mamba", "kda"])
    parser.add_argument("size", type=int, help="of a key head and a value head")
    parser.add_argument("dtype", nargs="?", default="bfloat16")
    parser.add_argument("width", nargs="?", type=int, default=8)
    parser.add_argument("--state-dtype", default="float32")
    parser.add_argument("--history", type=int)
    parser.add_argument("--every-form", action="store_true", help="not only each kernel's first")
    options = parser.parse_args()
    print(json.dumps(compile_all(options.target, make_config(options), options.every_form)))
