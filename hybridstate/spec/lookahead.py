"""Starts a step of plain decoding from tokens that are still on the device.

The device then runs one step while the host hands out the tokens of the one before. A step that has
started early commits nothing until its turn, so it can be discarded if the model changes, or if
anyone else calls the cache.
"""

from collections.abc import Hashable, Sequence
from typing import cast

from torch import Tensor

from hybridstate.managers.guard import Guard
from hybridstate.managers.step import StepRecord
from hybridstate.pools.staging import upload
from hybridstate.spec.ahead import Meanwhile
from hybridstate.spec.ambient import precision
from hybridstate.spec.guard import CallGuard
from hybridstate.spec.request import Request
from hybridstate.spec.verifier import Started, Verified, Verifier


class Lookahead:
    def __init__(self, verifier: Verifier, worker_guard: CallGuard) -> None:
        self._verifier, self._worker_guard = verifier, worker_guard
        self._has_cache_to_itself = True
        self._early: Started | None = None
        self._started_under: Hashable = None

    @property
    def is_possible(self) -> bool:
        """Without graphs the host is the slower, and a snapshot would cost more than is gained.

        A request that stops is already in the next step, so its state could not be stored.
        """
        config = self._verifier.cache.config
        is_light = config.rollback == "ring" and not config.num_checkpoints
        return is_light and self._has_cache_to_itself and self._verifier.runner.use_graphs

    def under_way(self, layers: tuple[int, ...]) -> list[Request]:
        """The unfinished requests of the step that has started early, if that still holds."""
        rows = self._early.requests if self._early else ()
        requests = [request for request in rows if request.finish_reason is None]
        if requests and self._started_under == self._conditions(layers):
            return requests
        self.discard()
        return []

    def decode(
        self,
        requests: Sequence[Request],
        following: Sequence[Request],
        layers: tuple[int, ...],
        meanwhile: Meanwhile | None,
    ) -> Verified:
        """Finish a step of `requests`. Before the wait, start the next for those `following`."""
        started = self._take_early() or self._verifier.start(requests, layers, None)

        def go_on(tokens: Tensor) -> None:
            if following:
                roots = _tokens_of(following, started.requests, tokens)
                self._early = self._verifier.start(following, layers, roots)
                self._started_under = self._conditions(layers)
                _guard_of(self._early).before_call = self._make_way
            if meanwhile:
                meanwhile(None)

        return self._verifier.finish(started, go_on)

    def discard(self) -> None:
        if early := self._take_early():
            self._verifier.cache.abort(early.step)

    def _take_early(self) -> Started | None:
        early, self._early = self._early, None
        if early:
            _guard_of(early).before_call = None
        return early

    def _make_way(self) -> None:
        """A program that calls the cache between steps may well do so after each one."""
        if not self._worker_guard.is_busy:
            self._has_cache_to_itself = False
            self.discard()

    def _conditions(self, layers: tuple[int, ...]) -> Hashable:
        return self._verifier.watch.revision, layers, precision(self._verifier.cache.device)


def _guard_of(started: Started) -> Guard:
    return cast(StepRecord, started.step).guard


def _tokens_of(wanted: Sequence[Request], rows: Sequence[Request], tokens: Tensor) -> Tensor:
    """A row that has failed gets a harmless token, since its request is about to end."""
    if len(wanted) < len(rows):
        numbers = {request: row for row, request in enumerate(rows)}
        tokens = tokens[upload([numbers[request] for request in wanted], tokens.device)]
    return tokens[: len(wanted)].clamp(min=0)
