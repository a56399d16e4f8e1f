"""Shared memory and unfinished work, for Triton's interpreter, which has neither.

Work is put off until it is awaited, so a missing wait gives wrong numbers here as it may on a GPU.
"""

from collections.abc import Callable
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


class Copies:
    """The copies to shared memory that are on their way, in batches. The last batch is open."""

    batches: ClassVar[list[list[tuple[Room, tl.tensor]]]] = [[]]

    def start(self, room: Room, x: tl.tensor) -> None:
        room.store(widen(x) * float("nan"))
        self.batches[-1].append((room, x))

    def end_batch(self) -> None:
        self.batches.append([])

    def wait(self, later_batches: int) -> None:
        while len(self.batches) > later_batches + 1:
            for room, x in self.batches.pop(0):
                room.store(x)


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
