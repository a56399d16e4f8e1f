"""Hiding waits on NVIDIA's recent GPUs: kernels that start early, and fetching ahead."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hybridstate.kernels.gpu.layouts import column_numbers, layout_of


@triton.jit
def await_previous(C: tl.constexpr) -> None:
    """Wait until everything earlier in the stream has ended, then let the next kernel start.

    In that order, so that an early starter only ever overlaps the one kernel before it.
    """
    if C.overlap:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointer: tl.tensor, count: tl.tensor, C: tl.constexpr) -> None:
    """Ask for `count` elements of a buffer to be brought to the L2 cache, without waiting.

    Only one thread asks: every further request costs as much as the first.
    """
    if C.overlap and C.aligned:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0;"
            " setp.gt.and.s32 p, $2, 0, p; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=r,l,r",
            [pointer.to(tl.int64), count * (pointer.dtype.element_ty.primitive_bitwidth // 8)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch_lines(
    starts: tl.tensor, exists: tl.tensor, SIZE: tl.constexpr, C: tl.constexpr
) -> None:
    """`prefetch` for a column of lines, each of `SIZE` elements, wherever they start."""
    if C.overlap:
        offset = column_numbers(8 if SIZE > 128 else 4, layout_of(starts.type)) * 32
        prefetch_addresses(starts + offset, exists & (offset < SIZE))


@triton.jit
def prefetch_addresses(at: tl.tensor, wanted: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; }",
        "=r,l,r",
        [at.to(tl.int64), wanted.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
