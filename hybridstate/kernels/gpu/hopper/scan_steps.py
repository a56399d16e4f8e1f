"""What one chunk does to a program's 64 rows of the state, which stay in registers.

A warp cannot run ahead of the products that it starts from its registers. So a product that nothing
waits for yet is started just before arithmetic, which the compiler then spreads between its steps.
"""

import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import narrow, split, widen
from hybridstate.kernels.gpu.hopper.feed import (
    Feed,
    readers_in,
    scalar_line,
    total_decay,
    writers_in,
)
from hybridstate.kernels.gpu.hopper.pipeline import finish, product, start_product, turned_rooms
from hybridstate.kernels.gpu.hopper.relay import await_filled, give_back
from hybridstate.kernels.gpu.hopper.workspace import FROM_KEYS, FROM_QUERIES, TO_END
from hybridstate.kernels.gpu.layouts import products


@triton.jit
def run_chunk(state: tl.tensor, feed: Feed, turn: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The state after a chunk. Its output is left in the room of that name."""
    HAS_SOLUTION: tl.constexpr = C.delta_rule and not C.channel_decay
    late, early = await_filled(feed.for_writers, turn), await_filled(feed.for_readers, turn)
    writers, readers = writers_in(feed, late), readers_in(feed, early)

    # Read the state.
    before, values = split(state, C.parts), readers.v.permute((1, 0)).load(products(C))
    if C.delta_rule:
        from_keys = scalar_line(writers.scalars, FROM_KEYS, C)
        erasers = readers.erasers if C.channel_decay else writers.keys
        erased = product(before, turned_rooms(erasers), C)
    reading = start_product(before, turned_rooms(readers.queries))
    if C.delta_rule:
        news = split(tl.fma(erased, from_keys, widen(values)), C.parts)
    else:
        news = split(values, 1)
        written = split(widen(values) * scalar_line(writers.scalars, TO_END, C), C.parts)
    from_queries = scalar_line(writers.scalars, FROM_QUERIES, C)

    # Let the chunk's tokens bear on each other.
    if HAS_SOLUTION:
        solving = start_product(news, turned_rooms(writers.solution))
        result = finish(reading, C, solving) * from_queries
        give_back(feed.for_readers, early)
        to_end = scalar_line(writers.scalars, TO_END, C)
        solved = finish(solving, C)
        mixing = start_product(news, turned_rooms(writers.mix), result)
        written = split(solved * to_end, C.fine_parts)
    else:
        result = finish(reading, C) * from_queries
        give_back(feed.for_readers, early)
        mixing = start_product(news, turned_rooms(writers.mix), result)
        if C.channel_decay:
            written = news

    # Fold them into the state. The old one is added last, since tensor cores truncate.
    folding = start_product(written, writers.keys)
    writers.out.permute((1, 0)).store(narrow(finish(mixing, C, folding), tl.bfloat16))
    total, update = total_decay(writers, C), finish(folding, C)
    give_back(feed.for_writers, late)
    return tl.fma(state, total, update)


@triton.jit
def fold_chunk(state: tl.tensor, feed: Feed, turn: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`run_chunk` without the output."""
    late, early = await_filled(feed.for_writers, turn), await_filled(feed.for_readers, turn)
    writers, readers = writers_in(feed, late), readers_in(feed, early)
    news = widen(readers.v.permute((1, 0)).load(products(C)))
    if C.delta_rule:
        from_keys = scalar_line(writers.scalars, FROM_KEYS, C)
        erasers = readers.erasers if C.channel_decay else writers.keys
        news = tl.fma(product(split(state, C.parts), turned_rooms(erasers), C), from_keys, news)
    give_back(feed.for_readers, early)

    if C.channel_decay:
        written = split(news, C.parts)
    elif C.delta_rule:
        to_end = scalar_line(writers.scalars, TO_END, C)
        solved = product(split(news, C.parts), turned_rooms(writers.solution), C)
        written = split(solved * to_end, C.fine_parts)
    else:
        written = split(news * scalar_line(writers.scalars, TO_END, C), C.parts)

    total, update = total_decay(writers, C), product(written, writers.keys, C)
    give_back(feed.for_writers, late)
    return tl.fma(state, total, update)
