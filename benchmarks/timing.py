"""Clocks and CUDA graphs."""

import functools
import gc
import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")
Call = Callable[[], object]
HEAD_START_CYCLES = 10_000_000  # about 5 ms, in which the host queues the work to be timed
ENOUGH_MS = 150  # Passes that take this long together vary too little to be worth more repeats.


def nothing() -> None:
    pass


def capture(run: Callable[[], T], device: str) -> Callable[[], T]:
    """`run` as a CUDA graph: calling the result replays it. On a CPU, `run` itself."""
    if device == "cpu":
        return run
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # torch.cuda.graph would also empty the allocator, slowly
        graph.capture_begin()
        gc.disable()  # freeing an older graph would spoil this capture
        try:
            result = run()
        finally:
            gc.enable()
            graph.capture_end()

    def replay() -> T:
        graph.replay()
        return result

    return replay


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def wall_time(run: Call, device: str, repeats: int, prepare: Call = nothing) -> float:
    """Median microseconds from the call, on an idle device, until its work is done."""
    wait = nothing if device == "cpu" else torch.cuda.synchronize
    times = []
    for _ in range(repeats + 1):
        prepare()
        wait()
        start = time.perf_counter()
        run()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6


def device_time(run: Call, device: str, repeats: int, prepare: Call = nothing) -> float:
    """Median microseconds between events around `run`. Any wait for the host in it counts."""
    if device == "cpu":
        return wall_time(run, device, repeats, prepare)
    times = []
    for _ in range(repeats + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        prepare()
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
        if len(times) > 2 and sum(times[1:]) > ENOUGH_MS:
            break
    return statistics.median(times[1:]) * 1e3


def queued_time(run: Call, device: str, repeats: int, prepare: Call = nothing) -> float:
    """`device_time` with a cold cache and without the host, which queues behind a sleeping GPU."""
    if device == "cpu":
        return wall_time(run, device, repeats, prepare)
    evictor = torch.empty(2**27, dtype=torch.uint8, device=device)

    def stall() -> None:
        prepare()
        evictor.zero_()
        torch.cuda._sleep(HEAD_START_CYCLES)

    return device_time(run, device, repeats, stall)


def copy_bandwidth() -> float:
    """Bytes read and written per microsecond by a large copy on the GPU."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_time(lambda: target.copy_(source), "cuda", 9)
