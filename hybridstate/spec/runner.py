"""Runs a function on a step: from a CUDA graph where it can, and eagerly otherwise."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

import torch

from hybridstate.errors import CapacityError
from hybridstate.managers import Extend, Frame, RecurrentCacheManager, Step, Verify
from hybridstate.spec import graphs
from hybridstate.spec.ambient import lasting_zeros, precision
from hybridstate.spec.watch import ModelWatch

Result = TypeVar("Result")


@dataclass(kw_only=True)
class StepBatch:
    """The tensors that a step's function reads. Each field is a tensor or None."""

    #: Whether the tensors have an entry for each token. Otherwise they have one for each row.
    packed: ClassVar[bool] = False
    #: `[rows, width]`. It makes the step's rows trees.
    parents: torch.Tensor | None = None

    def blank(self, rows: int, width: int, device: torch.device) -> Self:
        """A batch like this one for a graph to read, in which every row is padding."""
        length = rows * width if self.packed else rows
        zeros = {
            name: lasting_zeros(length, *tensor.shape[1:], dtype=tensor.dtype, device=device)
            for name, tensor in vars(self).items()
            if tensor is not None
        }
        blank = replace(self, **zeros)
        if blank.parents is not None:
            blank.parents[:, :1].fill_(-1)
        return blank

    def to(self, device: torch.device) -> Self:
        """This batch with every tensor on `device`, without waiting for it."""
        tensors = {name: own for name, own in vars(self).items() if own is not None}
        return replace(self, **{n: own.to(device, non_blocking=True) for n, own in tensors.items()})

    def fill(self, source: Self) -> None:
        """Copy `source` into the first entries, and turn the rest into padding."""
        for own, given in zip(vars(self).values(), vars(source).values(), strict=True):
            if own is None:
                continue
            if (length := given.shape[0]) == own.shape[0]:
                own.copy_(given, non_blocking=True)
            else:
                own[:length].copy_(given, non_blocking=True)
                if own is not self.parents:  # Old parents are harmless, and zeros are no tree.
                    own[length:].zero_()


def bucket(rows: int, most: int) -> int:
    """The batch size whose graph serves `rows`: 1, 2, 4, 8, 12, 16, 24, 32, 48, ..."""
    size = 1 << (rows - 1).bit_length()
    if size >= 16 and rows <= size * 3 // 4:
        size = size * 3 // 4
    return min(size, most)


@dataclass
class _Graph:
    frame: Frame
    batch: StepBatch
    #: None until it is captured, and again once the model has changed.
    replay: Callable[[], Any] | None = None


class StepRunner:
    """Keeps one graph for each function, bucket of rows, width, precision and form of batch.

    A function is a `partial` of a method and its leading constants, which is then given the step
    and the batch. When one of `watches` sees a model change, the graphs are captured afresh.
    """

    def __init__(
        self, cache: RecurrentCacheManager, watches: Sequence[ModelWatch], *, use_graphs: bool
    ) -> None:
        self.use_graphs = use_graphs and graphs.has_graphs(cache.device)
        self._cache, self._watches = cache, watches
        self._graphs: dict[Hashable, _Graph] = {}
        #: A cache has only so many frames, so the graphs of one shape share theirs.
        self._frames: dict[tuple[int, int, bool], Frame] = {}
        self._pool: graphs.GraphPool | None = None
        self._layouts = [watch.layout for watch in watches]

    @contextmanager
    def run(
        self,
        function: "partial[Result]",
        rows: Sequence[Extend | Verify],
        width: int | None,
        batch: StepBatch,
    ) -> Iterator[tuple[Step, Result]]:
        """Give the step and the function's result. The caller promotes, and an error aborts.

        `width` bounds every row, and None runs eagerly. A graph's result includes its padding.
        """
        graph = None if width is None else self.capture(function, len(rows), width, batch)
        step = self._cache.begin_step(rows, frame=graph.frame if graph else None)
        try:
            if graph is None or graph.replay is None:
                yield step, _call(function, step, batch)
            else:
                graph.batch.fill(batch)
                yield step, graph.replay()
        except BaseException:
            self._cache.abort(step)
            raise

    def capture(
        self, function: "partial[Any]", rows: int, width: int, batch: StepBatch
    ) -> _Graph | None:
        """The graph for such a step, which is captured now if need be. None if graphs are off."""
        if not self.use_graphs:
            return None
        self._forget_outdated()
        cache, config = self._cache, self._cache.config
        rows = bucket(rows, min(config.max_requests, config.max_step_tokens // width))
        form = [tensor is None or tensor.dtype for tensor in vars(batch).values()]
        key = (function.func.__name__, function.args, rows, width, precision(cache.device), *form)
        try:
            if (graph := self._graphs.get(key)) is None:
                if (shape := (rows, width, batch.parents is not None)) not in self._frames:
                    self._frames[shape] = cache.frame(*shape)
                blank = batch.blank(rows, width, cache.device)
                graph = self._graphs[key] = _Graph(self._frames[shape], blank)
            if graph.replay is None:
                self._pool = self._pool or graphs.GraphPool(cache.device)
                step = cache.begin_step([], frame=graph.frame)  # It touches no request.
                graph.replay = self._pool.record(partial(_call, function, step, graph.batch))
        except (CapacityError, graphs.NotCapturable) as reason:
            self.use_graphs = False
            warnings.warn(f"running without CUDA graphs: {reason}", stacklevel=1)
            return None
        return graph

    def _forget_outdated(self) -> None:
        if (layouts := [watch.layout for watch in self._watches]) != self._layouts:
            self._layouts, self._pool = layouts, None
            for graph in self._graphs.values():
                graph.replay = None


def _call(function: "partial[Result]", step: Step, batch: StepBatch) -> Result:
    if batch.parents is not None:
        step.set_parents(batch.parents)
    return function(step, batch)
