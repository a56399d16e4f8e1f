"""The cache manager for engines that own their slots, and keep them on the device."""

from collections.abc import Iterable
from typing import Any

import torch

from hybridstate.config import MAX_LENGTH, CacheConfig
from hybridstate.errors import StepError, whole_number
from hybridstate.kernels import layers
from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import empty_buffer, resolve_device
from hybridstate.kernels.checks import check_tensor
from hybridstate.kernels.compiling import warm_layer
from hybridstate.kernels.functions import raise_faults
from hybridstate.kernels.rows import Rows
from hybridstate.kernels.slots import Batch, SlotBuffers, Tables, Verdicts, check_slot_config
from hybridstate.managers.lanes import Lane, SlotStep
from hybridstate.managers.slot_inputs import (
    by_group,
    check_indices,
    checked_batch,
    checked_verdicts,
    count_rows,
)
from hybridstate.managers.step import capturing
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
        self._buffers = SlotBuffers(
            config, self.device, backend, self.make_buffer, max_groups, first_slot
        )
        self.backend = self._buffers.backend
        self._kernels = self._buffers.kernels
        self._alarm = self._buffers.alarm.numpy()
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

    def bind(
        self, conv: Iterable[Tensor], ssm: Iterable[Tensor], *, groups: Iterable[int] | None = None
    ) -> None:
        """Adopt the engine's pools, as one tensor each or as a tensor for each layer.

        A layer's `conv` is `[slots, conv_dim, conv_width - 1]` with any strides, and its `ssm` is
        `[slots, value_heads, value_dim, key_dim]`. If a request has another slot in each group of
        layers, `groups` gives each layer's group. Binding again empties every ring, and graphs
        must then be captured again.
        """
        self._refuse_capture("bind")
        buffers, rings = self._buffers, self.config.max_requests
        buffers.bind(conv, ssm, groups)
        tables = buffers["step_rows"][:, : buffers.num_groups]
        self._lanes = [Lane(fields, 1 + lane * rings) for lane, fields in enumerate(tables)]

    def warmup(self, *, layers: bool = True) -> None:
        """Compile every kernel now, so that no step has to. It touches no slot and no ring.

        `layers=False` leaves out those of `forward`, which take longest. It suits an engine that
        runs its model before it serves, but commits and folds nothing then.
        """
        self._refuse_capture("warmup")
        self._require_pools()
        if self.backend != "triton":
            return
        buffers, tables = self._buffers, self._lanes[-1].tables(0, 1)
        padding = torch.full((buffers.num_groups, 1), -1, device=self.device)
        batch = Batch(padding, padding[0], padding[0], 0, None, 0, False, *[None] * 5)
        self._kernels.begin_slots(buffers, tables, batch)
        self._commit(tables, Verdicts(padding[0], None), trees=True, checkpoints=True)
        self._kernels.look_at_slots(buffers, tables, padding, padding, None)
        if layers:
            rows = Rows(tables.fields[0], 1, table.WINDOWS | table.PROMPT, 1)
            warm_layer(buffers.by_layer[0], rows)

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
        config, buffers = self.config, self._buffers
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
        batch = Batch(slots, rings, lengths, width, offsets, tokens, final, *trees, *marks)
        batch = checked_batch(buffers, batch)

        tables = self._lanes[lane].tables(0, count)
        if count:
            self._kernels.begin_slots(buffers, tables, batch)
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
            )
            for fields in tables.fields
        ]
        self._newest_lane = lane
        return SlotStep(self._lanes[lane], rows, capturing(buffers))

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
        self._require_own(step)
        buffers, index = self._buffers, self._buffers.index_of(layer)
        step._require_may_run(layer)
        rows = step._rows[buffers.groups[index]]
        result = layers.forward(buffers.by_layer[index], layer, rows, weights, x, a, b, out)
        step._lane.is_captured |= capturing(buffers)
        if step._note_run(layer, len(buffers.by_layer)) and rows.checkpoints and rows.num_tokens:
            self._kernels.write_slots(buffers, step._lane.tables(0, len(rows.table)), table.EXTEND)
        return result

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
        if num_accepted is None and leaves is None:
            raise StepError("give num_accepted or leaves, with an entry for each row")
        name, entries = ("num_accepted", num_accepted) if leaves is None else ("leaves", leaves)
        count = count_rows(self._buffers, name, entries)
        verdicts = Verdicts(num_accepted, leaves, None, checkpoint_slots, checkpoint_nodes)
        verdicts = checked_verdicts(self._buffers, verdicts, count)
        if step is None:
            return self._promote_lane(self._lanes[0], 0, count, verdicts)
        self._require_own(step)
        rows = step._rows[0]
        if count > len(rows.table):
            raise StepError(f"{name} has {count} entries, but the step has {len(rows.table)} rows")
        if rows.trees and leaves is None:
            raise StepError("a count does not say which branch of a tree was accepted; pass leaves")
        if count and not step._is_replaced:
            step._require_has_run(tuple(self.config.layers))
            self._commit(step._lane.tables(0, count), verdicts, rows.trees, rows.checkpoints)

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
        total, contexts = (
            getattr(attn_metadata, name, None) for name in ("num_seqs", "num_contexts")
        )
        most = self.config.max_requests
        total = whole_number("attn_metadata.num_seqs", total, 0, most, StepError)
        contexts = whole_number("attn_metadata.num_contexts", contexts, 0, total, StepError)
        given: dict[str, Tensor | None] = {}
        for name, values, start in (
            ("num_accepted_tokens", num_accepted_tokens, contexts),
            ("accepted_leaf_positions", accepted_leaf_positions, 0),
            ("state_indices", state_indices, contexts),
        ):
            given[name] = values
            if isinstance(values, Tensor) and values.ndim:
                given[name] = values[start : start + total - contexts]
        if num_accepted_tokens is None and accepted_leaf_positions is None:
            raise StepError("give num_accepted_tokens or accepted_leaf_positions")
        check_indices(self._buffers, (total - contexts,), **given)
        lane = self._lanes[self._newest_lane]
        self._promote_lane(lane, contexts, total, Verdicts(*given.values()))

    def fold(
        self, slots: Tensor, *, into: Tensor | None = None, mask: Tensor | None = None
    ) -> None:
        """Write each slot's state, with the tokens that its ring holds, to itself or to `into`.

        Call it before anything else reads a slot. Only rows where `mask` is true are written. No
        row's `into` may be another row's slot.
        """
        self._require_ready()
        buffers, count = self._buffers, count_rows(self._buffers, "slots", slots)
        sources = by_group(buffers, "slots", slots, count)
        targets = sources if into is None else by_group(buffers, "into", into, count)
        if mask is not None:
            check_tensor("mask", mask, (count,), (torch.bool,), self.device)
        if count:
            tables = self._lanes[-1].tables(0, count)
            self._kernels.look_at_slots(buffers, tables, sources, targets, mask)
            self._kernels.write_slots(buffers, tables, table.FLUSH | table.COPY)

    def check(self, *, wait: bool = True) -> None:
        """Raise `StepError` for any misuse that only the device could see.

        With `wait=False` it costs next to nothing, and covers the steps that have finished. Call
        it so once a step's tokens have reached the host, before you hand them on.
        """
        self._refuse_capture("check")
        if wait or self._alarm[0]:
            try:
                raise_faults(self._buffers, lambda ring, _: f"ring {ring}", "a row without a ring")
            finally:
                self._alarm[0] = 0

    def _promote_lane(self, lane: Lane, start: int, stop: int, verdicts: Verdicts) -> None:
        if not lane.num_steps:
            raise StepError("there is no step to promote; call begin_step first")
        if start < stop:
            self._commit(lane.tables(start, stop), verdicts, lane.had_trees, lane.had_checkpoints)

    def _commit(self, tables: Tables, verdicts: Verdicts, trees: bool, checkpoints: bool) -> None:
        buffers = self._buffers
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
        if self._alarm[0] and not capturing(self._buffers):
            self.check()

    def _require_own(self, step: SlotStep) -> None:
        if not isinstance(step, SlotStep) or step._lane not in self._lanes:
            raise StepError("step must come from this manager's begin_step, since its last bind")

    def _refuse_capture(self, call: str) -> None:
        if capturing(self._buffers):
            raise StepError(f"{call} cannot be captured in a graph; call it between replays")
