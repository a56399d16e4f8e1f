"""The prefix cache: what it finds, what it shares and what it evicts."""

from dataclasses import replace

import pytest
import torch

from hybridstate import CapacityError, ConfigError, Extend, StepError, Verify
from tests.harness.catalogue import KINDS, Case, cases
from tests.harness.token_driver import TokenDriver, text
from tests.managers.tracing import traced


def remember(driver, tokens, **options):
    driver.allocate("first")
    driver.extend("first", tokens)
    stored = driver.cache.store_prefix("first", tokens, **options)
    driver.free("first")
    return stored


@cases(*KINDS, interpret=())
def test_the_longest_stored_prefix_is_reused(case):
    driver = TokenDriver(case(checkpoint_interval=8, num_checkpoints=8))
    driver.allocate("a")
    driver.extend("a", text(14))
    driver.verify("a", text(8, 1), 5, on_device=True)
    tokens = driver.tokens("a")
    assert driver.cache.store_prefix("a", tokens[:18]) == 16
    assert driver.cache.store_prefix("a", [*tokens, 1]) == 19
    driver.free("a")
    for shared, expected in [(19, 19), (18, 16), (15, 8), (7, 0)]:
        prompt = [*tokens[:shared], 254, 254, 254]
        assert driver.cache.match_prefix(torch.tensor(prompt, dtype=torch.int32)) == expected
        assert driver.reuse("b", prompt) == expected
        driver.extend("b", prompt[expected:])
        driver.finish()
        driver.free("b")
    driver.check_idle()


@cases("hybrid", interpret=())
def test_full_pages_are_shared_and_a_partial_one_is_copied(case):
    driver, tokens = TokenDriver(case(num_checkpoints=1)), text(10)
    driver.allocate("a")
    driver.extend("a", tokens)
    driver.cache.store_prefix("a", tokens)
    driver.extend("a", [1])
    assert driver.reuse("b", tokens) == driver.reuse("c", tokens) == 10
    assert driver.cache.free_pages == 64 - 5
    driver.step([Extend(name, 3) for name in "abc"])
    driver.finish()


@cases("attention-only", interpret=())
def test_truncating_leaves_a_stored_prefix_alone(case):
    driver, tokens = TokenDriver(case(num_checkpoints=1)), text(10)
    driver.allocate("a")
    driver.extend("a", tokens)
    driver.cache.store_prefix("a", tokens)
    driver.cache.truncate("a", 9)
    driver.assume("a", tokens[:9])
    driver.extend("a", text(2, 1))
    assert driver.reuse("b", tokens) == 10
    driver.finish()


@cases("hybrid", interpret=())
def test_namespaces_do_not_share(case):
    driver, tokens = TokenDriver(case(num_checkpoints=2)), text(5)
    remember(driver, tokens, namespace="one")
    found = [driver.cache.match_prefix(tokens, namespace=name) for name in ("one", "two", None)]
    assert found == [5, 0, 0]


@cases("hybrid", interpret=())
@pytest.mark.parametrize("scarce", [{"num_checkpoints": 2}, {"num_checkpoints": 9, "num_pages": 5}])
def test_the_least_recently_used_goes_first_but_never_one_in_use(case, scarce):
    driver, prompts = TokenDriver(case(**scarce)), [text(8, seed) for seed in range(5)]

    def stored():
        return [
            number for number, prompt in enumerate(prompts) if driver.cache.match_prefix(prompt)
        ]

    remember(driver, prompts[0])
    remember(driver, prompts[1])
    driver.reuse("user", prompts[0])
    driver.free("user")
    remember(driver, prompts[2])
    assert stored() == [0, 2]
    driver.reuse("user", prompts[0])
    remember(driver, prompts[3])
    remember(driver, prompts[4])
    assert stored() == [0, 4]
    driver.finish()


@cases("hybrid", interpret=())
def test_a_refused_step_evicts_nothing(case):
    driver, tokens = TokenDriver(case(num_checkpoints=2, num_pages=4)), text(8)
    remember(driver, tokens)
    driver.allocate("a")
    with pytest.raises(CapacityError):
        driver.cache.begin_step([Extend("a", 17)])
    assert driver.cache.match_prefix(tokens) == 8
    driver.extend("a", text(16, 1))
    assert driver.cache.match_prefix(tokens) == 0


@cases("hybrid", interpret=())
def test_without_a_page_to_copy_into_a_shorter_prefix_is_taken(case):
    driver, tokens = (
        TokenDriver(case(checkpoint_interval=8, num_checkpoints=2, num_pages=3)),
        text(10),
    )
    assert remember(driver, tokens) == 10
    assert driver.reuse("a", tokens) == 8
    driver.extend("a", tokens[8:])
    driver.finish()


@cases("hybrid", interpret=())
def test_clearing_forgets_even_what_is_in_use(case):
    driver, tokens = TokenDriver(case(num_checkpoints=2)), text(6)
    remember(driver, tokens)
    driver.reuse("a", tokens)
    driver.cache.clear_prefixes()
    assert driver.cache.match_prefix(tokens) == 0
    remember(driver, tokens)
    driver.extend("a", [1])
    driver.free("a")
    assert driver.reuse("b", tokens) == 6
    driver.finish()
    driver.free("b")
    driver.check_idle()


def test_bad_arguments_are_refused():
    driver = TokenDriver(Case("hybrid")())
    driver.allocate("a")
    with pytest.raises(ConfigError, match="num_checkpoints"):
        driver.cache.store_prefix("a", [])
    for tokens in ("hello", [[1], [2]], [[1], [2, 3]], [0.5], None, [2**80]):
        with pytest.raises(StepError, match="token ids"):
            driver.cache.allocate_from_prefix("b", tokens)
    with pytest.raises(StepError, match="hashable"):
        driver.cache.match_prefix([1], namespace=[])
    assert driver.cache.requests == ("a",)


@cases(*KINDS, interpret=())
@pytest.mark.parametrize("interval", [None, 8])
def test_a_state_is_kept_where_prompts_were_seen_to_part(case, interval):
    driver = TokenDriver(cache := case(num_checkpoints=8, checkpoint_interval=interval))
    system, reused = text(13), []
    for tail in ([1] * 9, [2] * 4, [3] * 2, [2] * 4):
        prompt = system + tail
        found = driver.reuse("a", prompt[:-1])
        parting = cache.shared_prefix(prompt[:-1])
        if found < parting:
            driver.extend("a", prompt[found:parting], checkpoint=(parting, None))
        last = (len(prompt) - 1, None) if max(found, parting) < len(prompt) - 1 else None
        driver.extend("a", prompt[max(found, parting) :], checkpoint=last)
        cache.store_prefix("a", prompt)
        driver.free("a")
        reused.append(found)
    assert reused == [0, interval or 0, 13, 16]


def test_a_checkpoint_of_the_caches_choosing_is_kept_only_if_its_row_reaches_it():
    driver = TokenDriver(cache := Case("recurrent-only")(num_checkpoints=2))
    driver.allocate("a")
    driver.verify("a", text(4), 2, on_device=True)
    driver.extend("a", text(3, 1), checkpoint=(6, None))
    driver.extend("a", text(3, 2))
    assert cache.checkpoints("a") == {}
    with pytest.raises(StepError, match="must name a slot"):
        cache.begin_step([Verify("a", 2, checkpoint=(9, None))])
    with pytest.raises(StepError, match="position"):
        cache.begin_step([Extend("a", 2, checkpoint=(8, None))])


def test_a_refused_fork_or_restore_evicts_nothing():
    driver = TokenDriver(cache := Case("hybrid")(num_checkpoints=1, num_pages=2, num_slots=5))
    driver.allocate("x", "y")
    away = cache.offload(["x", "y"])
    driver.allocate("a")
    driver.extend("a", text(4))
    cache.store_prefix("a", text(4))
    driver.extend("a", text(2))
    while cache.free_slots > 1:
        cache.keep_slot()
    with pytest.raises(CapacityError, match="num_pages"):
        cache.fork("a", "b")
    with pytest.raises(CapacityError, match="num_slots"):
        cache.restore(away)
    assert cache.match_prefix(text(4)) == 4


def test_ten_times_the_prefixes_take_no_more_work_to_find_or_evict():
    def lines_run(count):
        cache = Case("attention-only")(num_checkpoints=count + 1, num_pages=count, page_size=256)
        state = None

        def store(number):
            nonlocal state
            tokens, length = [number] * 256, 1 + number % 256
            assert cache.allocate_from_prefix("a", tokens) == 0
            state, keys = state or cache.read("a"), torch.zeros(2, length, 2, 16)
            cache.write("a", replace(state, num_tokens=length, keys=keys, values=keys))
            assert cache.store_prefix("a", tokens) == length
            cache.free("a")

        for number in range(count):
            store(number)
        lines = traced(lambda: store(count))
        assert not cache.match_prefix([0])
        return len(lines)

    assert lines_run(200) <= 1.1 * lines_run(20)
