"""The interpreter's two groups of warps take turns, in the same order on every run."""

import time

import pytest

pytest.importorskip("triton")

from hybridstate.kernels.gpu.hopper.interpreted import SideBySide, Signals


def side_by_side(compute, fetch):
    SideBySide([(compute, ()), (fetch, ())], None, None)


def test_the_fetching_runs_ahead_but_never_beside_the_computing():
    filled, emptied, events = Signals(2), Signals(2), []

    def work(name):
        before = list(events)
        time.sleep(0.005)
        assert events == before
        events.append(name)

    def compute():
        for turn in range(4):
            filled.wait(turn % 2, turn // 2)
            work(f"read {turn}")
            emptied.arrive(turn % 2)

    def fetch():
        for turn in range(4):
            emptied.wait(turn % 2, turn // 2 - 1)
            work(f"fill {turn}")
            filled.arrive(turn % 2)

    side_by_side(compute, fetch)
    assert ", ".join(events) == "fill 0, fill 1, read 0, fill 2, read 1, fill 3, read 2, read 3"


def test_filling_a_set_that_was_not_given_back_is_an_error():
    filled = Signals(1)

    def fetch():
        filled.arrive(0)
        filled.arrive(0)

    with pytest.raises(RuntimeError, match="signalled again"):
        side_by_side(lambda: filled.wait(0, 0), fetch)


def finish():
    pass


def hang():
    Signals(1).wait(0, 0)


def fail():
    raise ValueError("the real cause")


@pytest.mark.parametrize(("compute", "fetch"), [(hang, hang), (hang, finish), (finish, hang)])
def test_a_wait_that_nobody_ends_is_an_error(compute, fetch):
    with pytest.raises(RuntimeError, match="never signalled"):
        side_by_side(compute, fetch)


@pytest.mark.parametrize(
    ("compute", "fetch"), [(fail, hang), (hang, fail), (fail, finish), (finish, fail)]
)
def test_an_error_is_not_hidden_by_the_wait_that_it_leaves_open(compute, fetch):
    with pytest.raises(ValueError, match="the real cause"):
        side_by_side(compute, fetch)
