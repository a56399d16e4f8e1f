"""Drafts copied from earlier in the same request."""

from collections.abc import Sequence

from hybridstate.config import MAX_LENGTH, MAX_WIDTH
from hybridstate.errors import whole_number
from hybridstate.spec.drafter import Drafter
from hybridstate.spec.request import Request

#: A longer match earns a longer draft.
DRAFTS_PER_MATCHED_TOKEN = 2


class SuffixAutomaton:
    """Every substring of a growing text, in amortised constant time and space per token."""

    def __init__(self) -> None:
        self.text: list[int] = []
        # Per state: its edges, suffix link, longest string, and where that first ended.
        self.edges: list[dict[int, int]] = [{}]
        self._link = [-1]
        self._length = [0]
        self._end = [0]
        self._last = 0

    def append(self, token: int) -> None:
        edges, link, length = self.edges, self._link, self._length
        self.text.append(token)
        state, new = self._last, self._add({}, 0, len(self.text), len(self.text))
        self._last = new
        while state >= 0 and token not in edges[state]:
            edges[state][token] = new
            state = link[state]
        if state < 0:
            return
        old = edges[state][token]
        if length[old] == length[state] + 1:
            link[new] = old
            return
        clone = self._add(dict(edges[old]), link[old], length[state] + 1, self._end[old])
        link[old] = link[new] = clone
        while state >= 0 and edges[state].get(token) == old:
            edges[state][token] = clone
            state = link[state]

    def match(self) -> tuple[int, int]:
        """The length of the longest suffix seen before, and the position after its first use."""
        state = max(self._link[self._last], 0)
        return self._length[state], self._end[state]

    def _add(self, edges: dict[int, int], link: int, length: int, end: int) -> int:
        self.edges.append(edges)
        self._link.append(link)
        self._length.append(length)
        self._end.append(end)
        return len(self._end) - 1


class SuffixDrafter(Drafter):
    """Finds the longest ending that the prompt or output has had before, and drafts its sequel.

    A match shorter than `min_match` drafts nothing.
    """

    def __init__(self, *, width: int = 8, min_match: int = 1) -> None:
        self.width = whole_number("width", width, 1, MAX_WIDTH)
        self.min_match = whole_number("min_match", min_match, 1, MAX_LENGTH)
        self._automata: dict[Request, SuffixAutomaton] = {}

    def draft(self, requests: Sequence[Request]) -> list[list[int]]:
        return [self._sequel(request) for request in requests]

    def release(self, request: Request) -> None:
        self._automata.pop(request, None)

    def _sequel(self, request: Request) -> list[int]:
        if request not in self._automata:
            self._automata[request] = SuffixAutomaton()
        automaton = self._automata[request]
        for token in request.tokens(len(automaton.text)):
            automaton.append(token)
        matched, start = automaton.match()
        if matched < self.min_match:
            return []
        count = min(self.width - 1, DRAFTS_PER_MATCHED_TOKEN * matched, request.remaining - 1)
        # A sequel that reaches the end of the text is a loop, and goes round again.
        period = len(automaton.text) - start
        return [automaton.text[start + index % period] for index in range(count)]
