"""Measure every row of the numerical contract against the float64 oracle.

python benchmarks/accuracy.py --out accuracy.json
"""

import argparse
import importlib.metadata
import json
import multiprocessing
import os
import platform
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from hybridstate import CacheConfig, GatedDelta, KimiDelta, Mamba2, RecurrentCacheManager
from hybridstate.testing import workloads

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
INT16, INT8 = torch.int16, torch.int8
GDN, MAMBA, KDA = GatedDelta(1, 2, 128, 128), Mamba2(2, 64, 128), KimiDelta(2, 128, 128)
sized = partial(CacheConfig, layers=[1, 3], max_requests=8, max_step_tokens=512)

CONFIGS = {
    "gdn128-fp32": sized(GDN, dtype=FP32),
    "gdn128-bf16": sized(GDN),
    "gdn128-fp16": sized(GDN, dtype=FP16),
    "gdn128-bf16-state": sized(GDN, state_dtype=BF16),
    "gdn128-int16": sized(GDN, state_dtype=INT16),
    "gdn128-int8": sized(GDN, state_dtype=INT8),
    "gdn128-no-low-parts": sized(GDN, low_parts=False),
    "mamba128-fp32": sized(MAMBA, dtype=FP32),
    "mamba128-bf16": sized(MAMBA),
    "kda128-fp32": sized(KDA, dtype=FP32),
    "kda128-bf16": sized(KDA),
}
WORKLOADS = ("typical", "repeated_keys", "slow_decay", "extreme_gates")
LONG_RUNS = ("gdn128-bf16", "gdn128-fp32", "gdn128-int16", "mamba128-bf16", "kda128-bf16")


def measure(name: str, workload: str, size: int) -> dict[str, object]:
    torch.set_num_threads(1)  # the oracle's tensors are small, and each run has its own process
    config = replace(CONFIGS[name], layers=[0])
    cache = RecurrentCacheManager(config)
    result = {"config": name, "workload": workload}
    try:
        driver = getattr(workloads, workload)(cache, size)
        measured = driver.measure()
    except AssertionError as error:
        return result | {"holds": False, "failure": str(error)}
    return result | {
        "tokens": max(expected.length for expected in driver.expected.values()),
        "holds": all(entry.holds for entry in measured.values()),
        **{kind: entry._asdict() for kind, entry in measured.items()},
    }


def line(result: dict) -> str:
    start = f"{result['config']:<21}{result['workload']:<15}"
    if "failure" in result:
        return f"{start}FAILS: {result['failure']}"
    numbers = "".join(
        f"{result[kind][field]:>13.2e}"
        for kind in ("state", "output")
        for field in ("error", "bound")
    )
    return f"{start}{result['tokens']:>7}{numbers}  {'ok' if result['holds'] else 'FAILS'}"


def environment() -> dict[str, str | None]:
    installed = {entry.name.lower(): entry.version for entry in importlib.metadata.distributions()}
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": installed.get("triton"),
        "cuda": torch.version.cuda,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="write the results here as JSON")
    parser.add_argument("--steps", type=int, default=100, help="steps after the prompts")
    parser.add_argument("--long", type=int, default=32768, help="tokens in a long run")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 12), help="processes")
    parser.add_argument("--only", default="", help="run the configs whose name contains this")
    options = parser.parse_args()
    runs = [(name, "long_run", options.long) for name in LONG_RUNS]
    runs += [(name, workload, options.steps) for workload in WORKLOADS for name in CONFIGS]
    runs = [run for run in runs if options.only in run[0]]
    if not runs or min(options.steps, options.long, options.jobs) < 1:
        parser.error(f"sizes must be positive, and --only must match one of {', '.join(CONFIGS)}")
    if options.jobs == 1:
        results = [measure(*run) for run in runs]
    else:
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            results = list(pool.map(measure, *zip(*runs, strict=True)))
    results.sort(key=lambda result: list(CONFIGS).index(result["config"]))
    titles = "".join(f"{title:>13}" for title in ("state error", "bound", "output error", "bound"))
    print(f"{'config':<21}{'workload':<15}{'tokens':>7}{titles}", *map(line, results), sep="\n")
    if options.out:
        options.out.write_text(json.dumps(environment() | {"results": results}, indent=1) + "\n")
    return 0 if all(result["holds"] for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
