"""Shared memory, unfinished work and warps, for Triton's interpreter, which has none of them.

Work is put off until it is awaited, so a missing wait gives wrong numbers here as it may on a GPU.
"""

import operator
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, ClassVar

import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import Parts, dot, widen


class Room:
    """A matrix in shared memory, or several to `index`."""

    def __init__(self, shape: Any, cells: Any = None, key: int = 0, turned: bool = False) -> None:
        self.shape, self._cells = shape, {} if cells is None else cells
        self._key, self._turned = key, turned

    def index(self, index: Any) -> "Room":
        return Room(self.shape[1:], self._cells, range(self.shape[0])[index])

    def permute(self, order: tuple[int, int]) -> "Room":
        shape = [self.shape[axis] for axis in order]
        return Room(shape, self._cells, self._key, not self._turned)

    def store(self, x: tl.tensor) -> None:
        self._cells[self._key] = tl.trans(x) if self._turned else x

    def load(self, layout: None = None) -> tl.tensor:
        return tl.trans(self._cells[self._key]) if self._turned else self._cells[self._key]


Copy = tuple[Room, tl.tensor]


class Copies:
    """The copies to shared memory that are on their way. Until they land, their rooms hold NaN."""

    _started: ClassVar[list[Copy]] = []

    def start(self, room: Room, x: tl.tensor) -> None:
        room.store(widen(x) * float("nan"))
        self._started.append((room, x))

    def take_started(self) -> list[Copy]:
        taken, self._started[:] = list(self._started), []
        return taken

    def wait(self) -> None:
        _land(self.take_started())


def _land(copies: Iterable[Copy]) -> None:
    for room, x in copies:
        room.store(x)


class Signals:
    """One for each set of rooms. The copies that an arrival reports land when it is awaited."""

    def __init__(self, sets: int) -> None:
        self.shape = (sets,)
        self._arrivals: list[list[Iterable[Copy]]] = [[] for _ in range(sets)]

    def arrive(self, index: Any, copies: Iterable[Copy] = ()) -> None:
        self._arrivals[index].append(copies)
        SideBySide.running.after_signal()

    def wait(self, index: Any, lap: Any) -> None:
        arrivals, lap = self._arrivals[index], operator.index(lap)
        while len(arrivals) <= lap:
            SideBySide.running.await_signal()
        if len(arrivals) > lap + 1:
            raise RuntimeError("a relay is signalled again before its last signal was awaited")
        if lap >= 0:
            _land(arrivals[lap])


class SideBySide:
    """Runs two functions by turns. The second gets as far ahead as its waits allow.

    It has a thread only to keep its place: the interpreter parses each function at its first call,
    and some Pythons cannot parse in two threads at once.
    """

    running: ClassVar["SideBySide"]

    def __init__(self, calls: Any, warps: Any, registers: Any) -> None:
        (compute, for_compute), (fetch, for_fetch) = calls
        SideBySide.running, self._computing = self, threading.current_thread()
        self._go_on: SimpleQueue[bool] = SimpleQueue()
        self._stopped: SimpleQueue[object] = SimpleQueue()
        with ThreadPoolExecutor(1) as pool:
            try:
                self._fetching = pool.submit(fetch, *for_fetch)
                self._fetching.add_done_callback(self._stopped.put)
                self._await_stop()
                compute(*for_compute)
            finally:
                self._go_on.put(False)
        self._fetching.result()

    def after_signal(self) -> None:
        if threading.current_thread() is self._computing and not self._fetching.done():
            self._go_on.put(True)
            self._await_stop()

    def await_signal(self) -> None:
        """Only the fetching may wait. While the other runs, it has already done all that it can."""
        if threading.current_thread() is not self._computing:
            self._stopped.put(None)
            if self._go_on.get():
                return
        raise RuntimeError("a relay is never signalled, which would hang a GPU")

    def _await_stop(self) -> None:
        self._stopped.get()
        if self._fetching.done():
            self._fetching.result()


class Product:
    """`total + left @ right`, which reads its rooms only when it is called."""

    def __init__(self, left: Parts, right: Parts, total: tl.tensor | Callable | None) -> None:
        self._factors, self._total = (left, right), total

    def __call__(self) -> tl.tensor:
        left, right = (
            Parts([widen(x.load() if isinstance(x, Room) else x) for x in terms], end)
            for terms, end in self._factors
        )
        return dot(left, right, self._total)
