"""A `SlotCacheManager` allocates exactly its plan, and a refused call changes nothing."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from hybridstate import (
    CacheConfig,
    CapacityError,
    ConfigError,
    Extend,
    GatedDelta,
    SlotCacheManager,
    StepError,
    Verify,
)
from hybridstate.testing import random_tokens, random_weights
from hybridstate.testing.slot_driver import SlotDriver

MIXER = GatedDelta(1, 2, 16, 16)
CONFIG = CacheConfig(MIXER, layers=[0, 2], max_requests=4, max_width=4, max_step_tokens=64)
CONV, SSM = torch.zeros(2, 6, 64, 3, dtype=torch.bfloat16), torch.zeros(2, 6, 2, 16, 16)
PAIR = torch.tensor([1, 2])


def bound():
    cache = SlotCacheManager(CONFIG, "cpu")
    cache.bind(CONV.clone(), SSM.clone())
    return cache


def run(cache, step, *layers):
    for layer in layers:
        cache.forward(step, layer, random_weights(MIXER), *random_tokens(MIXER, step.num_tokens))


@pytest.mark.parametrize("groups", [1, 3])
def test_the_plan_is_every_byte_but_the_pools(groups):
    made = []

    class Counting(SlotCacheManager):
        def make_buffer(self, spec):
            made.append(super().make_buffer(spec))
            return made[-1]

    Counting(CONFIG, "cpu", max_groups=groups)
    plan = SlotCacheManager.plan(CONFIG, groups)
    assert sum(tensor.nbytes for tensor in made) == plan.total_bytes
    assert not {"ssm", "conv"} & {spec.name for spec in plan.buffers}
    larger = SlotCacheManager.plan(replace(CONFIG, max_requests=5), groups)
    assert larger.total_bytes - plan.total_bytes == plan.bytes_per_request + 4  # and its fault flag


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"rollback": "snapshot"}, {}, "keeps no snapshots"),
        ({"checkpoint_interval": 16}, {}, "leave checkpoint_interval out"),
        ({"mixer": None, "layers": []}, {}, "no recurrent layer"),
        ({}, {"max_groups": 33}, "max_groups"),
        ({}, {"first_slot": -1}, "first_slot"),
    ],
)
def test_an_unfit_config_is_refused(changes, options, cause):
    with pytest.raises(ConfigError, match=cause):
        SlotCacheManager(replace(CONFIG, **changes), "cpu", **options)


@pytest.mark.parametrize(
    ("conv", "ssm", "groups", "cause"),
    [
        (CONV[:1], SSM, None, "each of the 2 layers"),
        (None, SSM, None, "each of the 2 layers"),
        (CONV.mT, SSM, None, "each slot of conv"),
        (CONV, SSM.half(), None, "each slot of ssm"),
        (CONV, SSM.mT, None, "must be contiguous"),
        (CONV[:, :5], SSM, None, "conv has 5 slots"),
        ([CONV[0], CONV[1, :5]], SSM, None, "same slots and strides"),
        (CONV[:, :1].expand_as(CONV), SSM, None, "overlap"),
        (CONV, [SSM[0], torch.zeros(6 * 512 + 1)[1:].view_as(SSM[0])], None, "16 bytes"),
        (CONV, [SSM[0], SSM[0]], None, "different groups"),
        (CONV, SSM, [0, 2], "max_groups"),
        (CONV, SSM, [1, 1], "without gaps"),
        (CONV, SSM, 2, "a group for each layer"),
    ],
)
def test_unfit_pools_are_refused_and_the_old_ones_stay(conv, ssm, groups, cause):
    driver = SlotDriver(SlotCacheManager(CONFIG, "cpu", max_groups=2))
    driver.add("a")
    driver.step([Extend("a", 3)])
    with pytest.raises(ConfigError, match=cause):
        driver.cache.bind(conv, ssm, groups=groups)
    driver.finish()


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"slots": [1, 2]}, StepError, "slots must be a tensor"),
        ({"slots": torch.arange(5)}, CapacityError, "max_requests is 4"),
        ({"rings": None}, StepError, "rings must be a tensor"),
        ({"lengths": PAIR.float()}, StepError, "lengths must be torch.int32 or torch.int64"),
        ({"width": 5}, CapacityError, "final=True"),
        ({"width": 40, "final": True}, CapacityError, "max_step_tokens"),
        ({"width": PAIR}, StepError, "width must be a whole number"),
        ({"num_tokens": 7}, StepError, "num_tokens"),
        ({"offsets": torch.tensor([0, 1, 2])}, StepError, "pass num_tokens"),
        ({"offsets": PAIR, "num_tokens": 8}, StepError, r"offsets must have shape \[3\]"),
        ({"final": PAIR}, StepError, "final must be torch.bool"),
        ({"parents": PAIR}, StepError, r"parents must have shape \[2, 4\]"),
        ({"first_children": PAIR}, StepError, "both first_children and next_siblings"),
        ({"checkpoint_slots": PAIR}, StepError, "checkpoint_positions"),
        ({"lane": 4}, StepError, "lane"),
    ],
)
def test_a_refused_step_leaves_the_open_one_as_it_is(changes, error, cause):
    driver = SlotDriver(SlotCacheManager(CONFIG, "cpu"))
    driver.add("a")
    trial = driver.step([Verify("a", 4)])
    with pytest.raises(error, match=cause):
        driver.cache.begin_step(
            **{"slots": PAIR, "rings": PAIR, "lengths": PAIR, "width": 4} | changes
        )
    driver.promote(trial, [2])
    driver.finish()


def test_calls_out_of_order_are_refused():
    with pytest.raises(StepError, match="call bind"):
        SlotCacheManager(CONFIG, "cpu").begin_step(PAIR, PAIR, PAIR, 4)
    cache = bound()
    with pytest.raises(StepError, match="call begin_step first"):
        cache.promote(None, PAIR)
    with pytest.raises(StepError, match="call begin_step first"):
        cache.update_mamba_states(SimpleNamespace(num_seqs=2, num_contexts=0), PAIR)

    step = cache.begin_step(PAIR, PAIR, PAIR, 4)
    run(cache, step, 0)
    with pytest.raises(StepError, match="layer 2 has not run"):
        cache.promote(step, PAIR)
    with pytest.raises(StepError, match="this manager's begin_step"):
        run(bound(), step, 2)

    prompt = cache.begin_step(PAIR, PAIR, 0 * PAIR, 9, final=True)
    with pytest.raises(StepError, match="has taken this step's lane"):
        run(cache, step, 2)
    run(cache, prompt, 0)
    with pytest.raises(StepError, match="already taken in"):
        run(cache, prompt, 0)
    cache.bind(CONV.clone(), SSM.clone())
    with pytest.raises(StepError, match="since its last bind"):
        run(cache, prompt, 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "give num_accepted or leaves"),
        ({"leaves": [1, 1]}, "leaves must be a tensor"),
        ({"leaves": torch.arange(3)}, "the step has 2 rows"),
        ({"num_accepted": PAIR}, "pass leaves"),
        ({"leaves": PAIR, "checkpoint_nodes": PAIR}, "both checkpoint_slots and checkpoint_nodes"),
    ],
)
def test_a_refused_promote_may_be_made_again(arguments, cause):
    driver = SlotDriver(SlotCacheManager(CONFIG, "cpu"))
    driver.add("a")
    trial = driver.step([Verify("a", 3, [-1, 0, 0]), None])
    with pytest.raises(StepError, match=cause):
        driver.cache.promote(trial.step, **arguments)
    driver.promote(trial, [2])  # the padding at the end is left out
    driver.finish()


def test_a_step_may_be_empty():
    cache, none = bound(), PAIR[:0]
    step = cache.begin_step(none, none, none, 4)
    out = cache.forward(step, 0, random_weights(MIXER), *random_tokens(MIXER, 0))
    cache.promote(step, none)
    cache.fold(none)
    assert out.shape == (0, 2, 16)
