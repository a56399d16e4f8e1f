"""The cache manager. It is a front: each call goes to the part that owns what it touches."""

import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from hybridstate.config import CacheConfig
from hybridstate.errors import ConfigError
from hybridstate.kernels import Buffers, layers, warmup
from hybridstate.kernels import rows as table
from hybridstate.kernels.buffers import empty_buffer, resolve_device
from hybridstate.kernels.paged import backend_of
from hybridstate.kernels.traced import handle_of, trace, traceable
from hybridstate.managers.books import Books
from hybridstate.managers.guard import between_replays, guarded
from hybridstate.managers.keeping import SlotKeeper
from hybridstate.managers.layers import LayerOrder
from hybridstate.managers.lifecycle import Lifecycle
from hybridstate.managers.offload import Offloaded, Offloader
from hybridstate.managers.phases import CLOSED
from hybridstate.managers.promotion import Promoter
from hybridstate.managers.reuse import PrefixCache
from hybridstate.managers.rows import RequestRow
from hybridstate.managers.step import ATTEND, CONVOLVE, RECUR, Frame, Step, StepRecord
from hybridstate.managers.verdicts import PerRow, verified_sequences
from hybridstate.memory import BufferSpec
from hybridstate.mixers import MixerWeights
from hybridstate.pools.prefixes import Prefix, TokenIds
from hybridstate.pools.slots import SlotPolicy
from hybridstate.state import RequestState

Tensor = torch.Tensor


class RecurrentCacheManager:
    """Owns the recurrent state of every request, and rolls rejected drafts back.

    A request is named by any hashable id. A step is `begin_step`, `forward` in each layer, then
    `promote`. Calls are ordered on the current stream of the cache's device, and do not wait for
    it unless they say so. A thread that calls while another is inside a call is refused.
    """

    def __init__(
        self,
        config: CacheConfig,
        device: torch.device | str | int | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        self.config, self.device = config, resolve_device(device)
        paged_layers = self._paged_layers()
        #: The tensors of `config.memory()`, by name.
        self.buffers = Buffers(config, self.device, backend=backend, make_buffer=self.make_buffer)
        self.backend, self.trace_handle = self.buffers.backend, handle_of(self)
        stages = dict.fromkeys(config.layers, CONVOLVE | RECUR)
        stages |= {layer: stages.get(layer, 0) | ATTEND for layer in paged_layers}
        if not isinstance(policy := self.make_slot_policy(), SlotPolicy):
            raise ConfigError(f"make_slot_policy must return a SlotPolicy, not {policy!r}")
        # The parts reach the hooks weakly, so that dropping a cache frees its memory at once.
        hooks = weakref.proxy(self)
        self._books = books = Books(
            self.buffers, stages, bool(paged_layers), policy, lambda new: hooks.choose_slot(new)
        )
        self._guard, self._slot_keeper = books.guard, SlotKeeper(books)
        self._lifecycle = Lifecycle(books, self._slot_keeper, hooks)
        self._prefix_reuse = PrefixCache(books, self._slot_keeper, self._lifecycle)
        self._offloader = Offloader(books, self._slot_keeper, self._lifecycle)
        self._layer_order = LayerOrder(self.buffers, books.guard, books.requests, books.steps)
        self._promoter = Promoter(
            self.buffers, books.requests.lengths, books.steps, self._layer_order
        )
        self._paged_kernels = backend_of(self.buffers)

    def _paged_layers(self) -> Sequence[int]:
        """The attention layers whose keys and values this manager holds."""
        return ()

    # Hooks for a subclass.

    def make_buffer(self, spec: BufferSpec) -> Tensor:
        """Hook: the tensor for one buffer of the plan, with any contents. Called by `__init__`."""
        return empty_buffer(spec, self.device)

    def make_slot_policy(self) -> SlotPolicy:
        """Hook: the object that decides every slot. Called by `__init__`."""
        return SlotPolicy()

    def choose_slot(self, request: Hashable) -> int:
        """Hook: a slot for this request, or for a checkpoint of it. By default it asks the policy.

        An override is not told which of the two it is, so prefer `make_slot_policy`.
        """
        return self._books.slots.ask_policy(request)

    def on_allocate(self, request: Hashable, slot: int) -> None:
        """Hook: `request` now holds `slot`. If this raises, the request is not added."""

    def on_free(self, request: Hashable, slot: int) -> None:
        """Hook: `request` is gone and `slot` is free."""

    def on_promote(self, step: Step, kept: Tensor) -> None:
        """Hook: the step's Verify rows are committed. It is captured with a captured `promote`.

        `kept` is an int32 device tensor of each row's final tokens, valid until the next step.
        """

    # Requests. The first four only look, so any thread may use them at any time.

    def __contains__(self, request: Hashable) -> bool:
        return request in self._books.requests

    @property
    def requests(self) -> tuple[Hashable, ...]:
        """The requests in the cache, oldest first."""
        return tuple(self._books.requests.rings)

    @property
    def free_slots(self) -> int:
        """Slots that are empty, or hold only a checkpoint that may be evicted."""
        return self._books.slots.num_available

    def slot(self, request: Hashable) -> int:
        return int(self._books.requests.slots[self._books.requests.ring(request)])

    @between_replays
    def length(self, request: Hashable) -> int:
        """The request's committed tokens. Waits for the device if only it has seen the counts."""
        return self._books.requests.length(self._books.requests.ring(request))

    @between_replays
    def allocate(
        self,
        request: Hashable,
        slot: int | None = None,
        num_tokens: int = 0,
        *,
        copy_from: int | None = None,
    ) -> int:
        """Add a request and return its slot.

        It starts from zero, unless `num_tokens > 0`. It then goes on from a copy of the state in
        the slot `copy_from`, which stays as it is, or else takes over the state in `slot`. A
        request leaves its state in its slot only through `flush`.
        """
        return self._lifecycle.allocate(request, slot, num_tokens, copy_from)

    @between_replays
    def fork(self, source: Hashable, request: Hashable, *, slot: int | None = None) -> int:
        """Add `request` as a copy of `source`, and return its slot."""
        return self._lifecycle.fork(source, request, slot)

    @between_replays
    def free(self, request: Hashable) -> None:
        """Remove a request. An open step skips its row from here on."""
        self._lifecycle.free(request)

    @between_replays
    def read(self, request: Hashable) -> RequestState:
        """A copy of the state after the request's committed tokens. Waits for the device."""
        return self._lifecycle.read(request)

    @between_replays
    def write(self, request: Hashable, state: RequestState) -> None:
        """Replace a request's state, converting dtype and device. An open step skips its row.

        It refuses numbers that are not finite or would overflow, so it waits for `state`'s device.
        """
        self._lifecycle.write(request, state)

    @between_replays
    def flush(self, requests: Iterable[Hashable] | None = None) -> None:
        """Bring the `ssm` and `conv` buffers up to date for these requests, by default all."""
        self._lifecycle.flush(requests)

    @between_replays
    def check(self) -> None:
        """Wait for the device, and raise `StepError` for any misuse that only it could see."""
        self._books.requests.settle()
        self._books.steps.check()

    # Slots that the engine keeps.

    @between_replays
    def keep_slot(self, slot: int | None = None) -> int:
        """Take a free slot out of use, with its contents, and return it. By default one is chosen.

        From here on only a call that names the slot writes to it.
        """
        return self._slot_keeper.keep(slot)

    @guarded
    def release_slot(self, slot: int) -> None:
        """Give back a slot that `keep_slot` took, or that a row's `checkpoint=` named."""
        self._slot_keeper.release(slot)

    @guarded
    def free_checkpoint(self, slot: int) -> None:
        """Another name for `release_slot`."""
        self._slot_keeper.release(slot)

    # Checkpoints and prefixes.

    @between_replays
    def checkpoints(self, request: Hashable) -> dict[int, int]:
        """The slots of the cache's own checkpoints of this request, by position.

        It waits for the device. The slots may be reused by any later call that changes the cache.
        """
        written = self._prefix_reuse.written(request)
        return {position: written[position].slot for position in sorted(written)}

    @between_replays
    def store_prefix(
        self, request: Hashable, tokens: TokenIds, *, namespace: Hashable = None
    ) -> int:
        """Offer the request's checkpoints and present state, as far as `tokens` go, to later ones.

        `tokens` must be the request's own, from its first. Returns the longest stored prefix of
        them. It waits for the device.
        """
        return self._prefix_reuse.store(request, Prefix.of(tokens, namespace))

    @guarded
    def match_prefix(self, tokens: TokenIds, *, namespace: Hashable = None) -> int:
        """The length of the longest stored prefix of `tokens`, or 0. It changes nothing."""
        return self._prefix_reuse.match(Prefix.of(tokens, namespace))

    @guarded
    def shared_prefix(self, tokens: TokenIds, *, namespace: Hashable = None) -> int:
        """The most leading tokens that these have in common with any stored prefix.

        If it is more than `match_prefix`, prompts part there, and a checkpoint there would be hit.
        """
        return self._books.checkpoints.prefixes.num_shared(Prefix.of(tokens, namespace))

    @between_replays
    def allocate_from_prefix(
        self, request: Hashable, tokens: TokenIds, *, namespace: Hashable = None
    ) -> int:
        """Add a request that holds the longest stored prefix of `tokens`, and return its length.

        Leave out a prompt's last token, whose output you need. It does not wait for the device.
        """
        return self._prefix_reuse.allocate(request, Prefix.of(tokens, namespace))

    @guarded
    def clear_prefixes(self) -> None:
        """Forget every stored prefix, as after a change of weights.

        Live requests go on, but nothing that descends from their present states is ever stored.
        """
        self._prefix_reuse.clear()

    # Preemption.

    @between_replays
    def offload(self, requests: Iterable[Hashable], *, keep: bool = False) -> list[Offloaded]:
        """Start copying these requests to the host as they are now, and free them unless `keep`.

        It waits for steps already queued, but not for the copy, which later steps overlap.
        """
        return self._offloader.offload(requests, keep)

    @between_replays
    def restore(self, offloaded: Iterable[Offloaded]) -> None:
        """Bring back all these requests under their ids, or none. It does not wait for the copy."""
        self._offloader.restore(offloaded)

    # Steps.

    @between_replays
    def warmup(self) -> None:
        """Compile every kernel now, so that no step has to. It touches no request."""
        warmup(self.buffers)
        self._paged_kernels.warmup(self.buffers, None)

    @between_replays
    def frame(
        self, num_rows: int, width: int, trees: bool = False, *, checkpoints: bool = False
    ) -> Frame:
        """A frame for a CUDA graph. `trees` and `checkpoints` let its rows have them."""
        return self._books.steps.frame(num_rows, width, bool(trees), bool(checkpoints))

    @guarded
    def begin_step(self, rows: Sequence[RequestRow], frame: Frame | None = None) -> Step:
        """Open a step. The rows' tokens are packed in this order, one row per request."""
        steps, room = self._books.steps, self._books.room
        packed = steps.packer.pack(rows)
        frame = steps.admit(packed, frame)
        room.require_lengths(packed)
        if packed.checkpoints:
            self._slot_keeper.check_rows(packed)
        room.reserve_pages(packed)  # This is the last check, and the first change.
        if packed.checkpoints or self._books.checkpoints.interval:
            self._slot_keeper.reserve(packed)
        return steps.begin(packed, frame)

    @traceable
    @guarded
    def positions(self, step: Step) -> Tensor:
        """Each token's position, int64 `[tokens]`: row start plus depth. Padding is 0."""
        if torch.compiler.is_compiling():
            shape = (step.num_tokens,)
            return trace("RecurrentCacheManager.positions", (self, step), shape, dtype=torch.int64)
        rows = self._layer_order.rows_for_positions(step)
        out = torch.empty(rows.num_tokens, dtype=torch.int64, device=self.device)
        if rows.num_tokens:
            self._paged_kernels.positions(self.buffers, rows, out)
        return out

    @traceable
    @guarded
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

        def launch(rows: table.Rows) -> Tensor:
            return layers.forward(self.buffers, layer, rows, weights, x, a, b, out)

        return self._layer_order.run(step, layer, CONVOLVE | RECUR, launch, out)

    @traceable
    @guarded
    def convolve(
        self, step: Step, layer: int, weights: MixerWeights, x: Tensor, *, out: Tensor | None = None
    ) -> Tensor:
        """The causal convolution and SiLU of `x`, `[tokens, conv_dim]`."""
        if torch.compiler.is_compiling():
            arguments = self, step, layer, weights, x
            return trace("RecurrentCacheManager.convolve", arguments, x.shape, out)

        def launch(rows: table.Rows) -> Tensor:
            return layers.convolve(self.buffers, layer, rows, weights, x, out=out)

        return self._layer_order.run(step, layer, CONVOLVE, launch, out)

    @traceable
    @guarded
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

        def launch(rows: table.Rows) -> Tensor:
            return layers.recur(self.buffers, layer, rows, weights, q, k, v, a, b, out)

        return self._layer_order.run(step, layer, RECUR, launch, out)

    @contextmanager
    def borrow(self, step: Step, layer: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Lend a layer's `conv` and `ssm` buffers, and the int32 slots of the Extend rows.

        The caller's own kernels take those rows' tokens in, in place; a freed row's slot is -1.
        `forward`, in the block or after it, serves only the Verify rows. An exception in the block
        aborts the step.
        """
        record = self._books.steps.own(step)
        self._guard.run(self._layer_order.require_lendable, record, layer)
        try:
            yield self._guard.run(self._layer_order.lend, record, layer)
            self._guard.run(self._layer_order.take_back, record, layer)
        except BaseException:
            if record.phase not in CLOSED:
                self._guard.run(self._books.steps.abort, record)
            raise

    @guarded
    def promote(
        self, step: Step, num_accepted: PerRow | None = None, leaves: PerRow | None = None
    ) -> None:
        """Keep the first `num_accepted` tokens of each Verify row, or the path to its leaf.

        Give one entry per Verify row, as a list or a device tensor; for a frame's step, one per row
        of the frame will do too. A count of 0 or a leaf of -1 keeps nothing.
        """
        record = self._books.steps.own(step)
        if self._promoter.promote(record, num_accepted, leaves):
            self._tell_promoted(record)

    @guarded
    def update_mamba_states(
        self,
        attn_metadata: Any,
        num_accepted_tokens: PerRow,
        state_indices: PerRow | None = None,
        accepted_leaf_positions: PerRow | None = None,
    ) -> None:
        """TensorRT-LLM's form of `promote`, for the newest step, whose contexts come first.

        Counts and indices have an entry per sequence, leaf positions one per sequence after the
        contexts. Entries of Extend rows and of padding are ignored.
        """
        step, sequences = self._books.steps.newest(), verified_sequences(attn_metadata, 2**31)
        entries = num_accepted_tokens, accepted_leaf_positions, state_indices
        if step is not None and self._promoter.promote_sequences(step, sequences, *entries):
            self._tell_promoted(step)

    def _tell_promoted(self, step: StepRecord) -> None:
        # A view takes torch long to make, so the hook that does nothing is not given one.
        if getattr(self.on_promote, "__func__", None) is not _IGNORE_PROMOTE:
            self.on_promote(step, step.launch.table.select(1, table.KEPT))

    @between_replays
    def abort(self, step: Step) -> None:
        """Give a step up. Its Verify rows keep nothing; its Extend requests need `write` or `free`.

        It is harmless on a step that is over.
        """
        steps = self._books.steps
        record = steps.own(step)
        if record.phase not in CLOSED and (record.sizes.num_waiting or record.ran != steps.stages):
            steps.abort(record)


_IGNORE_PROMOTE = RecurrentCacheManager.on_promote
