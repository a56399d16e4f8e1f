"""Pages beside the recurrent state: one promote for both, and every page accounted for."""

from dataclasses import replace

import pytest

from hybridstate import (
    Attention,
    CapacityError,
    ConfigError,
    Extend,
    HybridCacheManager,
    RecurrentCacheManager,
    StepError,
    Verify,
)
from tests.harness.catalogue import HYBRID, Case, cases
from tests.harness.token_driver import TokenDriver, text

TREE = [-1, 0, 0, 2, 2, 4, 1, 5]


@cases("hybrid")
def test_one_promote_commits_both_kinds(case):
    driver = TokenDriver(case(layers=[1]))
    driver.plant("a", text(11))
    driver.allocate("b", "c")
    rows = [Verify("a", 8, TREE), Extend("c", 9)]
    driver.step([*rows, Verify("b", 3)], [8, 2], on_device=True)
    driver.finish()
    driver.free("a", "b", "c")
    driver.check_idle()


@cases("hybrid", interpret=())
@pytest.mark.parametrize("page_size", [1, 3, 64])
def test_rejected_pages_return(case, page_size):
    driver = TokenDriver(case(page_size=page_size))
    driver.allocate("a")
    for number, count in enumerate([1, 8, 0, 3, 4]):
        driver.step([Verify("a", 8)], [count], on_device=number % 2)
        if number % 2:
            driver.cache.check()
        assert driver.cache.free_pages == 64 - -(-len(driver.tokens("a")) // page_size)


@cases("hybrid", interpret=())
def test_out_of_pages_changes_nothing(case):
    driver = TokenDriver(case(num_pages=5))
    driver.allocate("a", "b")
    driver.extend("a", text(14))
    state = driver.cache.read("a")
    with pytest.raises(CapacityError, match="needs 2 more pages, and 1 of num_pages=5"):
        driver.cache.begin_step([Extend("b", 1), Verify("a", 3)])
    with pytest.raises(CapacityError, match="num_pages"):
        driver.cache.write("b", state)
    assert driver.cache.free_pages == 1
    driver.extend("b", text(4))
    with pytest.raises(CapacityError, match="num_pages"):
        driver.cache.fork("a", "c")
    assert driver.cache.requests == ("a", "b")
    driver.cache.write("a", state)  # in the pages that it had
    driver.verify("a", text(2), 2)
    driver.finish()


@cases("hybrid", interpret=())
def test_pages_of_drafts_rejected_on_the_device_are_found_before_refusing(case):
    driver = TokenDriver(case(num_pages=3))
    driver.allocate("a")
    for seed in range(5):
        driver.verify("a", text(8, seed), 1, on_device=True)
    driver.finish()


@cases("hybrid", interpret=())
@pytest.mark.parametrize("on_device", [False, True])
def test_a_fork_shares_full_pages_and_copies_the_rest(case, on_device):
    driver = TokenDriver(case())
    driver.allocate("a")
    driver.extend("a", text(9))
    driver.verify("a", text(8, 1), 5, on_device=on_device)
    driver.fork("a", "b")
    driver.cache.check()
    assert driver.cache.free_pages == 64 - (6 if on_device else 5)
    driver.step([Verify("a", 8, TREE), Extend("b", 5)], [6])
    driver.finish()
    driver.free("a")
    driver.allocate("c")
    driver.extend("c", text(20, 4))
    driver.finish()
    driver.free("b", "c")
    driver.check_idle()


@cases("hybrid", interpret=())
def test_a_state_moves_with_its_keys_to_another_page_size(case):
    source, target = TokenDriver(case()), TokenDriver(case(page_size=7))
    source.allocate("a")
    source.extend("a", text(10))
    source.verify("a", text(4, 1), 3)
    state = source.cache.read("a")
    target.allocate("a")
    target.extend("a", text(30, 2))
    for wrong in (replace(state, keys=None), replace(state, values=state.values[:, 1:])):
        with pytest.raises(StepError, match=r"state\.(keys|values)"):
            target.cache.write("a", wrong)
    target.write("a", state, target.expect(source.tokens("a")))
    assert target.cache.free_pages == 62
    target.extend("a", text(3, 3))
    target.finish()
    with pytest.raises(StepError, match="no keys or values"):
        target.cache.allocate("b", slot=3, num_tokens=5)


@cases("attention-only", interpret=())
@pytest.mark.parametrize("length", [0, 4, 6, 11])
def test_truncating_leaves_a_fork_alone(case, length):
    driver = TokenDriver(case())
    driver.allocate("a")
    driver.extend("a", text(11))
    driver.fork("a", "b")
    driver.cache.truncate("a", length)
    driver.assume("a", text(11)[:length])
    driver.extend("a", text(9, 1))
    driver.finish()
    with pytest.raises(StepError, match="from 0 to 11"):
        driver.cache.truncate("b", 12)
    driver.free("a", "b")
    driver.check_idle()


@cases("attention-only")
def test_a_request_freed_in_mid_step_writes_nothing_to_its_pages_new_owner(case):
    driver = TokenDriver(case(num_pages=2))
    driver.allocate("a")
    trial = driver.begin([Verify("a", 8, TREE)])
    driver.free("a")
    driver.allocate("b")
    driver.extend("b", text(8, 1))
    driver.promote(driver.run(trial), [8])
    driver.finish()


@cases("hybrid", interpret=())
def test_misuse_is_refused(case):
    driver = TokenDriver(case(max_length=10))
    cache = driver.cache
    driver.allocate("a")
    with pytest.raises(CapacityError, match="raise max_length"):
        cache.begin_step([Extend("a", 11)])
    with pytest.raises(StepError, match="cannot be truncated"):
        cache.truncate("a", 0)
    step = cache.begin_step([Verify("a", 2)])
    *recurrent, (q, k, v), _ = map(driver.upload, driver.inputs([0, 1]))
    for arguments, options, message in [
        ((0, q, k, v), {}, "not an attention layer"),
        ((1, q[:, :3], k, v), {}, "whole multiple"),
        ((1, q[:1], k, v), {}, "q must have shape"),
        ((1, q, k.half(), v), {}, "k must be torch.float32"),
        ((1, q, k, v), {"scale": -1}, "scale"),
        ((1, q, k, v), {"out": q}, "shares memory"),
    ]:
        with pytest.raises(StepError, match=message):
            cache.attend(step, *arguments, **options)
    cache.positions(step)
    with pytest.raises(StepError, match="its positions"):
        step.set_parents(driver.tensor([[-1, 0]]))
    for (layer, weights), inputs in zip(driver.weights.items(), recurrent, strict=True):
        cache.forward(step, layer, weights, *inputs)
    with pytest.raises(StepError, match="layer 1 has not run attend"):
        cache.promote(step, [1])
    cache.abort(step)
    assert cache.free_pages == 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": None}, "names no layer"),
        ({"attention": Attention([2], 1, 64, latent=True)}, "latent attention"),
        ({"attention": Attention([2], 1, 512)}, "up to 256"),
        ({"num_pages": 0}, "num_pages=4096"),
        ({"page_size": 0}, "page_size"),
    ],
)
def test_a_config_that_cannot_be_paged_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Case("hybrid")(HybridCacheManager, **options)


def test_pages_are_in_the_plan_only_when_asked_for():
    paged, bare = HYBRID, replace(HYBRID, num_pages=0)
    assert bare.memory() == replace(HYBRID, attention=None).memory()
    assert "keys" not in RecurrentCacheManager(bare, "cpu").buffers
    table, pages = 4 * 64 * 4, 2 * 2 * 64 * 4 * 2 * 16 * 4
    assert paged.memory().total_bytes == bare.memory().total_bytes + table + pages
    fitted = paged.fit(3_000_000)
    buffers = HybridCacheManager(fitted, "cpu").buffers
    allocated = sum(buffers[spec.name].nbytes for spec in fitted.memory().buffers)
    one_more = replace(fitted, max_requests=fitted.max_requests + 1)
    assert allocated <= 3_000_000 < one_more.memory().total_bytes
