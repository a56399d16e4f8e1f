"""An engine's pools inside a kernel: where each layer lies, and which ring a slot depends on.

`kernels/slots.py` explains seals. A row's slots are a vector here, with an entry for each group.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hybridstate.kernels import slots as engine
from hybridstate.kernels.gpu.internals import SCALE, as_sent, number, pointer_to
from hybridstate.kernels.gpu.launch import Pool, Shape, prepared
from hybridstate.kernels.gpu.views import View, is_given, load_index, start, view
from hybridstate.kernels.slots import SlotBuffers


class BookViews(NamedTuple):
    """A cache's cursors and its record of the pools. The sizes are sent as a view's numbers are."""

    committed: View
    earliest: View
    owed: View
    arrivals: View
    owners: View
    layer_places: View
    seal_places: View
    faults: View
    alarm: View
    num_groups: Any
    num_rings: Any
    first_slot: Any
    num_slots: Any


def slot_arguments(buffers: SlotBuffers) -> tuple[Shape, Pool, BookViews]:
    """What every kernel on an engine's slots takes. The pools are those of the first layer."""
    C, pool, *_ = prepared(buffers.by_layer[0])
    if buffers.books is None:
        views = [view(buffers[name]) for name in BookViews._fields if name in buffers]
        rings = buffers.config.max_requests
        sizes = buffers.num_groups, rings, buffers.first_slot, buffers.num_slots
        buffers.books = BookViews._make(
            [*views, view(buffers.alarm), *(SCALE * size for size in sizes)]
        )
    return C, pool, buffers.books


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def all_groups(books: BookViews) -> tl.tuple:
    """The vector of groups, and which of them exist."""
    group = tl.arange(0, engine.MAX_GROUPS)
    return group, group < number(books.num_groups)


@triton.jit
def load_slots(books: BookViews, slots: View, entry: tl.tensor) -> tl.tuple:
    """A row's slots; whether it names any, unlike padding; and whether all are in the pools."""
    group, exists = all_groups(books)
    found = load_index(slots, group, entry, exists)
    real = found >= number(books.first_slot)
    named = any_of(real & (group == 0)) & is_given(slots)
    outside = exists & ((real == 0) | (found >= number(books.num_slots)))
    return found, named, any_of(outside) == 0


@triton.jit
def slot_in(slots: tl.tensor, group: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, engine.MAX_GROUPS) == group, slots, 0))


@triton.jit
def layer_pool(pool: Pool, books: BookViews, layer: tl.tensor) -> tl.tuple:
    """`pool` with this layer's states and windows, and the layer's group."""
    place = start(books.layer_places, tl.int64) + layer * number(books.layer_places.outer)
    ssm, conv = pool.ssm, pool.conv
    ssm = View(as_sent(tl.load(place + engine.SSM_ADDRESS)), ssm.outer, ssm.middle, ssm.inner)
    conv = View(as_sent(tl.load(place + engine.CONV_ADDRESS)), conv.outer, conv.middle, conv.inner)
    own = Pool(
        ssm,
        conv,
        pool.conv_ring,
        pool.ring_d,
        pool.ring_k,
        pool.ring_g,
        pool.folded,
        pool.snapshots,
    )
    return own, tl.load(place + engine.GROUP)


@triton.jit
def _seals(pool: Pool, books: BookViews, slots: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Integer pointers to the start of these slots' seals, and the mark that a seal has there."""
    BITS: tl.constexpr = tl.int32 if C.dtype == tl.float32 else tl.int16
    MARK: tl.constexpr = engine.SEAL_MARK << 16 if C.dtype == tl.float32 else engine.SEAL_MARK
    group, exists = all_groups(books)
    windows = tl.load(start(books.seal_places, tl.int64) + group, exists, 0)
    return pointer_to(as_sent(windows), BITS) + slots * number(pool.conv.middle), MARK


@triton.jit
def read_seals(
    pool: Pool, books: BookViews, slots: tl.tensor, wanted: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The ring that each slot is sealed with, or `UNSEALED`. Nothing is read unless `wanted`."""
    at, mark = _seals(pool, books, slots, C)
    exists = (all_groups(books)[1] & wanted) != 0
    sealed = tl.load(at, exists, 0).to(tl.int32) == mark
    low = tl.load(at + C.channel_stride, exists, 0).to(tl.int32) & (1 << engine.SEAL_BITS) - 1
    high = tl.load(at + 2 * C.channel_stride, exists, 0).to(tl.int32) & (1 << engine.SEAL_BITS) - 1
    return tl.where(sealed, high << engine.SEAL_BITS | low, engine.UNSEALED)


@triton.jit
def owners_of(books: BookViews, ring: tl.tensor) -> tl.tensor:
    return start(books.owners, tl.int32) + ring * number(books.owners.outer)


@triton.jit
def seal(pool: Pool, books: BookViews, slots: tl.tensor, ring: tl.tensor, C: tl.constexpr) -> None:
    """Tie these slots and this ring to each other."""
    at, mark = _seals(pool, books, slots, C)
    group, exists = all_groups(books)
    tl.store(at, mark, exists)
    tl.store(at + C.channel_stride, ring & (1 << engine.SEAL_BITS) - 1, exists)
    tl.store(at + 2 * C.channel_stride, ring >> engine.SEAL_BITS, exists)
    tl.store(owners_of(books, ring) + group, slots, exists)


@triton.jit
def are_tied(books: BookViews, slots: tl.tensor, seals: tl.tensor, ring: tl.tensor) -> tl.tensor:
    """Whether the slots name this ring and the ring names them. `ring` must be in range."""
    group, exists = all_groups(books)
    owners = tl.load(owners_of(books, ring) + group, exists, 0)
    return any_of(exists & ((seals != ring) | (owners != slots))) == 0


@triton.jit
def report(books: BookViews, ring: tl.tensor, faults: tl.tensor) -> None:
    """Record faults for `check`, under the ring's number if it is one."""
    if faults != 0:
        flags, rings = start(books.faults, tl.int32), number(books.num_rings)
        tl.atomic_or(flags + ring, faults, (ring >= 0) & (ring < rings), sem="relaxed")
        tl.atomic_or(flags + rings, faults, sem="relaxed")
        tl.store(start(books.alarm, tl.int32), 1)
