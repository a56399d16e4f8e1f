"""Requests leave for the host and come back, and nothing leaks however they end."""

import contextlib
import random

import pytest
import torch

from hybridstate import (
    Attention,
    CapacityError,
    Extend,
    StepError,
    Verify,
)
from tests.harness.catalogue import KINDS, cases
from tests.harness.token_driver import TokenDriver, text


def started(cache):
    """Two requests, with unfolded tokens in their rings."""
    driver = TokenDriver(cache)
    driver.allocate("a", "b")
    driver.step([Extend("a", 13), Extend("b", 2)])
    driver.step([Verify(name, 8) for name in "ab"], [5, 3], on_device=True)
    return driver


@cases(*KINDS, interpret=())
def test_requests_go_on_after_others_have_used_their_place(case, monkeypatch):
    monkeypatch.setattr("hybridstate.managers.offload.PIECE_BYTES", 1)
    monkeypatch.setattr("hybridstate.pools.transfer.IN_FLIGHT_BYTES", 1)
    driver = started(case())
    driver.allocate("empty")
    away = driver.cache.offload(["a", "empty", "b"])
    assert [(entry.request, entry.num_tokens) for entry in away] == [
        ("a", 18),
        ("empty", 0),
        ("b", 5),
    ]
    driver.check_idle()
    driver.allocate("c")
    driver.extend("c", text(30, 2))
    driver.cache.restore(away[::-1])
    driver.step([Verify(name, 4) for name in "abc"], [4, 1, 2])
    driver.finish()


@cases("hybrid", interpret=())
def test_a_copy_is_the_state_when_it_was_asked_for(case, stall, monkeypatch):
    driver, copy_now = started(case()), torch.Tensor.copy_
    before = driver.expected["a"]

    def copy_late(target, source, **options):
        """Hold up copies to the host, so that the next steps surely overtake them."""
        if source.is_cuda and not target.is_cuda:
            stall(200_000_000)
        return copy_now(target, source, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "copy_", copy_late)
        (copy,) = driver.cache.offload(["a"], keep=True)
    driver.step([Extend("a", 20)])
    driver.finish()
    driver.free("a")
    driver.step([Extend("b", 20)])
    driver.check_state("the copy", copy.wait(), before)
    assert copy.wait().ssm.device.type == "cpu"
    driver.cache.restore([copy])
    driver.expected["a"] = before
    driver.step([Extend("a", 20)])
    driver.check_state("the copy", copy.wait(), before)


@cases("hybrid", interpret=())
def test_restoring_is_all_or_nothing(case):
    driver = started(case(num_pages=9, max_requests=3))
    cache = driver.cache
    for requests, message in (("a", "takes a list"), (["a", "a"], "twice"), (["a", "x"], "not in")):
        with pytest.raises(StepError, match=message):
            cache.offload(requests)
    away = cache.offload(["a", "b"])
    driver.allocate("c")
    driver.extend("c", text(9))
    with pytest.raises(CapacityError, match="needs 7 more pages"):
        cache.restore(away)
    driver.allocate("d")
    with pytest.raises(CapacityError, match="max_requests"):
        cache.restore(away)
    driver.free("c", "d")
    for wrong, message in (([away[0], away[0]], "twice"), (["a"], "what offload returned")):
        with pytest.raises(StepError, match=message):
            cache.restore(wrong)
    with pytest.raises(StepError, match="another model"):
        case(attention=Attention([2], 2, 16)).restore(away)
    cache.on_allocate = lambda request, slot: {"a": None}[request]
    with pytest.raises(KeyError):
        cache.restore(away)
    driver.check_idle()


@cases("hybrid", interpret=())
@pytest.mark.parametrize("seed", range(4))
def test_a_random_mix_ends_with_every_slot_and_page_free(case, seed):
    driver = TokenDriver(case(num_pages=24, checkpoint_interval=8, num_checkpoints=4))
    cache, draw, away, stored = driver.cache, random.Random(seed), [], [[]]

    def step(request):
        tokens = text(draw.randint(1, 8), draw.randrange(3))
        if draw.random() < 0.3:
            return driver.extend(request, tokens * 2)
        parents = [draw.randrange(node) if node else -1 for node in range(len(tokens))]
        count = draw.randint(0, len(tokens))
        driver.verify(request, tokens, count, parents, on_device=draw.random() < 0.7)

    def finish(request):
        stored.append(driver.tokens(request))
        cache.store_prefix(request, stored[-1])
        driver.free(request)

    def abort(request):
        cache.abort(cache.begin_step([draw.choice([Extend, Verify])(request, 8)]))
        driver.free(request)

    def restore(_):
        cache.restore(away[-1:])
        del away[-1:]

    actions = [
        *[step] * 6,
        finish,
        abort,
        restore,
        lambda request: driver.fork(request, object()),
        lambda request: away.extend(cache.offload([request])),
    ]
    for _ in range(150):
        with contextlib.suppress(CapacityError):
            if not cache.requests or draw.random() < 0.1:
                driver.reuse(object(), draw.choice(stored[-3:]))
            draw.choice(actions)(draw.choice(cache.requests))
    for request in cache.requests:
        driver.check(request)
    driver.free(*cache.requests)
    driver.check_idle()
    cache.clear_prefixes()
    for slot in range(driver.config.num_slots):
        driver.allocate("new", slot=slot)
        driver.free("new")
    # A page that is missing, or on the free list twice, shows once all of them are in use.
    driver.allocate("new")
    driver.step([Extend("new", 24 * 4)])
    driver.check("new")
