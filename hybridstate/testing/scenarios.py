"""Faults that engines have had, as scenarios for any manager.

Each takes a function that makes an empty cache with `max_requests` and `max_width` of at least 4,
and raises `AssertionError` if the cache goes wrong.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

from hybridstate.errors import ConfigError, HybridStateError, StepError
from hybridstate.managers import Extend, RecurrentCacheManager, Verify
from hybridstate.managers.rows import RequestRow
from hybridstate.state import RequestState
from hybridstate.testing import workloads
from hybridstate.testing.driver import Driver
from hybridstate.testing.replay import Replay

MakeCache = Callable[[], RecurrentCacheManager]
Scenario = Callable[[MakeCache], None]

TREE = [-1, 0, 0, 2]


def _start(make: MakeCache, *requests: Hashable) -> Driver:
    cache = make()
    if cache.config.mixer is None or min(cache.config.max_requests, cache.config.max_width) < 4:
        raise ConfigError("the scenarios need a mixer, and max_requests and max_width of 4 or more")
    driver = Driver(cache)
    driver.allocate(*requests)
    return driver


@contextmanager
def refused(naming: str = "", error: type[HybridStateError] = StepError) -> Iterator[None]:
    try:
        yield
    except error as raised:
        assert naming in str(raised), f"the error should name {naming}: {raised}"
    else:
        raise AssertionError(f"misuse went through without a {error.__name__}")


def same_state(first: RequestState, second: RequestState) -> bool:
    tensors = torch.equal(first.conv, second.conv) and torch.equal(first.ssm, second.ssm)
    return tensors and first.num_tokens == second.num_tokens


def reused_slot_starts_from_zero(make: MakeCache) -> None:
    driver = _start(make, "old")
    driver.step([Extend("old", driver.config.max_width + 3)])
    driver.step([Verify("old", 4)], [3])
    slot = driver.cache.slot("old")
    driver.free("old")
    driver.allocate("new", slot=slot)
    driver.check("new")
    driver.step([Verify("new", 2)], [2])
    driver.finish()


def rejected_drafts_may_be_nan(make: MakeCache) -> None:
    """Each input in turn is NaN or infinite at a node that is then rejected."""
    driver = _start(make, "a")
    mixer = driver.config.mixer
    assert mixer is not None
    driver.step([Extend("a", 3)])
    for number, (part, value) in enumerate(
        [(0, torch.nan), (1, torch.inf), (2, -torch.inf), (3, torch.nan), (4, torch.nan)]
    ):
        # In the tree, the bad node comes before accepted ones.
        row, bad, count = (Verify("a", 4), 2, 2) if number % 2 else (Verify("a", 4, TREE), 1, 4)
        driver.poison(value)
        trial = driver.begin([row])
        for x, a, b in trial.inputs:
            (*mixer.split(x), a, a if b is None else b)[part][bad] = value
        driver.promote(driver.run(trial), [count])
    driver.finish()


def short_prompts_are_final(make: MakeCache) -> None:
    driver = _start(make, 1, 2, 3, 4)
    width = driver.config.max_width
    driver.step([Extend(1, 1), Extend(2, 2), Extend(3, width), Extend(4, width + 1)])
    driver.step([Verify(1, 2), Extend(2, 1)], [1])
    driver.finish()


def prompts_may_be_cut_anywhere(make: MakeCache) -> None:
    driver = _start(make, "a")
    for length in (1, 33, 2, driver.config.max_width + 1):
        driver.step([Extend("a", length)])
    driver.step([Verify("a", 4)], [2])
    driver.step([Extend("a", 64)])
    driver.finish()


def padding_touches_nothing(make: MakeCache) -> None:
    """A frame serves full, then partly filled, then empty."""
    driver = _start(make)
    names, width = list(range(min(driver.config.max_requests, 8))), driver.config.max_width
    driver.allocate(*names)
    replay = Replay(driver, driver.cache.frame(len(names), width))
    replay.step([Verify(name, width) for name in names], [width - name % 3 for name in names])
    idle = driver.check(names[-1])
    replay.step([Verify(2, width), Verify(0, 3), Extend(1, 1)], [2, 3])
    replay.step([])
    assert same_state(driver.check(names[-1]), idle), "a request outside the step changed"
    driver.finish()


def rows_do_not_affect_each_other(make: MakeCache) -> None:
    together, alone = _start(make, *"abcd"), _start(make, *"dcba")
    rows: list[RequestRow] = [Verify("a", 3), Extend("b", 37), Verify("c", 4, TREE), Extend("d", 1)]
    counts = {"a": [2], "c": [4]}
    outputs = together.step(rows, [2, 4]).outputs
    for row in rows:
        name = row.request
        own = alone.step([row], counts.get(str(name), [])).outputs[name]
        assert torch.equal(own, outputs[name]), f"the output of {row} depends on its batch"
        assert same_state(alone.check(name), together.check(name)), f"so does the state of {row}"
    together.finish()


def a_step_without_drafts_forgets_the_last_count(make: MakeCache) -> None:
    driver = _start(make, "a")
    rows: list[RequestRow] = [Verify("a", 4), Extend("a", 1), Verify("a", 4)]
    for row in rows:
        driver.step([row], [4])
        driver.check("a")
    driver.finish()


def bad_counts_keep_nothing(make: MakeCache) -> None:
    driver = _start(make, "a", "b")
    cache = driver.cache
    for dtype, bad in ((torch.int32, -1), (torch.int64, 4), (torch.int64, 2**32 + 1)):
        trial = driver.run(driver.begin([Verify("a", 3), Verify("b", 3)]))
        with refused("'a'"):
            cache.promote(trial.step, [bad, 2])
        cache.promote(trial.step, driver.tensor([bad, 2], dtype))
        driver.keep(trial, [0, 2])
        with refused("'a'"):
            cache.check()
    driver.step([Verify("a", 3), Verify("b", 3)], [1, 0])
    driver.finish()


def counts_follow_the_steps_rows(make: MakeCache) -> None:
    """The engine reorders its own list and drops a request between verify and promote."""
    driver = _start(make, *"abc")
    rows: list[RequestRow] = [Verify("c", 4), Verify("a", 4), Verify("b", 4)]
    trial = driver.run(driver.begin(rows))
    rows.reverse()
    driver.free("c")
    driver.promote(trial, [4, 1, 3])
    driver.finish()


def an_old_step_spares_a_slots_new_owner(make: MakeCache) -> None:
    driver = _start(make, "old", "other")
    trial = driver.run(driver.begin([Verify("old", 4, TREE), Verify("other", 4)]))
    slot = driver.cache.slot("old")
    driver.free("old")
    driver.allocate("old", slot=slot)  # Even the id comes back.
    driver.step([Extend("old", 3)])
    before = driver.check("old")
    driver.promote(trial, [4, 2], on_device=True)
    assert same_state(driver.check("old"), before), "the old step changed the new request"
    driver.finish()


def promote_comes_exactly_once(make: MakeCache) -> None:
    driver = _start(make, "a")
    trial = driver.run(driver.begin([Verify("a", 4)]))
    for row in (Verify("a", 4), Extend("a", 1)):
        with refused("'a'"):
            driver.cache.begin_step([row])
    driver.promote(trial, [2])
    with refused("'a'"):
        driver.cache.promote(trial.step, [2])
    driver.step([Extend("a", 1)])
    driver.finish()


def copies_include_unfolded_tokens(make: MakeCache) -> None:
    """Read, fork and write while the ring holds tokens; then every side goes its own way."""
    driver = _start(make, "source", "written")
    driver.step([Extend("source", driver.config.max_width + 1), Extend("written", 2)])
    driver.step([Verify("source", 4, TREE)], [4])
    state, expected = driver.check("source"), driver.expected["source"]
    driver.fork("source", "forked")
    driver.write("written", state, expected)
    driver.poison()
    driver.step([Verify(name, 4) for name in ("source", "forked", "written")], [1, 4, 2])
    driver.check_state("the state that was read", state, expected)
    state.ssm.fill_(torch.nan)
    state.conv.fill_(torch.nan)
    driver.finish()


def an_aborted_step_keeps_nothing(make: MakeCache) -> None:
    driver = _start(make, "draft", "prompt")
    driver.step([Extend("draft", 3)])
    saved = driver.check("prompt"), driver.expected["prompt"]
    trial = driver.run(driver.begin([Verify("draft", 4), Extend("prompt", 2)]))
    driver.cache.abort(trial.step)
    with refused("'prompt'"):
        driver.cache.begin_step([Extend("prompt", 1)])
    driver.write("prompt", *saved)
    driver.step([Verify("draft", 2), Extend("prompt", 1)], [2])
    driver.finish()


def rings_wrap_and_every_slot_returns(make: MakeCache) -> None:
    cache = make()
    free = cache.free_slots
    driver = workloads.typical(cache, 12, requests=1, prompt=40)
    driver.finish()
    driver.free(*cache.requests)
    assert cache.free_slots == free, f"{free - cache.free_slots} slots leaked"


SCENARIOS: tuple[Scenario, ...] = (
    reused_slot_starts_from_zero,
    rejected_drafts_may_be_nan,
    short_prompts_are_final,
    prompts_may_be_cut_anywhere,
    padding_touches_nothing,
    rows_do_not_affect_each_other,
    a_step_without_drafts_forgets_the_last_count,
    bad_counts_keep_nothing,
    counts_follow_the_steps_rows,
    an_old_step_spares_a_slots_new_owner,
    promote_comes_exactly_once,
    copies_include_unfolded_tokens,
    an_aborted_step_keeps_nothing,
    rings_wrap_and_every_slot_returns,
)
