"""The configs that the core's tests share, since each one costs a compilation on a GPU.

`python -m tests.harness.catalogue` compiles them all side by side, before a test run.
"""

import importlib.util
import multiprocessing
import os
import zlib
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch

from benchmarks import accuracy
from benchmarks.accuracy import BF16, FP16, FP32, sized
from hybridstate import GatedDelta, KimiDelta, Mamba2, RecurrentCacheManager

ON_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

GDN, MAMBA, KDA = GatedDelta(1, 2, 32, 16), Mamba2(2, 16, 32), KimiDelta(2, 16, 32)
COMMON = {
    "gdn": sized(GDN),
    "mamba": sized(MAMBA),
    "kda": sized(KDA),
    "gdn-snapshot": sized(GDN, rollback="snapshot"),
    "mamba-snapshot": sized(MAMBA, dtype=FP32, rollback="snapshot"),
    "kda-snapshot": sized(KDA, dtype=FP16, state_dtype=BF16, rollback="snapshot"),
}
UNUSUAL = {
    "gdn-48x80": sized(GatedDelta(2, 6, 48, 80, 3), max_width=5, dtype=FP16, state_dtype=FP16),
    "gdn-256": sized(GatedDelta(1, 1, 256, 256, 2), max_width=4),
    "gdn-width1": sized(GatedDelta(2, 2, 24, 100), max_width=1),
    "gdn-doubled": sized(GatedDelta(1, 1, 64, 32, 8, double_beta=True), max_width=32),
    "gdn-doubled-fp32": sized(GatedDelta(1, 2, 16, 16, double_beta=True), max_width=16, dtype=FP32),
    "gdn-no-low-parts": sized(GatedDelta(1, 1, 64, 64), history=8, low_parts=False),
    "mamba-80x256": sized(Mamba2(4, 80, 256, 2), max_width=4, state_dtype=BF16, low_parts=False),
    "mamba-limits": sized(Mamba2(2, 16, 16, 2, 4, (0.2, 0.5)), history=8, dtype=FP32),
    "mamba-stochastic": sized(MAMBA, max_width=4, state_dtype=BF16, stochastic_rounding=True),
    "kda-bounded": sized(KimiDelta(2, 48, 48, 4, -5.0), max_width=12, history=19, dtype=FP32),
    "kda-short": sized(KimiDelta(2, 32, 40), max_width=4, state_dtype=FP16),
    "kda-256x24": sized(KimiDelta(1, 256, 24, 5), max_width=20, dtype=FP16, low_parts=False),
    "gdn-snapshot-stochastic": sized(
        GatedDelta(1, 1, 40, 72),
        max_width=32,
        state_dtype=FP16,
        rollback="snapshot",
        stochastic_rounding=True,
    ),
}
CONFIGS = COMMON | UNUSUAL | accuracy.CONFIGS
#: The interpreter runs heads one after another, so only the unusual configs keep several there.
ONE_HEAD = {GDN: GatedDelta(1, 1, 32, 16), MAMBA: Mamba2(1, 16, 32), KDA: KimiDelta(1, 16, 16)}
RINGS = ("gdn", "mamba", "kda")
SNAPSHOTS = tuple(f"{name}-snapshot" for name in RINGS)


class Case:
    """A config on a back end. Calling it makes a cache, with any changes to the config."""

    def __init__(self, name, backend):
        self.name, self.backend = name, backend
        self.device = "cuda" if ON_GPU and backend == "triton" else "cpu"
        self.interpreted = backend == "triton" and not ON_GPU
        self.config = CONFIGS[name]
        if self.interpreted:
            mixer = ONE_HEAD.get(self.config.mixer, self.config.mixer)
            self.config = replace(self.config, mixer=mixer, layers=[3], max_requests=4)

    def __call__(self, manager=RecurrentCacheManager, **changes):
        return manager(replace(self.config, **changes), self.device, backend=self.backend)

    def __repr__(self):
        return f"{self.name}-{self.backend}"


def case_list(names, interpret):
    """Each config on the twins and on a GPU. The interpreter is slow, and gets only `interpret`."""
    kernels = (names if ON_GPU else interpret) if HAS_TRITON else ()
    return [Case(name, "torch") for name in names] + [Case(name, "triton") for name in kernels]


def cases(*names, interpret=None):
    """Parametrise a test's `case`. By default the interpreter gets one config, chosen by name."""
    names = names or tuple(COMMON)

    def decorate(test):
        turn = names[zlib.crc32(test.__name__.encode()) % len(names)]
        chosen = case_list(names, [turn] if interpret is None else interpret)
        return pytest.mark.parametrize("case", chosen, ids=repr)(test)

    return decorate


def gpu_cases(*names):
    chosen = [Case(name, "triton") for name in names or COMMON]
    return lambda test: pytest.mark.gpu(pytest.mark.parametrize("case", chosen, ids=repr)(test))


def compile_kernels(name):
    Case(name, "triton")().warmup()


if __name__ == "__main__":
    jobs = min(os.cpu_count(), 16)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_kernels, reversed(CONFIGS)))
