"""Checks verify's layouts for seeded random configs, and prints how many forms it checked.

The interpreter has no layouts, and a whole compilation is slow, so this stops after the front end.

python -m tests.kernels.lay_out COUNT
"""

import contextlib
import random
import sys
from unittest import mock

import torch
import triton
from triton.experimental.gluon._runtime import GluonASTSource

from hybridstate import CacheConfig, GatedDelta, KimiDelta, Mamba2, MixerWeights
from hybridstate.kernels import Buffers, gpu
from hybridstate.kernels import rows as table
from hybridstate.kernels.rows import Rows
from tests.kernels.compile_kernels import pretend_gpu

SIZES = (16, 17, 24, 32, 48, 64, 96, 128, 192, 256)
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
#: These have fewer results than threads.
SMALLEST = [CacheConfig(Mamba2(1, 16, 16), [0], 1, 4, dtype=dtype) for dtype in FLOATS[::2]]


class LaidOut(Exception):
    pass


def random_config(rng):
    size, other, conv_width = rng.choice(SIZES), rng.choice(SIZES), rng.choice([2, 4, 4, 5, 8])
    mixers = [
        GatedDelta(1, 2, size, other, conv_width, double_beta=rng.random() < 0.3),
        Mamba2(2, size, other, conv_width=conv_width),
        KimiDelta(2, size, other, conv_width),
    ]
    width = rng.choice([1, 3, 4, 5, 8, 12, 16, 20, 32])
    return CacheConfig(
        rng.choice(mixers),
        [0],
        max_requests=1,
        max_width=width,
        max_step_tokens=64,
        dtype=rng.choice(FLOATS),
        state_dtype=rng.choice([*FLOATS, torch.int16, torch.int8]),
        **({"history": rng.randint(width, 64)} if rng.random() < 0.4 else {}),
    )


def launch_verify(config, rng):
    buffers, mixer = Buffers(config, "cpu"), config.mixer
    padding = torch.zeros_like(buffers["frame_rows"][:1]).expand(rng.choice([1, 100, 1000]), -1)
    rows = Rows(padding, 1, table.WINDOWS, 1, widest=rng.choice([4, 8, 16, 32, 32]))
    memory = torch.zeros(mixer.conv_dim * mixer.conv_width, dtype=config.dtype)
    gate = memory[: mixer.value_heads * mixer.decay_dim]
    x = memory[None, rng.choice([0, 0, 0, 1]) :][:, : mixer.conv_dim]
    weights = MixerWeights(memory.view(mixer.conv_dim, -1), gate, gate)
    inputs = (*mixer.split(x), gate[None], gate[None])
    gpu.verify(buffers, 0, rows, weights, inputs, inputs[2], rng.choice([x, x, None]))


def lay_out(count):
    rng, checked = random.Random(0), []
    run, front_end = triton.runtime.JITFunction.run, GluonASTSource.make_ir

    def stop_after_front_end(*arguments, **options):
        checked.append(front_end(*arguments, **options) is not None)
        raise LaidOut

    def only_verify(kernel, *arguments, **options):
        if kernel.__name__ == "_verify":
            with contextlib.suppress(LaidOut):
                run(kernel, *arguments, **options | {"warmup": True})

    triton.knobs.compilation.always_compile = True
    with (
        pretend_gpu("sm_90", only_verify),
        mock.patch.object(GluonASTSource, "make_ir", stop_after_front_end),
    ):
        for config in (*SMALLEST, *(random_config(rng) for _ in range(count))):
            launch_verify(config, rng)
    return sum(checked)


if __name__ == "__main__":
    print(lay_out(int(sys.argv[1])))
