"""Frames, eagerly and as CUDA graphs (`Replay` captures where it can); TensorRT-LLM's call."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from hybridstate import CapacityError, Extend, StepError, Verify
from hybridstate.testing.driver import Driver
from hybridstate.testing.replay import Replay
from hybridstate.testing.scenarios import same_state
from hybridstate.testing.workloads import random_counts, random_row
from tests.harness.catalogue import COMMON, cases, gpu_cases

TREE = [-1, 0, 0, 2]


def start(case, *requests):
    driver = Driver(case())
    driver.allocate(*requests)
    return driver, driver.cache


def as_if_capturing():
    """The host's side of a capture, on any device."""
    return mock.patch("hybridstate.managers.step.capturing", lambda device: True)


@cases(*COMMON, interpret=())
@pytest.mark.parametrize("promotes", [False, True], ids=["promote-outside", "promote-inside"])
@pytest.mark.parametrize("device_trees", [False, True], ids=["host-trees", "device-trees"])
def test_random_batches_through_one_frame(case, promotes, device_trees):
    driver, cache = start(case, *range(5))
    replay = Replay(driver, cache.frame(4, 8, True), promotes=promotes, device_trees=device_trees)
    rng = random.Random(2)
    for number in range(20 if case.device == "cuda" else 6):
        rows = [random_row(rng, name, 8) for name in rng.sample(range(5), (4 - number) % 5)]
        (driver if number % 7 == 3 else replay).step(rows, random_counts(rng, rows))
        driver.poison()
    driver.finish()


@cases("gdn", "mamba-snapshot")
def test_a_frame_has_one_step_and_may_be_promoted_by_a_list(case):
    driver, cache = start(case, "a", "b")
    replay = Replay(driver, cache.frame(3, 4))
    trial = replay.begin([Extend("a", 1), Verify("b", 3)])
    assert trial.step is replay.frame.step and trial.step.num_tokens == 12
    replay.replay()
    driver.promote(driver.judge(trial, replay.results), [2])
    driver.finish()


@cases("gdn", "gdn-snapshot")
def test_a_request_freed_before_the_replay_is_padding(case):
    driver, cache = start(case, "old", "b")
    replay = Replay(driver, cache.frame(2, 4), promotes=True)
    trial = replay.begin([Verify("old", 4), Verify("b", 2)], [4, 1])
    slot = cache.slot("old")
    driver.free("old")
    driver.allocate("new", slot=slot)
    replay.replay()
    driver.keep(driver.judge(trial, replay.results), [4, 1])
    driver.finish()


@cases("gdn", "kda-snapshot")
def test_set_parents_without_a_frame_has_a_line_per_verify_row(case):
    driver, _ = start(case, *"abc")
    trial = driver.begin([Verify("a", 4), Extend("b", 2), Verify("c", 3)])
    trial.step.set_parents(driver.tensor([TREE, [-1, 0, 0, 99]], torch.int64))
    trial.rows = [Verify("a", 4, TREE), Extend("b", 2), Verify("c", 3, TREE[:3])]
    driver.run(trial)
    with pytest.raises(StepError, match="leaves"):
        driver.cache.promote(trial.step, [3, 2])
    driver.promote(trial, [4, 3], on_device=True)
    driver.finish()


@cases("gdn")
@pytest.mark.parametrize("parents", [[0, 0, 1], [-1, 1, 0], [-1, -1, 0], [-1, 0, 2**32]])
def test_parents_on_the_device_that_are_no_tree_keep_nothing(case, parents):
    driver, cache = start(case, "a")
    trial = driver.begin([Verify("a", 3)])
    trial.step.set_parents(driver.tensor([parents], torch.int64))
    driver.forward(trial.step, list(map(driver.upload, trial.inputs)))
    cache.promote(trial.step, leaves=driver.tensor([2]))
    with pytest.raises(StepError, match="'a': its parents"):
        cache.check()
    driver.finish()


@cases("gdn", interpret=())
@pytest.mark.parametrize("first", ["layers", "positions"])
def test_a_graph_may_not_set_parents_too_late(case, first):
    driver, cache = start(case)
    step = cache.begin_step([], frame=cache.frame(1, 4, trees=True))
    inputs, parents = list(map(driver.upload, driver.padding(4))), driver.tensor([TREE])
    use = {
        "layers": lambda: driver.forward(step, inputs),
        "positions": lambda: cache.positions(step),
    }
    use[first]()  # a warm-up does not count
    with as_if_capturing():
        step.set_parents(parents)
        use[first]()
        with pytest.raises(StepError, match="must come before"):
            step.set_parents(parents)


@cases("gdn", interpret=())
def test_rows_must_fit_their_frame(case):
    driver, cache = start(case, *"abc")
    frame = cache.frame(2, 4)
    for error, rows, target in [
        (CapacityError, [Extend(name, 1) for name in "abc"], frame),
        (CapacityError, [Extend("a", 5)], frame),
        (StepError, [Verify("a", 4, TREE)], frame),
        (StepError, [Extend("a", 1)], case().frame(2, 4)),
    ]:
        with pytest.raises(error, match="frame"):
            cache.begin_step(rows, frame=target)
    for size in [(9, 4), (2, 9), (0, 1)]:
        with pytest.raises(CapacityError):
            cache.frame(*size)
    trial = driver.run(driver.begin([Verify("a", 2)], frame))
    with pytest.raises(StepError, match="'a'"):
        cache.begin_step([Verify("b", 2)], frame=frame)
    driver.promote(trial, [1])
    driver.finish()


@gpu_cases("gdn", "mamba-snapshot")
@pytest.mark.parametrize("promotes", [False, True])
def test_a_second_replay_is_flagged_and_changes_nothing(case, promotes):
    driver, cache = start(case, "a", "b")
    replay = Replay(driver, cache.frame(2, 4), promotes=promotes)
    replay.step([Verify("a", 4), Extend("b", 2)], [3])
    replay.replay()
    with pytest.raises(StepError, match="'a'"):
        cache.check()
    replay.step([Verify("a", 4), Extend("b", 1)], [2])
    driver.finish()


@gpu_cases("gdn", "mamba-snapshot")
@pytest.mark.parametrize("promotes", [False, True])
@pytest.mark.parametrize("row", [Verify("a", 4), Extend("a", 1)], ids=["verify", "extend"])
def test_a_missing_replay_is_flagged(case, promotes, row):
    driver, cache = start(case, "a")
    replay = Replay(driver, cache.frame(2, 4), promotes=promotes)
    replay.begin([row], [2])
    with pytest.raises(StepError, match="'a'"):
        if not promotes:
            replay.promote()
        replay.begin([row], [2])
        replay.replay()
        cache.check()


@cases("gdn", interpret=())
@pytest.mark.parametrize("victim", ["a", "child"])
def test_a_flush_or_a_fork_before_the_replay_is_flagged(case, victim):
    driver, cache = start(case, "a", "b")
    replay = Replay(driver, frame := cache.frame(2, 4))
    if case.device == "cpu":
        cache.begin_step([], frame=frame)
        with as_if_capturing():
            replay.replay()
    replay.begin([Extend("a", 3)])
    cache.flush(["b"])
    cache.fork("b", "sound")
    cache.check()
    if victim == "a":
        cache.flush(["a"])
    else:
        cache.fork("a", "child")
    with pytest.raises(StepError, match=f"^request '{victim}': its frame .* never ran[^']*$"):
        cache.check()
    with pytest.raises(StepError, match="lost its state"):
        cache.read(victim)


@gpu_cases("gdn")
def test_a_missing_promote_after_a_replay_is_refused(case):
    driver, cache = start(case, "a")
    replay = Replay(driver, cache.frame(2, 4))
    replay.begin([Verify("a", 4)])
    replay.replay()
    with pytest.raises(StepError, match="'a'"):
        replay.begin([Verify("a", 4)])


@gpu_cases("gdn")
def test_a_promote_after_a_graphs_own_is_flagged(case):
    driver, cache = start(case, "a")
    replay = Replay(driver, cache.frame(2, 4), promotes=True)
    trial = replay.step([Verify("a", 4)], [2])
    with pytest.raises(StepError, match="'a'"):
        cache.promote(trial.step, [4])
        cache.check()
    driver.finish()


@gpu_cases("gdn")
def test_what_cannot_be_captured_is_refused(case):
    driver, cache = start(case, "a")
    trial = driver.begin([Verify("a", 4)], cache.frame(1, 4))
    inputs = list(map(driver.upload, trial.inputs))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        inputs[0][0].mul_(1)
        for call in (
            lambda: driver.forward(trial.step, inputs),
            lambda: cache.begin_step([]),
            lambda: cache.allocate("b"),
            lambda: cache.free("a"),
            lambda: cache.read("a"),
            lambda: cache.length("a"),
            cache.check,
        ):
            with pytest.raises(StepError, match="capture"):
                call()
    driver.promote(driver.run(trial), [3])
    driver.finish()


def metadata(sequences, contexts):
    return SimpleNamespace(num_seqs=sequences, num_contexts=contexts)


@cases(*COMMON, interpret=["mamba-snapshot"])
def test_update_mamba_states_on_mixed_and_context_only_batches(case):
    driver, cache = start(case, *"dcba")
    slots = driver.tensor([*map(cache.slot, "abcd"), 99, 99])  # its tensors have spare entries
    driver.run(driver.begin([Extend("a", 9)]))
    cache.update_mamba_states(metadata(1, 1), driver.tensor([1]), slots)

    trial = driver.run(
        driver.begin([Extend("a", 2), Verify("b", 4), Extend("c", 1), Verify("d", 3)])
    )
    cache.update_mamba_states(metadata(4, 1), driver.tensor([-7, 3, 99, 1, 99, 99]), slots)
    driver.keep(trial, [3, 1])

    # Leaf positions start after the contexts, and counts do not.
    trial = driver.run(driver.begin([Extend("a", 1), Verify("b", 4, TREE)]))
    cache.update_mamba_states(metadata(2, 1), driver.tensor([1, 3]), slots, driver.tensor([3]))
    driver.keep(trial, [4])
    driver.finish()


@cases("gdn", "mamba-snapshot")
def test_update_mamba_states_checks_the_state_indices_and_the_batch(case):
    driver, cache = start(case, "a", "b")
    trial = driver.run(driver.begin([Verify("a", 2), Verify("b", 2)]))
    counts = driver.tensor([2, 2])
    for batch, given in [(metadata(2, 1), counts), (metadata(1, 0), counts), (object(), counts)]:
        with pytest.raises(StepError):
            cache.update_mamba_states(batch, given)
    with pytest.raises(StepError, match="entries"):
        cache.update_mamba_states(metadata(2, 0), counts[:1])
    cache.update_mamba_states(metadata(2, 0), counts, driver.tensor([cache.slot("a")] * 2))
    driver.keep(trial, [2, 0])
    with pytest.raises(StepError, match="'b': state_indices"):
        cache.check()
    with pytest.raises(StepError, match="already promoted"):
        cache.update_mamba_states(metadata(2, 0), counts)
    driver.finish()


@cases("gdn", interpret=())
def test_update_mamba_states_checks_lists_as_it_does_tensors(case):
    driver, cache = start(case, "a")
    trial = driver.run(driver.begin([Verify("a", 2)]))
    for counts in ({2}, {0: 2}):
        with pytest.raises(StepError, match="must be a list"):
            cache.update_mamba_states(metadata(1, 0), counts)
    cache.update_mamba_states(metadata(1, 0), [2], [cache.slot("a") + 2**32])
    driver.keep(trial, [0])
    with pytest.raises(StepError, match="'a': state_indices"):
        cache.check()
    driver.finish()


class TensorRtReplay(Replay):
    def __init__(self, driver, frame, **options):
        self.slots = driver.tensor([0] * frame.num_rows)
        super().__init__(driver, frame, **options)

    def begin(self, rows, counts=()):
        self.counts.fill_(99)
        for number, row in enumerate(rows):
            self.slots[number] = self.driver.cache.slot(row.request)
        return super().begin(rows, counts)

    def promote(self):
        batch = metadata(self.frame.num_rows, 0)
        self.driver.cache.update_mamba_states(batch, self.counts, self.slots)


@cases("gdn", "kda", "mamba-snapshot", interpret=())
@pytest.mark.parametrize("promotes", [False, True], ids=["outside", "captured"])
def test_update_mamba_states_on_padded_batches(case, promotes):
    driver, cache = start(case, *"abc")
    replay = TensorRtReplay(driver, cache.frame(4, 4), promotes=promotes)
    replay.step([Verify("c", 4), Verify("a", 4), Verify("b", 2)], [4, 1, 2])
    idle = driver.check("a")
    replay.step([Extend("c", 1), Verify("b", 4)], [3])
    replay.step([])
    assert same_state(driver.check("a"), idle)
    driver.finish()
