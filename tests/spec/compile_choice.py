"""Compiles the sampling kernels for an H100 that need not be there, at Qwen3.5's vocabulary."""

from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hybridstate.spec.choice import gpu
from hybridstate.spec.choice.candidates import Candidates
from hybridstate.spec.choice.settings import Settings


def compile_all(dtype=torch.bfloat16, vocabulary=248_320, target=None):
    """Each kernel's compiled form, by name."""
    target, compiled, run = target or GPUTarget("cuda", 90, 32), {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled[kernel.__name__] = run(kernel, *arguments, warmup=True, **options)

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    logits, settings = (
        torch.zeros(1, 2, vocabulary, dtype=dtype),
        Settings.columns(torch.zeros(1, 8)),
    )
    marks, lines = torch.zeros(1, vocabulary, dtype=torch.int32), torch.zeros(1, dtype=torch.int64)
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        gpu.penalise(logits, marks, lines, settings)
        Candidates(logits, settings, gpu)
    return compiled


if __name__ == "__main__":
    print(*compile_all())
