"""Checkpoints hold the state at exactly their position, and their slots are accounted for."""

import pytest

from hybridstate import CapacityError, Extend, StepError, Verify
from tests.harness.catalogue import cases
from tests.harness.token_driver import TokenDriver, text

TREE = [-1, 0, 0, 2, 2, 4, 1, 5]


def start(case, **changes):
    usual = {"layers": [0], "checkpoint_interval": 64, "num_checkpoints": 4}
    return TokenDriver(case(**usual | changes))


def assert_checkpoints(driver, request, positions):
    found = driver.cache.checkpoints(request)
    assert list(found) == positions
    for position, slot in found.items():
        driver.check_slot(slot, driver.tokens(request)[:position])


@cases("recurrent-only")
@pytest.mark.parametrize("rollback", ["ring", "snapshot"])
def test_crossing_landing_on_and_stopping_short_of_a_multiple(case, rollback):
    driver = start(case, rollback=rollback, num_checkpoints=5, max_requests=5)
    driver.plant("crosses", text(62))
    for request in ("lands", "short", "tree", "final"):
        driver.fork("crosses", request)
    rows = [Verify(name, 4) for name in ("crosses", "lands", "short")]
    driver.step([*rows, Verify("tree", 8, TREE), Extend("final", 5)], [4, 2, 1, 8], on_device=True)
    for request in driver.expected:
        assert_checkpoints(driver, request, [] if request == "short" else [64])
    driver.free(*driver.expected)
    driver.check_idle()


@cases("recurrent-only", interpret=())
def test_the_few_rows_that_cross_are_found_among_many(case):
    driver, crossing = start(case, num_checkpoints=70, max_requests=70), (0, 5, 63, 64, 69)
    driver.plant(0, text(62))
    for request in range(1, 70):
        driver.fork(0, request)
    counts = [3 if request in crossing else 1 for request in range(70)]
    driver.step([Verify(request, 4) for request in range(70)], counts, on_device=True)
    for request in range(70):
        assert_checkpoints(driver, request, [64] * (request in crossing))


@cases("recurrent-only")
def test_packed_prompts_count_from_their_own_starts(case):
    driver = start(case)
    driver.allocate("a", "b")
    driver.step([Extend("a", 21), Extend("b", 70)])
    assert_checkpoints(driver, "a", [])
    assert_checkpoints(driver, "b", [64])


@cases("recurrent-only", interpret=())
@pytest.mark.parametrize("framed", [False, True])
def test_every_multiple_is_kept_while_only_the_device_knows_the_lengths(case, framed):
    driver = start(case, checkpoint_interval=8, num_checkpoints=16, max_step_tokens=16)
    frame = driver.cache.frame(2, 8) if framed else None
    driver.allocate("a")
    counts = [1, 0, 1, 8, 8, 2, 1, 1, 1, 8, 6, 8, 3, 8, 8, 8, 4, 8]
    for count in counts:
        driver.step([Verify("a", 8)], [count], frame=frame, on_device=True)
    assert_checkpoints(driver, "a", list(range(8, sum(counts) + 1, 8)))


@cases("recurrent-only", interpret=())
def test_a_fork_of_uncertain_length_claims_no_checkpoint_from_before_it(case):
    driver = start(case, checkpoint_interval=8)
    driver.allocate("a")
    driver.step([Extend("a", 5)])
    driver.step([Verify("a", 8)], [6], on_device=True)
    driver.fork("a", "b")
    driver.step([Extend("b", 6)])
    assert_checkpoints(driver, "b", [16])


@cases("recurrent-only", interpret=())
def test_too_few_slots_keep_the_latest_and_leave_room_for_requests(case):
    driver = start(case, checkpoint_interval=8, num_checkpoints=2)
    driver.allocate("a")
    driver.step([Extend("a", 35)])
    assert_checkpoints(driver, "a", [24, 32])
    driver.allocate("b", "c", "d")
    driver.step([Extend("a", 6)])
    assert_checkpoints(driver, "a", [32, 40])
    driver.cache.write("a", driver.cache.read("b"))
    assert driver.cache.checkpoints("a") == {}


@cases("recurrent-only", interpret=())
def test_a_named_slot_is_kept_until_it_is_adopted_or_given_back(case):
    driver = start(case, checkpoint_interval=None, num_checkpoints=0, max_requests=3)
    cache, tokens = driver.cache, text(4)
    driver.allocate("a")
    trial = driver.begin([Verify("a", 4, checkpoint=(2, 1))], tokens={"a": tokens})
    driver.allocate("b")
    assert cache.slot("b") == 2
    with pytest.raises(CapacityError, match="free_checkpoint"):
        cache.allocate("c")
    for call in (lambda: cache.allocate("c", 1, 2), lambda: cache.free_checkpoint(1)):
        with pytest.raises(StepError, match="open step"):
            call()
    with pytest.raises(StepError, match="in use"):
        cache.begin_step([Extend("b", 3, checkpoint=(1, 1))])
    driver.promote(driver.run(trial), [3])
    driver.free("a")
    cache.allocate("c", slot=1, num_tokens=2)
    driver.assume("c", tokens[:2])
    driver.step([Extend("c", 20, checkpoint=(13, 0))])
    driver.check_slot(0, driver.tokens("c")[:13])
    driver.free("b", "c")
    assert cache.free_slots == 2
    cache.free_checkpoint(0)
    with pytest.raises(StepError, match="no named checkpoint"):
        cache.free_checkpoint(0)
    driver.check_idle()


@cases("recurrent-only", interpret=())
def test_an_aborted_prompt_leaves_no_checkpoint(case):
    driver = start(case)
    driver.allocate("a")
    driver.cache.abort(driver.cache.begin_step([Extend("a", 70)]))
    with pytest.raises(StepError, match="lost its state"):
        driver.cache.store_prefix("a", text(70))
    driver.free("a")
    driver.check_idle()
