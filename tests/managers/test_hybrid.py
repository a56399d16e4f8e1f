"""Pages beside the recurrent state: one promote for both, and every page accounted for."""

from dataclasses import replace

import pytest
import torch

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
from tests.harness.hybrid_rig import Rig, config, text

TREE = [-1, 0, 0, 2, 2, 4, 1, 5]


def test_one_promote_commits_both_kinds(backend):
    rig = Rig(config(layers=[1]), **backend)
    rig.plant("a", text(11))
    rig.allocate("b", "c")
    rows = [(Verify("a", 8, TREE), text(8, 2)), (Extend("c", 9), text(9, 3))]
    rig.step([*rows, (Verify("b", 3), text(3, 4))], [7, 1], on_device=True)
    rig.assert_all_right()
    rig.free("a", "b", "c")
    rig.assert_idle()


@pytest.mark.parametrize("page_size", [1, 3, 64])
def test_rejected_pages_return(page_size, device):
    rig = Rig(config(page_size=page_size), device)
    rig.allocate("a")
    for seed, leaf in enumerate([0, 7, -1, 2, 3]):
        rig.verify("a", text(8, seed), leaf, on_device=seed % 2)
        if seed % 2:
            rig.cache.check()
        assert rig.cache.free_pages == 64 - -(-len(rig.history["a"]) // page_size)


def test_out_of_pages_changes_nothing(device):
    rig = Rig(config(num_pages=5), device)
    rig.allocate("a", "b")
    rig.extend("a", text(14))
    state = rig.cache.read("a")
    with pytest.raises(CapacityError, match="needs 2 more pages, and 1 of num_pages=5"):
        rig.cache.begin_step([Extend("b", 1), Verify("a", 3)])
    with pytest.raises(CapacityError, match="num_pages"):
        rig.cache.write("b", state)
    assert rig.cache.free_pages == 1
    rig.extend("b", text(4))
    with pytest.raises(CapacityError, match="num_pages"):
        rig.cache.fork("a", "c")
    assert rig.cache.requests == ("a", "b")
    rig.cache.write("a", state)  # in the pages that it had
    rig.verify("a", text(2), 1)
    rig.assert_all_right()


def test_pages_of_drafts_rejected_on_the_device_are_found_before_refusing(device):
    rig = Rig(config(num_pages=3), device)
    rig.allocate("a")
    for seed in range(5):
        rig.verify("a", text(8, seed), 0, on_device=True)
    rig.assert_all_right()


@pytest.mark.parametrize("on_device", [False, True])
def test_a_fork_shares_full_pages_and_copies_the_rest(on_device, device):
    rig = Rig(config(), device)
    rig.allocate("a")
    rig.extend("a", text(9))
    rig.verify("a", text(8, 1), 4, on_device=on_device)
    rig.fork("a", "b")
    rig.cache.check()
    assert rig.cache.free_pages == 64 - (6 if on_device else 5)
    rig.step([(Verify("a", 8, TREE), text(8, 2)), (Extend("b", 5), text(5, 3))], [5])
    rig.assert_all_right()
    rig.free("a")
    rig.allocate("c")
    rig.extend("c", text(20, 4))
    rig.assert_all_right()
    rig.free("b", "c")
    rig.assert_idle()


def test_a_state_moves_with_its_keys_to_another_page_size(device):
    source, target = Rig(config(), device), Rig(config(page_size=7), device)
    source.allocate("a")
    source.extend("a", text(10))
    source.verify("a", text(4, 1), 2)
    state = source.cache.read("a")
    target.allocate("a")
    target.extend("a", text(30, 2))
    for wrong in (replace(state, keys=None), replace(state, values=state.values[:, 1:])):
        with pytest.raises(StepError, match=r"state\.(keys|values)"):
            target.cache.write("a", wrong)
    target.cache.write("a", state)
    target.history["a"] = list(source.history["a"])
    assert target.cache.free_pages == 62
    target.extend("a", text(3, 3))
    target.assert_all_right()
    with pytest.raises(StepError, match="no keys or values"):
        target.cache.allocate("b", slot=3, num_tokens=5)


@pytest.mark.parametrize("length", [0, 4, 6, 11])
def test_truncating_leaves_a_fork_alone(length, device):
    rig = Rig(config(mixer=None), device)
    rig.allocate("a")
    rig.extend("a", text(11))
    rig.fork("a", "b")
    rig.cache.truncate("a", length)
    del rig.history["a"][length:]
    rig.extend("a", text(9, 1))
    rig.assert_all_right()
    with pytest.raises(StepError, match="from 0 to 11"):
        rig.cache.truncate("b", 12)
    rig.free("a", "b")
    rig.assert_idle()


def test_a_request_freed_in_mid_step_writes_nothing_to_its_pages_new_owner(backend):
    rig = Rig(config(mixer=None, num_pages=2), **backend)
    rig.allocate("a")
    rows = [(Verify("a", 8, TREE), text(8))]
    step = rig.cache.begin_step([rows[0][0]])
    rig.free("a")
    rig.allocate("b")
    rig.extend("b", text(8, 1))
    rig.compare([], rig.layers(step, rig.packed(rows, 8)))
    rig.cache.promote(step, leaves=[7])
    rig.assert_all_right()


def test_misuse_is_refused(device):
    rig = Rig(config(max_length=10), device)
    cache = rig.cache
    rig.allocate("a")
    with pytest.raises(CapacityError, match="raise max_length"):
        cache.begin_step([Extend("a", 11)])
    with pytest.raises(StepError, match="cannot be truncated"):
        cache.truncate("a", 0)
    step = cache.begin_step([Verify("a", 2)])
    q, k, v = rig.qkv(1, [0, 1])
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
        step.set_parents(torch.tensor([[-1, 0]], device=device))
    for layer, weights in rig.weights.items():
        cache.forward(step, layer, weights, *(values[:2] for values in rig.mixer_inputs))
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
        HybridCacheManager(config(**options), "cpu")


def test_pages_are_in_the_plan_only_when_asked_for():
    paged, bare = config(), config(num_pages=0)
    assert bare.memory() == config(attention=None).memory()
    assert "keys" not in RecurrentCacheManager(bare, "cpu").buffers
    table, pages = 4 * 64 * 4, 2 * 2 * 64 * 4 * 2 * 16 * 4
    assert paged.memory().total_bytes == bare.memory().total_bytes + table + pages
    fitted = paged.fit(3_000_000)
    buffers = HybridCacheManager(fitted, "cpu").buffers
    allocated = sum(buffers[spec.name].nbytes for spec in fitted.memory().buffers)
    one_more = replace(fitted, max_requests=fitted.max_requests + 1)
    assert allocated <= 3_000_000 < one_more.memory().total_bytes
