"""Misuse is refused by name, and a refused call changes nothing."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from hybridstate import (
    CapacityError,
    ConfigError,
    Extend,
    RecurrentCacheManager,
    RequestState,
    StepError,
    Verify,
)
from hybridstate.testing.driver import Driver
from tests.harness.catalogue import Case, cases

TREE = [-1, 0, 0, 2]


def start(case, *requests, **changes):
    driver = Driver(case(**changes))
    driver.allocate(*requests)
    return driver, driver.cache


def contents(cache):
    specs = cache.config.memory().buffers
    memory = [cache.buffers[s.name].cpu().view(torch.uint8).numpy().tobytes() for s in specs]
    return memory, cache.requests, cache.free_slots


class Scene:
    """One request is idle, a chain and a tree await their promotes, and a step has only begun."""

    def __init__(self):
        self.driver, self.cache = start(Case("gdn", "torch"), "idle", "draft", "tree", "fresh")
        self.ran = self.driver.run(self.driver.begin([Verify("draft", 4)]))
        self.tree = self.driver.run(self.driver.begin([Verify("tree", 4, TREE)]))
        self.begun = self.driver.begin([Verify("fresh", 2)])
        self.x, self.a, self.b = self.begun.inputs[0]
        self.weights, self.state = self.driver.weights[1], self.cache.read("idle")

    def begin(self, *rows):
        self.cache.begin_step(rows)

    def promote(self, *counts, **leaves):
        self.cache.promote(self.ran.step, *counts, **leaves)

    def forward(self, **changes):
        usual = {"step": self.begun.step, "layer": 1, "weights": self.weights}
        self.cache.forward(**usual | {"x": self.x, "a": self.a, "b": self.b} | changes)

    def reweigh(self, **changes):
        self.forward(weights=replace(self.weights, **changes))

    def write(self, **changes):
        self.cache.write("idle", replace(self.state, **changes))

    def go_on(self):
        self.driver.promote(self.ran, [3])
        self.driver.promote(self.tree, [4])
        self.driver.promote(self.driver.run(self.begun), [1])
        self.driver.step([Extend(name, 1) for name in self.cache.requests])
        self.driver.finish()


REFUSED = [
    ("already in the cache", lambda s: s.cache.allocate("idle")),
    ("hashable", lambda s: s.cache.allocate([])),
    ("held by 'idle'", lambda s: s.cache.allocate("new", s.cache.slot("idle"))),
    ("slot must", lambda s: s.cache.allocate("new", -1)),
    ("slot must", lambda s: s.cache.allocate("new", 8)),
    ("slot=", lambda s: s.cache.allocate("new", num_tokens=3)),
    ("'nobody'", lambda s: s.cache.free("nobody")),
    ("'nobody'", lambda s: s.cache.read("nobody")),
    ("'nobody'", lambda s: s.cache.fork("nobody", "new")),
    ("'nobody'", lambda s: s.cache.flush(["idle", "nobody"])),
    ("'draft'", lambda s: s.cache.fork("draft", "new")),
    ("'draft'", lambda s: s.cache.fork("idle", "draft")),
    ("'draft'", lambda s: s.cache.flush(["draft"])),
    ("list of requests", lambda s: s.cache.flush("idle")),
    ("state.ssm has shape", lambda s: s.write(ssm=s.state.ssm.mT)),
    ("state.conv has shape", lambda s: s.write(conv=s.state.conv[:1])),
    ("floating-point", lambda s: s.write(ssm=s.state.ssm.int())),
    ("num_tokens", lambda s: s.write(num_tokens=-1)),
    ("RequestState", lambda s: s.cache.write("idle", s.state.ssm)),
    ("'nobody'", lambda s: s.begin(Extend("idle", 1), Extend("nobody", 1))),
    ("'draft'", lambda s: s.begin(Extend("idle", 1), Extend("draft", 1))),
    ("two rows", lambda s: s.begin(Extend("idle", 1), Verify("idle", 1))),
    ("'idle'", lambda s: s.begin(Extend("idle", 0))),
    ("'idle'", lambda s: s.begin(Extend("idle", 2.0))),
    ("'idle'", lambda s: s.begin(Verify("idle", True))),
    ("max_width", lambda s: s.begin(Verify("idle", 9))),
    ("Extend or Verify", lambda s: s.begin(("idle", 1))),
    ("list", lambda s: s.cache.begin_step(Extend("idle", 1))),
    ("3 parents", lambda s: s.begin(Verify("idle", 3, TREE))),
    ("parent of node 0", lambda s: s.begin(Verify("idle", 2, [0, 0]))),
    ("parent of node 1", lambda s: s.begin(Verify("idle", 2, [-1, 1]))),
    ("parent of node 1", lambda s: s.begin(Verify("idle", 2, [-1, -1]))),
    ("layer 2", lambda s: s.forward(layer=2)),
    ("layer -1", lambda s: s.forward(layer=-1)),
    ("this cache", lambda s: s.forward(step=Case("gdn", "torch")().begin_step([]))),
    ("x must have shape", lambda s: s.forward(x=s.x[:1])),
    ("x must be torch.bfloat16", lambda s: s.forward(x=s.x.float())),
    ("x is on meta", lambda s: s.forward(x=s.x.to("meta"))),
    ("a must have shape", lambda s: s.forward(a=s.a[:, :1])),
    ("b must be a tensor", lambda s: s.forward(b=None)),
    ("out must have shape", lambda s: s.forward(out=s.x)),
    ("shares memory", lambda s: s.forward(out=s.x[:, :32].unflatten(1, (2, 16)))),
    ("shares memory", lambda s: s.forward(out=s.x.new_empty(1, 2, 16).expand(2, 2, 16))),
    ("conv_weight", lambda s: s.reweigh(conv_weight=s.weights.conv_weight[:, None])),
    ("A_log", lambda s: s.reweigh(A_log=s.weights.A_log.double())),
    ("has no D", lambda s: s.reweigh(D=s.weights.A_log)),
    (
        "convolve before",
        lambda s: s.cache.recur(
            s.begun.step, 1, s.weights, *s.cache.config.mixer.split(s.x), s.a, s.b
        ),
    ),
    ("layer 1 has not run", lambda s: s.cache.promote(s.begun.step, [1])),
    ("num_accepted or leaves", lambda s: s.promote()),
    ("2 entries", lambda s: s.promote([1, 1])),
    ("0 entries", lambda s: s.promote(torch.ones(0, dtype=torch.int32))),
    ("one-dimensional", lambda s: s.promote(2)),
    ("one-dimensional", lambda s: s.promote(torch.ones(1, 1, dtype=torch.int32))),
    ("whole number", lambda s: s.promote([1.5])),
    ("whole number", lambda s: s.promote([True])),
    ("int32", lambda s: s.promote(torch.ones(1))),
    ("'draft'", lambda s: s.promote([5])),  # the row's width bounds it, not max_width
    ("'draft'", lambda s: s.promote(np.array([2**32 + 1]))),
    ("'draft'", lambda s: s.promote(leaves=[4])),
    ("'draft'", lambda s: s.promote(leaves=[-2])),
    ("agree", lambda s: s.promote([2], leaves=[2])),
    ("pass leaves", lambda s: s.cache.promote(s.tree.step, [2])),
    ("first layer", lambda s: s.ran.step.set_parents(torch.tensor([TREE]))),
    ("columns", lambda s: s.begun.step.set_parents(torch.tensor([[-1]]))),
    ("parents must", lambda s: s.begun.step.set_parents([[-1, 0]])),
]


@pytest.mark.parametrize(("message", "call"), REFUSED, ids=[message for message, _ in REFUSED])
def test_a_refused_call_changes_nothing(message, call):
    scene = Scene()
    before = contents(scene.cache)
    with pytest.raises(StepError, match=message):
        call(scene)
    assert contents(scene.cache) == before
    scene.go_on()


@cases("gdn", interpret=())
def test_limits_are_capacity_errors(case):
    driver, cache = start(case, *range(8), max_open_steps=2)
    with pytest.raises(CapacityError, match="max_requests"):
        cache.allocate("one more")
    with pytest.raises(CapacityError, match="max_requests"):
        cache.fork(0, "one more")
    for rows in ([Extend(0, 10**12)], [Extend(0, 512), Extend(1, 1)]):
        with pytest.raises(CapacityError, match="max_step_tokens"):
            cache.begin_step(rows)
    first, second = driver.begin([Verify(0, 2)]), driver.begin([Extend(1, 2)])
    with pytest.raises(CapacityError, match="max_open_steps"):
        cache.begin_step([Extend(2, 1)])
    driver.run(second)
    driver.step([Extend(2, 512)])
    driver.promote(driver.run(first), [2])
    driver.finish()


@cases("gdn", "mamba-snapshot")
def test_steps_on_different_requests_interleave_layer_by_layer(case):
    driver, cache = start(case, *"abc", layers=[1, 3])
    trials = [driver.begin([Verify("a", 4, TREE), Extend("b", 9)]), driver.begin([Verify("c", 3)])]
    results = [[], []]
    for index, (layer, weights) in enumerate(driver.weights.items()):
        inputs = [driver.upload(trial.inputs[index]) for trial in trials]
        convolved = [
            cache.convolve(trial.step, layer, weights, tokens[0])
            for trial, tokens in zip(trials, inputs, strict=True)
        ]
        for trial, tokens, mixed, own in zip(trials, inputs, convolved, results, strict=True):
            heads = cache.config.mixer.split(mixed)
            own.append((mixed, cache.recur(trial.step, layer, weights, *heads, *tokens[1:])))
    driver.promote(driver.judge(trials[1], results[1]), [2])
    driver.promote(driver.judge(trials[0], results[0]), [4])
    driver.finish()


@cases("gdn", "kda", "mamba-snapshot", interpret=["gdn"])
def test_a_verify_that_folds_may_be_rerun_and_read_meanwhile(case):
    driver, _ = start(case, "a")
    driver.step([Extend("a", 8)])
    driver.step([Extend("a", 5)])
    trial = driver.run(driver.begin([Verify("a", 8)]))
    driver.check("a")
    trial.inputs = driver.draw("a", 8)
    driver.promote(driver.run(trial), [6])
    driver.finish()


@cases("gdn", interpret=())
def test_final_tokens_run_each_layer_exactly_once(case):
    driver, cache = start(case, "final", "draft")
    saved = driver.check("final"), driver.expected["final"]
    trial = driver.begin([Extend("final", 2), Verify("draft", 2)])
    arguments = trial.step, 1, driver.weights[1], *driver.upload(trial.inputs[0])
    cache.forward(*arguments)
    with pytest.raises(StepError, match="'final'"):
        cache.forward(*arguments)
    with pytest.raises(StepError, match="layer 3"):
        cache.promote(trial.step, [1])
    for _ in ("left half run", "aborted"):
        for call in (
            lambda: cache.read("final"),
            lambda: cache.fork("final", "copy"),
            lambda: cache.flush(["final"]),
            lambda: cache.begin_step([Extend("final", 1)]),
        ):
            with pytest.raises(StepError, match="'final'"):
                call()
        cache.abort(trial.step)
    with pytest.raises(StepError, match="aborted"):
        cache.promote(trial.step, [1])
    driver.write("final", *saved)
    driver.step([Extend("final", 1), Verify("draft", 2)], [2])
    driver.finish()


@cases("gdn", interpret=())
def test_promoting_a_step_without_drafts_is_harmless(case):
    driver, cache = start(case, "a")
    trial = driver.step([Extend("a", 2)])
    later = driver.run(driver.begin([Verify("a", 3)]))
    cache.promote(trial.step, [])
    cache.promote(trial.step)
    cache.abort(trial.step)
    driver.promote(later, [2])
    cache.promote(driver.step([]).step, [])
    driver.finish()


@cases("gdn", "gdn-snapshot")
def test_a_request_freed_or_rewritten_before_its_layers_is_skipped(case):
    driver, cache = start(case, "prompt", "draft", "kept")
    saved = driver.check("draft"), driver.expected["draft"]
    trial = driver.begin([Extend("prompt", 40), Verify("draft", 4), Verify("kept", 2)])
    slot = cache.slot("prompt")
    driver.free("prompt")
    driver.allocate("new", slot=slot)
    driver.write("draft", *saved)
    driver.promote(driver.run(trial), [4, 2], on_device=True)
    driver.finish()


@cases("gdn")
def test_bad_leaves_on_the_device_keep_nothing(case):
    driver, cache = start(case, *"abc")
    trial = driver.run(driver.begin([Verify(name, 4, TREE) for name in "abc"]))
    cache.promote(trial.step, driver.tensor([0, 3, 4]), driver.tensor([-2, 4, 3]))
    with pytest.raises(StepError, match=r"(?s)'a'.*'b'.*'c'"):
        cache.check()
    driver.finish()


@cases("gdn")
def test_begin_step_raises_a_bad_count_a_fixed_number_of_steps_later(case):
    """Ranks differ in how far their device has got, and must still raise together."""
    delays = set()
    for waits in (False, True):
        driver, cache = start(case, "a")
        cache.promote(driver.run(driver.begin([Verify("a", 1)])).step, driver.tensor([2]))
        begun = 0
        with pytest.raises(StepError, match="'a'"):
            for _ in range(8):
                if waits:
                    cache.read("a")
                cache.abort(cache.begin_step([]))
                begun += 1
        delays.add(begun)
        driver.finish()
    assert len(delays) == 1


def test_options_that_cannot_work_are_config_errors():
    config = Case("gdn", "torch").config
    for arguments, options in [
        ((config.mixer, "cpu"), {}),
        ((config, "meta"), {}),
        ((config, "cuda:99"), {}),
        ((config, "cpu"), {"backend": "fast"}),
    ]:
        with pytest.raises(ConfigError):
            RecurrentCacheManager(*arguments, **options)


def test_write_converts_a_state_by_value():
    driver, _ = start(Case("gdn", "torch"), "a", "b")
    driver.step([Extend("a", 5)])
    state = driver.check("a")
    wide = RequestState(state.conv.double(), state.ssm.double().mT.contiguous().mT, 5)
    driver.write("b", wide, driver.expected["a"])
    driver.step([Verify("b", 2)], [2])
    driver.finish()


@cases("gdn", interpret=())
def test_a_finished_step_never_gives_a_later_steps_positions(case):
    driver, cache = start(case, "a", "b")
    driver.step([Extend("b", 5)])
    old = driver.run(driver.begin([Extend("a", 2)])).step
    assert cache.positions(old).tolist() == [0, 1]
    cache.begin_step([Extend("b", 2)])
    with pytest.raises(StepError, match="is over"):
        cache.positions(old)
