"""The configs that the tests share, and how a test chooses among them and the back ends.

Each config costs a compilation on a GPU, so reuse one where you can.
`python -m tests.harness.catalogue` compiles them all side by side, before a test run.
"""

import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch

from benchmarks import accuracy
from benchmarks.accuracy import BF16, FP16, FP32, INT8, INT16, sized
from hybridstate import (
    Attention,
    CacheConfig,
    GatedDelta,
    HybridCacheManager,
    KimiDelta,
    Mamba2,
    RecurrentCacheManager,
)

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
    "mamba128-bf16-state": sized(accuracy.MAMBA, state_dtype=BF16),
    "kda128-bf16-state": sized(accuracy.KDA, state_dtype=BF16),
    "mamba-limits": sized(Mamba2(2, 16, 16, 2, 4, (0.2, 0.5)), history=8, dtype=FP32),
    "mamba-stochastic": sized(MAMBA, max_width=4, state_dtype=BF16, stochastic_rounding=True),
    "mamba-int8": sized(Mamba2(2, 24, 40), max_width=4, history=8, dtype=FP16, state_dtype=INT8),
    "kda-int16": sized(KimiDelta(2, 16, 40), max_width=4, history=8, state_dtype=INT16),
    "kda-bounded": sized(KimiDelta(2, 48, 48, 4, -5.0), max_width=12, history=19, dtype=FP32),
    "kda-short": sized(KimiDelta(2, 32, 40), max_width=4, state_dtype=FP16),
    "kda-256x24": sized(KimiDelta(1, 256, 24, 5), max_width=20, dtype=FP16, low_parts=False),
    "kda64-no-low-parts": sized(KimiDelta(1, 64, 64, 4, -5.0), max_width=4, low_parts=False),
    "mamba64-snapshot": sized(Mamba2(4, 64, 64), max_width=4, rollback="snapshot"),
    # No GPU has the shared memory for this window, so it runs a token at a time.
    "kda-serial": sized(KimiDelta(1, 200, 24), max_width=17, history=33, dtype=FP32),
    "gdn-snapshot-stochastic": sized(
        GatedDelta(1, 1, 40, 72),
        max_width=32,
        state_dtype=FP16,
        rollback="snapshot",
        stochastic_rounding=True,
    ),
}
#: The configs that are held to the numerical contract.
CONFIGS = COMMON | UNUSUAL | accuracy.CONFIGS

#: Layer 1 is of both kinds.
HYBRID = CacheConfig(
    GatedDelta(1, 2, 16, 16),
    [0, 1],
    max_requests=4,
    dtype=FP32,
    max_step_tokens=1024,
    attention=Attention([1, 2], 2, 16),
    page_size=4,
    num_pages=64,
)
#: Tiny configs for tests of the bookkeeping, one for each mix of layers that a cache may have.
BY_LAYERS = {
    "hybrid": HYBRID,
    "recurrent-only": replace(HYBRID, attention=None),
    "attention-only": replace(HYBRID, mixer=None, layers=[]),
    "no-layers": CacheConfig(None, [], 4),
}
KINDS = ("hybrid", "recurrent-only", "attention-only")

#: The interpreter runs heads one after another, so only the unusual configs keep several there.
ONE_HEAD = {GDN: GatedDelta(1, 1, 32, 16), MAMBA: Mamba2(1, 16, 32), KDA: KimiDelta(1, 16, 16)}
RINGS = ("gdn", "mamba", "kda")
INTEGERS = ("kda-int16", "mamba-int8", "gdn128-int16", "gdn128-int8")
#: Hopper, and the interpreter, run their prompts in wide chunks.
WIDE = (
    *("gdn128-bf16", "gdn128-bf16-state", "gdn128-int16", "gdn128-int8", "gdn128-no-low-parts"),
    *("gdn-no-low-parts", "mamba128-bf16", "mamba64-snapshot", "kda128-bf16", "kda64-no-low-parts"),
    *("mamba128-bf16-state", "kda128-bf16-state"),
)
SNAPSHOTS = tuple(f"{name}-snapshot" for name in RINGS)


class Case:
    """A config on a back end: the torch twins on the CPU, or the Triton kernels.

    `config` is a name from this catalogue, or a `CacheConfig` for a test that needs its own shapes.
    Triton runs on the GPU if there is one, and otherwise under its interpreter.
    """

    def __init__(self, config, backend="torch"):
        self.name, self.backend = config if isinstance(config, str) else "own", backend
        self.device = "cuda" if ON_GPU and backend == "triton" else "cpu"
        self.interpreted = backend == "triton" and not ON_GPU
        self.config = (CONFIGS | BY_LAYERS)[config] if isinstance(config, str) else config
        if self.interpreted and self.name in CONFIGS:
            mixer = ONE_HEAD.get(self.config.mixer, self.config.mixer)
            self.config = replace(self.config, mixer=mixer, layers=[3], max_requests=4)

    def __call__(self, manager=None, **changes):
        """An empty cache, with these changes to the config. It has pages if the config has."""
        config = replace(self.config, **changes)
        paged = config.attention is not None and config.num_pages
        manager = manager or (HybridCacheManager if paged else RecurrentCacheManager)
        return manager(config, self.device, backend=self.backend)

    def __repr__(self):
        return f"{self.name}-{self.backend}"


def case_list(names, interpret):
    """Each config on the twins and on a GPU. The interpreter is slow, and gets only `interpret`."""
    assert set(interpret) <= set(names), "the interpreter may only get configs that the twins get"
    kernels = (names if ON_GPU else interpret) if HAS_TRITON else ()
    return [Case(name, "torch") for name in names] + [Case(name, "triton") for name in kernels]


def cases(*names, interpret=None):
    """Run a test once for each of these configs and back ends, which it takes as `case`.

    Without a GPU, Triton's interpreter gets the configs in `interpret`, or else the first one.
    """
    return _parametrize(case_list(names, names[:1] if interpret is None else interpret))


def triton_cases(*names, interpret=None):
    """Like `cases`, for a test that could not fail on the twins."""
    chosen = case_list(names, names[:1] if interpret is None else interpret)
    return _parametrize([case for case in chosen if case.backend == "triton"])


def gpu_cases(*names):
    """Like `cases`, for a test that needs a GPU."""
    parametrize = _parametrize([Case(name, "triton") for name in names])
    return lambda test: pytest.mark.gpu(parametrize(test))


def _parametrize(chosen):
    return pytest.mark.parametrize("case", chosen, ids=repr)


def compile_kernels(name):
    Case(name, "triton")().warmup()


if __name__ == "__main__":
    jobs = min(os.cpu_count(), 16)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_kernels, reversed(CONFIGS)))
