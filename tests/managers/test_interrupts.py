"""After a KeyboardInterrupt at any line the books are right, and no request has a wrong state.

A run takes a seeded sample of each call's lines. HYBRIDSTATE_EVERY_LINE=1 takes them all.
"""

import contextlib
import os
import random
import threading

import numpy as np
import pytest
import torch

from hybridstate import Extend, RecurrentCacheManager, SlotCacheManager, StepError, Verify
from hybridstate.managers.books import Books
from hybridstate.testing.slot_driver import SlotDriver
from tests.harness.catalogue import Case, cases
from tests.harness.token_driver import TokenDriver, text
from tests.managers.tracing import traced

SAMPLE = 10**6 if os.environ.get("HYBRIDSTATE_EVERY_LINE") else 8
OLD, SHARED, TREE = text(6, 1), text(10, 2), [-1, 0, 0, 2]


class Scene:
    """Two stored prefixes, a request that started from one, and pages that are about to run out."""

    def __init__(self, kind):
        options = {"checkpoint_interval": 8, "num_checkpoints": 3, "num_pages": 9}
        self.driver = driver = TokenDriver(Case(kind)(**options, max_step_tokens=32))
        self.cache = driver.cache
        for tokens in (OLD, SHARED):
            driver.plant("first", tokens)
            self.cache.store_prefix("first", tokens)
            driver.free("first")
        driver.reuse("a", SHARED)
        driver.plant("b", text(3, 3))
        #: For each request, what it may hold after the call.
        self.allowed = {"a": [SHARED], "b": [text(3, 3)]}
        self.prefixes = [OLD, SHARED]


# Each of these prepares a scene, and returns the call to interrupt.


def allocate(scene):
    scene.allowed["new"] = [[]]
    return lambda: scene.cache.allocate("new")


def allocate_from_prefix(scene):
    scene.allowed["new"] = [OLD]
    return lambda: scene.cache.allocate_from_prefix("new", OLD)


def copy_from(scene):
    scene.allowed["new"] = [SHARED]
    source = scene.cache.slot("a")
    return lambda: scene.cache.allocate("new", copy_from=source, num_tokens=len(SHARED))


def fork(scene):
    scene.allowed["new"] = [SHARED]
    return lambda: scene.cache.fork("a", "new")


def free(scene):
    scene.driver.begin([Verify("a", 8)])
    return lambda: scene.cache.free("a")


def write(scene):
    state = scene.cache.read("a")
    scene.driver.begin([Verify("b", 2)])
    scene.allowed["b"].append(SHARED)
    return lambda: scene.cache.write("b", state)


def truncate(scene):
    scene.allowed["a"].append(SHARED[:5])
    return lambda: scene.cache.truncate("a", 5)


def flush(scene):
    scene.driver.extend("b", [1, 2])
    scene.allowed["b"] = [scene.driver.tokens("b")]
    return scene.cache.flush


def store_prefix(scene):
    scene.driver.extend("b", text(6, 4))
    tokens = scene.driver.tokens("b")
    scene.allowed["b"], scene.prefixes = [tokens], [*scene.prefixes, tokens]
    return lambda: scene.cache.store_prefix("b", tokens)


def clear_prefixes(scene):
    return scene.cache.clear_prefixes


def offload(scene):
    return lambda: scene.cache.offload(["a", "b"])


def restore(scene):
    away = scene.cache.offload(["a", "b"])
    return lambda: scene.cache.restore(away)


def step(scene, frame=None):
    driver, cache, drafts, prompt = scene.driver, scene.cache, text(4, 5), text(7, 6)
    scene.allowed["a"].append([*SHARED, drafts[0], *drafts[2:]])
    scene.allowed["b"].append(text(3, 3) + prompt)
    scene.prefixes.append(text(3, 3) + prompt)
    inputs = driver.inputs(drafts + prompt + [0] * (5 if frame else 0))

    def call():
        rows = [Verify("a", 4, TREE), Extend("b", 7, checkpoint=(5, None))]
        begun = cache.begin_step(rows, frame)
        driver.forward(begun, inputs)
        cache.promote(begun, leaves=[3])

    return call


def step_in_a_frame(scene):
    return step(scene, scene.cache.frame(2, 8, trees=True))


def abort(scene):
    trial = scene.driver.run(scene.driver.begin([Verify("a", 8)]))
    return lambda: scene.cache.abort(trial.step)


CALLS = [allocate, allocate_from_prefix, copy_from, fork, free, write, truncate, flush]
CALLS += [store_prefix, clear_prefixes, offload, restore, step, step_in_a_frame, abort]
KIND_FOR = {copy_from: "recurrent-only", truncate: "attention-only"}
#: The requests whose states a call changes, which alone may be lost.
AT_RISK = dict.fromkeys([flush, step, step_in_a_frame], "ab")
AT_RISK |= {free: "a", write: "b", truncate: "a", abort: "a"}


def check_books(cache):
    """Every slot, ring and page has exactly the holders that it should."""
    books, config = Books.of(cache.buffers), cache.config
    requests, pages, checkpoints = books.requests, books.pages, books.checkpoints.by_slot
    free = [slot for slot in range(config.num_slots) if books.slots.is_free(slot)]
    held = [*map(cache.slot, cache.requests), *checkpoints, *books.slots.kept]
    assert sorted(free + held) == list(range(config.num_slots))
    assert sorted([*requests.free_rings, *requests.ids]) == list(range(config.max_requests))
    in_use = [pages.of(ring) for ring in requests.ids] + [c.pages for c in checkpoints.values()]
    if pages.paged:
        assert len(np.unique(np.concatenate([[], *in_use]))) + pages.num_empty == config.num_pages


def check_usable(scene, at_risk=()):
    driver, cache = scene.driver, scene.cache
    check_books(cache)
    for request in cache.requests:
        try:
            state = cache.read(request)
        except StepError:  # It is lost, or in a step whose handle never reached the caller.
            assert request in at_risk
            cache.free(request)
            continue
        [tokens] = [each for each in scene.allowed[request] if len(each) == state.num_tokens]
        driver.assume(request, tokens)
        driver.check(request)
        with contextlib.suppress(StepError):  # It may await a promote.
            cache.store_prefix(request, tokens)
        cache.free(request)
    cache.check()
    for tokens in scene.prefixes:
        for end in {5, 8, len(tokens)}:
            if cache.match_prefix(tokens[:end]):
                driver.reuse("later", tokens[:end])
                driver.check("later")
                cache.free("later")
    steps = [cache.begin_step([]) for _ in range(cache.config.max_open_steps + 1)]
    assert steps[-1].num_tokens == 0
    driver.allocate("last")
    driver.extend("last", text(9))
    cache.free("last")
    driver.check_idle()
    check_books(cache)


@pytest.mark.parametrize("prepare", CALLS, ids=lambda prepare: prepare.__name__)
def test_an_interrupt_at_any_line_leaves_the_books_right(prepare):
    kind = KIND_FOR.get(prepare, "hybrid")
    prepare(Scene(kind))()  # A first call may fill caches, and so has more lines.
    lines = traced(prepare(Scene(kind)))
    firsts = sorted({line: number for number, line in reversed(list(enumerate(lines)))}.values())
    for number in random.Random(0).sample(firsts, min(SAMPLE, len(firsts))):
        scene = Scene(kind)
        with pytest.raises(KeyboardInterrupt):
            traced(prepare(scene), number)
        try:
            in_another_thread(lambda scene=scene: check_usable(scene, AT_RISK.get(prepare, ())))
        except BaseException as error:
            error.add_note("after an interrupt at {}:{}".format(*lines[number]))
            raise


def test_a_repair_that_is_interrupted_is_finished_by_the_next_call(monkeypatch):
    scene = Scene("hybrid")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hybridstate.pools.pages.PagePool.resize", interrupt)
        patch.setattr("hybridstate.pools.pages.PagePool.rebuild", interrupt)
        scene.cache.free("a")
    scene.cache.length("b")
    check_usable(scene)


def test_a_hook_that_raises_costs_no_other_request_anything():
    scene = Scene("hybrid")
    driver, cache = scene.driver, scene.cache
    trial = driver.run(driver.begin([Verify("b", 6)]))
    cache.on_allocate = lambda request, slot: 1 / 0
    with pytest.raises(ZeroDivisionError):
        cache.allocate("new")
    driver.promote(trial, [6])
    driver.check_slot(cache.checkpoints("b")[8], driver.tokens("b")[:8])
    assert cache.requests == ("a", "b") and cache.match_prefix(SHARED) == len(SHARED)


@cases("recurrent-only", interpret=())
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("framed", [False, True])
def test_what_a_layer_that_raises_costs(case, error, framed, monkeypatch):
    driver = TokenDriver(cache := case())
    driver.allocate("draft", "prompt")
    frame = cache.frame(2, 4) if framed else None
    trial = driver.begin([Verify("draft", 4), Extend("prompt", 3)], frame)

    def fail(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr("hybridstate.kernels.layers.forward", fail)
        driver.run(trial)
    if case.device == "cuda" and error is torch.OutOfMemoryError:
        driver.promote(driver.run(trial), [2])
    else:
        with pytest.raises(StepError, match="interrupted"):
            driver.run(trial)
        for lost in ["prompt"] if case.device == "cuda" else ["prompt", "draft"]:
            with pytest.raises(StepError, match="lost its state"):
                cache.read(lost)
            driver.free(lost)
    driver.step([Extend(request, 1) for request in cache.requests], frame=frame)
    driver.finish()


def test_a_slot_cache_refuses_the_rest_of_an_interrupted_step(monkeypatch):
    driver = SlotDriver(Case("gdn")(SlotCacheManager))
    cache, row = driver.cache, torch.tensor([1])
    step = cache.begin_step(row, row, row - 1, 20, final=True)

    def interrupt(*_):
        raise KeyboardInterrupt

    arguments = step, 1, *[None] * 3
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hybridstate.kernels.layers.forward", interrupt)
        cache.forward(*arguments)
    with pytest.raises(StepError, match="interrupted"):
        cache.forward(*arguments)


def in_another_thread(call):
    """The result of `call`, or its exception raised here."""
    outcome = {}

    def run():
        try:
            outcome["result"] = call()
        except BaseException as error:
            outcome["error"] = error

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if "error" in outcome:
        raise outcome["error"]
    return outcome["result"]


def test_a_second_thread_is_refused_while_the_first_is_inside():
    driver = TokenDriver(cache := Case("recurrent-only")(RecurrentCacheManager))
    driver.allocate("a")
    trial = driver.begin([Verify("a", 2)])
    calls = [
        lambda: cache.allocate("intruder"),
        lambda: cache.free("a"),
        lambda: cache.begin_step([]),
        lambda: driver.run(trial),
        lambda: cache.abort(trial.step),
        lambda: trial.step.set_parents(torch.tensor([[-1, 0]])),
        cache.borrow(trial.step, 0).__enter__,
        cache.clear_prefixes,
    ]

    def on_allocate(request, slot):
        assert cache.length("a") == 0  # A hook may call back.
        assert in_another_thread(lambda: (cache.requests, cache.free_slots)) == (("a", "b"), 2)
        while calls:
            with pytest.raises(StepError, match="another thread"):
                in_another_thread(calls.pop())

    cache.on_allocate = on_allocate
    driver.allocate("b")
    assert not calls
    in_another_thread(lambda: driver.promote(driver.run(trial), [2]))
    driver.finish()


def test_a_slot_cache_refuses_a_second_thread():
    cache, row = Case("gdn")(SlotCacheManager), torch.tensor([1])
    pools = SlotDriver(cache).pools

    def windows():
        for call in (cache.check, lambda: cache.fold(row), lambda: cache.promote(None, row)):
            with pytest.raises(StepError, match="another thread"):
                in_another_thread(call)
        yield from pools.conv

    class Windows(list):
        __iter__ = staticmethod(windows)

    cache.bind(Windows(), pools.ssm)
    in_another_thread(lambda: cache.fold(row))
