"""Compiles the sampling kernels for an H100 that need not be there, at Qwen3.5's vocabulary."""

import torch
import triton

from hybridstate.spec.choice import gpu
from hybridstate.spec.choice.candidates import Candidates
from hybridstate.spec.choice.settings import Settings
from tests.kernels.compile_kernels import pretend_gpu


def compile_all(dtype=torch.bfloat16, vocabulary=248_320, target="sm_90"):
    """Each kernel's compiled form, by name."""
    compiled, run = {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled[kernel.__name__] = run(kernel, *arguments, warmup=True, **options)

    logits, settings = (
        torch.zeros(1, 2, vocabulary, dtype=dtype),
        Settings.columns(torch.zeros(1, 8)),
    )
    marks, lines = torch.zeros(1, vocabulary, dtype=torch.int32), torch.zeros(1, dtype=torch.int64)
    with pretend_gpu(target, compile_only):
        gpu.penalise(logits, marks, lines, settings)
        Candidates(logits, settings, gpu)
    return compiled


if __name__ == "__main__":
    print(*compile_all())
