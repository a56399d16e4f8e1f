"""What a cache knows of where a state comes from, and which states it refuses to take in."""

from dataclasses import replace

import pytest
import torch

from hybridstate import Extend, RequestState, StepError
from tests.harness.catalogue import Case, cases
from tests.harness.token_driver import TokenDriver, assert_same_state, text

TOKENS = text(10)


def started(case, **changes):
    driver = TokenDriver(case(num_checkpoints=4, checkpoint_interval=8, num_slots=9, **changes))
    driver.allocate("a")
    driver.extend("a", TOKENS)
    return driver, driver.cache


# Each of these takes request "a" to "heir", and calls `meanwhile` on the way.


def by_fork(cache, meanwhile):
    meanwhile()
    cache.fork("a", "heir")


def by_offload(cache, meanwhile):
    cache.fork("a", "heir")
    away = cache.offload(["heir"])
    meanwhile()
    cache.restore(away)


def by_write(cache, meanwhile):
    state = cache.read("a")
    meanwhile()
    cache.allocate("heir")
    cache.write("heir", state)


def by_adoption(cache, meanwhile):
    slot = cache.slot("a")
    cache.flush()
    cache.free("a")
    meanwhile()
    cache.allocate("heir", slot, len(TOKENS))


def by_copy(cache, meanwhile):
    meanwhile()
    cache.allocate("heir", copy_from=cache.slot("a"), num_tokens=len(TOKENS))


def by_prefix(cache, meanwhile):
    cache.store_prefix("a", TOKENS, namespace="first")
    cache.allocate_from_prefix("heir", TOKENS, namespace="first")
    meanwhile()


@pytest.mark.parametrize("way", [by_fork, by_offload, by_write, by_adoption, by_copy, by_prefix])
@pytest.mark.parametrize("cleared", [False, True])
def test_no_state_from_before_a_clear_is_stored(way, cleared):
    driver = TokenDriver(cache := Case("recurrent-only")(num_checkpoints=4, checkpoint_interval=8))
    driver.allocate("a")
    cache.clear_prefixes()  # A request without tokens has nothing stale.
    driver.extend("a", TOKENS)
    way(cache, cache.clear_prefixes if cleared else lambda: None)
    driver.assume("heir", TOKENS)
    driver.extend("heir", text(7, 1))
    assert cache.store_prefix("heir", driver.tokens("heir")) == (0 if cleared else 17)
    assert cache.match_prefix(driver.tokens("heir")[:16]) == (0 if cleared else 16)
    driver.check("heir")


def test_a_named_checkpoint_or_a_foreign_state_may_be_stale():
    driver, cache = started(Case("recurrent-only"))
    driver.step([Extend("a", 2, checkpoint=(11, 8))])
    foreign = replace(cache.read("a"))
    cache.clear_prefixes()
    cache.allocate("b", copy_from=8, num_tokens=11)
    cache.allocate("c")
    cache.write("c", foreign)
    assert not any(cache.store_prefix(name, driver.tokens("a")) for name in "abc")


@pytest.mark.parametrize("way", [by_fork, by_offload, by_write, by_copy])
def test_a_states_own_origin_entries_are_kept(way):
    _, cache = started(Case("recurrent-only"))
    plain = cache.read("a")
    origin = {**plain.origin, "revision": "7"}
    cache.write("a", replace(plain, origin={"revision": "7"}))
    way(cache, lambda: None)
    assert cache.read("heir").origin == cache.offload(["heir"])[0].wait().origin == origin
    cache.allocate("new")
    assert cache.read("new").origin == plain.origin


@cases("hybrid", interpret=())
@pytest.mark.parametrize("name", ["conv", "ssm", "keys", "values"])
def test_a_write_that_is_not_finite_or_would_overflow_is_refused(case, name):
    _, cache = started(case)
    state = cache.read("a")
    for value, message in [(torch.nan, "NaN"), (-torch.inf, "NaN"), (-1e39, "overflows")]:
        bad = getattr(state, name).double()
        bad[-1, -1, -1] = value
        with pytest.raises(StepError, match=f"state.{name} .*{message}"):
            cache.write("a", replace(state, **{name: bad}))
    with pytest.raises(StepError, match="meta"):
        cache.write("a", replace(state, **{name: getattr(state, name).to("meta")}))
    assert_same_state(cache.read("a"), state)


def test_the_largest_number_of_a_narrow_cache_is_written_and_the_next_is_not():
    wide, narrow = Case("gdn")(), Case("gdn")(state_dtype=torch.float16)
    for cache in (wide, narrow):
        cache.allocate("a")
    zero = wide.read("a")
    narrow.write("a", RequestState(zero.conv.to(torch.float8_e4m3fn), zero.ssm + 65519, 1))
    assert (narrow.read("a").ssm == 65504).all()
    narrow.free("a")
    wide.write("a", RequestState(zero.conv, zero.ssm + 65520, 1))
    with pytest.raises(StepError, match=r"overflows torch\.float16; .* state_dtype"):
        narrow.restore(wide.offload(["a"]))
    assert not narrow.requests
