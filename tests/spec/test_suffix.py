from hypothesis import given, settings
from hypothesis import strategies as st

from hybridstate.spec import Request, SuffixDrafter
from hybridstate.spec.suffix import SuffixAutomaton


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=40))
def test_the_automaton_finds_the_longest_earlier_suffix(tokens):
    automaton = SuffixAutomaton()
    for size, token in enumerate(tokens, 1):
        automaton.append(token)
        text = bytes(tokens[:size])
        length = max(n for n in range(size) if text[size - n :] in text[:-1])
        assert automaton.match() == (length, text.find(text[size - length :]) + length)


def test_each_request_gets_its_own_width():
    requests = [
        Request(0, [1, 2, 3, 4, 5, 6, 7, 8, 1, 2], 99, [3]),
        Request(1, [1, 2, 3, 4], 99, [1]),
        Request(2, [1, 2, 3], 99, [4]),
        Request(3, [7, 8, 7, 8, 7], 99, [8]),
        Request(4, [7, 8, 7, 8, 7], 3, [8]),
    ]
    drafts = SuffixDrafter(width=6).draft(requests)
    assert drafts == [[4, 5, 6, 7, 8], [2, 3], [], [7, 8, 7, 8, 7], [7]]
    assert SuffixDrafter(min_match=2).draft(requests[1:2]) == [[]]


def test_a_long_repetitive_prompt_stays_linear_in_size():
    automaton = SuffixAutomaton()
    for token in [0] + [1] * 20_000:
        automaton.append(token)
    assert automaton.match() == (19_999, 20_000)
    assert sum(map(len, automaton.edges)) <= 3 * len(automaton.text)
