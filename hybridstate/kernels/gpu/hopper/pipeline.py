"""Work that runs beside a program's own: copies into shared memory, and products of a warpgroup.

A room is a matrix in shared memory, laid out as the tensor cores read it. A warpgroup has four
warps, and takes 64 lines of a product.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from hybridstate.kernels.gpu.arithmetic import INTERPRETED, Parts
from hybridstate.kernels.gpu.hopper.interpreted import Copies, Product, Room
from hybridstate.kernels.gpu.layouts import arranged, async_load, await_fetches, products

WARPS = 4


class Started(NamedTuple):
    """A product's running sum after each of its terms. `end` is as in `Parts`."""

    sums: Any
    end: Any


@triton.constexpr_function
def _room_layout(dtype: Any) -> Any:
    if dtype.is_bf16():
        return gl.NVMMASharedLayout(128, 16)
    return gl.SwizzledSharedLayout(1, 1, 1, [1, 0])


@triton.constexpr_function
def _sums(lines: int, columns: int) -> Any:
    """Each thread has the same numbers as in `products`, so to go between the two is free."""
    return gl.NVMMADistributedLayout([3, 0], [lines // 16, 1], [16, columns, 16])


@triton.constexpr_function
def _in_registers(factor_type: Any) -> bool:
    return not isinstance(factor_type, gl.shared_memory_descriptor_type)


@triton.jit
def room(
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    COUNT: tl.constexpr = 0,
    DTYPE: tl.constexpr = tl.bfloat16,
) -> tl.tensor:
    """With a `COUNT`, that many rooms to `index`."""
    SHAPE: tl.constexpr = (COUNT, LINES, COLUMNS) if COUNT else (LINES, COLUMNS)
    if INTERPRETED:
        return Room(SHAPE)
    else:
        return gl.allocate_shared_memory(DTYPE, SHAPE, _room_layout(DTYPE))


@triton.jit
def rooms(
    LINES: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr, COUNT: tl.constexpr = 0
) -> Parts:
    """A room for each part of a matrix."""
    result: tl.tuple = ()
    for _ in tl.static_range(PARTS):
        result += (room(LINES, COLUMNS, COUNT),)
    return Parts(result, tl.program_id(0))


@triton.jit
def one_part(x: tl.tensor) -> Parts:
    return Parts((x,), tl.program_id(0))


@triton.jit
def indexed(parts: Parts, index: tl.tensor) -> Parts:
    result: tl.tuple = ()
    for i in tl.static_range(len(parts.terms)):
        result += (parts.terms[i].index(index),)
    return Parts(result, parts.end)


@triton.jit
def turned_rooms(parts: Parts) -> Parts:
    result: tl.tuple = ()
    for i in tl.static_range(len(parts.terms)):
        result += (parts.terms[i].permute((1, 0)),)
    return Parts(result, parts.end)


@triton.jit
def publish() -> None:
    """Let products read what the threads have stored in rooms."""
    if not INTERPRETED:
        hopper.fence_async_shared()
    tl.debug_barrier()


@triton.jit
def staged(parts: Parts) -> Parts:
    """These parts, each in a new room."""
    result = rooms(parts.terms[0].shape[0], parts.terms[0].shape[1], len(parts.terms))
    for i in tl.static_range(len(parts.terms)):
        result.terms[i].store(parts.terms[i])
    return result


@triton.jit
def in_rooms(parts: Parts) -> Parts:
    """`staged`, for products to read."""
    result = staged(parts)
    publish()
    return result


@triton.jit
def fetch(into: tl.tensor, at: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr = True) -> None:
    """Start to copy, with zeros where `mask` is false. No warp may still be reading the room."""
    if INTERPRETED:
        Copies().start(into, tl.load(at, mask, 0))
    elif ALIGNED:
        async_load(into, at, mask)
    else:
        into.store(tl.load(at, mask, 0))
        hopper.fence_async_shared()


@triton.jit
def await_copies(C: tl.constexpr) -> None:
    """`await_fetches`, which under the interpreter lets the copies to rooms land."""
    if INTERPRETED:
        Copies().wait()
    await_fetches(C)


@triton.jit
def start_product(left: Parts, right: Parts, total: tl.tensor = None) -> Started:
    """Start `dot`, with `right` in rooms."""
    if INTERPRETED:
        return Started((Product(left, right, total),), left.end)
    else:
        a, b = left.terms, right.terms
        SUMS: tl.constexpr = _sums(a[0].shape[0], b[0].shape[1])
        if total is None:
            running = gl.full((a[0].shape[0], b[0].shape[1]), 0, tl.float32, SUMS)
        else:
            running = arranged(total, SUMS)
        started: tl.tuple = ()
        for order in tl.static_range((len(a) if len(a) > len(b) else len(b)) - 1, -1, -1):
            for i in tl.static_range(order + 1):
                if i < len(a) and order - i < len(b):
                    factor = a[i]
                    if _in_registers(factor.type):
                        factor = arranged(factor, gl.DotOperandLayout(0, SUMS, 2))
                    running = hopper.warpgroup_mma(
                        factor,
                        b[order - i],
                        running,
                        use_acc=total is not None or len(started) > 0,
                        is_async=True,
                    )
                    started += (running,)
        return Started(started, left.end)


@triton.jit
def finish(started: Started, C: tl.constexpr, later: Started | None = None) -> tl.tensor:
    """Wait for a product, but not for the one that was started `later`."""
    if INTERPRETED:
        return started.sums[0]()
    else:
        LATER: tl.constexpr = 0 if later is None else len(later.sums)
        total = hopper.warpgroup_mma_wait(LATER, (started.sums[len(started.sums) - 1],))
        return arranged(total, products(C))


@triton.jit
def product(left: Parts, right: Parts, C: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    return finish(start_product(left, right, total), C)
