"""The cache manager for engines that own their slots, and keep them on the device."""

from collections.abc import Iterable
from typing import Any

import torch

from hybridstate.config import MAX_LENGTH, CacheConfig
from hybridstate.errors import ConfigError, StepError, whole_number
from hybridstate.kernels import layers
from hybridstate.kernels import rows as table
from hybridstate.kernels.backend import backend_of
from hybridstate.kernels.buffers import empty_buffer, resolve_device
from hybridstate.kernels.checks import check_tensor
from hybridstate.kernels.compiling import warm_layer
from hybridstate.kernels.functions import raise_faults
from hybridstate.kernels.hardware import capturing
from hybridstate.kernels.rows import Rows
from hybridstate.kernels.slots import SlotBatch, SlotBuffers, Tables, Verdicts, check_slot_config
from hybridstate.managers.guard import Guard, between_replays, guarded
from hybridstate.managers.lanes import Lane, SlotStep, SlotStepRecord
from hybridstate.managers.phases import Phase, moved
from hybridstate.managers.slot_inputs import (
    by_group,
    check_indices,
    checked_batch,
    checked_verdicts,
    count_rows,
)
from hybridstate.managers.verdicts import entries_of, require_verdict, verified_sequences
from hybridstate.memory import BufferSpec, MemoryPlan, plan_slot_memory
from hybridstate.mixers import MixerWeights

Tensor = torch.Tensor


class SlotCacheManager:
    """Rolls rejected drafts back for an engine that owns its pools, slots and lengths.

    It knows no requests. A step is `begin_step`, `forward` in each layer, then `promote`; these
    and `fold` take device tensors, never wait for the device, and can be captured in a CUDA graph.
    `config.max_requests` is the number of rings, and slots below `first_slot` are padding.
    """

    def __init__(
        self,
        config: CacheConfig,
        device: torch.device | str | int | None = None,
        *,
        backend: str | None = None,
        first_slot: int = 0,
        max_groups: int = 1,
    ) -> None:
        self.config, self.device = config, resolve_device(device)
        #: The tensors of `plan(config, max_groups)`, by name.
        self.buffers = SlotBuffers(
            config, self.device, backend, self.make_buffer, max_groups, first_slot
        )
        self.backend, self._guard = self.buffers.backend, Guard(self.buffers)
        self._kernels = backend_of(self.buffers)
        self._alarm = self.buffers.alarm.numpy()
        #: A lane for each open step, then the one for folds. `bind` makes them.
        self._lanes: list[Lane] = []
        self._newest_lane = 0

    @staticmethod
    def plan(config: CacheConfig, max_groups: int = 1) -> MemoryPlan:
        """Every buffer that a manager of this config allocates. The pools are not among them."""
        return plan_slot_memory(config, check_slot_config(config, max_groups))

    def make_buffer(self, spec: BufferSpec) -> Tensor:
        """Hook: the tensor for one buffer of the plan, with any contents. Called by `__init__`."""
        return empty_buffer(spec, self.device)

    @between_replays
    def bind(
        self, conv: Iterable[Tensor], ssm: Iterable[Tensor], *, groups: Iterable[int] | None = None
    ) -> None:
        """Adopt the engine's pools, as one tensor each or as a tensor for each layer.

        A layer's `conv` is `[slots, conv_dim, conv_width - 1]` with any strides, and its `ssm` is
        `[slots, value_heads, value_dim, key_dim]`. If a request has another slot in each group of
        layers, `groups` gives each layer's group. Binding again empties every ring, and graphs
        must then be captured again.
        """
        buffers, rings = self.buffers, self.config.max_requests
        lanes, self._lanes = self._lanes, []  # An interrupted bind leaves no pools bound.
        try:
            buffers.bind(conv, ssm, groups)
        except ConfigError:
            self._lanes = lanes
            raise
        tables = buffers["step_rows"][:, : buffers.num_groups]
        self._lanes = [Lane(fields, 1 + lane * rings) for lane, fields in enumerate(tables)]

    @between_replays
    def warmup(self, *, layers: bool = True) -> None:
        """Compile every kernel now, so that no step has to. It touches no slot and no ring.

        `layers=False` leaves out those of `forward`, which take longest. It suits an engine that
        runs its model before it serves, but commits and folds nothing then.
        """
        self._require_pools()
        if self.backend != "triton":
            return
        buffers, tables = self.buffers, self._lanes[-1].tables(0, 1)
        padding = torch.full((buffers.num_groups, 1), -1, device=self.device)
        batch = SlotBatch(padding, padding[0], padding[0], 0, None, 0, False, *[None] * 5)
        self._kernels.begin_slots(buffers, tables, batch)
        self._commit(tables, Verdicts(padding[0], None), trees=True, checkpoints=True)
        self._kernels.plan_folds(buffers, tables, padding, padding, None)
        if layers:
            rows = Rows(tables.fields[0], 1, table.WINDOWS | table.PROMPT, 1)
            warm_layer(buffers.by_layer[0], rows)

    @guarded
    def begin_step(
        self,
        slots: Tensor,
        rings: Tensor,
        lengths: Tensor,
        width: int,
        *,
        offsets: Tensor | None = None,
        num_tokens: int | None = None,
        final: Tensor | bool = False,
        parents: Tensor | None = None,
        first_children: Tensor | None = None,
        next_siblings: Tensor | None = None,
        checkpoint_slots: Tensor | None = None,
        checkpoint_positions: Tensor | None = None,
        lane: int = 0,
    ) -> SlotStep:
        """Open a step, in one kernel. `lengths` counts each request's tokens before its row.

        Each row has `width` tokens. With cumulative `offsets`, `width` is the most that a row may
        have, and `num_tokens` the size of the inputs. The tokens of a `final` row are committed at
        once; the others wait for `promote`, and are a tree if they have `parents` or links. A row
        that keeps the token which makes its length `checkpoint_positions` leaves the state of that
        moment in `checkpoint_slots`. Steps that are open at the same time need different lanes.
        """
        self._require_ready()
        config, buffers = self.config, self.buffers
        lane = whole_number("lane", lane, 0, config.max_open_steps - 1, StepError)
        width = whole_number("width", width, 0, MAX_LENGTH, StepError)
        count = count_rows(buffers, "slots", slots)
        if num_tokens is None and offsets is not None:
            raise StepError("with offsets, pass num_tokens, the first dimension of the inputs")
        tokens = count * width if num_tokens is None else num_tokens
        if tokens and not count:
            raise StepError("a step with tokens needs a row, even if it is only one of padding")
        trees = parents, first_children, next_siblings
        marks = checkpoint_slots, checkpoint_positions
        batch = SlotBatch(slots, rings, lengths, width, offsets, tokens, final, *trees, *marks)
        batch = checked_batch(buffers, batch)

        tables = self._lanes[lane].tables(0, count)
        has_prompts = width > config.max_width
        kinds = table.WINDOWS | table.PROMPT * has_prompts
        has_trees = any(tensor is not None for tensor in trees)
        rows = [
            Rows(
                fields,
                batch.num_tokens,
                kinds,
                count * has_prompts,
                has_trees,
                marks[0] is not None,
                width,
            )
            for fields in tables.fields
        ]
        # The lane's last step counts as replaced before its table is overwritten.
        step = SlotStepRecord(self._lanes[lane], rows, capturing(self.device))
        self._newest_lane = lane
        if count:
            self._kernels.begin_slots(buffers, tables, batch)
        return step

    @guarded
    def forward(
        self,
        step: SlotStep,
        layer: int,
        weights: MixerWeights,
        x: Tensor,
        a: Tensor,
        b: Tensor | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """The layer's convolution and recurrence: `[tokens, value_heads, value_dim]`."""
        step, buffers = self._own(step), self.buffers
        index = buffers.index_of(layer)
        step.require_may_run(layer)
        rows = step.rows_by_group[buffers.groups[index]]
        try:
            result = layers.forward(buffers.by_layer[index], layer, rows, weights, x, a, b, out)
            step.lane.is_captured = step.lane.is_captured or capturing(self.device)
            if step.note_run(layer, len(buffers.by_layer)) and rows.checkpoints and rows.num_tokens:
                tables = step.lane.tables(0, len(rows.table))
                self._kernels.write_slots(buffers, tables, table.EXTEND)
        except self._guard.refusals:
            raise
        except BaseException:  # The layer may have taken in some of its tokens.
            step.phase = moved(step.phase, Phase.ABORTED)
            raise
        return result

    @guarded
    def promote(
        self,
        step: SlotStep | None,
        num_accepted: Tensor | None = None,
        leaves: Tensor | None = None,
        *,
        checkpoint_slots: Tensor | None = None,
        checkpoint_nodes: Tensor | None = None,
    ) -> None:
        """Keep the first `num_accepted` tokens of each waiting row, or the path to its leaf.

        Give an entry for each row; padding at the end may be left out. `step=None` is whatever
        lane 0 holds on the device, such as the step that a graph has just begun. The state after
        a row's `checkpoint_nodes`, unless that is -1, goes to `checkpoint_slots`. A row whose ring
        or slot has since been used for something else is skipped.
        """
        self._require_ready()
        step = None if step is None else self._own(step)
        has_trees = step is not None and step.rows_by_group[0].trees
        require_verdict({"num_accepted": num_accepted, "leaves": leaves}, has_trees=has_trees)
        name, entries = ("num_accepted", num_accepted) if leaves is None else ("leaves", leaves)
        count = count_rows(self.buffers, name, entries)
        verdicts = Verdicts(num_accepted, leaves, None, checkpoint_slots, checkpoint_nodes)
        verdicts = checked_verdicts(self.buffers, verdicts, count)
        if step is None:
            return self._promote_lane(self._lanes[0], 0, count, verdicts)
        rows = step.rows_by_group[0]
        if count > len(rows.table):
            raise StepError(f"{name} has {count} entries, but the step has {len(rows.table)} rows")
        if count and not step.is_replaced:
            step.require_has_run(self.config.layers)
            self._commit(step.lane.tables(0, count), verdicts, rows.trees, rows.checkpoints)

    @guarded
    def update_mamba_states(
        self,
        attn_metadata: Any,
        num_accepted_tokens: Tensor,
        state_indices: Tensor | None = None,
        accepted_leaf_positions: Tensor | None = None,
    ) -> None:
        """TensorRT-LLM's form of `promote`, for the newest step, whose contexts come first.

        Counts and indices have an entry per sequence, leaf positions one per sequence after the
        contexts. Indices are checked against the rows' slots in the first group.
        """
        self._require_ready()
        sequences = verified_sequences(attn_metadata, self.config.max_requests)
        given = entries_of(sequences, num_accepted_tokens, accepted_leaf_positions, state_indices)
        require_verdict(given)
        check_indices(self.buffers, (len(sequences),), **given)
        lane = self._lanes[self._newest_lane]
        self._promote_lane(lane, sequences.start, sequences.stop, Verdicts(*given.values()))

    @guarded
    def fold(
        self, slots: Tensor, *, into: Tensor | None = None, mask: Tensor | None = None
    ) -> None:
        """Write each slot's state, with the tokens that its ring holds, to itself or to `into`.

        Call it before anything else reads a slot. Only rows where `mask` is true are written. No
        row's `into` may be another row's slot.
        """
        self._require_ready()
        buffers, count = self.buffers, count_rows(self.buffers, "slots", slots)
        sources = by_group(buffers, "slots", slots, count)
        targets = sources if into is None else by_group(buffers, "into", into, count)
        if mask is not None:
            check_tensor("mask", mask, (count,), (torch.bool,), self.device)
        if count:
            tables = self._lanes[-1].tables(0, count)
            self._kernels.plan_folds(buffers, tables, sources, targets, mask)
            self._kernels.write_slots(buffers, tables, table.FLUSH | table.COPY)

    @between_replays
    def check(self, *, wait: bool = True) -> None:
        """Raise `StepError` for any misuse that only the device could see.

        With `wait=False` it costs next to nothing, and covers the steps that have finished. Call
        it so once a step's tokens have reached the host, before you hand them on.
        """
        if wait or self._alarm[0]:
            try:
                raise_faults(self.buffers, lambda ring, _: f"ring {ring}", "a row without a ring")
            finally:
                self._alarm[0] = 0

    def _promote_lane(self, lane: Lane, start: int, stop: int, verdicts: Verdicts) -> None:
        if not lane.num_steps:
            raise StepError("there is no step to promote; call begin_step first")
        if start < stop:
            self._commit(lane.tables(start, stop), verdicts, lane.had_trees, lane.had_checkpoints)

    def _commit(self, tables: Tables, verdicts: Verdicts, trees: bool, checkpoints: bool) -> None:
        buffers = self.buffers
        self._kernels.accept_slots(buffers, tables, verdicts)
        if trees:
            self._kernels.gather_paths(
                buffers.by_layer[0], Rows(tables.fields[0], 0, table.PROMOTED)
            )
        if checkpoints or verdicts.checkpoint_slots is not None:
            self._kernels.write_slots(buffers, tables, table.PROMOTED)

    def _require_pools(self) -> None:
        if not self._lanes:
            raise StepError("the manager has no pools yet; call bind(conv, ssm) first")

    def _require_ready(self) -> None:
        """Raise if there are no pools, or if an earlier step has reported a fault."""
        self._require_pools()
        if self._alarm[0] and not capturing(self.device):
            self.check()

    def _own(self, step: SlotStep) -> SlotStepRecord:
        if not isinstance(step, SlotStepRecord) or step.lane not in self._lanes:
            raise StepError("step must come from this manager's begin_step, since its last bind")
        return step
