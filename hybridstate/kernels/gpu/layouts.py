"""Which thread holds which number of a matrix.

Triton chooses layouts itself, and for small matrices it then spends most of a kernel moving numbers
between threads. So on NVIDIA's GPUs verify is compiled as Gluon, Triton's dialect in which the code
names every layout. A layout never changes a value: where it is None, the same source is plain
Triton, for the interpreter, for other GPUs and for the other kernels.
"""

from typing import Any

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

# Triton renamed this after 3.6.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@triton.constexpr_function
def products(C: Any) -> Any:
    """Of the result of a `dot`. Each warp has 16 lines, and fewer lines are repeated in each."""
    return gl.NVMMADistributedLayout([2, 0], [C.warps, 1], [16, 8]) if C.warps else None


@triton.constexpr_function
def operand(C: Any, side: int) -> Any:
    """Of the left (0) or right (1) factor of a `dot`."""
    return gl.DotOperandLayout(side, products(C), 2) if C.warps else None


@triton.constexpr_function
def state_operand(C: Any, side: int) -> Any:
    """`operand` for products with the state, where a thread takes four bytes at a time, or more."""
    adjacent = 4 if C.state_dtype.is_int8() and C.BK > 16 else 2
    return gl.DotOperandLayout(side, products(C), adjacent) if C.warps else None


@triton.constexpr_function
def in_memory(C: Any, lines: int, columns: int, dtype: Any) -> Any:
    """Of lines that are loaded or stored: neighbouring threads have up to 16 neighbouring bytes."""
    if not C.warps:
        return None
    own = max(1, min(128 // dtype.primitive_bitwidth, lines * columns // (32 * C.warps)))
    lines_at_once = min(lines, max(1, 32 * C.warps * own // columns))
    threads = min(lines_at_once, max(1, 32 * own // columns))
    warps = lines_at_once // threads
    return gl.BlockedLayout([1, own], [threads, 32 // threads], [warps, C.warps // warps], [1, 0])


@triton.constexpr_function
def by_eighths(C: Any) -> Any:
    """Eight threads share each line, so a sum along it has one order for any number of warps."""
    return gl.BlockedLayout([1, 4], [4, 8], [C.warps, 1], [1, 0]) if C.warps else None


@triton.constexpr_function
def by_channel(C: Any, channels: int, run: int = 1) -> Any:
    """A thread has a few channels of every line. With a `run`, that many lines are adjacent."""
    if not C.warps:
        return None
    own = max(1, channels // (32 * C.warps))
    return gl.BlockedLayout([run, own], [1, 32], [1, C.warps], [0, 1] if run > 1 else [1, 0])


@triton.constexpr_function
def by_line(C: Any) -> Any:
    """A thread has one whole line."""
    return gl.BlockedLayout([1, 1], [32, 1], [C.warps, 1], [1, 0]) if C.warps else None


@triton.constexpr_function
def everywhere(C: Any) -> Any:
    """Every thread has the whole matrix."""
    if not C.warps:
        return None
    return gl.SliceLayout(0, gl.BlockedLayout([1, 1, 1], [32, 1, 1], [C.warps, 1, 1], [2, 1, 0]))


@triton.constexpr_function
def layout_of(tensor_type: Any) -> Any:
    return getattr(tensor_type, "layout", None)


@triton.constexpr_function
def _in_shared_memory(shape: Any, dtype: Any, axis: int, piece_bytes: int) -> Any:
    """With `axis` contiguous, in pieces that are shuffled so that adjacent lines do not clash."""
    piece, per_bank_row = 8 * piece_bytes // dtype.primitive_bitwidth, 128 // piece_bytes
    pieces = max(1, shape[axis] // piece)
    phases = max(1, per_bank_row // pieces), min(per_bank_row, pieces)
    return gl.SwizzledSharedLayout(piece, *phases, [axis, 1 - axis])


@triton.constexpr_function
def _is_parked(layout: Any) -> bool:
    return isinstance(layout, gl.SwizzledSharedLayout)


@triton.constexpr_function
def is_bulky(factor_type: Any, parts: int) -> bool:
    """Whether a parked right factor would crowd the registers, and can be loaded in halves."""
    if not _is_parked(layout_of(factor_type)):
        return False
    lines, columns = factor_type.shape
    least_half = 64 if factor_type.layout.order[0] == 1 else 16  # what is shuffled together
    return parts * lines * columns > 2048 and columns >= 2 * least_half


@triton.jit
def parked(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """`x` in shared memory, where it takes no registers until it is `arranged` again."""
    if layout_of(x.type) is None:
        return x
    else:
        LAYOUT: tl.constexpr = _in_shared_memory(x.shape, x.dtype, AXIS, 16)
        return gl.allocate_shared_memory(x.dtype, x.shape, LAYOUT, x)


@triton.jit
def fetched(
    at: tl.tensor, mask: tl.tensor, AXIS: tl.constexpr, PIECE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """`parked(tl.load(at, mask, 0))` without waiting. Call `await_fetches` before its first use."""
    if layout_of(at.type) is None:
        return tl.load(at, mask, 0)
    else:
        DTYPE: tl.constexpr = at.dtype.element_ty
        LAYOUT: tl.constexpr = _in_shared_memory(at.shape, DTYPE, AXIS, PIECE)
        room = gl.allocate_shared_memory(DTYPE, at.shape, LAYOUT)
        if ALIGNED:
            async_load(room, at, mask)
        else:
            room.store(tl.load(at, mask, 0))
        return room


@triton.jit
def await_fetches(C: tl.constexpr) -> None:
    if C.warps:
        async_copy.commit_group()
        async_copy.wait_group(0)
    tl.debug_barrier()


@triton.jit
def replaced(old: tl.tensor, new: tl.tensor) -> tl.tensor:
    """`new`, parked where `old` was."""
    if _is_parked(layout_of(old.type)):
        old.store(new)
        return old
    else:
        return new


@triton.jit
def turned(x: tl.tensor) -> tl.tensor:
    """The transpose, of a parked matrix too."""
    return x.permute((1, 0)) if _is_parked(layout_of(x.type)) else tl.trans(x)


@triton.jit
def arranged(x: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT is None:
        return x
    elif _is_parked(layout_of(x.type)):
        return x.load(LAYOUT)
    else:
        return gl.convert_layout(x, LAYOUT)


@triton.jit
def moved(x: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """`arranged`, through shared memory in one go, where Triton would move it piece by piece."""
    return arranged(parked(x, 1), LAYOUT)


@triton.jit
def line_numbers(COUNT: tl.constexpr, LAYOUT: tl.constexpr = None) -> tl.tensor:
    """A column that counts from zero."""
    if LAYOUT is None:
        return tl.arange(0, COUNT)[:, None]
    else:
        return gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))[:, None]


@triton.jit
def column_numbers(COUNT: tl.constexpr, LAYOUT: tl.constexpr = None) -> tl.tensor:
    """A line that counts from zero."""
    if LAYOUT is None:
        return tl.arange(0, COUNT)[None, :]
    else:
        return gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))[None, :]


@triton.jit
def lines_in(x: tl.tensor) -> tl.tensor:
    return line_numbers(x.shape[0], layout_of(x.type))


@triton.jit
def columns_in(x: tl.tensor) -> tl.tensor:
    return column_numbers(x.shape[1], layout_of(x.type))


@triton.jit
def full(
    SHAPE: tl.constexpr, VALUE: tl.constexpr, DTYPE: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    return tl.full(SHAPE, VALUE, DTYPE) if LAYOUT is None else gl.full(SHAPE, VALUE, DTYPE, LAYOUT)


@triton.jit
def full_like(x: tl.tensor, VALUE: tl.constexpr) -> tl.tensor:
    return full(x.shape, VALUE, x.dtype, layout_of(x.type))
