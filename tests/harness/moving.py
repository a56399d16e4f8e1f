"""Seeded steps that give the same inputs to a whole cache and to any rank's part of it."""

import torch

from hybridstate import Extend, HybridCacheManager, RecurrentCacheManager, Verify
from hybridstate.parallel import head_range, slice_inputs, slice_weights
from hybridstate.testing import random_tokens, random_weights

#: `(tokens, accepted)`, with None for final tokens. The first leaves unfolded tokens in the ring.
BEFORE = ((21, None), (4, 3), (4, 2))
AFTER = ((4, 1), (4, 4), (1, None))


def new_cache(config, device="cpu"):
    cache = (HybridCacheManager if config.attention else RecurrentCacheManager)(config, device)
    cache.allocate("a")
    return cache


def advance(cache, config, steps, rank=0, ranks=1):
    """Run the steps on `cache`, which holds a shard of `config`. Returns the mixers' outputs."""
    mixer, outputs = config.mixer, []
    heads, options = head_range(mixer, rank, ranks), {"dtype": config.dtype, "device": cache.device}
    for count, accepted in steps:
        length = cache.length("a")
        step = cache.begin_step([(Extend if accepted is None else Verify)("a", count)])
        for layer in config.layers:
            generator = torch.Generator().manual_seed(layer)
            weights = random_weights(mixer, generator=generator, **options)
            generator.manual_seed(100 * length + layer)
            tokens = random_tokens(mixer, count, generator=generator, **options)
            inputs = slice_weights(mixer, weights, heads), *slice_inputs(mixer, *tokens, heads)
            outputs.append(cache.forward(step, layer, *inputs))
        cache.promote(step, [] if accepted is None else [accepted])
    return torch.cat(outputs)


def assert_same(state, other):
    assert (state.num_tokens, state.origin) == (other.num_tokens, other.origin)
    for name in ("conv", "ssm", "keys", "values"):
        torch.testing.assert_close(getattr(state, name), getattr(other, name), rtol=0, atol=0)
