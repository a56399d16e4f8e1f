"""Which of a pool's numbered places are free."""


class FreeList:
    """Hands out low numbers first, then the last returned; any free number can be named too."""

    def __init__(self, size: int) -> None:
        self._free = dict.fromkeys(reversed(range(size)))

    def __len__(self) -> int:
        return len(self._free)

    def __contains__(self, number: int) -> bool:
        return number in self._free

    def next(self) -> int:
        return next(reversed(self._free))

    def take(self, number: int | None = None) -> int:
        if number is None:
            return self._free.popitem()[0]
        del self._free[number]
        return number

    def give(self, number: int) -> None:
        self._free[number] = None
