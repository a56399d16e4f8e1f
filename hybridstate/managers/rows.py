"""The rows that a caller puts in a step."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, ClassVar


@dataclass(slots=True)
class Extend:
    """`length` final tokens of a request: a prompt, a chunk of one, or one decoded token.

    `start` is the position of the first one. If it is given and is not the request's length, the
    step is refused. `checkpoint=(position, slot)` keeps the state after `position` tokens in that
    slot, if this row reaches it. With None for the slot, it is one of the cache's own checkpoints.
    """

    request: Hashable
    length: int
    _: KW_ONLY
    checkpoint: tuple[int, int | None] | None = None
    start: int | None = None

    parents: ClassVar[None] = None
    if TYPE_CHECKING:

        @property
        def width(self) -> int: ...


# Both kinds of row have a `width`. This alias is as quick as the field, and a property is not.
Extend.width = Extend.length  # type: ignore[assignment,method-assign,misc]


@dataclass(slots=True)
class Verify:
    """`width` tokens that wait for `promote`, the first (the last step's bonus token) included.

    They are a chain, or the tree whose `parents` has -1 for the root and then, for each other node,
    an earlier one. `start` is as in `Extend`. So is `checkpoint`, but it counts only the accepted
    tokens, and must name its slot.
    """

    request: Hashable
    width: int
    parents: Sequence[int] | None = None
    _: KW_ONLY
    checkpoint: tuple[int, int] | None = None
    start: int | None = None


RequestRow = Extend | Verify
