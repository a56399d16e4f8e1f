"""Counts what an engine in this process does, makes it preempt, and can spoil our steps."""

import itertools
from collections import Counter

import torch

from tests.integrations.engines.traffic import RETRACTED

PREEMPTION_INTERVAL = 17


class Probe:
    def __init__(self, llm_engine):
        core = llm_engine.engine_core.engine_core
        self.scheduler, self.runner = core.scheduler, core.model_executor.driver_worker.model_runner
        self.forwards, self.preemptions = Counter(), Counter()
        self.count_forwards()
        self.force_preemptions()

    def count_forwards(self):
        prepare = self.runner.prepare_inputs

        def counting(scheduler_output, state, description, *rest):
            widths, is_prompt = state.num_scheduled_tokens, state.is_prefilling_np
            is_short = widths <= self.runner.decode_query_len
            graph = description.cg_mode.name
            self.forwards[graph] += 1
            self.forwards["padded"] += graph == "FULL" and description.num_reqs > len(widths)
            self.forwards["mixed"] += bool((~is_prompt).any() and (~is_short).any())
            self.forwards["short prompts"] += bool((is_prompt & is_short).any())
            return prepare(scheduler_output, state, description, *rest)

        self.runner.prepare_inputs = counting

    def force_preemptions(self):
        """Now and then the cache seems full, and the scheduler preempts its newest request."""
        manager, calls = self.scheduler.kv_cache_manager, itertools.count(1)
        allocate = manager.allocate_slots

        def failing(request, *arguments, **options):
            is_victim = request.request_id.startswith(RETRACTED) and request.num_output_tokens
            is_victim = is_victim and request.status.name == "RUNNING"
            if is_victim and next(calls) % PREEMPTION_INTERVAL == 0:
                self.preemptions[self.scheduler.running[-1].request_id] += 1
                return None
            return allocate(request, *arguments, **options)

        manager.allocate_slots = failing

    @property
    def block_size(self):
        return self.runner.cache_config.block_size

    def facts(self):
        configs = [group.manager_config for group in self.runner.kv_cache_config.kv_cache_groups]
        spare = [getattr(config.params, "num_speculative_blocks", 0) for config in configs]
        return {
            "block_size": self.block_size,
            "speculative_blocks": max(spare),
            "asynchronous": self.runner.scheduler_config.async_scheduling,
            "forwards": self.forwards,
        }


def spoil(fault):
    """Make each promote keep one token too few, or each checkpoint come one token early."""
    from hybridstate import SlotCacheManager

    promote, begin_step = SlotCacheManager.promote, SlotCacheManager.begin_step

    def short_promote(self, step, counts):
        return promote(self, step, torch.where(counts > 1, counts - 1, counts))

    def early_checkpoint(self, slots, rings, lengths, width, *, checkpoint_positions, **options):
        # A checkpoint that was left out altogether would be reported.
        early = checkpoint_positions - (checkpoint_positions - 1 > lengths).long()
        return begin_step(self, slots, rings, lengths, width, checkpoint_positions=early, **options)

    if fault == "short_promote":
        SlotCacheManager.promote = short_promote
    elif fault == "early_checkpoint":
        SlotCacheManager.begin_step = early_checkpoint
