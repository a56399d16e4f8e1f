"""The manager for engines that own their slots: its conformance kit, schedules and graphs."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from hybridstate import Extend, SlotCacheManager, StepError, Verify
from hybridstate.testing import SLOT_SCENARIOS, random_tokens, random_weights
from hybridstate.testing.scenarios import TREE
from hybridstate.testing.slot_driver import Kept, SlotDriver
from hybridstate.testing.slot_pools import SlotPools
from hybridstate.testing.slot_schedule import Schedule
from tests.harness.catalogue import RINGS, case_list, cases, gpu_cases

LAYOUTS = {"one group": {}, "overlaid groups": {"max_groups": 2, "first_slot": 1}}


def make(case, layout="overlaid groups", manager=SlotCacheManager):
    layers = [3, 5] if case.interpreted else [0, 2, 3]
    config = replace(case.config, layers=layers, max_requests=4, max_step_tokens=256)
    return manager(config, case.device, backend=case.backend, **LAYOUTS[layout])


def kit():
    """The interpreter is slow, so it gets the more general layout, and a schedule of its own."""
    for case in case_list(["gdn"], ["gdn"]):
        for layout in ["overlaid groups"] if case.interpreted else LAYOUTS:
            for scenario in SLOT_SCENARIOS[: -1 if case.interpreted else None]:
                yield pytest.param(
                    case, layout, scenario, id=f"{case}-{layout}-{scenario.__name__}"
                )


@pytest.mark.parametrize(("case", "layout", "scenario"), list(kit()))
def test_scenario(case, layout, scenario):
    scenario(lambda: make(case, layout))


@cases(*RINGS, "gdn-48x80", "gdn-width1", "gdn-doubled", "mamba-limits", interpret=["mamba-limits"])
def test_a_seeded_schedule_matches_the_oracle(case):
    layout = "overlaid groups" if case.name in ("kda", "gdn-48x80") else "one group"
    driver = SlotDriver(make(case, layout))
    schedule = Schedule(driver, seed=case.config.mixer.conv_dim)
    for _ in range(4 if case.interpreted else 60 if case.name in RINGS else 15):
        schedule.step()
    driver.finish()


@pytest.mark.parametrize("argument", ["num_accepted", "checkpoint_nodes"])
def test_the_kit_catches_a_promote_that_is_off_by_one(argument):
    class OffByOne(SlotCacheManager):
        def promote(self, step, *positional, **given):
            if argument in given:
                given[argument] = given[argument] - (given[argument] > 0).int()
            super().promote(step, *positional, **given)

    [case] = case_list(["gdn"], [])[:1]
    with pytest.raises((AssertionError, StepError)):
        for scenario in SLOT_SCENARIOS:
            scenario(lambda: make(case, manager=OffByOne))


@cases("gdn", interpret=[])
def test_the_engine_may_run_its_own_prompt_kernel(case):
    """Its kernel reads a folded slot and writes the next state there, which a copy stands for."""
    driver = SlotDriver(make(case))
    driver.add("theirs")
    driver.step([Verify("theirs", 4)], [2])
    driver.fold("theirs")
    request = driver.running["theirs"]
    driver.add("stand-in", source=Kept(request.slots, request.moment))
    driver.step([Extend("stand-in", 20)])
    after = driver.save("stand-in")
    driver.pools.copy(after.slots, request.slots)
    request.moment = after.moment
    driver.step([Verify("theirs", 4)], [3])
    driver.finish()


@cases("gdn", interpret=[])
def test_update_mamba_states_promotes_the_rows_after_the_contexts(case):
    driver = SlotDriver(make(case, "one group"))
    cache, tensor = driver.cache, driver.tensor
    driver.add(*"pab")
    metadata = SimpleNamespace(num_seqs=3, num_contexts=1)
    indices = tensor([request.slots[0] for request in driver.running.values()])

    trial = driver.step([Extend("p", 12), Verify("a", 4), Verify("b", 4)], lane=1)
    cache.update_mamba_states(metadata, tensor([99, 2, 4, 99]), indices)
    driver.keep(trial, [0, 1, 3])
    trial = driver.step([Extend("p", 2), Verify("a", 4, TREE), Verify("b", 4)])
    cache.update_mamba_states(metadata, tensor([0, 3, 1]), None, tensor([3, 0]))
    driver.keep(trial, [0, 3, 0])
    cache.check()

    driver.step([Extend("p", 1), Verify("a", 4), Verify("b", 4)])
    cache.update_mamba_states(metadata, tensor([0, 2, 2]), indices[[0, 2, 1]])
    with pytest.raises(StepError, match="another slot than its own"):
        cache.check()
    driver.finish()


@cases("gdn", interpret=[])
def test_a_fault_is_raised_without_waiting_once_its_step_has_ended(case):
    driver = SlotDriver(make(case))
    driver.add("a")
    cache = driver.cache
    for call in (lambda: cache.check(wait=False), lambda: driver.begin([Extend("a", 1)])):
        trial = driver.step([Verify("a", 2)])
        cache.check(wait=False)
        counts = driver.tensor([3])
        cache.promote(trial.step, counts)
        counts.cpu()  # as an engine waits for its tokens
        with pytest.raises(StepError, match="outside its row"):
            call()
        cache.check()


@cases("gdn", interpret=[])
def test_rows_past_the_first_block_are_served(case):
    """The kernels search 64 rows at a time, and compare 256."""
    config = replace(case.config, layers=[0], max_requests=300, max_step_tokens=1024)
    driver = SlotDriver(SlotCacheManager(config, case.device, backend=case.backend))
    driver.add(*"abc")
    rows = [Extend("a", 40), *[None] * 70, Verify("b", 1), *[None] * 200, Extend("c", 35)]
    offsets = [0, *[40] * 71, *[41] * 201, 76]
    trial = driver.begin(
        rows, checkpoints={"b": 1, "c": 33}, offsets=driver.tensor(offsets), num_tokens=80
    )
    trial.offsets = offsets
    driver.promote(driver.run(trial), [0] * len(rows))
    assert [kept.moment.length for kept in driver.kept] == [33, 1]
    driver.finish()


@cases("gdn", interpret=["gdn"])
def test_warming_up_touches_nothing(case):
    driver = SlotDriver(make(case))
    driver.add("a")
    trial = driver.step([Verify("a", 2)])
    driver.cache.warmup()
    driver.promote(trial, [1])
    driver.finish()


class Served:
    """One step of fixed tensors, with a tree, a checkpoint and a masked fold."""

    def __init__(self, case):
        self.cache = make(case)
        self.pools, self.mixer = SlotPools(self.cache), case.config.mixer
        seeded = {"device": "cuda", "generator": torch.Generator().manual_seed(0)}
        self.weights = random_weights(self.mixer, **seeded)
        self.tokens = random_tokens(self.mixer, 12, **seeded)
        self.slots = torch.tensor([[1, 2, 0], [3, 4, 0]], device="cuda")
        self.rings, self.leaves, self.nodes = torch.tensor(
            [[2, 1, 0], [3, 1, 0], [2, -1, -1]]
        ).cuda()
        self.kept = torch.tensor([3, 2, 0], device="cuda")
        self.parents = torch.tensor([TREE] * 3, device="cuda")
        self.lengths = torch.zeros(3, dtype=torch.int64, device="cuda")
        self.cache.warmup()

    def step(self):
        cache, slots = self.cache, self.slots
        step = cache.begin_step(slots, self.rings, self.lengths, 4, parents=self.parents)
        outputs = [cache.forward(step, n, self.weights, *self.tokens) for n in cache.config.layers]
        cache.promote(
            step, None, self.leaves, checkpoint_slots=slots + 4, checkpoint_nodes=self.nodes
        )
        self.lengths += self.kept
        cache.fold(slots, mask=self.lengths % 9 == 0)
        return torch.stack(outputs)


@gpu_cases("gdn")
def test_a_whole_step_replays_from_a_graph_and_never_waits(case):
    eager, captured, graph = Served(case), Served(case), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = captured.step()
    for _ in range(12):
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = eager.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph.replay()
        assert expected[:, :8].any() and torch.equal(replayed, expected)
    for ours, theirs in zip(captured.pools.ssm, eager.pools.ssm, strict=True):
        assert torch.equal(ours.nan_to_num(), theirs.nan_to_num())
    captured.cache.check()
