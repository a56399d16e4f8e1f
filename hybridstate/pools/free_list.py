"""Which of a pool's numbered places are free."""

from collections.abc import Container


class FreeList(list[int]):
    """A stack: `pop` hands out low numbers first, and after that the number appended last."""

    def __init__(self, size: int, taken: Container[object] = ()) -> None:
        super().__init__(number for number in reversed(range(size)) if number not in taken)
