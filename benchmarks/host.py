"""The Python time of `begin_step` plus `promote`, with any wait for the GPU made an error."""

import statistics
import time
import tracemalloc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from benchmarks.timing import capture
from benchmarks.workload import Inputs
from hybridstate import CacheConfig, GatedDelta, RecurrentCacheManager, Step, Verify

MIXER = GatedDelta(key_heads=1, value_heads=1, key_dim=16, value_dim=16)
WIDTH = 4
STEPS_PER_REPEAT = 20


@contextmanager
def _without_sync(device: str) -> Iterator[None]:
    """Start from an idle GPU, so that staging memory is free, and refuse to wait for it again."""
    if device == "cpu":
        yield
        return
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def measure_host(
    requests: int,
    mode: Literal["eager", "list", "graph"] = "eager",
    *,
    changing: bool = False,
    device: str = "cuda",
    repeats: int = 5,
) -> dict[str, float]:
    """Counts are a device tensor ("eager"), a list, or read by a captured `promote` ("graph").

    A `changing` batch has another order of requests and other widths in every step.
    """
    config = CacheConfig(MIXER, [0], max_requests=requests, max_width=WIDTH)
    inputs = Inputs(MIXER, requests * WIDTH, config.dtype, device)
    least = WIDTH - changing
    counts = [1 + request % least for request in range(requests)]
    accepted = counts if mode == "list" else torch.tensor(counts, dtype=torch.int32, device=device)
    RecurrentCacheManager(config, device)  # imports the back end, which is not to be counted
    tracemalloc.start()
    cache = RecurrentCacheManager(config, device)
    for request in range(requests):
        cache.allocate(request)
    python_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()

    def batch(number: int) -> list[Verify]:
        shift = number * changing
        return [
            Verify((row + shift) % requests, least if (row + shift) % 3 else WIDTH)
            for row in range(requests)
        ]

    def layer(step: Step) -> None:
        cache.forward(step, 0, inputs.weights, *inputs.tokens(slice(step.num_tokens)))

    def whole(step: Step) -> None:
        layer(step)
        cache.promote(step, accepted)

    frame = cache.frame(requests, WIDTH) if mode == "graph" else None
    whole(cache.begin_step(batch(0), frame=frame))
    if frame is not None:
        cache.begin_step([], frame=frame)
        replay = capture(lambda: whole(frame.step), device)
    begins, promotes = [], []
    for number in range(1, 2 + STEPS_PER_REPEAT * repeats):
        rows = batch(number)
        with _without_sync(device):
            start = time.perf_counter()
            step = cache.begin_step(rows, frame=frame)
            begins.append(time.perf_counter() - start)
            layer(step) if frame is None else replay()
            start = time.perf_counter()
            if frame is None:
                cache.promote(step, accepted)
            promotes.append(time.perf_counter() - start)
    cache.check()
    return {
        "us": statistics.median(map(sum, zip(begins, promotes, strict=True))) * 1e6,
        "begin_us": statistics.median(begins) * 1e6,
        "python_bytes": python_bytes,
        "device_bytes": config.memory().total_bytes,
    }
