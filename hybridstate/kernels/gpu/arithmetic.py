"""Float32 arithmetic on tensor cores, and the few functions that need more care than Triton's.

A float32 is the sum of three bf16 parts, or of two to 16 bits, and bf16 has its whole range. So
every product is taken on parts, and precision is only a number of parts.

Triton's interpreter truncates to bf16 and cannot compute on it. There, parts stay in float32.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.language.target_info import is_cuda

from hybridstate.kernels.gpu.layouts import (
    arranged,
    full,
    full_like,
    is_bulky,
    layout_of,
    parked,
    turned,
)
from hybridstate.kernels.gpu.pieces import beside, resized

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)


class Parts(NamedTuple):
    """bf16 tensors that add up to one matrix, the high part first."""

    terms: Any
    # Triton 3.6 tells a function's variants apart by their flattened argument types. Without a
    # scalar after the terms, it would run the `dot` of three parts by one on two parts by two.
    end: Any


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Float32 `x`, rounded to nearest."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def _peel(x: tl.tensor) -> tl.tuple:
    """Float32 `x` rounded to bf16, and what is left of it."""
    if not INTERPRETED and is_cuda():  # two at a time; one at a time takes a far slower unit
        return tl.inline_asm_elementwise(
            "{ .reg .b32 p, a, b; cvt.rn.bf16x2.f32 p, $4, $3; shl.b32 a, p, 16;"
            " and.b32 b, p, 0xFFFF0000; sub.f32 a, $3, a; sub.f32 $2, $4, b; mov.b32 $1, a;"
            " mov.b32 $0, p; }",
            "=r,=r,=r,r,r",
            [x],
            (tl.bfloat16, tl.float32),
            is_pure=True,
            pack=2,
        )
    else:
        high = narrow(x, tl.bfloat16)
        return widen(high) if INTERPRETED else high, x - widen(high)


@triton.jit
def split(x: tl.tensor, PARTS: tl.constexpr) -> Parts:
    """`x` in at most `PARTS` parts. A 16-bit `x` needs fewer to be exact."""
    if x.dtype == tl.bfloat16:
        parts = (widen(x) if INTERPRETED else x,)
    else:
        rest, parts = widen(x), ()
        for _ in tl.static_range(2 if x.dtype == tl.float16 and PARTS > 2 else PARTS):
            part, rest = _peel(rest)
            parts += (part,)
    return Parts(parts, tl.program_id(0))


@triton.jit
def high_part(parts: Parts) -> Parts:
    return Parts((parts.terms[0],), parts.end)


@triton.jit
def ones_where(mask: tl.tensor) -> Parts:
    return split(tl.where(mask, 1.0, 0.0), 1)


@triton.jit
def transposed(parts: Parts) -> Parts:
    result: tl.tuple = ()
    for i in tl.static_range(len(parts.terms)):
        result += (turned(parts.terms[i]),)
    return Parts(result, parts.end)


@triton.jit
def as_factor(parts: Parts, LAYOUT: tl.constexpr) -> Parts:
    result: tl.tuple = ()
    for i in tl.static_range(len(parts.terms)):
        result += (arranged(parts.terms[i], LAYOUT),)
    return Parts(result, parts.end)


@triton.jit
def parked_parts(parts: Parts, AXIS: tl.constexpr) -> Parts:
    result: tl.tuple = ()
    for i in tl.static_range(len(parts.terms)):
        result += (parked(parts.terms[i], AXIS),)
    return Parts(result, parts.end)


@triton.jit
def deepened(parts: Parts) -> Parts:
    """With zeros up to 16 columns, since a product cannot sum over fewer."""
    result: tl.tuple = ()
    for i in tl.static_range(len(parts.terms)):
        result += (resized(parts.terms[i], max(16, parts.terms[i].shape[1])),)
    return Parts(result, parts.end)


@triton.jit
def _parked_half(parts: Parts, SIDE: tl.constexpr) -> Parts:
    HALF: tl.constexpr = parts.terms[0].shape[1] // 2
    result: tl.tuple = ()
    for i in tl.static_range(len(parts.terms)):
        result += (parts.terms[i].slice(SIDE * HALF, HALF, 1),)
    return Parts(result, parts.end)


@triton.jit
def dot(left: Parts, right: Parts, total: tl.tensor = None) -> tl.tensor:
    """`total + left @ right`, without the terms that are smaller than either's last part.

    Where layouts are named, `left` must have that of a left factor.
    """
    if total is None and is_bulky(right.terms[0].type, len(right.terms)):
        return beside(dot(left, _parked_half(right, 0)), dot(left, _parked_half(right, 1)))
    else:
        return _add_terms(left, right, total)


@triton.jit
def _add_terms(left: Parts, right: Parts, total: tl.tensor) -> tl.tensor:
    """Small terms come first: tensor cores truncate their running sum."""
    LEFT: tl.constexpr = layout_of(left.terms[0].type)
    if LEFT is not None:
        right = as_factor(right, gl.DotOperandLayout(1, LEFT.parent, LEFT.k_width))
    a, b = left.terms, right.terms
    if total is None:
        LAYOUT: tl.constexpr = None if LEFT is None else LEFT.parent
        total = full((a[0].shape[0], b[0].shape[1]), 0, tl.float32, LAYOUT)
    for order in tl.static_range((len(a) if len(a) > len(b) else len(b)) - 1, -1, -1):
        for i in tl.static_range(order + 1):
            if i < len(a) and order - i < len(b):
                if LEFT is None:
                    total = tl.dot(a[i], b[order - i], total)
                else:
                    total = mma_v2(a[i], b[order - i], total)
    return total


@triton.jit
def both(scalar: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`scalar & mask`, which the interpreter would otherwise not take for a mask."""
    return (scalar & mask) != 0 if INTERPRETED else scalar & mask


@triton.jit
def wrapped(position: tl.tensor, offset: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """`(position + offset) % LENGTH` for offsets within a lap of zero, dividing only once."""
    if LENGTH & LENGTH - 1 == 0:
        return (position + offset) & LENGTH - 1
    else:
        entry = position.to(tl.uint32) % LENGTH + tl.cast(offset, tl.int32).to(tl.uint32)
        # As unsigned numbers, the two wrong ones are larger than the right one.
        return tl.minimum(tl.minimum(entry, entry - LENGTH), entry + LENGTH).to(tl.int32)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < 3e38  # what is larger could round to infinity in bf16


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    """`x` with zeros for NaN and infinity, which a zero weight in a product would not stop."""
    return tl.where(is_finite(x), x, 0.0)


@triton.jit
def steady_sum(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """A sum whose bits do not follow its order, which Triton picks by the alignment of loads.

    A named layout fixes the order, if it keeps the axis within a warp.
    """
    exact = x.to(tl.float64) if layout_of(x.type) is None else x
    return tl.sum(exact, AXIS, keep_dims=AXIS is not None).to(tl.float32)


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """`x / y` to the last bit. `tl.div_rn` has a branch, which holds up the loads after it."""
    rough = x / y
    return rough if INTERPRETED else tl.where(is_finite(y), rough + tl.fma(-rough, y, x) / y, rough)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    power = x * -LOG2_E
    if not INTERPRETED and is_cuda():  # without the code for subnormals, half of the instructions
        return x * tl.inline_asm_elementwise(
            "{ .reg .f32 e; ex2.approx.ftz.f32 e, $1; add.f32 e, e, 1.0;"
            " rcp.approx.ftz.f32 $0, e; }",
            "=r,r",
            [power],
            tl.float32,
            is_pure=True,
            pack=1,
        )
    else:
        return x / (1 + tl.exp2(power))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Accurate for very negative `x` too, where `1 + exp(x)` loses its digits."""
    small = tl.exp(tl.where(x > 20, 20.0, x))
    rounded = (1 + small) - 1
    log1p = tl.log(1 + small) * (small / tl.where(rounded == 0, 1.0, rounded))
    return tl.where(x > 20, x, tl.where(rounded == 0, small, log1p))


@triton.jit
def quick_softplus(x: tl.tensor) -> tl.tensor:
    """`softplus` to a few last bits in a third of the instructions, by the series of `atanh`."""
    small = tl.exp2(tl.abs(x) * -LOG2_E)
    ratio = small / (2 + small)
    series = full_like(x, 2 / 13)
    for power in tl.static_range(11, 0, -2):
        series = tl.fma(series, ratio * ratio, full_like(x, 2 / power))
    return tl.fma(ratio, series, tl.maximum(x, 0.0))


@triton.jit
def state_decay(g: tl.tensor) -> tl.tensor:
    """`exp(g)` to the last bit near 1, where the hardware's bias would build up in a state."""
    near = tl.maximum(g, -0.125)
    series = 1 + near * (1 + near * (1 / 2 + near * (1 / 6 + near * (1 / 24 + near * (1 / 120)))))
    return tl.where(g > -0.125, series, tl.exp(g))


@triton.jit
def top_bit(mask: tl.tensor) -> tl.tensor:
    """The number of the highest set bit of an int32, or -1."""
    mask = mask.to(tl.uint32, bitcast=True)
    alone = (mask ^ (mask & (mask >> 1))).to(tl.float32)  # so that it cannot round up a power
    return tl.maximum((alone.to(tl.int32, bitcast=True) >> 23) - 127, -1)


@triton.jit
def count_bits(mask: tl.tensor) -> tl.tensor:
    mask = mask.to(tl.uint32, bitcast=True)
    mask -= mask >> 1 & 0x55555555
    mask = (mask & 0x33333333) + (mask >> 2 & 0x33333333)
    return (((mask + (mask >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)
