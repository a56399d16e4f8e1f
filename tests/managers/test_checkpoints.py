"""Checkpoints hold the state at exactly their position, and their slots are accounted for."""

import pytest

from hybridstate import CapacityError, Extend, StepError, Verify
from tests.harness.hybrid_rig import Rig, config, text

TREE = [-1, 0, 0, 2, 2, 4, 1, 5]


def recurrent(**options):
    defaults = {"layers": [0], "attention": None, "checkpoint_interval": 64, "num_checkpoints": 4}
    return config(**{**defaults, **options})


def assert_slot(rig, slot, tokens):
    rig.assert_state(rig.cache.buffers["conv"][:, slot], rig.cache.buffers["ssm"][:, slot], tokens)


def assert_checkpoints(rig, request, positions):
    found = rig.cache.checkpoints(request)
    assert list(found) == positions
    for position, slot in found.items():
        assert_slot(rig, slot, rig.history[request][:position])


@pytest.mark.parametrize("rollback", ["ring", "snapshot"])
def test_crossing_landing_on_and_stopping_short_of_a_multiple(rollback, backend):
    rig = Rig(recurrent(rollback=rollback, num_checkpoints=5, max_requests=5), **backend)
    rig.plant("crosses", text(62))
    for request in ("lands", "short", "tree", "final"):
        rig.fork("crosses", request)
    names = ("crosses", "lands", "short")
    rows = [(Verify(name, 4), text(4, seed)) for seed, name in enumerate(names)]
    rows += [(Verify("tree", 8, TREE), text(8, 3)), (Extend("final", 5), text(5, 4))]
    rig.step(rows, [3, 1, 0, 7], on_device=True)
    for request in rig.history:
        assert_checkpoints(rig, request, [] if request == "short" else [64])
    rig.free(*rig.history)
    rig.assert_idle()


def test_the_few_rows_that_cross_are_found_among_many(device):
    rig, crossing = Rig(recurrent(num_checkpoints=70, max_requests=70), device), (0, 5, 63, 64, 69)
    rig.plant(0, text(62))
    for request in range(1, 70):
        rig.fork(0, request)
    rows = [(Verify(request, 4), text(4, request)) for request in range(70)]
    rig.step(rows, [2 * (request in crossing) for request in range(70)], on_device=True)
    for request in range(70):
        assert_checkpoints(rig, request, [64] * (request in crossing))


def test_packed_prompts_count_from_their_own_starts(backend):
    rig = Rig(recurrent(), **backend)
    rig.allocate("a", "b")
    rig.step([(Extend("a", 21), text(21)), (Extend("b", 70), text(70, 1))])
    assert_checkpoints(rig, "a", [])
    assert_checkpoints(rig, "b", [64])


@pytest.mark.parametrize("framed", [False, True])
def test_every_multiple_is_kept_while_only_the_device_knows_the_lengths(framed, device):
    rig = Rig(recurrent(checkpoint_interval=8, num_checkpoints=16, max_step_tokens=16), device)
    frame = rig.cache.frame(2, 8) if framed else None
    rig.allocate("a")
    for seed, leaf in enumerate([0, -1, 0, 7, 7, 1, 0, 0, 0, 7, 5, 7, 2, 7, 7, 7, 3, 7]):
        rig.step([(Verify("a", 8), text(8, seed))], [leaf], frame=frame, on_device=True)
    assert_checkpoints(rig, "a", list(range(8, len(rig.history["a"]) + 1, 8)))


def test_a_fork_of_uncertain_length_claims_no_checkpoint_from_before_it(device):
    rig = Rig(recurrent(checkpoint_interval=8), device)
    rig.allocate("a")
    rig.extend("a", text(5))
    rig.verify("a", text(8, 1), 5, on_device=True)
    rig.fork("a", "b")
    rig.extend("b", text(6, 2))
    assert_checkpoints(rig, "b", [16])


def test_too_few_slots_keep_the_latest_and_leave_room_for_requests(device):
    rig = Rig(recurrent(checkpoint_interval=8, num_checkpoints=2), device)
    rig.allocate("a")
    rig.extend("a", text(35))
    assert_checkpoints(rig, "a", [24, 32])
    rig.allocate("b", "c", "d")
    rig.extend("a", text(6, 1))
    assert_checkpoints(rig, "a", [32, 40])
    rig.cache.write("a", rig.cache.read("b"))
    assert rig.cache.checkpoints("a") == {}


def test_a_named_slot_is_kept_until_it_is_adopted_or_given_back(device):
    rig = Rig(recurrent(checkpoint_interval=None, num_checkpoints=0, max_requests=3), device)
    cache, tokens = rig.cache, text(4)
    rig.allocate("a")
    rows = [(Verify("a", 4, checkpoint=(2, 1)), tokens)]
    step = cache.begin_step([rows[0][0]])
    assert cache.allocate("b") == 2
    with pytest.raises(CapacityError, match="free_checkpoint"):
        cache.allocate("c")
    for call in (lambda: cache.allocate("c", 1, 2), lambda: cache.free_checkpoint(1)):
        with pytest.raises(StepError, match="open step"):
            call()
    with pytest.raises(StepError, match="in use"):
        cache.begin_step([Extend("b", 3, checkpoint=(1, 1))])
    rig.layers(step, rig.packed(rows, 4))
    cache.promote(step, [3])
    cache.free("a")
    cache.allocate("c", slot=1, num_tokens=2)
    rig.history = {"b": [], "c": tokens[:2]}
    rig.extend("c", text(20, 1), checkpoint=(13, 0))
    assert_slot(rig, 0, rig.history["c"][:13])
    rig.free("b", "c")
    assert cache.free_slots == 2
    cache.free_checkpoint(0)
    with pytest.raises(StepError, match="no named checkpoint"):
        cache.free_checkpoint(0)
    rig.assert_idle()


def test_an_aborted_prompt_leaves_no_checkpoint(device):
    rig = Rig(recurrent(), device)
    rig.allocate("a")
    rig.cache.abort(rig.cache.begin_step([Extend("a", 70)]))
    with pytest.raises(StepError, match="lost its state"):
        rig.cache.store_prefix("a", text(70))
    rig.free("a")
    rig.assert_idle()
