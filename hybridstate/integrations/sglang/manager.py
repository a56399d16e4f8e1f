"""SGLang's geometry as a config, and the manager that adopts its pools."""

import logging
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, get_schedule, max_speculative_num_draft_tokens

from hybridstate.config import MAX_WIDTH, CacheConfig
from hybridstate.errors import ConfigError
from hybridstate.integrations import ranks
from hybridstate.integrations.plugins import architecture, refusal
from hybridstate.integrations.sglang import support
from hybridstate.managers import SlotCacheManager, SlotStep
from hybridstate.mixers import KimiDelta

Tensor = torch.Tensor
logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)  # its one line is the proof that the plugin runs, at any --log-level


def cache_config(configurator: Any, max_running: int) -> CacheConfig:
    """The config for this rank, from SGLang's `KVCacheConfigurator`."""
    params, dtype = configurator.mambaish_config.mamba2_cache_params, configurator.model_dtype
    if params.dtype.conv != dtype:
        raise refusal(
            f"the model runs in {dtype}, but SGLang keeps its windows in {params.dtype.conv}",
            f"set SGLANG_MAMBA_CONV_DTYPE={str(dtype).removeprefix('torch.')}",
        )
    width = max_speculative_num_draft_tokens() or 1
    if width > MAX_WIDTH:
        raise refusal(
            f"a draft may have {MAX_WIDTH} tokens, not {width}",
            "lower --speculative-num-draft-tokens",
        )
    rings = max_running + 1  # a ring for each row of SGLang's request table, whose first is padding
    rounds_at_random = get_exec().mamba.enable_mamba_cache_stochastic_rounding
    model, shape = architecture(configurator.model_config), params.shape
    try:
        config = CacheConfig(
            ranks.mixer_of(model, shape.conv[0][0], shape.conv_kernel, shape.temporal),
            params.layers,
            max_requests=rings,
            max_width=width,
            dtype=dtype,
            state_dtype=params.dtype.temporal,
            max_step_tokens=rings * width,
            max_open_steps=1,
            stochastic_rounding=rounds_at_random,
        )
        if not runs_prompts(config):
            return config
        return replace(config, max_step_tokens=rings * width + _most_prompt_tokens(configurator))
    except ConfigError as error:
        raise refusal(str(error), "serve another model") from error


def runs_prompts(config: CacheConfig) -> bool:
    return ranks.runs_prompts(config, torch.device("cuda")) and not support.captures_whole_prompts()


def _most_prompt_tokens(configurator: Any) -> int:
    schedule = get_schedule()
    if (schedule.chunked_prefill_size or 0) > 0:
        return schedule.chunked_prefill_size
    return schedule.max_prefill_tokens + configurator.model_config.context_len


class SGLangCacheManager(SlotCacheManager):
    """Reads SGLang's batches. A request's ring is its row in SGLang's request table."""

    def __init__(self, config: CacheConfig, state_pool: Any) -> None:
        [conv], ssm = state_pool.mamba_cache.conv, state_pool.mamba_cache.temporal
        super().__init__(config, ssm.device, backend="triton", first_slot=1)
        self.bind(conv.mT if isinstance(config.mixer, KimiDelta) else conv, ssm)
        self.warmup(layers=False)  # capturing SGLang's graphs compiles the layers' kernels
        self.runs_prompts = runs_prompts(config)
        prompts_run_in = "hybridstate" if self.runs_prompts else "SGLang"
        logger.info(ranks.active_line(config, self.plan(config), prompts_run_in))

    def serves(self, batch: Any) -> bool:
        """Whether a `ForwardBatch` runs through our kernels, and not through SGLang's own."""
        return self.runs_prompts or not is_prompt(batch)

    def begin_batch(self, batch: Any, metadata: Any, num_tokens: int) -> SlotStep:
        """`begin_step` for a `ForwardBatch`, and the `ForwardMetadata` that SGLang made of it."""
        rows = metadata.mamba_cache_indices, batch.req_pool_indices
        if batch.forward_mode.is_target_verify():
            return self.begin_step(
                *rows,
                batch.seq_lens,
                batch.spec_info.draft_token_num,
                num_tokens=num_tokens,
                first_children=metadata.retrieve_next_token,
                next_siblings=metadata.retrieve_next_sibling,
            )
        # Outside a verify, seq_lens counts the batch's own tokens too.
        if batch.forward_mode.is_decode():
            lengths, width, offsets = batch.seq_lens - 1, 1, None
        else:
            lengths, width = batch.extend_prefix_lens, max(batch.extend_seq_lens_cpu)
            offsets = metadata.query_start_loc
        positions = _tracked_positions(batch)
        return self.begin_step(
            *rows,
            lengths,
            width,
            offsets=offsets,
            num_tokens=num_tokens,
            final=True,
            checkpoint_slots=None if positions is None else metadata.mamba_track_indices,
            checkpoint_positions=positions,
        )


def is_prompt(batch: Any) -> bool:
    return not (batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify())


def _tracked_positions(batch: Any) -> Tensor | None:
    """The length at which the radix cache wants each row's state, or 0 where it wants none."""
    if batch.mamba_track_mask is None:
        return None
    if batch.forward_mode.is_decode():
        return batch.seq_lens * batch.mamba_track_mask
    return (batch.extend_prefix_lens + batch.mamba_track_aligned_lens()) * batch.mamba_track_mask
