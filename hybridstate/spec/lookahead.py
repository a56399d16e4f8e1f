"""Starts a step of plain decoding from tokens that are still on the device.

The device then runs one step while the host hands out the tokens of the one before. A step that has
started early commits nothing until its turn, so it can be discarded if the model changes.
"""

from collections.abc import Hashable, Sequence

from torch import Tensor

from hybridstate.pools.staging import upload
from hybridstate.spec.ahead import Meanwhile
from hybridstate.spec.ambient import precision
from hybridstate.spec.request import Request
from hybridstate.spec.verifier import Started, Verified, Verifier


class Lookahead:
    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        self._early: Started | None = None
        self._started_under: Hashable = None

    @property
    def is_possible(self) -> bool:
        """Without graphs the host is the slower, and a snapshot would cost more than is gained.

        A request that stops is already in the next step, so its state could not be stored.
        """
        config = self._verifier.cache.config
        is_light = config.rollback == "ring" and not config.num_checkpoints
        return is_light and self._verifier.runner.use_graphs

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
        started = self._early or self._verifier.start(requests, layers, None)
        self._early = None

        def go_on(tokens: Tensor) -> None:
            if following:
                roots = _tokens_of(following, started.requests, tokens)
                self._early = self._verifier.start(following, layers, roots)
                self._started_under = self._conditions(layers)
            if meanwhile:
                meanwhile(None)

        return self._verifier.finish(started, go_on)

    def discard(self) -> None:
        early, self._early = self._early, None
        if early:
            self._verifier.cache.abort(early.step)

    def _conditions(self, layers: tuple[int, ...]) -> Hashable:
        return self._verifier.watch.revision, layers, precision(self._verifier.cache.device)


def _tokens_of(wanted: Sequence[Request], rows: Sequence[Request], tokens: Tensor) -> Tensor:
    """A row that has failed gets a harmless token, since its request is about to end."""
    if len(wanted) < len(rows):
        numbers = {request: row for row, request in enumerate(rows)}
        tokens = tokens[upload([numbers[request] for request in wanted], tokens.device)]
    return tokens[: len(wanted)].clamp(min=0)
