"""Records a call as a CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

Result = TypeVar("Result")


class NotCapturable(Exception):
    """The call does something that a CUDA graph cannot hold."""


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class GraphPool:
    """Graphs on one GPU that share their memory, so a result lasts only until the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._handle = device, torch.cuda.graph_pool_handle()

    def record(self, call: Callable[[], Result]) -> Callable[[], Result]:
        """A function that replays `call`, which is first run twice and must do no harm."""
        inference = torch.is_inference_mode_enabled()
        with torch.cuda.device(self._device), torch.no_grad():
            call()  # This compiles the kernels, which may wait for the device.
            with _refusing_to_wait():
                call()
            graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._device)
            with (
                _without_collection(),
                # Begun in inference mode, it makes generator state that others cannot write.
                torch.inference_mode(False),
                torch.cuda.graph(graph, self._handle, stream),
                torch.inference_mode(inference),
                torch.no_grad(),  # Leaving inference mode turns gradients on.
            ):
                result = call()

        def replay() -> Result:
            graph.replay()
            return result

        return replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch's default capture stream stays on the first GPU that captured, so each has its own."""
    return torch.cuda.Stream(device)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Collecting an old graph would break the capture of a new one."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Find a wait for the device before a capture does, since a failed capture is hard to undo."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            raise NotCapturable(
                "the model waits for the host within a step, as some mixture-of-experts layers do"
            ) from None
        finally:
            torch.cuda.set_sync_debug_mode(before)
