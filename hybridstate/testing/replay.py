"""A driver's steps through a frame, captured wherever that is possible."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from hybridstate.managers import Frame, HybridCacheManager, Verify
from hybridstate.managers.rows import RequestRow
from hybridstate.testing.driver import Driver, Results, Trial, parents_of


@contextmanager
def capture(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    """torch's own capture stream stays on whichever GPU captured first, so this brings its own."""
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        yield


class Replay:
    """A driver's layers in a frame: a CUDA graph on a GPU, and the same calls eagerly elsewhere.

    `promotes` puts `promote` inside the graph. `device_trees` puts `set_parents` there.
    """

    def __init__(
        self, driver: Driver, frame: Frame, *, promotes: bool = False, device_trees: bool = False
    ) -> None:
        self.driver, self.frame, self.promotes = driver, frame, promotes
        self.inputs = list(map(driver.upload, driver.padding(frame.num_rows * frame.width)))
        self.counts = driver.tensor([0] * frame.num_rows)
        self.parents = driver.tensor([[0] * frame.width] * frame.num_rows) if device_trees else None
        self.results: Results = []
        self._graph: torch.cuda.CUDAGraph | None = None
        cache = driver.cache
        if cache.device.type == "cuda" and cache.backend == "triton":
            if isinstance(cache, HybridCacheManager) and cache.config.attention:
                cache.warmup(heads=cache.config.attention.kv_heads)
            else:
                cache.warmup()
            cache.begin_step([], frame=frame)
            self._graph = torch.cuda.CUDAGraph()
            with capture(self._graph, cache.device):
                self._calls()

    def begin(self, rows: Sequence[RequestRow], counts: Sequence[int] = ()) -> Trial:
        """Fill the frame and the graph's inputs. What no row uses stays stale or is NaN."""
        staged = rows
        if self.parents is not None:
            staged = [replace(row, parents=None) if row.parents else row for row in rows]
        trial = self.driver.begin(staged, self.frame)
        trial.rows = list(rows)
        for targets, sources in zip(self.inputs, trial.inputs, strict=True):
            for target, source in zip(targets, sources, strict=True):
                if target is not None:
                    target.copy_(source, non_blocking=True)
        waiting = [number for number, row in enumerate(rows) if isinstance(row, Verify)]
        for number, count in zip(waiting, counts, strict=False):
            self.counts[number].fill_(count)
        for number, row in enumerate(rows):
            if self.parents is not None and isinstance(row, Verify):
                self.parents[number, : row.width] = self.driver.tensor(parents_of(row))
        return trial

    def replay(self) -> None:
        if self._graph is None:
            self._calls()
        else:
            self._graph.replay()

    def promote(self) -> None:
        if self.frame.trees:
            self.driver.cache.promote(self.frame.step, leaves=self.counts - 1)
        else:
            self.driver.cache.promote(self.frame.step, self.counts)

    def step(self, rows: Sequence[RequestRow], counts: Sequence[int] = ()) -> Trial:
        trial = self.begin(rows, counts)
        self.replay()
        self.driver.judge(trial, self.results)
        if not self.promotes:
            self.promote()
        self.driver.keep(trial, counts)
        return trial

    def _calls(self) -> None:
        if self.parents is not None:
            self.frame.step.set_parents(self.parents)
        self.results = self.driver.forward(self.frame.step, self.inputs)
        if self.promotes:
            self.promote()
