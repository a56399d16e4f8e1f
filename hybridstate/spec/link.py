"""The part of the worker that tells the drafter what has happened."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch

from hybridstate.errors import StepError
from hybridstate.pools.staging import upload
from hybridstate.spec.ahead import Meanwhile
from hybridstate.spec.batch import NO_GUESS
from hybridstate.spec.drafter import Committed, Drafter
from hybridstate.spec.neural import NeuralDrafter
from hybridstate.spec.request import Request
from hybridstate.spec.verifier import Verified

#: The worker that each drafter was last attached to, by the drafter's id.
_attached: "WeakValueDictionary[int, Any]" = WeakValueDictionary()


class DrafterLink:
    """Calls a drafter's hooks, if there is a drafter.

    While the worker chooses not to draft, it holds the committed tokens back and hands over
    several steps' at once. A network takes those in for about the cost of one step's.
    """

    def __init__(self, drafter: Drafter | None) -> None:
        self.drafter = drafter
        #: The target's hidden and inner states in each step that is held back.
        self._held: list[tuple[Any, Any]] = []
        #: Where each request's tokens lie among all of those steps' rows, and how many those are.
        self._places: dict[Request, list[int]] = {}
        self._rows = 0

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        return () if self.drafter is None else tuple(self.drafter.hidden_layers)

    def attach(self, worker: Any) -> None:
        """Attach the drafter, also when another worker has used it since."""
        if self.drafter is not None and _attached.get(id(self.drafter)) is not worker:
            self.drafter.attach(worker)
            _attached[id(self.drafter)] = worker

    def detach(self, worker: Any) -> None:
        self._held, self._rows = [], 0
        if self.drafter is not None and _attached.get(id(self.drafter)) is worker:
            del _attached[id(self.drafter)]
            self.drafter.detach()

    def draft(self, requests: Sequence[Request], width: int | None) -> object:
        """`width` is what the worker has chosen for this step, or None if it does not choose."""
        if self.drafter is None or width == 1:
            return [NO_GUESS] * len(requests)
        self._hand_over_all()
        self.drafter.step_width = width
        return self.drafter.draft(tuple(requests))

    def meanwhile(self, requests: Sequence[Request]) -> Meanwhile | None:
        """What the drafter can do while the device runs the step of these rows."""
        drafter = self.drafter
        if drafter is not None and len(self._held) >= drafter.width:
            return lambda accepted: self._hand_over_all()
        if isinstance(drafter, NeuralDrafter) and drafter.can_draft_ahead(requests):
            return lambda accepted: drafter.draft_ahead(requests, accepted) if accepted else None
        return None

    def after_accept(self, requests: Sequence[Request], verified: Verified, *, hold: bool) -> None:
        """With `hold`, each request has committed one token."""
        if self.drafter is None or not requests:
            return
        if not hold:
            self.drafter.after_accept(self._committed(requests, verified))
            return
        for request in requests:
            place = self._rows + verified.outcomes[request].first
            self._places.setdefault(request, []).append(place)
        # The next replay of the graph will write over its results.
        rows, (hidden, inner) = place + 1 - self._rows, self._states(verified)
        self._held.append((_copy_of(hidden, rows), _copy_of(inner, rows)))
        self._rows += rows

    def after_prompt(self, requests: Sequence[Request], verified: Verified) -> None:
        if self.drafter is not None and requests:
            self.drafter.after_prompt(self._committed(requests, verified))

    def hand_over(self, requests: Iterable[Request]) -> None:
        """Tell the drafter of the tokens that were held back for these requests."""
        runs = {
            request: self._places.pop(request) for request in requests if request in self._places
        }
        if self.drafter is None or not runs:
            return
        places = [place for run in runs.values() for place in run]
        hidden, inner = (
            None if parts[0] is None else _rows_of(torch.cat(parts), places)
            for parts in zip(*self._held, strict=True)
        )
        tokens = [_newest(request, len(run)) for request, run in runs.items()]
        self.drafter.after_accept(Committed(list(runs), tokens, hidden, inner))

    def fork(self, source: Request, request: Request) -> None:
        if self.drafter is not None:
            self.drafter.fork(source, request)

    def preempt(self, requests: Sequence[Request]) -> None:
        if self.drafter is not None:
            self.hand_over(requests)
            self.drafter.preempt(requests)

    def resume(self, requests: Sequence[Request]) -> None:
        if self.drafter is not None:
            self.drafter.resume(requests)

    def release(self, request: Request) -> None:
        self._places.pop(request, None)
        if self.drafter is not None:
            self.drafter.release(request)

    def _hand_over_all(self) -> None:
        self.hand_over(list(self._places))
        self._held, self._rows = [], 0

    def _committed(self, requests: Sequence[Request], verified: Verified) -> Committed:
        outcomes = [verified.outcomes[request] for request in requests]
        tokens = [_newest(r, len(own.nodes)) for r, own in zip(requests, outcomes, strict=True)]
        places = [outcome.first + node for outcome in outcomes for node in outcome.nodes]
        hidden, inner = self._states(verified)
        return Committed(requests, tokens, _rows_of(hidden, places), _rows_of(inner, places))

    def _states(self, verified: Verified) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The step's hidden and inner states, as far as the drafter wants them."""
        if self.drafter is None or not self.drafter.needs_hidden:
            return None, verified.inner
        if verified.hidden is None:
            raise StepError("the drafter needs hidden states, and the model returned none")
        return verified.hidden, verified.inner


def _newest(request: Request, count: int) -> list[int]:
    return request.tokens(request.num_cached - count, request.num_cached)


def _copy_of(states: torch.Tensor | None, rows: int) -> torch.Tensor | None:
    return None if states is None else states[:rows].clone()


def _rows_of(states: torch.Tensor | None, places: list[int]) -> torch.Tensor | None:
    return None if states is None else states[upload(places, states.device)]
