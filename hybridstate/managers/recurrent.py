"""The cache manager: steps, layers and promotion, on top of the requests."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from hybridstate.config import CacheConfig
from hybridstate.errors import CapacityError, StepError, whole_number
from hybridstate.kernels import layers, warmup
from hybridstate.kernels import rows as table
from hybridstate.kernels.paged import backend_of
from hybridstate.kernels.traced import handle_of, trace, traceable
from hybridstate.managers.offload import OffloadManager
from hybridstate.managers.promotion import Entries, Promoter, entry_count
from hybridstate.managers.reuse import ReuseManager
from hybridstate.managers.rows import Plan, Row
from hybridstate.managers.step import CONVOLVE, RECUR, Frame, Step
from hybridstate.managers.steps import DROPPED
from hybridstate.mixers import MixerWeights
from hybridstate.pools.staging import upload

Tensor = torch.Tensor


class RecurrentCacheManager(ReuseManager, OffloadManager):
    """Owns the recurrent state of every request, and rolls rejected drafts back.

    A step is `begin_step`, `forward` in each layer, then `promote`. Calls are ordered on the
    current stream, and do not wait for the device. One thread at a time may use a manager.
    """

    def __init__(
        self,
        config: CacheConfig,
        device: torch.device | str | int | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        super().__init__(config, device, backend=backend)
        self._promoter = Promoter(self._steps)
        self._kernels = backend_of(self.buffers)
        self.trace_handle = handle_of(self)

    def warmup(self) -> None:
        """Compile every kernel now, so that no step has to. It touches no request."""
        self._refuse_capture("warmup")
        warmup(self.buffers)
        self._kernels.warmup(self.buffers, None)

    def on_promote(self, step: Step, kept: Tensor) -> None:
        """Hook: the step's Verify rows are committed. It is captured with a captured `promote`.

        `kept` is an int32 device tensor of each row's final tokens, valid until the next step.
        """

    def frame(
        self, num_rows: int, width: int, trees: bool = False, *, checkpoints: bool = False
    ) -> Frame:
        """A frame for a CUDA graph. `trees` and `checkpoints` let its rows have them."""
        self._refuse_capture("frame")
        config = self.config
        num_rows = whole_number("num_rows", num_rows, 1, config.max_requests, CapacityError)
        width = whole_number("width", width, 1, config.max_width, CapacityError)
        if num_rows * width > config.max_step_tokens:
            raise CapacityError(
                f"the frame has {num_rows * width:,} tokens and max_step_tokens is "
                f"{config.max_step_tokens:,}; make it smaller, or raise max_step_tokens"
            )
        checkpoints = bool(checkpoints) or config.checkpoint_interval is not None
        return self._steps.frame(num_rows, width, bool(trees), checkpoints)

    def begin_step(self, rows: Sequence[Row], frame: Frame | None = None) -> Step:
        """Open a step. The rows' tokens are packed in this order, one row per request."""
        plan = self._steps.planner.plan(rows)
        self._steps.admit(plan, frame)
        self._reserve(plan)
        return self._steps.begin(plan, frame)

    @traceable
    def positions(self, step: Step) -> Tensor:
        """Each token's position, int64 `[tokens]`: row start plus depth. Padding is 0."""
        if torch.compiler.is_compiling():
            shape = (step.num_tokens,)
            return trace("RecurrentCacheManager.positions", (self, step), shape, dtype=torch.int64)
        self._steps.require_table(step)
        self._steps.recording(step)
        out = torch.empty(step.num_tokens, dtype=torch.int64, device=self.device)
        if step.num_tokens:
            self._kernels.positions(self.buffers, step._launch, out)
        self._steps.use_shapes(step)
        return out

    @traceable
    def forward(
        self,
        step: Step,
        layer: int,
        weights: MixerWeights,
        x: Tensor,
        a: Tensor,
        b: Tensor | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """`convolve`, then `recur`: the layer's output, `[tokens, value_heads, value_dim]`."""
        if torch.compiler.is_compiling():
            shape = (x.shape[0], self.buffers.mixer.value_heads, self.buffers.mixer.value_dim)
            arguments = self, step, layer, weights, x, a, b
            return trace("RecurrentCacheManager.forward", arguments, shape, out)
        rows = self._enter(step, layer, CONVOLVE | RECUR)
        result = layers.forward(self.buffers, layer, rows, weights, x, a, b, out)
        return self._leave(step, layer, CONVOLVE | RECUR, result, out)

    @traceable
    def convolve(
        self, step: Step, layer: int, weights: MixerWeights, x: Tensor, *, out: Tensor | None = None
    ) -> Tensor:
        """The causal convolution and SiLU of `x`, `[tokens, conv_dim]`."""
        if torch.compiler.is_compiling():
            arguments = self, step, layer, weights, x
            return trace("RecurrentCacheManager.convolve", arguments, x.shape, out)
        rows = self._enter(step, layer, CONVOLVE)
        result = layers.convolve(self.buffers, layer, rows, weights, x, out=out)
        return self._leave(step, layer, CONVOLVE, result, out)

    @traceable
    def recur(
        self,
        step: Step,
        layer: int,
        weights: MixerWeights,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        a: Tensor,
        b: Tensor | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """The recurrence on convolved `q, k, v`, each `[tokens, heads, dim]` (`mixer.split`)."""
        if torch.compiler.is_compiling():
            arguments = self, step, layer, weights, q, k, v, a, b
            return trace("RecurrentCacheManager.recur", arguments, v.shape, out)
        rows = self._enter(step, layer, RECUR)
        result = layers.recur(self.buffers, layer, rows, weights, q, k, v, a, b, out)
        return self._leave(step, layer, RECUR, result, out)

    @contextmanager
    def borrow(self, step: Step, layer: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Lend a layer's `conv` and `ssm` buffers, and the int32 slots of the Extend rows.

        The caller's own kernels take those rows' tokens in, in place; a freed row's slot is -1.
        `forward`, in the block or after it, serves only the Verify rows. An exception in the block
        aborts the step.
        """
        buffers, index = self.buffers, self.buffers.index_of(layer)
        self._steps.require_open(step)
        plan, final = step._plan, table.EXTEND | table.PROMPT
        if step._frame is not None or step._launch.checkpoints:
            raise StepError(
                "a step with a frame or with checkpoints cannot be borrowed; use forward"
            )
        if layer in step._borrowed or step._ran.get(layer, 0) & (CONVOLVE | RECUR):
            raise StepError(
                f"layer {layer} has already run in this step; borrow it first, and once"
            )
        self._refuse_capture("borrow")
        rows = step._launch._replace(kinds=final)
        slots = np.where(step._live, self._requests.slots[plan.rings], -1)[~plan.waits]
        buffers.kernels.fold(buffers, range(index, index + 1), rows, None)
        step._borrowed.add(layer)
        try:
            yield buffers["conv"][index], buffers["ssm"][index], upload(slots, self.device).int()
        except BaseException:
            if not step._ended:
                self._steps.abort(step)
            raise
        self._steps.require_open(step)
        buffers.kernels.adopt(buffers, index, rows)
        self._steps.leave(step, layer, 0 if step._num_waiting else CONVOLVE | RECUR)

    def promote(
        self, step: Step, num_accepted: Entries | None = None, leaves: Entries | None = None
    ) -> None:
        """Keep the first `num_accepted` tokens of each Verify row, or the path to its leaf.

        Give one entry per Verify row, as a list or a device tensor; for a frame's step, one per row
        of the frame will do too. A count of 0 or a leaf of -1 keeps nothing.
        """
        if not self._may_promote(step):
            return
        given = {"num_accepted": num_accepted, "leaves": leaves, "slots": None}
        by_row = step._by_row(num_accepted if leaves is None else leaves)
        expected = len(step._launch.table) if by_row or not step.rows else step._num_waiting
        for name, values in given.items():
            if values is not None and (count := entry_count(name, values)) != expected:
                raise StepError(
                    f"{name} has {count} entries; give {expected}, one for each "
                    f"{'Verify row of the step' if step.rows else 'row of the frame'}, in order"
                )
        self._promote(step, given, 0 if by_row else None)

    def update_mamba_states(
        self,
        attn_metadata: Any,
        num_accepted_tokens: Entries,
        state_indices: Entries | None = None,
        accepted_leaf_positions: Entries | None = None,
    ) -> None:
        """TensorRT-LLM's form of `promote`, for the newest step, whose contexts come first.

        Counts and indices have an entry per sequence, leaf positions one per sequence after the
        contexts. Entries of Extend rows and of padding are ignored.
        """
        step = self._steps.newest
        if step is None:
            raise StepError("update_mamba_states promotes the newest step; call begin_step first")
        total, contexts = (
            getattr(attn_metadata, name, None) for name in ("num_seqs", "num_contexts")
        )
        total = whole_number("attn_metadata.num_seqs", total, 0, 2**31, StepError)
        contexts = whole_number("attn_metadata.num_contexts", contexts, 0, total, StepError)
        if not self._may_promote(step):
            return
        numbers = np.arange(len(step.rows))
        if (missed := step._plan.waits & ((numbers < contexts) | (numbers >= total))).any():
            raise StepError(
                f"the Verify rows of {step._names(missed)} are not among sequences {contexts} to "
                f"{total - 1}; put contexts first, and count every row in num_seqs"
            )
        given: dict[str, Entries | None] = {}
        for name, values, start in (
            ("num_accepted_tokens", num_accepted_tokens, contexts),
            ("accepted_leaf_positions", accepted_leaf_positions, 0),
            ("state_indices", state_indices, contexts),
        ):
            stop = start + total - contexts
            if values is not None and (count := entry_count(name, values)) < stop:
                raise StepError(f"{name} has {count} entries, and this batch needs {stop}")
            given[name] = None if values is None else values[start:stop]
        self._promote(step, given, contexts)

    def abort(self, step: Step) -> None:
        """Give a step up. Its Verify rows keep nothing; its Extend requests need `write` or `free`.

        Harmless on a step that is over.
        """
        self._steps.require_own(step)
        self._refuse_capture("abort")
        finished = not step._num_waiting and step._ran == self._steps.stages
        if not (step._ended or finished):
            self._steps.abort(step)

    def _reserve(self, plan: Plan) -> None:
        """The last checks of `begin_step`: is there room for all that the step may commit?"""
        lengths = self._requests.lengths
        if np.count_nonzero(lengths.upper(plan.rings) + plan.widths > self._max_length):
            self._learn_lengths()
            ends = lengths.upper(plan.rings) + plan.widths
            self._check_length(plan.rows[int(ends.argmax())].request, int(ends.max()))
        self._check_named(plan)
        self._reserve_pages(plan)
        self._reserve_checkpoints(plan)

    def _reserve_pages(self, plan: Plan) -> None:
        """Give each row pages for its longest outcome, or raise."""

    def _commit_pages(self, step: Step) -> None:
        """Keep the keys and values of what the step accepted."""

    def _enter(self, step: Step, layer: int, stages: int) -> table.Rows:
        self.buffers.index_of(layer)
        return self._steps.enter(step, layer, stages)

    def _leave(
        self, step: Step, layer: int, stages: int, result: Tensor, out: Tensor | None
    ) -> Tensor:
        if out is None and layer in step._borrowed:  # no kernel of ours wrote the Extend rows
            final = np.flatnonzero(np.repeat(~step._plan.waits, step._plan.widths))
            result.index_fill_(0, upload(final, self.device), 0)
        self._steps.leave(step, layer, stages)
        return result

    def _may_promote(self, step: Step) -> bool:
        """Whether there is anything to promote; raises if the step is not ready for it."""
        steps = self._steps
        steps.require_own(step)
        if step._ended == DROPPED:
            return False
        steps.require_open(step)
        recording = steps.recording(step)
        if recording or np.count_nonzero(step._live):
            steps.require_layers(step)
        return recording or step._num_waiting > 0

    def _promote(self, step: Step, given: dict[str, Entries | None], first_row: int | None) -> None:
        self._promoter.promote(step, given, first_row)
        self._commit_pages(step)
        if step.rows:
            self._steps.end(step, "is already promoted; begin a new one")
        elif step._frame is not None:
            step._frame._captured_promote = True
        self.on_promote(step, step._launch.table[:, table.KEPT])
