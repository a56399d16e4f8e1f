"""Runs a function on a step: from a CUDA graph where it can, and eagerly otherwise."""

import gc
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from hybridstate.errors import CapacityError
from hybridstate.managers import Extend, Frame, RecurrentCacheManager, Step, Verify

Inputs = Mapping[str, torch.Tensor]
#: A method and its leading constants. It is then given `step` and each input by name, and an input
#: called `parents` makes the step's rows trees.
StepFunction = partial[Any]


def bucket(rows: int, most: int) -> int:
    """The batch size whose graph serves `rows`: 1, 2, 4, 8, 12, 16, 24, 32, 48, ..."""
    size = 1 << (rows - 1).bit_length()
    if size >= 16 and rows <= size * 3 // 4:
        size = size * 3 // 4
    return min(size, most)


@dataclass(frozen=True)
class _Graph:
    frame: Frame
    inputs: Inputs
    replay: Callable[[], Any]


class StepRunner:
    """One graph per function, batch-size bucket, width and set of inputs, captured at first use."""

    def __init__(self, cache: RecurrentCacheManager, *, graphs: bool) -> None:
        self.cache = cache
        self.graphs = graphs and cache.device.type == "cuda"
        self.replays = 0
        self._captured: dict[tuple[Any, ...], _Graph] = {}
        self._pool: Any = None

    @contextmanager
    def run(
        self,
        function: StepFunction,
        rows: Sequence[Extend | Verify],
        width: int | None,
        per_row: Inputs,
        per_token: Inputs,
    ) -> Iterator[tuple[Step, Any]]:
        """The step and the function's result. The caller promotes; an error aborts.

        `width` bounds every row, and None runs eagerly. From a graph, inputs are padded to the
        bucket with zeros, and results last until the next run.
        """
        inputs = {**per_row, **per_token}
        graph = None
        if self.graphs and width is not None:
            graph = self._graph(function, len(rows), width, per_row, per_token)
        step = self.cache.begin_step(rows, frame=graph.frame if graph else None)
        try:
            if graph is None:
                result = _call(function, step, inputs)
            else:
                for name, tensor in inputs.items():
                    graph.inputs[name][: len(tensor)].copy_(tensor)
                    if name != "parents" and len(tensor) < len(graph.inputs[name]):
                        graph.inputs[name][len(tensor) :].zero_()
                result = graph.replay()
                self.replays += 1
            yield step, result
        except BaseException:
            self.cache.abort(step)
            raise

    def _graph(
        self, function: StepFunction, rows: int, width: int, per_row: Inputs, per_token: Inputs
    ) -> _Graph | None:
        config = self.cache.config
        size = bucket(rows, min(config.max_requests, config.max_step_tokens // width))
        key = (function.func.__name__, function.args, size, width, *per_row, *per_token)
        if key not in self._captured:
            inputs = {
                name: tensor.new_zeros(length, *tensor.shape[1:])
                for length, group in ((size, per_row), (size * width, per_token))
                for name, tensor in group.items()
            }
            if "parents" in inputs:
                inputs["parents"][:, :1].fill_(-1)
            try:
                frame = self.cache.frame(size, width, trees="parents" in inputs)
                self._captured[key] = _Graph(frame, inputs, self._capture(function, frame, inputs))
            except (CapacityError, _NotCapturable) as reason:
                self.graphs = False
                warnings.warn(f"running without CUDA graphs: {reason}", stacklevel=1)
                return None
        return self._captured[key]

    def _capture(self, function: StepFunction, frame: Frame, inputs: Inputs) -> Callable[[], Any]:
        step = self.cache.begin_step([], frame=frame)  # no rows, so no request is touched
        with torch.cuda.device(self.cache.device):
            _call(function, step, inputs)  # compiles and warms up
            with _refusing_to_wait():
                _call(function, step, inputs)
            graph, result = self._record(lambda: _call(function, step, inputs))

        def replay() -> Any:
            graph.replay()
            return result

        return replay

    def _record(self, call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        if self._pool is None:
            self._pool = torch.cuda.graph_pool_handle()
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting an old graph would break this capture
        try:
            with torch.cuda.graph(graph, pool=self._pool):
                return graph, call()
        finally:
            if collecting:
                gc.enable()


class _NotCapturable(Exception):
    pass


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Finds a wait for the host before a capture does, as a failed capture is hard to undo."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            raise _NotCapturable(
                "the model waits for the host within a step, as some mixture-of-experts layers do"
            ) from None
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _call(function: StepFunction, step: Step, inputs: Inputs) -> Any:
    if "parents" in inputs:
        step.set_parents(inputs["parents"])
    return function(step, **inputs)
