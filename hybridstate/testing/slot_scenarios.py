"""What engines that own their slots do to a manager, as scenarios for any `SlotCacheManager`.

Each takes a function that makes one, with `max_requests` and `max_width` of at least 4 and
`max_open_steps` of at least 2. It binds pools of its own, and raises `AssertionError` if the
manager goes wrong.
"""

from collections.abc import Callable, Hashable
from typing import Any

from hybridstate.errors import ConfigError
from hybridstate.kernels import decode_state
from hybridstate.managers import Extend, SlotCacheManager, Verify
from hybridstate.managers.rows import RequestRow
from hybridstate.testing.scenarios import TREE, refused
from hybridstate.testing.slot_driver import Kept, SlotDriver
from hybridstate.testing.slot_schedule import Schedule

MakeCache = Callable[[], SlotCacheManager]


def _start(make: MakeCache, *names: Hashable) -> SlotDriver:
    """A driver whose requests each have 3 tokens, all of them still in their rings."""
    cache = make()
    config = cache.config
    if min(config.max_requests, config.max_width) < 4 or config.max_open_steps < 2:
        raise ConfigError(
            "the scenarios need max_requests and max_width of 4 or more, and max_open_steps of 2"
        )
    driver = SlotDriver(cache)
    driver.add(*names)
    if names:
        driver.step([Extend(name, 3) for name in names])
    return driver


def _reports(driver: SlotDriver, cause: str) -> None:
    with refused(cause):
        driver.cache.check()


def a_reused_row_starts_afresh(make: MakeCache) -> None:
    """The new request has the old one's slot and ring; and, from a prefix, its very length."""
    driver = _start(make, "old", "prefix")
    prefix = driver.save("prefix")
    driver.remove("old")
    driver.add("hit", source=prefix)
    driver.step([Verify("hit", 4)], [2])
    driver.remove("hit")
    driver.add("new")
    driver.step([Verify("new", 2)], [1])
    driver.finish()


def a_warm_up_batch_may_be_repeated(make: MakeCache) -> None:
    driver = _start(make, "a")
    start = driver.running["a"].moment
    for row in (Extend("a", 4), Extend("a", 4), Verify("a", 4)):
        driver.running["a"].moment = start
        driver.step([None, row])
    driver.finish()


def a_length_may_fall_inside_the_last_step(make: MakeCache) -> None:
    """The engine cuts an accepted run short, as at a stop token."""
    driver = _start(make, "a")
    trial = driver.step([Verify("a", 4, TREE)], [3])
    driver.running["a"].moment = trial.moments["a"][2]
    driver.poison()
    driver.step([Extend("a", 1)])
    driver.finish()


def checkpoints_hold_exactly_their_tokens(make: MakeCache) -> None:
    driver = _start(make, *"abcd")
    rows: list[RequestRow] = [Extend("a", 37), Extend("b", 2), Verify("c", 4, TREE), Verify("d", 4)]
    marks: dict[Hashable, int] = {"a": 36, "b": 4, "d": 6}
    trial = driver.run(driver.begin(rows, checkpoints=marks, as_links=True))
    unreached = driver.pools.read(trial.marks["d"][1])
    driver.promote(trial, [0, 0, 3, 1], nodes={"c": 2})
    assert [kept.moment.length for kept in driver.kept] == [36, 4, 5]
    is_untouched = all(decode_state(ssm).isnan().all() for _, ssm in unreached)
    assert is_untouched, "rejected tokens made a checkpoint"
    driver.finish()


def a_fold_touches_only_its_rows(make: MakeCache) -> None:
    driver = _start(make, "a", "b")
    a, b = driver.running.values()
    before = driver.pools.read(b.slots)[0][1].clone()
    driver.fold("a")
    assert driver.pools.read(b.slots)[0][1].equal(before), "a masked row was folded"
    driver.kept.append(driver.save("a"))  # It has nothing left to fold, and is only copied.
    driver.cache.fold(driver.slots([b.slots, None, a.slots, b.slots]))
    driver.check_state("a slot that was named twice", Kept(b.slots, b.moment))
    driver.step([Verify("a", 4), Extend("b", 1)], [1])
    driver.finish()


def a_stale_commit_is_harmless(make: MakeCache) -> None:
    """Before the commit, one row goes to a new request, and another's slot to a prefix."""
    driver = _start(make, "reused", "overwritten", "live")
    prefix, rows = driver.save("live"), [Verify(name, 4, TREE) for name in driver.running]
    late = driver.run(driver.begin(rows))
    driver.remove("reused")
    driver.add("new")
    fresh = driver.run(driver.begin([Verify("new", 4)], lane=1))
    driver.remove("overwritten")
    driver.kept.append(Kept(driver.pools.take(), prefix.moment))
    driver.pools.copy(prefix.slots, driver.kept[0].slots)
    for _ in range(2):
        checkpoints = driver.slots([prefix.slots, prefix.slots, None])
        leaves = driver.tensor([3, 3, 3])
        driver.cache.promote(
            late.step, None, leaves, checkpoint_slots=checkpoints, checkpoint_nodes=leaves
        )
    driver.keep(late, [3, 3, 3])
    driver.promote(fresh, [1])
    driver.check_state("a slot that stale rows named", prefix)

    newer = driver.run(driver.begin([Verify("live", 4)]))
    driver.cache.promote(late.step, leaves=leaves)
    driver.promote(newer, [0])
    driver.finish()


def bad_commits_keep_nothing(make: MakeCache) -> None:
    driver = _start(make, "a", "b")
    cache, tensor, spare = driver.cache, driver.tensor, driver.pools.take()
    counts, nodes = tensor([2, 2]), tensor([2, -1])
    own = driver.slots([driver.running["a"].slots, None])
    for cause, arguments in (
        ("outside its row", {"num_accepted": tensor([4, 2])}),
        (
            "outside its row",
            {"num_accepted": tensor([2, 2]).long() + tensor([1, 0]).long() * 2**32},
        ),
        (
            "not accepted",
            {"checkpoint_slots": driver.slots([spare, None]), "checkpoint_nodes": nodes},
        ),
        ("its own slot", {"checkpoint_slots": own, "checkpoint_nodes": tensor([0, -1])}),
    ):
        trial = driver.step([Verify("a", 3), Verify("b", 3)])
        cache.promote(trial.step, **{"num_accepted": counts} | arguments)
        driver.keep(trial, [-1, 1])
        _reports(driver, cause)
    driver.finish()


def a_length_that_the_state_cannot_have_is_reported(make: MakeCache) -> None:
    driver = _start(make, "a", "b")
    driver.step([Verify("a", 4)])  # This one is never promoted.
    for wrong in (4, 2):
        lengths = driver.tensor([wrong, driver.running["b"].moment.length])
        driver.run(driver.begin([Extend("a", 1), Extend("b", 1)], lengths=lengths), refused=["a"])
        _reports(driver, f"ring {driver.running['a'].ring}: its length")
    driver.finish()


def a_slot_without_its_ring_is_reported(make: MakeCache) -> None:
    """The engine copies a slot that it has not folded; then it folds one too early."""
    driver = _start(make, "a")
    request = driver.running["a"]
    driver.add("copy", source=Kept(request.slots, request.moment))
    driver.run(driver.begin([Extend("copy", 1)]), refused=["copy"])
    _reports(driver, "fold a slot before you copy it")
    driver.cache.fold(driver.slots([driver.running["copy"].slots]))
    _reports(driver, "fold a slot before you copy it")
    driver.remove("copy")

    trial = driver.step([Verify("a", 4)])
    driver.fold("a")
    driver.cache.promote(trial.step, driver.tensor([2]))
    _reports(driver, "folded between its verify and its promote")
    driver.finish()


def bad_rows_touch_nothing(make: MakeCache) -> None:
    driver = _start(make, "a", "b")
    a, b = driver.running.values()
    rows, tensor = [Verify("a", 2), Verify("b", 2)], driver.tensor
    outside = [2**20] * driver.pools.num_groups
    for cause, names, changes in (
        ("out of range", "a", {"slots": driver.slots([outside, b.slots])}),
        ("out of range", "a", {"rings": tensor([driver.config.max_requests, b.ring])}),
        ("out of range", "a", {"lengths": tensor([-1, 3])}),
        ("out of range", "b", {"offsets": tensor([0, 2, 5]), "num_tokens": 4}),
        ("two rows", "ab", {"rings": tensor([b.ring, b.ring]), "lengths": tensor([0, 3])}),
        ("two rows", "ab", {"slots": driver.slots([a.slots, a.slots])}),
        (
            "its own slot",
            "a",
            {
                "checkpoint_slots": driver.slots([a.slots, None]),
                "checkpoint_positions": tensor([4, 4]),
            },
        ),
    ):
        driver.run(driver.begin(rows, **changes), refused=names)
        _reports(driver, cause)

    unlinked: dict[str, Any] = {
        "first_children": tensor([[-1, -1], [1, -1]]),
        "next_siblings": tensor([[-1] * 2] * 2),
    }
    trial = driver.run(driver.begin(rows, **unlinked))
    _reports(driver, "not a tree")
    driver.cache.promote(trial.step, leaves=tensor([1, 1]))
    driver.keep(trial, [-1, 1])
    driver.finish()


def an_engines_schedule_matches_the_oracle(make: MakeCache) -> None:
    driver = _start(make)
    schedule = Schedule(driver, seed=0)
    for _ in range(12):
        schedule.step()
    driver.finish()


SLOT_SCENARIOS: tuple[Callable[[MakeCache], None], ...] = (
    a_reused_row_starts_afresh,
    a_warm_up_batch_may_be_repeated,
    a_length_may_fall_inside_the_last_step,
    checkpoints_hold_exactly_their_tokens,
    a_fold_touches_only_its_rows,
    a_stale_commit_is_harmless,
    bad_commits_keep_nothing,
    a_length_that_the_state_cannot_have_is_reported,
    a_slot_without_its_ring_is_reported,
    bad_rows_touch_nothing,
    an_engines_schedule_matches_the_oracle,
)
