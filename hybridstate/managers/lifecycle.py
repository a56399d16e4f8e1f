"""The life of a request: allocate, fork, read, write, flush and free."""

from collections.abc import Callable, Hashable, Iterable
from typing import Protocol, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch

from hybridstate.config import MAX_LENGTH
from hybridstate.errors import StepError, whole_number
from hybridstate.kernels.functions import reset, resume
from hybridstate.kernels.integers import value_dtype
from hybridstate.managers.books import Books
from hybridstate.managers.keeping import SlotKeeper
from hybridstate.managers.requests import Provenance, Status
from hybridstate.state import RequestState, origin_of, require_fit, shapes_of

Item = TypeVar("Item")


class Hooks(Protocol):
    """The manager's methods that a subclass may have overridden, and that the parts call."""

    def allocate(self, request: Hashable, slot: int) -> int: ...

    def free(self, request: Hashable) -> None: ...

    def on_allocate(self, request: Hashable, slot: int) -> None: ...

    def on_free(self, request: Hashable, slot: int) -> None: ...


class Lifecycle:
    def __init__(self, books: Books, keeper: SlotKeeper, hooks: Hooks) -> None:
        self._books, self._keeper, self.hooks = books, keeper, hooks
        self._buffers, self._requests, self._pages = books.buffers, books.requests, books.pages
        self._origin = origin_of(books.buffers.config, books.pages.paged)
        #: How often `clear_prefixes` has been called.
        self.generation = 0
        #: The generation of each state that was handed out. Any other counts as the oldest.
        self._generations: WeakKeyDictionary[RequestState, int] = WeakKeyDictionary()

    def allocate(
        self, request: Hashable, slot: int | None, num_tokens: int, source: int | None
    ) -> int:
        num_tokens = whole_number("num_tokens", num_tokens, 0, MAX_LENGTH, StepError)
        if num_tokens and self._pages.paged:
            raise StepError(
                "a slot holds no keys or values, so this cache cannot start from one; use write, "
                "fork or allocate_from_prefix"
            )
        if num_tokens and slot is None and source is None:
            raise StepError(
                "num_tokens > 0 starts from the contents of a slot; name it with slot= to take it "
                "over, or with copy_from= to leave it as it is"
            )
        self._requests.require_room(request)
        if source is not None:
            return self._allocate_copy(request, slot, num_tokens, source)
        slot = self._keeper.find(request, slot)

        def fill(ring: int) -> None:
            reset(self._buffers, slot, ring=ring, num_tokens=num_tokens)
            provenance = Provenance(int(self._books.slots.generations[slot]))
            self.start(ring, num_tokens, num_tokens, provenance)

        return self.add(request, slot, fill)

    def fork(self, source: Hashable, request: Hashable, slot: int | None) -> int:
        requests, pages, lengths = self._requests, self._pages, self._requests.lengths
        parent = requests.ready_ring(source)
        requests.require_room(request)

        def inherited() -> tuple[np.ndarray, int]:
            held = pages.of(parent)[: pages.pages_for(int(lengths.upper(parent)))]
            return held, int(lengths.lower[parent])

        def num_copied() -> int:
            return pages.num_copied(*inherited())

        # Both the pages and the slot are known to be there before anything is evicted for either.
        self._books.room.require_pages(num_copied, "the fork")
        target = self._keeper.find(request, slot)

        def fill(ring: int) -> None:
            self._books.room.make_pages(num_copied, "the fork")
            resume(self._buffers, target, ring, 0)
            self._books.states.copy((int(requests.slots[parent]), parent), (target, ring))
            pages.inherit(ring, *inherited())
            bounds = int(lengths.lower[parent]), int(lengths.upper(parent))
            self.start(ring, *bounds, requests.provenance[parent])

        return self.add(request, target, fill)

    def add(self, request: Hashable, slot: int, fill: Callable[[int], None]) -> int:
        """Add a request in a slot that `SlotKeeper.find` gave. `fill` sets up its ring."""
        books = self._books
        try:
            books.checkpoints.evict(slot)
            books.slots.take(slot)
            fill(ring := books.requests.free_rings.pop())
            books.requests.add(request, ring, slot)
            self.hooks.on_allocate(request, slot)
        except BaseException:
            books.requests.rings.pop(request, None)
            books.guard.repair()
            raise
        return slot

    def start(self, ring: int, lower: int, upper: int, provenance: Provenance) -> None:
        """Note that a ring has a whole new state, with a length between these bounds."""
        self._requests.lengths.start(ring, lower, upper)
        self._books.checkpoints.start(ring, upper)
        fresh = provenance._replace(generation=self.generation)
        self._requests.provenance[ring] = provenance if upper else fresh
        self._requests.status[ring] = Status.READY

    def free(self, request: Hashable) -> None:
        requests = self._requests
        ring = requests.ring(request)
        slot, generation = int(requests.slots[ring]), requests.provenance[ring].generation
        flushed_after, lengths = int(requests.flushed_after[ring]), requests.lengths
        if flushed_after != requests.last_step[ring]:
            possible = range(int(lengths.lower[ring]), int(lengths.upper(ring)) + 1)
            self._books.slots.unflushed[slot] = possible
        requests.remove(ring)
        self._empty(ring)
        self._books.slots.give(slot, left=flushed_after >= 0, generation=generation)
        self.hooks.on_free(request, slot)

    def read(self, request: Hashable) -> RequestState:
        requests = self._requests
        rings = np.array([ring := requests.ring(request)])
        requests.require_ready(rings, tolerate=Status.UNPROMOTED)
        conv, ssm = self._books.states.read(requests.slots[rings], rings)
        requests.require_replayed(rings)
        length = requests.length(ring)
        tensors = {"conv": conv[:, 0], "ssm": ssm[:, 0], **self._pages.read(ring, length)}
        return self.hand_out(ring, length, tensors)

    def hand_out(self, ring: int, length: int, tensors: dict[str, torch.Tensor]) -> RequestState:
        """A state of these tensors, which carries the provenance of this ring's request."""
        generation, origin = self._requests.provenance[ring]
        state = RequestState(num_tokens=length, origin={**origin, **self._origin}, **tensors)
        self._generations[state] = generation
        return state

    def provenance_of(self, state: RequestState) -> Provenance:
        return Provenance(self._generations.get(state, 0), dict(state.origin or {}))

    def write(self, request: Hashable, state: RequestState) -> None:
        pages, room, ring = self._pages, self._books.room, self._requests.ring(request)
        self.require_fit(request, state)
        self.require_finite(state)
        length = int(state.num_tokens)
        needed = pages.pages_for(length)
        room.require_pages(lambda: needed - pages.num_private(ring), "the state")
        self._requests.status[ring] = Status.LOST
        self._empty(ring)
        room.make_pages(lambda: needed, "the state")
        pages.resize(ring, length)
        pages.write(ring, state)
        self._books.states.write(int(self._requests.slots[ring]), ring, state)
        self.start(ring, length, length, self.provenance_of(state))

    def require_fit(self, request: Hashable, state: RequestState) -> None:
        require_fit(state, self._buffers.config, self._pages.paged)
        self._books.room.require_length(request, state.num_tokens)

    def stored_dtypes(self) -> dict[str, torch.dtype]:
        """For each tensor of a state, the float dtype of the values that this cache holds."""
        config = self._buffers.config
        names = shapes_of(config, 0, self._pages.paged)
        return dict.fromkeys(names, config.dtype) | {"ssm": value_dtype(config.state_dtype)}

    @torch.no_grad()
    def require_finite(self, state: RequestState) -> None:
        """Raise if the state holds, or once converted would hold, a number that is not finite."""
        for name, dtype in self.stored_dtypes().items():
            tensor = getattr(state, name)
            if tensor.is_meta or tensor.layout != torch.strided:
                raise StepError(f"state.{name} is meta or sparse; give a dense tensor with data")
            if not tensor.numel():
                continue
            # The extremes show any NaN too. torch cannot find those of an 8-bit tensor.
            least, most = (tensor.float() if tensor.itemsize == 1 else tensor).aminmax()
            largest = torch.maximum(-least, most)
            if largest.to(dtype).isfinite():
                continue
            if not largest.isfinite():
                raise StepError(
                    f"state.{name} holds NaN or infinity, which would spoil every later token; "
                    "run the request's tokens again instead"
                )
            raise StepError(
                f"state.{name} reaches {float(largest):.3g}, which overflows {dtype}; "
                f"give this cache a wider {'state_dtype' if name == 'ssm' else 'dtype'}"
            )

    def flush(self, named: Iterable[Hashable] | None) -> None:
        requests = self._requests
        named = requests.rings if named is None else listed("flush", named)
        rings = np.unique(np.fromiter(map(requests.ring, named), np.int64))
        requests.require_ready(rings)
        requests.flushed_after[rings] = requests.last_step[rings]
        if not self._books.guard.has_atomic_kernels:
            requests.status[rings] = Status.LOST
        self._books.states.flush(requests.slots[rings], rings)
        requests.status[rings] = Status.READY

    def truncate(self, request: Hashable, num_tokens: int) -> None:
        requests, pages, ring = self._requests, self._pages, self._requests.ready_ring(request)
        num_tokens = whole_number("num_tokens", num_tokens, 0, requests.length(ring), StepError)
        last = pages.of(ring)[num_tokens // pages.page_size : pages.pages_for(num_tokens)]
        must_copy = len(last) and pages.is_shared(last[0])  # Others need its tokens past the cut.
        if must_copy:
            self._books.room.make_pages(lambda: 1, "truncating inside a shared page")
        requests.status[ring] = Status.LOST
        if must_copy:
            pages.resize(ring, num_tokens - num_tokens % pages.page_size)
            pages.append_copies(ring, last)
        self._empty(ring, num_tokens)
        resume(self._buffers, int(requests.slots[ring]), ring, num_tokens)
        self.start(ring, num_tokens, num_tokens, requests.provenance[ring])

    def _empty(self, ring: int, num_tokens: int = 0) -> None:
        """Give up all that belongs to a ring's present state, but the pages of its first tokens."""
        self._books.steps.release(ring)
        self._books.checkpoints.release(ring)
        self._pages.resize(ring, num_tokens)

    def _allocate_copy(
        self, request: Hashable, slot: int | None, num_tokens: int, source: int
    ) -> int:
        books = self._books
        source = books.slots.checked("copy_from", source)
        if not num_tokens:
            raise StepError("copy_from needs num_tokens, the length of the state in that slot")
        holder = books.requests.holder_of(source)
        known_length, provenance = self._contents(source, holder)
        if known_length not in (None, num_tokens):
            raise StepError(
                f"slot {source} holds the state after {known_length:,} tokens, not {num_tokens:,}; "
                "a recurrent state can go on only from its own length"
            )
        if holder is None and num_tokens in books.slots.unflushed.get(source, ()):
            raise StepError(
                f"slot {source} lacks its newest tokens, since its request was freed without a "
                "flush; call flush before free, or if you write the slot yourself, call "
                "keep_slot on it both before and afterwards"
            )
        target = self._keeper.find(request, slot, spared=source)

        def fill(ring: int) -> None:
            if holder is None:
                books.states.copy_slot(source, target)
            else:
                books.states.fold_into(target, source, holder)
            resume(self._buffers, target, ring, num_tokens)
            self.start(ring, num_tokens, num_tokens, provenance)

        return self.add(request, target, fill)

    def _contents(self, slot: int, holder: int | None) -> tuple[int | None, Provenance]:
        """The length of the state in a slot, if the cache knows it, and where it comes from."""
        requests, slots = self._requests, self._books.slots
        if holder is not None:
            requests.require_ready(np.array([holder]))
            requests.require_replayed(np.array([holder]))
            return requests.length(holder), requests.provenance[holder]
        checkpoint = self._books.checkpoints.by_slot.get(slot)
        if checkpoint and checkpoint.is_written:
            if checkpoint.prefix:
                return checkpoint.position, Provenance(self.generation)
            return checkpoint.position, requests.provenance[checkpoint.ring]
        self._keeper.require_vacant(slot)
        provenance = Provenance(int(slots.generations[slot]))
        if (promise := slots.kept.get(slot)) is None:
            return None, provenance
        is_latest_row = requests.last_step[promise.ring] == promise.serial
        if is_latest_row and requests.lengths.upper(promise.ring) < promise.position:
            raise StepError(
                f"slot {slot} was not written, since the row that named it did not reach position "
                f"{promise.position:,}; name it again in the row that does"
            )
        return promise.position, provenance


def listed(call: str, items: Iterable[Item], of: str = "requests") -> list[Item]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise StepError(f"{call} takes a list of {of}, such as [{items!r}]")
    return list(items)
