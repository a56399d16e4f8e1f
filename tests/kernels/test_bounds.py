"""A memory checker for the interpreter: no kernel strays outside the tensors it is given."""

import numpy as np
import pytest
import torch

from hybridstate import (
    Attention,
    Extend,
    HybridCacheManager,
    SlotCacheManager,
    StepError,
    Verify,
    memory,
)
from hybridstate.testing import workloads
from hybridstate.testing.driver import Driver
from hybridstate.testing.slot_driver import SlotDriver
from tests.harness.catalogue import ON_GPU, Case

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.skipif(ON_GPU, reason="on a GPU, use compute-sanitizer")


@pytest.fixture
def strays(monkeypatch):
    """The addresses of all accesses that fall in no storage whose address a launcher has taken."""
    from triton.runtime.interpreter import InterpreterBuilder

    storages, found, data_ptr = {}, [], torch.Tensor.data_ptr

    def note_storage(tensor):
        storage = tensor.untyped_storage()  # kept, so that its memory is never reused
        storages[storage.data_ptr()] = storage
        return data_ptr(tensor)

    def watch(name, mask_at):
        access = getattr(InterpreterBuilder, name)

        def checked(builder, pointers, *arguments):
            size = pointers.get_element_ty().primitive_bitwidth // 8
            mask = np.broadcast_to(arguments[mask_at].data.astype(bool), pointers.data.shape)
            addresses = pointers.data[mask].astype(np.int64)
            starts = np.array([0, *sorted(storages)])
            for start in np.unique(starts[starts.searchsorted(addresses, "right") - 1]).tolist():
                end = start + (storages[start].nbytes() if start in storages else 0)
                own = addresses[starts[starts.searchsorted(addresses, "right") - 1] == start]
                found.extend(own[own + size > end].tolist())
            return access(builder, pointers, *arguments)

        monkeypatch.setattr(InterpreterBuilder, name, checked)

    monkeypatch.setattr(torch.Tensor, "data_ptr", note_storage)
    watch("create_masked_load", 0)
    watch("create_masked_store", 1)
    return found


def test_an_access_past_the_end_is_seen(strays):
    memory = np.zeros(8, np.float32)
    triton.jit(add_one_to_eight)[(1,)](torch.from_numpy(memory[:7]))
    assert strays == [memory[7:].ctypes.data] * 2


def add_one_to_eight(pointer):
    places = pointer + tl.arange(0, 8)
    tl.store(places, tl.load(places) + 1)


@pytest.mark.parametrize("name", ["gdn-width1", "kda-bounded", "mamba-snapshot"])
def test_warming_up_and_serving_stay_inside_their_tensors(name, strays):
    cache = Case(name, "triton")(checkpoint_interval=16, num_checkpoints=3)
    cache.warmup()
    assert not strays
    workloads.typical(cache, 3, requests=1, prompt=35).finish()
    assert not strays


@pytest.mark.parametrize("name", ["gdn-no-low-parts", "kda64-no-low-parts"])
def test_wide_chunks_that_fill_a_step_stay_inside_their_tensors(name, strays, monkeypatch):
    monkeypatch.setattr(memory, "SEGMENT_TOKENS", memory.WIDE_CHUNK)
    driver = Driver(Case(name, "triton")(max_requests=2, max_step_tokens=203))
    driver.allocate("a", "b")
    driver.step([Extend("b", 2)])
    driver.step([Extend("a", 11), Extend("b", 192)])
    driver.finish()
    assert not strays


def test_an_engines_slots_are_served_inside_their_tensors(strays):
    config = Case("gdn", "triton").config
    driver = SlotDriver(SlotCacheManager(config, "cpu", backend="triton"))
    driver.add("a", "b")
    rows = [Verify("a", 3, [-1, 0, 0]), None, Verify("b", 1)]
    driver.promote(driver.step(rows, as_links=True), [2, 0, 0], nodes={"a": 0})
    wild = driver.tensor([-(2**31), 2**31 - 1])
    driver.cache.fold(wild)
    with pytest.raises(StepError, match="out of range"):
        driver.cache.check()
    trial = driver.begin(rows[::2], rings=wild, lengths=wild, offsets=wild[[0, 1, 0]])
    driver.run(trial, refused="ab")
    assert not strays


def test_warming_attention_up_stays_inside_its_tensors(strays):
    pages = {"attention": Attention([0], 1, 24), "page_size": 4, "num_pages": 8}
    Case("gdn", "triton")(HybridCacheManager, **pages).warmup(heads=2)
    assert not strays
