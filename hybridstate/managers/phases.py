"""The life of a step: its phases, the moves between them, and what each means for its requests."""

from enum import IntEnum, auto

from hybridstate.errors import StepError
from hybridstate.managers.requests import Status


class Phase(IntEnum):
    #: It has no rows yet. A frame's step comes back here whenever the frame is refilled.
    NEW = auto()
    #: Its table is on the device, and no layer has run.
    BEGUN = auto()
    #: A captured graph runs its layers. The host cannot see the replay, so the device checks it.
    REPLAYED = auto()
    #: As REPLAYED, but the graph promotes it too.
    REPLAYED_AND_PROMOTED = auto()
    RUNNING = auto()
    #: Every layer has run. A step without Verify rows needs nothing more.
    RAN = auto()
    PROMOTED = auto()
    ABORTED = auto()
    #: All its requests were freed, and another step needed its table.
    DROPPED = auto()


_IN_A_GRAPH = {Phase.REPLAYED, Phase.REPLAYED_AND_PROMOTED}
_ONWARD = {Phase.RUNNING, Phase.RAN, Phase.PROMOTED, Phase.ABORTED}
_MOVES: dict[Phase, set[Phase]] = {
    Phase.NEW: {Phase.BEGUN, *_IN_A_GRAPH, Phase.RAN, Phase.ABORTED},
    Phase.BEGUN: _ONWARD | {Phase.DROPPED},
    Phase.REPLAYED: _ONWARD,
    Phase.REPLAYED_AND_PROMOTED: _ONWARD,
    Phase.RUNNING: _ONWARD | {Phase.DROPPED},
    Phase.RAN: _ONWARD | {Phase.DROPPED},  # A step of Verify rows may run its layers again.
    Phase.PROMOTED: set(),
    Phase.ABORTED: set(),
    Phase.DROPPED: set(),
}
#: The phases in which a step is begun, but none of its layers has been called.
UNTOUCHED = frozenset({Phase.BEGUN, *_IN_A_GRAPH})
#: The phases in which a step has no layer left to run.
COMPLETE = frozenset({Phase.RAN, *_IN_A_GRAPH})
#: The phases in which a step takes no calls, each with the reason.
CLOSED = {
    Phase.NEW: "has not begun; call begin_step([], frame=frame) first",
    Phase.PROMOTED: "is already promoted; begin a new one",
    Phase.ABORTED: "was aborted or interrupted; begin a new one",
    Phase.DROPPED: "was dropped, since all its requests were freed",
}
#: In each phase, the status of a Verify row's request and that of an Extend row's.
STATUSES = {
    phase: (int(of_verify), int(of_extend))  # numpy takes plain numbers much faster.
    for phase, of_verify, of_extend in [
        (Phase.NEW, Status.READY, Status.READY),
        (Phase.BEGUN, Status.UNPROMOTED, Status.UNFINISHED),
        (Phase.REPLAYED, Status.UNPROMOTED, Status.READY),
        (Phase.REPLAYED_AND_PROMOTED, Status.READY, Status.READY),
        (Phase.RUNNING, Status.UNPROMOTED, Status.UNFINISHED),
        (Phase.RAN, Status.UNPROMOTED, Status.READY),
        (Phase.PROMOTED, Status.READY, Status.READY),
        (Phase.ABORTED, Status.READY, Status.LOST),
        (Phase.DROPPED, Status.READY, Status.READY),
    ]
}


def moved(phase: Phase, to: Phase) -> Phase:
    """`to`. The callers have checked the order of calls, so any other move is a bug of ours."""
    assert to in _MOVES[phase], f"a step cannot go from {phase.name} to {to.name}"
    return to


def closed_error(phase: Phase, requests: str = "") -> StepError:
    whose = f" of {requests}" if requests else ""
    return StepError(f"the step{whose} {CLOSED[phase]}")
