"""vLLM's state of a hybrid model, with each batch begun and committed by the manager."""

import logging
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from vllm.config import get_layers_from_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.abstract import MambaBase, get_kv_cache_checkpoint_alignment
from vllm.model_executor.layers.mamba.checkpoint import compute_mamba_prefill_checkpoints
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from hybridstate.integrations.plugins import refusal
from hybridstate.integrations.ranks import active_line
from hybridstate.integrations.vllm import blocks
from hybridstate.integrations.vllm.layers import METADATA_KEY, OnRing, OurRows
from hybridstate.integrations.vllm.manager import VLLMCacheManager, cache_config
from hybridstate.managers import SlotStep

Tensor = torch.Tensor
logger = init_logger("vllm.hybridstate")  # vLLM shows only the loggers below its own


class Begun(NamedTuple):
    """What a commit needs to know of our rows, without their padding."""

    step: SlotStep
    blocks: Tensor
    lengths: Tensor
    #: Which of them must leave a whole state in their blocks, as a prompt must, if any does.
    whole: Tensor | None


class RingModelState(MambaHybridModelState):
    """Rows that are at most a draft wide run in the manager, and longer ones in vLLM's kernels.

    If the manager runs prompts, it takes all rows. Only a request that is decoding has tokens in
    its ring between steps. vLLM's kernels and its prefix cache never see the block of such a one.
    """

    instances: ClassVar[weakref.WeakSet["RingModelState"]] = weakref.WeakSet()

    def __init__(
        self, vllm_config: Any, model: Any, encoder_cache: Any, device: torch.device
    ) -> None:
        super().__init__(vllm_config, model, encoder_cache, device)
        layers = list(get_layers_from_vllm_config(vllm_config, MambaBase).values())
        own = set(model.modules())
        for layer in layers:
            if not isinstance(layer, OnRing) or layer not in own:
                raise refusal(
                    f"it cannot run the layer {layer.prefix}, a {type(layer).__name__}",
                    "serve another model or drafter",
                )
        # vLLM has yet to measure its free memory, so it counts the rings.
        config = cache_config(vllm_config, layers, device)
        self.cache = VLLMCacheManager(config, layers, device)
        for layer in layers:
            layer.keeps_prompts = not self.cache.runs_prompts
        self._speculates = config.max_width > 1
        self._group_ids: list[int] = []
        self._served: Any = None
        self._begun: Begun | None = None
        self.is_warming_up = False
        self.instances.add(self)
        # This line is the proof that the plugin runs, so a log of warnings alone has it too.
        level = logging.INFO if logger.isEnabledFor(logging.INFO) else logging.WARNING
        plan = self.cache.plan(config, self.cache.max_groups)
        prompts_run_in = "hybridstate" if self.cache.runs_prompts else "vLLM"
        logger.log(level, active_line(config, plan, prompts_run_in))

    def initialize_kv_cache(self, kv_cache_config: Any, block_tables: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, block_tables)
        groups = kv_cache_config.kv_cache_groups
        self._group_ids = [number for number, group in enumerate(groups) if is_mamba_group(group)]
        groups = [groups[number] for number in self._group_ids]
        self._block_size, width = groups[0].block_size, self.cache.config.max_width
        self._checkpoint_alignment = get_kv_cache_checkpoint_alignment(self.vllm_config)
        # A row that is longer than this unit may owe the prefix cache a state from its middle.
        unit = self.cache_config.hash_block_size or self._block_size
        if self.prefix_caching and unit < width:
            raise refusal(
                f"prefixes are matched every {unit} tokens, and a step may verify {width}",
                "raise --prefix-match-unit or --block-size, or lower num_speculative_tokens",
            )
        self.cache.bind_pages(
            {name: number for number, group in enumerate(groups) for name in group.layer_names}
        )

    def release_pools(self) -> None:
        """A manager keeps its pools alive, so a new one takes its place."""
        config, layers = self.cache.config, self.cache.layers
        del self.cache
        self._begun = None
        self.cache = VLLMCacheManager(config, layers, self.device)

    def preprocess_state(
        self,
        input_batch: Any,
        block_tables: tuple[Tensor, ...],
        kv_cache_config: Any,
        num_computed_tokens: Tensor,
    ) -> None:
        """vLLM calls this just before `prepare_attn`, unless the batch is a dummy."""
        self._served = input_batch

    def prepare_attn(
        self,
        input_batch: Any,
        cudagraph_mode: Any,
        block_tables: tuple[Tensor, ...],
        slot_mappings: Tensor,
        attn_groups: list[list[Any]],
        kv_cache_config: Any,
        for_capture: bool = False,
        ubatch_idx: int = 0,
        model_specific_attn_metadata: Any = None,
    ) -> dict[str, Any]:
        batch, ids = input_batch, self._group_ids
        recurrent = [groups if n in ids else [] for n, groups in enumerate(attn_groups)]
        others = [[] if n in ids else groups for n, groups in enumerate(attn_groups)]
        arguments = block_tables, slot_mappings, others, kv_cache_config, for_capture, ubatch_idx
        metadata = super().prepare_attn(
            batch, cudagraph_mode, *arguments, model_specific_attn_metadata
        )
        if not any(recurrent):  # the batch is a drafter's, or it profiles attention
            return metadata
        is_served, self._served, self._begun = self._served is batch, None, None
        rings = batch.idx_mapping
        if padding := batch.num_reqs_after_padding - batch.num_reqs:  # whose rings are ignored
            rings = torch.nn.functional.pad(rings, (0, padding))
        places = self._find_places(batch, rings, [block_tables[n] for n in ids], is_served)
        # vLLM sorts the short rows to the front.
        ours = int((batch.num_scheduled_tokens <= self.cache.config.max_width).sum())
        # A dummy's prompts touch nothing, and may be run twice.
        if self.cache.runs_prompts and is_served:
            ours = batch.num_reqs
        if ours:
            metadata[METADATA_KEY] = OurRows(self.cache, self._begin(batch, ours, rings, places))
        if ours < batch.num_reqs and not self.cache.runs_prompts:
            for number, own in zip(ids, places.blocks, strict=True):
                for group in recurrent[number]:
                    group.get_metadata_builder().mamba_aligned_state_indices = own[ours:, None]
            metadata |= _prompts_metadata(
                batch, ours, block_tables, slot_mappings, recurrent, kv_cache_config
            )
        return metadata

    def postprocess_state(
        self,
        idx_mapping: Tensor,
        num_sampled: Tensor | int,
        num_computed_tokens: Tensor | None = None,
    ) -> None:
        """vLLM calls this after sampling, with each request's new length."""
        begun, self._begun = self._begun, None
        if begun is None:
            return
        assert num_computed_tokens is not None  # only pipeline stages leave it out
        must_be_whole = begun.whole
        if self._speculates:
            lengths = num_computed_tokens[idx_mapping[: len(begun.lengths)]]
            self.cache.promote(begun.step, lengths - begun.lengths)
            if self.prefix_caching:
                fills = lengths % self._block_size == 0
                must_be_whole = fills if must_be_whole is None else fills | must_be_whole
        if must_be_whole is not None:
            self.cache.fold(begun.blocks, mask=must_be_whole)

    def _find_places(
        self, batch: Any, rings: Tensor, tables: Sequence[Tensor], is_served: bool
    ) -> blocks.Places:
        """Find each row's blocks, and move its state there. A dummy's tables hold only block 0."""
        if not self.prefix_caching:
            return blocks.only_blocks(tables, len(rings))
        columns, count = self._mamba_state_idx_gpu, batch.num_reqs
        ends = batch.seq_lens[: len(rings)]
        places, move, new_columns = blocks.advance(tables, ends, columns[rings], self._block_size)
        on_host = batch.num_computed_tokens_np, batch.num_scheduled_tokens, self._block_size
        if is_served and (self._speculates or blocks.any_enters_a_column(*on_host)):
            columns[batch.idx_mapping] = new_columns[:count]
            self.cache.fold(move.sources, into=places.blocks, mask=move.mask)
        return places

    def _begin(self, batch: Any, ours: int, rings: Tensor, places: blocks.Places) -> SlotStep:
        """Begin the first rows' step. It is outside any graph, and fills a fixed table."""
        config = self.cache.config
        rows, tokens = ours, int(batch.query_start_loc_np[ours])
        if ours == batch.num_reqs:  # a graph's layers take in its padding too
            rows, tokens = len(rings), min(batch.num_tokens_after_padding, config.max_step_tokens)
        offsets = batch.query_start_loc[: rows + 1]
        widths, widest = offsets.diff(), int(batch.num_scheduled_tokens[:ours].max())
        lengths = batch.seq_lens[:rows] - widths
        speculates, has_long_rows = self._speculates, widest > config.max_width
        checkpoints = {}
        # A row of one token cannot reach across the end of a column.
        if self.prefix_caching and (speculates or has_long_rows):
            assert places.blocks_before is not None and places.lengths_before is not None
            positions = places.lengths_before[:rows]
            if has_long_rows:
                in_prompts = lengths + self._checkpoints_in_prompts(batch, rows)
                positions = torch.where(widths > config.max_width, in_prompts, positions)
            slots = places.blocks_before[:, :rows]
            checkpoints = {"checkpoint_slots": slots, "checkpoint_positions": positions}
        step = self.cache.begin_step(
            places.blocks[:, :rows],
            rings[:rows],
            lengths,
            max(widest, config.max_width),
            offsets=offsets,
            num_tokens=tokens,
            final=widths > config.max_width if speculates and has_long_rows else not speculates,
            **checkpoints,  # type: ignore[arg-type]
        )
        is_whole = batch.is_prefilling_np[:ours] | self.is_warming_up
        if self.prefix_caching and not speculates:
            ends = batch.num_computed_tokens_np + batch.num_scheduled_tokens
            is_whole |= ends[:ours] % self._block_size == 0
        whole = async_tensor_h2d(is_whole, self.device) if is_whole.any() else None
        self._begun = Begun(step, places.blocks[:, :ours], lengths[:ours], whole)
        return step

    def _checkpoints_in_prompts(self, batch: Any, rows: int) -> Tensor:
        """After how many of its tokens the scheduler expects each prompt to keep a state, or 0."""
        offsets, cache = [0] * batch.num_reqs, self.cache_config
        if cache.cache_hit_alignment_tokens:  # The cache that vLLM profiles with has none.
            offsets, _ = compute_mamba_prefill_checkpoints(
                seq_lens=batch.seq_lens_cpu_upper_bound[: batch.num_reqs].tolist(),
                query_lens=batch.num_scheduled_tokens.tolist(),
                hash_block_size=cache.hash_block_size,
                mamba_block_size=self._block_size,
                checkpoint_alignment=self._checkpoint_alignment,
                cache_hit_alignment_tokens=cache.cache_hit_alignment_tokens,
                num_hash_lookahead_tokens=self.vllm_config.num_hash_lookahead_tokens,
            )
        padded = offsets + [0] * (rows - len(offsets))
        return async_tensor_h2d(padded, self.device, torch.int32)


def _prompts_metadata(
    batch: Any,
    first: int,
    block_tables: Sequence[Tensor],
    slot_mappings: Tensor,
    attn_groups: list[list[Any]],
    kv_cache_config: Any,
) -> dict[str, Any]:
    """vLLM's own metadata for the rows from `first` on, as if they were the whole batch."""
    rows, ends = slice(first, batch.num_reqs), slice(first, batch.num_reqs + 1)
    start, host_lengths = int(batch.query_start_loc_np[first]), batch.seq_lens_cpu_upper_bound[rows]
    return build_attn_metadata(
        attn_groups=attn_groups,
        num_reqs=len(host_lengths),
        num_tokens=batch.num_tokens - start,
        query_start_loc_gpu=batch.query_start_loc[ends] - start,
        query_start_loc_cpu=torch.from_numpy(batch.query_start_loc_np[ends] - start),
        max_query_len=int(batch.num_scheduled_tokens.max()),
        seq_lens=batch.seq_lens[rows],
        max_seq_len=int(host_lengths.max()),
        block_tables=[table[rows] for table in block_tables],
        slot_mappings=slot_mappings[:, start:],
        kv_cache_config=kv_cache_config,
        seq_lens_cpu_upper_bound=host_lengths,
        is_prefilling=torch.ones_like(host_lengths, dtype=torch.bool),
    )
