"""An engine that keeps states in slots: the policy, `keep_slot`, `copy_from` and `start`."""

import pytest
import torch

from hybridstate import CapacityError, ConfigError, Extend, RecurrentCacheManager, StepError, Verify
from hybridstate.managers import SlotPolicy
from tests.harness.catalogue import Case, cases
from tests.harness.token_driver import STARTED, TokenDriver, start_request, text

CHECKPOINTS = {"num_slots": 8, "num_checkpoints": 3, "checkpoint_interval": 8}
recurrent = cases("recurrent-only", interpret=())


class FromTheTop(SlotPolicy):
    def __init__(self):
        self.uses, self.taken = [], set()

    def choose(self, candidates, request, use):
        self.uses.append((request, use))
        return max(candidates, default=None)

    def on_take(self, slot):
        assert slot not in self.taken
        self.taken.add(slot)

    def on_release(self, slot):
        self.taken.remove(slot)


def with_policy(policy):
    return type("Engine", (RecurrentCacheManager,), {"make_slot_policy": lambda self: policy})


def leave_a_state(driver, slot=None):
    """Returns a free slot in which a flushed request has left the state after `text(5)`."""
    driver.allocate("gone", slot=slot)
    driver.extend("gone", text(5))
    slot = driver.cache.slot("gone")
    driver.cache.flush(["gone"])
    driver.free("gone")
    return slot


def churn(driver, slot=None):
    """Take slots for a request, for its checkpoints and for a prefix."""
    driver.allocate("busy", slot=slot)
    driver.extend("busy", text(35, 1))
    stored = driver.cache.store_prefix("busy", text(35, 1))
    driver.free("busy")
    return stored


@recurrent
def test_one_policy_decides_every_slot(case):
    policy = FromTheTop()
    driver = TokenDriver(cache := case(with_policy(policy), **CHECKPOINTS))
    assert cache.keep_slot() == 7
    driver.allocate("a")
    driver.extend("a", text(10))
    assert cache.checkpoints("a") == {8: 5}
    cache.store_prefix("a", text(10))
    driver.check_slot(4, text(10))
    assert policy.uses == [(None, "kept"), ("a", "request"), ("a", "checkpoint"), ("a", "prefix")]
    assert policy.taken == {4, 5, 6, 7}
    driver.free("a")
    cache.clear_prefixes()
    cache.release_slot(7)
    assert not policy.taken


def test_a_policy_may_make_room_or_decline():
    class Evicting(SlotPolicy):
        def choose(self, candidates, request, use):
            if use == "checkpoint" or request == "unwanted":
                return None
            if not candidates:
                cache.release_slot(kept.pop())
            return super().choose(candidates, request, use)

    driver = TokenDriver(cache := Case("recurrent-only")(with_policy(Evicting()), **CHECKPOINTS))
    with pytest.raises(CapacityError, match=r"Evicting\.choose"):
        cache.allocate("unwanted")
    kept = [cache.keep_slot() for _ in range(8)]
    driver.allocate("a")
    driver.extend("a", text(20))
    assert (cache.slot("a"), cache.checkpoints("a")) == (7, {})
    with pytest.raises(ConfigError, match="SlotPolicy"):
        Case("recurrent-only")(with_policy(object()))


def test_a_policys_bad_answer_in_a_step_loses_nothing():
    class Careless(SlotPolicy):
        answers = iter([0, 1, 99])

        def choose(self, candidates, request, use):
            return next(self.answers, None) or super().choose(candidates, request, use)

    driver = TokenDriver(cache := Case("recurrent-only")(with_policy(Careless()), **CHECKPOINTS))
    driver.allocate("a")
    with pytest.raises(StepError, match="chosen slot"):
        cache.begin_step([Extend("a", 17)])
    driver.extend("a", text(17))
    assert list(cache.checkpoints("a")) == [8, 16]
    for position, slot in cache.checkpoints("a").items():
        driver.check_slot(slot, text(17)[:position])


@recurrent
def test_nothing_overwrites_a_kept_slot(case):
    driver = TokenDriver(cache := case(**CHECKPOINTS))
    slot = cache.keep_slot(leave_a_state(driver))
    assert cache.free_slots == 7 and churn(driver) == 35
    driver.allocate(*"abcd")
    driver.check_slot(slot, text(5))
    with pytest.raises(StepError, match="held by 'a'"):
        cache.keep_slot(cache.slot("a"))
    driver.free(*"abcd")
    cache.release_slot(slot)
    driver.check_idle()


def test_an_engine_that_names_every_slot_keeps_its_flushed_states():
    driver = TokenDriver(Case("recurrent-only")(**CHECKPOINTS))
    slot = leave_a_state(driver, slot=0)
    assert churn(driver, slot=7) == 35
    driver.check_slot(slot, text(5))


def test_flushed_slots_do_not_starve_the_checkpoints():
    driver = TokenDriver(cache := Case("recurrent-only")(**CHECKPOINTS))
    for _ in range(10):
        driver.allocate("a")
        cache.flush()
        driver.extend("a", text(9))
        assert list(cache.checkpoints("a")) == [8]
        driver.free("a")


def test_an_overridden_choose_slot_is_asked_for_checkpoints_too():
    class Engine(RecurrentCacheManager):
        def choose_slot(self, request):
            busy = {0, 1, *map(self.slot, self.requests)}
            return next(slot for slot in range(8) if slot not in busy)

    driver = TokenDriver(cache := Case("recurrent-only")(Engine, **CHECKPOINTS))
    cache.buffers["ssm"][:, :2] = 5
    with pytest.warns(RuntimeWarning, match="keep_slot"):
        assert churn(driver) == 35
    driver.allocate("a")
    driver.verify("a", text(8), 2)  # This arms a checkpoint, which then gives way to a request.
    driver.allocate("b")
    driver.extend("a", text(7, 1))
    assert (cache.buffers["ssm"][:, :2] == 5).all() and cache.checkpoints("a") == {}
    driver.finish()
    cache.keep_slot(4)
    with pytest.raises(StepError, match="it is kept"):
        cache.allocate("c")


@cases("recurrent-only", "gdn-snapshot", interpret=())
@pytest.mark.parametrize("source", ["free", "kept", "named", "own checkpoint", "live"])
def test_a_copy_leaves_its_source_as_it_is(case, source):
    driver = TokenDriver(cache := case(max_requests=4, **CHECKPOINTS))
    if source in ("free", "kept"):
        slot, tokens = leave_a_state(driver), text(5)
        slot = cache.keep_slot(slot) if source == "kept" else slot
    elif source == "live":
        slot, tokens = start_request(driver).cache.slot("a"), STARTED
    else:
        driver.allocate("a")
        driver.extend("a", text(10), checkpoint=(3, 7))
        slot, tokens = (7, text(3)) if source == "named" else (cache.checkpoints("a")[8], text(8))
    for request in "bc":
        assert cache.allocate(request, copy_from=slot, num_tokens=len(tokens)) != slot
        driver.assume(request, tokens)
        driver.verify(request, text(3, ord(request)), 2, start=len(tokens))
    driver.finish()


def test_a_copy_that_cannot_be_right_is_refused():
    driver = TokenDriver(cache := Case("recurrent-only")(num_slots=8))
    driver.allocate("a", "b", "c")
    driver.step([Extend("a", 5, checkpoint=(3, 7)), Extend("c", 1, checkpoint=(3, 5))])
    driver.begin([Verify("b", 4, checkpoint=(2, 6))])
    for options, message in [
        ({"copy_from": 7}, "needs num_tokens"),
        ({"copy_from": 7, "num_tokens": 4}, "after 3 tokens, not 4"),
        ({"copy_from": 0, "num_tokens": 4}, "after 5 tokens, not 4"),
        ({"copy_from": 5, "num_tokens": 3}, "did not reach"),
        ({"copy_from": 6, "num_tokens": 2}, "open step"),
        ({"copy_from": 1, "num_tokens": 2}, "not promoted"),
        ({"copy_from": 7, "num_tokens": 3, "slot": 7}, "the one to copy from"),
        ({"copy_from": 8, "num_tokens": 3}, "copy_from must"),
    ]:
        with pytest.raises(StepError, match=message):
            cache.allocate("new", **options)
    assert (cache.requests, cache.free_slots) == (("a", "b", "c"), 2)
    with pytest.raises(StepError, match="no keys or values"):
        Case("hybrid")().allocate("new", copy_from=0, num_tokens=3)


@recurrent
@pytest.mark.parametrize("on_device", [False, True])
def test_a_row_must_start_at_its_requests_length(case, on_device):
    driver = TokenDriver(cache := case())
    driver.allocate("a", "b")
    driver.extend("a", text(5), start=0)
    driver.verify("a", text(4), 2, on_device=on_device, start=5)
    for start in (0, 6, 8, 9):
        for kind in (Extend, Verify):
            with pytest.raises(StepError, match=f"'a' starts at {start}, but its state holds 7"):
                cache.begin_step([Extend("b", 1, start=0), kind("a", 1, start=start)])
    for start in (7.0, -1, torch.tensor([7, 7])):
        with pytest.raises(StepError, match="whole number"):
            cache.begin_step([Extend("a", 1, start=start)])
    driver.step([Extend("b", 1), Verify("a", 2, start=7)], [2])
    driver.finish()


@recurrent
@pytest.mark.parametrize("flushed_too_early", [False, True])
def test_a_slot_that_was_left_without_a_flush_is_not_copied(case, flushed_too_early):
    driver = TokenDriver(case())
    cache = driver.cache
    driver.allocate("gone")
    driver.extend("gone", text(20))
    if flushed_too_early:
        cache.flush(["gone"])
    driver.extend("gone", text(3))
    slot = cache.slot("gone")
    driver.free("gone")
    cache.keep_slot(slot)
    with pytest.raises(StepError, match="without a flush"):
        cache.allocate("next", copy_from=slot, num_tokens=23)
    assert "next" not in cache

    cache.buffers["ssm"][:, slot] = 1
    cache.keep_slot(slot)  # The engine has written a state of its own.
    cache.allocate("next", copy_from=slot, num_tokens=23)
    assert cache.read("next").ssm.eq(1).all()


@recurrent
def test_a_checkpoint_without_a_slot_needs_room_for_checkpoints(case):
    cache = case(num_checkpoints=0)
    cache.allocate("a")
    with pytest.raises(ConfigError, match="num_checkpoints"):
        cache.begin_step([Extend("a", 20, checkpoint=(10, None))])
