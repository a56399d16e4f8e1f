"""Whole steps under CUDA graphs: every layer's convolution and recurrence, then the commit."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.timing import capture, device_time
from benchmarks.workload import Case, Workload, expected
from hybridstate import CacheConfig, Extend, RecurrentCacheManager, RequestState, Step, Verify
from hybridstate.testing import relative_error

Tensor = torch.Tensor
#: Request n starts with this many tokens plus n, so that checkpoints are staggered.
FIRST_LENGTH = 64


class Contestant:
    """Owns a copy of the workload's states, and steps it."""

    #: Whether a warm-up needs all the layers, because kernels may be compiled for their number.
    counts_layers = False
    #: Whether the convolution's result is rounded to 16 bits before the step's own recurrence.
    rounds_convolution = True

    def __init__(self, work: Workload) -> None:
        self.work = work

    def first_pass(self) -> Tensor:
        """Run the first turn's steps, and return the first layer's output in the last one."""
        raise NotImplementedError

    def timed_pass(self) -> Callable[[], object]:
        """A call that runs every step of every turn."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise if the steps left out any of their work."""


class Ours(Contestant):
    """The public manager: in each step, `begin_step` on the host and one replay of a graph."""

    counts_layers = True

    def __init__(self, work: Workload, **options: Any) -> None:
        super().__init__(work)
        case = work.case
        sizes = {"max_requests": work.num_slots, "max_width": case.width}
        dtypes = {"dtype": case.dtype, "state_dtype": case.state_dtype}
        config = CacheConfig(case.mixer, range(work.layers), **(sizes | dtypes | options))
        self.cache = cache = RecurrentCacheManager(config, case.device)
        self.frame = cache.frame(case.batch, case.width, trees=case.shape == "tree")
        self.parents = torch.tensor([work.parents] * case.batch, device=case.device)
        row = Extend if case.width == 1 else Verify
        self.rows = [list(map(row, requests, work.widths)) for requests in work.requests]
        for slot in range(work.num_slots):
            cache.allocate(slot, slot)
        self._layers(cache.begin_step(self.rows[0], frame=self.frame), 0)  # compiles the kernels
        for slot in range(work.num_slots):
            conv, ssm = (t[slot].expand(work.layers, *t.shape[1:]) for t in (work.conv, work.ssm))
            cache.write(slot, RequestState(conv, ssm, FIRST_LENGTH + slot))
        self.graphs = [self._capture(index) for index in range(case.steps if row is Verify else 1)]

    def _capture(self, index: int) -> Callable[[], Tensor]:
        step = self.cache.begin_step([], frame=self.frame)
        return capture(functools.partial(self._layers, step, index), self.work.case.device)

    def _layer(self, step: Step, layer: int) -> Tensor:
        work = self.work
        return self.cache.forward(
            step, layer, work.weights, work.x[layer], work.a[layer], work.b[layer]
        )

    def _layers(self, step: Step, index: int) -> Tensor:
        work, cache = self.work, self.cache
        work.before_step()
        if self.frame.trees:
            step.set_parents(self.parents)
        first = self._layer(step, 0)
        for layer in range(1, work.layers):
            self._layer(step, layer)
        if self.frame.trees:
            cache.promote(step, leaves=work.last[index])
        elif work.case.width > 1:
            cache.promote(step, work.accepted[index])
        work.after_step(index, first)
        return first

    def _run(self, turns: int) -> Tensor:
        for index in range(self.work.case.steps):
            for rows in self.rows[:turns]:
                self.cache.begin_step(rows, frame=self.frame)
                output = self.graphs[index % len(self.graphs)]()
        return output

    def first_pass(self) -> Tensor:
        return self._run(1)

    def check(self) -> None:
        cache, interval = self.cache, self.cache.config.checkpoint_interval
        cache.check()
        for request in cache.requests if interval else ():
            newest = cache.length(request) // interval * interval
            if newest > FIRST_LENGTH + request and newest not in cache.checkpoints(request):
                raise RuntimeError(f"request {request} has no checkpoint at {newest} tokens")

    def timed_pass(self) -> Callable[[], object]:
        return functools.partial(self._run, len(self.rows))


class Waiting(Ours):
    """Each layer starts only when the kernel before it has ended, as it may have to in a model."""

    def _layer(self, step: Step, layer: int) -> Tensor:
        self.cache.buffers.notes.captured_verify = None
        return super()._layer(step, layer)


class Peer(Contestant):
    """Kernels with no manager. All of the steps are in one graph, which spares them the host."""

    def layer(self, layer: int, turn: int, index: int) -> Tensor:
        raise NotImplementedError

    def commit(self, turn: int, index: int) -> None:
        """Keep `work.accepted[index]` tokens of the requests in `work.slots[turn]`."""

    def _run(self, turns: int) -> Tensor:
        for index in range(self.work.case.steps):
            for turn in range(turns):
                self.work.before_step()
                first = self.layer(0, turn, index)
                for layer in range(1, self.work.layers):
                    self.layer(layer, turn, index)
                self.commit(turn, index)
                self.work.after_step(index, first)
        return first

    def first_pass(self) -> Tensor:
        return self._run(1)

    def timed_pass(self) -> Callable[[], object]:
        case = self.work.case
        return capture(functools.partial(self._run, case.turns), case.device)


def measure_steps(
    case: Case, kind: type[Contestant] = Ours, *, repeats: int = 5, **options: Any
) -> dict[str, float]:
    """Microseconds per layer and step, and the last step's error. `repeats=0` only compiles.

    `options` go to the contestant: for ours, they are fields of `CacheConfig`.
    """
    work = Workload(case, None if repeats or kind.counts_layers else min(case.layers, 2))
    contestant = kind(work, **options)
    tokens, answer = expected(work, kind.rounds_convolution)
    output = contestant.first_pass().reshape(-1, *answer.shape[1:])
    error = relative_error(output[tokens], answer)
    if not repeats:
        return {"error": error}
    time = device_time(contestant.timed_pass(), case.device, repeats)
    contestant.check()
    return {"us": time / (case.steps * case.turns * case.layers), "error": error}
