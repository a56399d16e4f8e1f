"""On a CPU, `total_bytes + host_bytes` is the size of every tensor that a cache holds."""

import gc
from contextlib import contextmanager

import pytest
import torch

from hybridstate import (
    Attention,
    CacheConfig,
    Extend,
    GatedDelta,
    HybridCacheManager,
    KimiDelta,
    Mamba2,
    RecurrentCacheManager,
    SlotCacheManager,
    Verify,
)
from hybridstate.testing import random_tokens, random_weights

GDN = GatedDelta(1, 2, 16, 32)
SMALL = {"max_requests": 3, "max_width": 4, "max_step_tokens": 32}
PAGES = {"attention": Attention([1], 1, 16), "num_pages": 5}


@contextmanager
def leaves_tensors_of(plan, but=()):
    """Find the tensors that the block leaves alive, without asking the library."""
    gc.freeze()  # This hides every older object from gc.get_objects.
    try:
        yield
        gc.collect()
        storages = [t.untyped_storage() for t in gc.get_objects() if type(t) is torch.Tensor]
    finally:
        gc.unfreeze()
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    for tensor in but:
        del sizes[tensor.data_ptr()]
    assert sum(sizes.values()) == plan.total_bytes + plan.host_bytes


def serve(cache):
    """Use the cache, so that whatever it allocates on first use is counted too."""
    mixer = cache.config.mixer
    cache.allocate("a")
    for row, accepted in ((Extend("a", 9), []), (Verify("a", 4), [2])):
        step = cache.begin_step([row])
        if mixer:
            cache.forward(step, 0, random_weights(mixer), *random_tokens(mixer, row.width))
        if cache.config.attention:
            cache.attend(step, 1, *torch.ones(3, row.width, 1, 16, dtype=cache.config.dtype))
        cache.promote(step, accepted)
    cache.fork("a", "b")
    cache.write("b", cache.read("a"))
    cache.restore(cache.offload(["b"]))
    cache.flush()
    cache.check()


@pytest.mark.parametrize(
    "config",
    [
        CacheConfig(GDN, [0], **SMALL),
        CacheConfig(Mamba2(2, 16, 32), [0], rollback="snapshot", max_open_steps=7, **SMALL),
        CacheConfig(KimiDelta(2, 16, 16), [0], checkpoint_interval=8, num_checkpoints=2, **SMALL),
        CacheConfig(GDN, [0], **SMALL, **PAGES),
        CacheConfig(None, [], **SMALL, **PAGES),
    ],
    ids=["ring", "snapshots", "checkpoints", "hybrid", "attention-only"],
)
def test_a_cache_holds_the_tensors_of_its_plan_and_no_others(config):
    with leaves_tensors_of(config.memory()):
        cache = (HybridCacheManager if config.attention else RecurrentCacheManager)(config, "cpu")
        serve(cache)


def test_so_does_a_cache_on_an_engines_slots():
    config = CacheConfig(GDN, [0, 1], **SMALL)
    conv, ssm = torch.zeros(2, 4, GDN.conv_dim, 3, dtype=config.dtype), torch.zeros(2, 4, 2, 32, 16)
    with leaves_tensors_of(SlotCacheManager.plan(config, max_groups=2), but=[conv, ssm]):
        cache = SlotCacheManager(config, "cpu", max_groups=2)
        cache.bind(conv, ssm)
        cache.fold(torch.tensor([1]))
        cache.check()
