"""A model without layers, for tests of the worker alone."""

from dataclasses import replace

import torch

from hybridstate import Attention, CacheConfig, HybridCacheManager
from hybridstate.spec import Drafter, SpecWorker

VOCABULARY = 32


class Counting:
    """Says the token after the last one, whatever came before. `during` runs in every forward."""

    vocab_size = VOCABULARY
    cache_config = CacheConfig(
        None, [], 4, dtype=torch.float32, attention=Attention([0], 2, 32), num_pages=32, page_size=4
    )

    def __init__(self, device):
        self.logits = 100 * torch.eye(VOCABULARY, device=device).roll(1, 1)
        self.during = lambda: None

    def __call__(self, cache, step, tokens, keep):
        cache.attend(step, 0, *self.logits.new_zeros(3, len(tokens), 2, 32))
        self.during()
        return self.logits[tokens[keep]], None


class Ahead(Drafter):
    def draft(self, requests):
        return [counted(request.output[-1], 3) for request in requests]


def counted(start, count):
    return [(start + ahead) % VOCABULARY for ahead in range(1, count + 1)]


def counting_worker(device, drafter=None, config=None, **options):
    cache = HybridCacheManager(replace(Counting.cache_config, **config or {}), device)
    return SpecWorker(Counting(device), cache, drafter, **options)
