"""The pools of slots, pages and checkpoints, each without a manager."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from hybridstate import CapacityError
from hybridstate.kernels import Buffers
from hybridstate.kernels.hardware import capturing
from hybridstate.managers import SlotPolicy
from hybridstate.pools.checkpoints import Checkpoints
from hybridstate.pools.pages import PagePool
from hybridstate.pools.prefixes import Prefix
from hybridstate.pools.slots import Slots
from tests.harness.catalogue import HYBRID


def slots_of(size):
    slots = Slots(size, SlotPolicy(), lambda request: slots.ask_policy(request))
    return slots


def test_a_slot_with_a_state_left_in_it_goes_to_requests_alone():
    slots = slots_of(3)
    for slot in range(3):
        slots.take(slot)
    slots.give(0, left=True)
    assert list(slots.for_requests()) == [0]
    with pytest.raises(CapacityError):
        slots.choose(slots.for_checkpoints, "a", "checkpoint")
    slots.give(2)
    assert (list(slots.for_requests()), list(slots.for_checkpoints)) == ([0, 2], [2])
    assert list(slots.for_requests(0)) == [2] and len(slots.for_requests(0)) == 1


def test_rebuilding_frees_the_slots_that_nobody_holds():
    slots = slots_of(4)
    slots.take(0)
    slots.take(1)
    slots.keep(2)
    slots.rebuild({1})
    assert sorted(slots.for_requests()) == [0, 3]


def test_a_page_is_empty_once_its_last_holder_has_gone():
    pages = PagePool(Buffers(replace(HYBRID, num_pages=5), "cpu"), paged=True)
    pages.resize(0, 10)
    held = pages.of(0)
    pages.inherit(1, held, 10)
    assert pages.of(1)[:2].tolist() == held[:2].tolist() and pages.num_empty == 1
    pages.hold(held, 1, evictable=True)
    pages.resize(0, 0)
    assert (pages.num_empty, pages.num_unused) == (1, 2)
    pages.rebuild([], [(held, 0)])
    assert (pages.num_empty, pages.num_unused) == (2, 5)


def test_a_checkpoint_is_armed_then_written_then_stored():
    buffers = Buffers(replace(HYBRID, checkpoint_interval=8, num_checkpoints=2), "cpu")
    slots = slots_of(6)
    checkpoints = Checkpoints(buffers, slots, PagePool(buffers, paged=False))
    checkpoints.start(0, 0)
    checkpoints.arm({0: "a"}, np.array([0]), np.array([0]), np.array([30]))
    assert buffers["checkpoint_slots"][0, 1:4].tolist() == [-1, 1, 0] and not slots.evictable
    written, prefix = checkpoints.confirm(0, 20), Prefix.of(range(16), None)
    assert list(written) == [16] and list(slots.evictable) == [1]
    checkpoints.store(written[16], prefix)
    checkpoints.release(0)
    assert list(checkpoints.by_slot) == [1] and checkpoints.prefixes.get(prefix).slot == 1


def test_a_capture_is_looked_for_on_the_caches_gpu(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def switch_to(device):
        before, current[0] = current[0], device.index
        yield
        current[0] = before

    monkeypatch.setattr(torch.cuda, "device", switch_to)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[0])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[0] == 1)
    assert [capturing(torch.device("cuda", index)) for index in (0, 1)] == [False, True]
