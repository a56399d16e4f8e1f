"""The parts that hold requests and steps, each without a manager."""

import numpy as np
import pytest

from hybridstate import CapacityError, Extend, StepError, Verify
from hybridstate.kernels import Buffers
from hybridstate.kernels import rows as table
from hybridstate.managers.guard import Guard
from hybridstate.managers.packing import Packer
from hybridstate.managers.phases import CLOSED, STATUSES, Phase, moved
from hybridstate.managers.requests import Lengths, Requests, Status
from hybridstate.managers.step import RECUR
from hybridstate.managers.steps import Steps
from tests.harness.catalogue import HYBRID


def requests_of(buffers, names):
    requests = Requests(buffers)
    for slot, name in enumerate(names):
        requests.add(name, requests.free_rings.pop(), slot)
    return requests


def test_a_ring_that_was_taken_but_never_entered_comes_back():
    requests = requests_of(Buffers(HYBRID, "cpu"), "abc")
    requests.free_rings.pop()
    with pytest.raises(CapacityError, match="max_requests=4"):
        requests.require_room("d")
    requests.rebuild()
    assert requests.free_rings == [3] and requests.ids == {0: "a", 1: "b", 2: "c"}


def test_a_report_narrows_the_bounds_unless_the_ring_has_a_new_request():
    lengths, rings, widths = Lengths(2), np.arange(2), np.array([4, 4])
    lengths.offer(rings, widths, 4, None)
    offered = lengths.offer(rings, widths, 4, None)
    lengths.start(1, 20, 20)
    lengths.learn(rings, offered, np.array([1, 3]), lengths.serial)
    assert (lengths.lower.tolist(), lengths.upper(rings).tolist()) == ([1, 20], [5, 20])
    assert lengths.ceiling >= 20


def test_packing_reuses_only_what_has_not_changed():
    packer = Packer(HYBRID, requests_of(Buffers(HYBRID, "cpu"), "ab"))
    first = packer.pack([Verify("a", 2), Extend("b", 9)])
    swapped = packer.pack([Verify("b", 2), Extend("a", 9)])
    final = packer.pack([Extend("b", 2), Extend("a", 9)])
    assert swapped.sizes is first.sizes and final.rings is swapped.rings
    assert (first.rings.tolist(), swapped.rings.tolist()) == ([0, 1], [1, 0])
    assert first.sizes.fields[:, table.KIND].tolist() == [table.VERIFY, table.PROMPT]
    assert final.sizes.fields[:, table.KIND].tolist() == [table.EXTEND, table.PROMPT]


def test_a_subclass_of_verify_packs_as_verify_does_even_after_a_prompt():
    class Draft(Verify):
        pass

    packer = Packer(HYBRID, requests_of(Buffers(HYBRID, "cpu"), "ab"))
    for kind in (Verify, Draft):
        packer.pack([Extend("a", 9), Extend("b", 1)])
        sizes = packer.pack([kind("a", 2), kind("b", 3)]).sizes
        columns = [table.KIND, table.FIRST, table.WIDTH, table.VERIFIES_BEFORE, table.KEPT]
        found = sizes.fields[:, columns].tolist()
        assert found == [[table.VERIFY, 0, 2, 0, 0], [table.VERIFY, 2, 3, 1, 0]]
        assert (sizes.finals, sizes.kinds, sizes.num_tokens) == (None, table.VERIFY, 5)


def test_a_step_that_is_over_stays_over():
    assert set(STATUSES) == set(Phase)
    for phase in set(CLOSED) - {Phase.NEW}:
        for to in Phase:
            with pytest.raises(AssertionError, match=f"from {phase.name}"):
                moved(phase, to)


def test_a_steps_phase_sets_the_status_of_its_requests():
    buffers = Buffers(HYBRID, "cpu")
    requests = requests_of(buffers, "ab")
    steps = Steps(buffers, Guard(buffers), requests, {0: RECUR})
    packed = steps.packer.pack([Verify("a", 2), Extend("b", 3)])
    step = steps.begin(packed, steps.admit(packed, None))
    assert requests.status[:2].tolist() == [Status.UNPROMOTED, Status.UNFINISHED]
    steps.move(step, Phase.RAN)
    assert requests.status[:2].tolist() == [Status.UNPROMOTED, Status.READY]
    steps.abort(step)
    assert requests.status[:2].tolist() == [Status.READY, Status.LOST] and step.lane is None
    with pytest.raises(StepError, match="'a', 'b' was aborted"):
        steps.newest()
