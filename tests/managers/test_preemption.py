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
from tests.harness.hybrid_rig import Rig, config, text


def started(chosen, device):
    """Two requests, with unfolded tokens in their rings."""
    rig = Rig(chosen, device)
    rig.allocate("a", "b")
    rig.step([(Extend("a", 13), text(13)), (Extend("b", 2), text(2, 1))])
    rig.step([(Verify(name, 8), text(8, ord(name))) for name in "ab"], [4, 2], on_device=True)
    return rig


@pytest.mark.parametrize("kinds", [{}, {"attention": None}, {"mixer": None}])
def test_requests_go_on_after_others_have_used_their_place(kinds, device, monkeypatch):
    monkeypatch.setattr("hybridstate.managers.offload.PIECE_BYTES", 1)
    monkeypatch.setattr("hybridstate.pools.transfer.IN_FLIGHT_BYTES", 1)
    rig = started(config(**kinds), device)
    rig.allocate("empty")
    away = rig.cache.offload(["a", "empty", "b"])
    assert [(entry.request, entry.num_tokens) for entry in away] == [
        ("a", 18),
        ("empty", 0),
        ("b", 5),
    ]
    rig.assert_idle()
    rig.allocate("c")
    rig.extend("c", text(30, 2))
    rig.cache.restore(away[::-1])
    rig.step([(Verify(name, 4), text(4, 3)) for name in "abc"], [3, 0, 1])
    rig.assert_all_right()


def test_a_copy_is_the_state_when_it_was_asked_for(device):
    rig = started(config(), device)
    before = list(rig.history["a"])
    if device == "cuda":
        with rig.cache._link._side:
            torch.cuda._sleep(200_000_000)  # so that the next steps surely overtake the copy
    (copy,) = rig.cache.offload(["a"], keep=True)
    rig.extend("a", text(20, 2))
    rig.assert_all_right()
    rig.free("a")
    rig.extend("b", text(20, 3))
    rig.assert_holds(copy.wait(), before)
    assert copy.wait().ssm.device.type == "cpu"
    rig.cache.restore([copy])
    rig.history["a"] = list(before)
    rig.extend("a", text(20, 4))
    rig.assert_holds(copy.wait(), before)


def test_restoring_is_all_or_nothing(device):
    rig = started(config(num_pages=9, max_requests=3), device)
    cache = rig.cache
    for requests, message in (("a", "takes a list"), (["a", "a"], "twice"), (["a", "x"], "not in")):
        with pytest.raises(StepError, match=message):
            cache.offload(requests)
    away = cache.offload(["a", "b"])
    rig.allocate("c")
    rig.extend("c", text(9))
    with pytest.raises(CapacityError, match="needs 7 more pages"):
        cache.restore(away)
    rig.allocate("d")
    with pytest.raises(CapacityError, match="max_requests"):
        cache.restore(away)
    rig.free("c", "d")
    for wrong, message in (([away[0], away[0]], "twice"), (["a"], "what offload returned")):
        with pytest.raises(StepError, match=message):
            cache.restore(wrong)
    with pytest.raises(StepError, match="another model"):
        Rig(config(attention=Attention([2], 2, 16)), device).cache.restore(away)
    cache.on_allocate = lambda request, slot: {"a": None}[request]
    with pytest.raises(KeyError):
        cache.restore(away)
    rig.assert_idle()


@pytest.mark.parametrize("seed", range(4))
def test_a_random_mix_ends_with_every_slot_and_page_free(seed, device):
    rig = Rig(config(num_pages=24, checkpoint_interval=8, num_checkpoints=4), device)
    cache, draw, away, stored = rig.cache, random.Random(seed), [], [[]]

    def step(request):
        tokens = text(draw.randint(1, 8), draw.randrange(3))
        if draw.random() < 0.3:
            return rig.extend(request, tokens * 2)
        parents = [draw.randrange(node) if node else -1 for node in range(len(tokens))]
        leaf = draw.randrange(-1, len(tokens))
        rig.verify(request, tokens, leaf, parents, on_device=draw.random() < 0.7)

    def finish(request):
        stored.append(rig.history[request])
        cache.store_prefix(request, stored[-1])
        rig.free(request)

    def abort(request):
        cache.abort(cache.begin_step([draw.choice([Extend, Verify])(request, 8)]))
        rig.free(request)

    def restore(_):
        cache.restore(away[-1:])
        del away[-1:]

    actions = [
        *[step] * 6,
        finish,
        abort,
        restore,
        lambda request: rig.fork(request, object()),
        lambda request: away.extend(cache.offload([request])),
    ]
    for _ in range(150):
        with contextlib.suppress(CapacityError):
            if not cache.requests or draw.random() < 0.1:
                rig.reuse(object(), draw.choice(stored[-3:]))
            draw.choice(actions)(draw.choice(cache.requests))
    for request in cache.requests:
        rig.assert_holds(cache.read(request), rig.history[request])
    rig.free(*cache.requests)
    rig.assert_idle()
    cache.clear_prefixes()
    assert sorted(cache._pages._free) == list(range(24))
    assert len(cache._pool.slots) == rig.config.num_slots
