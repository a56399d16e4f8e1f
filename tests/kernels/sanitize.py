"""A short run of every kernel in every config, for NVIDIA's compute-sanitizer to watch.

compute-sanitizer --tool memcheck python -m tests.kernels.sanitize
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

# With torch's own allocator, a stray access would land in a neighbouring tensor and go unseen.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch

from hybridstate import HybridCacheManager
from hybridstate.testing import workloads
from tests.harness.catalogue import COMMON, CONFIGS, Case
from tests.managers.machine import PAGES

CHECKPOINTS = {"checkpoint_interval": 32, "num_checkpoints": 4}


def run(name):
    torch.set_num_threads(1)
    if name in COMMON:
        cache = Case(name, "triton")(HybridCacheManager, **CHECKPOINTS, **PAGES)
        cache.warmup(heads=2)
    else:
        cache = Case(name, "triton")(**CHECKPOINTS)
    workloads.typical(cache, 8, prompt=40).measure()
    cache.flush()
    cache.check()
    return name


if __name__ == "__main__":
    jobs = min(os.cpu_count(), 16)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        print("ran", *pool.map(run, CONFIGS))
