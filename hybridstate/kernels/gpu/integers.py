"""Tiles of an int16 or int8 state. `kernels/integers.py` defines the format.

Conversions between integers and floats take a slow unit of the GPU, so none is used here.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from hybridstate.kernels import integers
from hybridstate.kernels.gpu.arithmetic import INTERPRETED, Parts, divide, dot, split
from hybridstate.kernels.gpu.layouts import arranged, columns_in, full_like, layout_of
from hybridstate.kernels.gpu.pieces import resized

#: The columns that are loaded for a row's code.
CODE_COLUMNS = tl.constexpr(16)
#: Floats near this one are whole numbers, and the low bits of each are its distance from this one.
WHOLE = tl.constexpr(1.5 * 2**23)
WHOLE_BITS = tl.constexpr(0x4B400000)

# Both of these turn bytes into bf16. A byte in the low half of a bf16 is that byte times 2⁻¹³³, so
# a product makes it a normal number. A signed byte has 128 added first, and taken away in the sum.
_SPLIT_INT16 = tl.constexpr(
    "{ .reg .b32 high, low, factor, offset; xor.b32 high, $2, 0x80008000;"
    " prmt.b32 high, high, 0, 0x4341; and.b32 low, $2, 0x00FF00FF;"
    " mov.b32 factor, 0x7F007F00; mov.b32 offset, 0xC000C000;"  # 2¹²⁷ and -2
    " fma.rn.bf16x2 $0, high, factor, offset;"
    " mov.b32 factor, 0x7B007B00; mov.b32 offset, 0x80008000;"  # 2¹¹⁹ and -0
    " fma.rn.bf16x2 $1, low, factor, offset; }"
)
_SPLIT_INT8 = tl.constexpr(
    "{ .reg .b32 four, first, last, factor, offset; xor.b32 four, $2, 0x80808080;"
    " prmt.b32 first, four, 0, 0x4140; prmt.b32 last, four, 0, 0x4342;"
    " mov.b32 factor, 0x7F007F00; mov.b32 offset, 0xC000C000;"
    " fma.rn.bf16x2 $0, first, factor, offset; fma.rn.bf16x2 $1, last, factor, offset; }"
)


@triton.jit
def _holds_code(tile: tl.tensor) -> tl.tensor:
    return columns_in(tile) < integers.CODE_BITS


@triton.jit
def _scale(code: tl.tensor) -> tl.tensor:
    return (code << integers.CODE_SHIFT).to(tl.float32, bitcast=True)


@triton.jit
def gather_scales(first_columns: tl.tensor) -> tl.tensor:
    """The scales of a tile's rows, as a column, from its first `CODE_COLUMNS` columns."""
    place = columns_in(first_columns)
    weight = tl.where(_holds_code(first_columns), 1 << place, 0)
    return _scale(tl.sum((first_columns.to(tl.int32) & 1) * weight, 1, keep_dims=True))


@triton.jit
def scales_of(tile: tl.tensor) -> tl.tensor:
    return gather_scales(resized(tile, CODE_COLUMNS))


@triton.jit
def as_floats(tile: tl.tensor) -> tl.tensor:
    """The integers as float32, without their scales."""
    SIGN: tl.constexpr = 2 ** (tile.dtype.primitive_bitwidth - 1)
    raised = tile.to(tl.int32) & 2 * SIGN - 1 ^ (WHOLE_BITS | SIGN)
    return raised.to(tl.float32, bitcast=True) - (WHOLE + SIGN)


@triton.jit
def _as_parts(tile: tl.tensor, UNIT: tl.constexpr) -> Parts:
    """The integers over `UNIT`, exactly, with a part for each of their bytes."""
    if INTERPRETED or not is_cuda():
        parts: tl.tuple = ()
        for byte in tl.static_range(tile.dtype.primitive_bitwidth // 8 - 1, -1, -1):
            part = tile >> 8 * byte << 8 * byte
            parts += split(as_floats(part) * (1 / UNIT), 1).terms
            tile -= part
        return Parts(parts, tl.program_id(0))
    elif tile.dtype == tl.int16:
        high, low = tl.inline_asm_elementwise(
            _SPLIT_INT16,
            "=r,=r,r",
            [tile],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=2,
        )
        return Parts((high, low), tl.program_id(0))
    else:
        whole = tl.inline_asm_elementwise(
            _SPLIT_INT8, "=r,=r,r", [tile], tl.bfloat16, is_pure=True, pack=4
        )
        return Parts((whole,), tl.program_id(0))


@triton.jit
def scaled_dot(tile: tl.tensor, right: Parts) -> tl.tensor:
    """The tile's values `@ right`. The scales come last, when there are far fewer numbers."""
    UNIT: tl.constexpr = 2.0 ** (tile.dtype.primitive_bitwidth - 2)
    product = dot(_as_parts(tile, UNIT), right)
    return product * arranged(scales_of(tile) * UNIT, layout_of(product.type))


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _choose_codes(tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For each row, the code of the least scale that reaches all of its values."""
    if INTERPRETED:  # Its own reductions are quick, and the bits of NaN are the largest.
        bits = tl.max(tl.abs(tile).to(tl.int32, bitcast=True), 1, keep_dims=True)
        largest = bits.to(tl.float32, bitcast=True)
    else:
        largest = tl.reduce(tl.abs(tile), 1, _larger, keep_dims=True)
    least_scale = (largest * (1 / C.reach)).to(tl.int32, bitcast=True)
    code = tl.maximum(((least_scale - 1) >> integers.CODE_SHIFT) + 1, integers.LEAST_CODE)
    return tl.where(largest < float("inf"), tl.where(largest > 0, code, 0), integers.NAN_CODE)


@triton.jit
def encode(tile: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A float32 tile of whole rows as it is stored, and its scales."""
    code, holds_code = _choose_codes(tile, C), _holds_code(tile)
    divisor = _scale(tl.maximum(code, integers.LEAST_CODE))
    inverse = divide(full_like(divisor, 1.0), divisor)
    nearest = tl.fma(tile, inverse, WHOLE).to(tl.int32, bitcast=True)
    bit = code >> (columns_in(tile) % CODE_COLUMNS) & 1
    half = tl.fma(tile, inverse * 0.5, tl.where(bit != 0, -0.5, 0.0)) + WHOLE
    spelling = half.to(tl.int32, bitcast=True) << 1 | bit
    return tl.where(holds_code, spelling, nearest).to(C.state_dtype), _scale(code)
