"""How tensors reach a kernel: as an address and strides that Triton cannot specialise on.

A kernel so has just two forms: one for tensors that are aligned to 16 bytes, and one for any.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hybridstate.kernels.gpu.arithmetic import widen
from hybridstate.kernels.gpu.internals import (
    ABSENT,
    SCALE,
    number,
    pointer_to,
    send_address,
    wide_bit,
)


class View(NamedTuple):
    """Up to three dimensions of a tensor. The address also tells if elements are the wider type."""

    address: Any
    outer: Any
    middle: Any
    inner: Any


NOTHING = View(ABSENT.value, 0, 0, 0)


def view(tensor: torch.Tensor | None, wide: torch.dtype = torch.float32) -> View:
    address = 0 if tensor is None else tensor.data_ptr()
    if tensor is None or not address:
        return NOTHING
    outer, middle, inner = (*tensor.stride(), 0, 0)[:3]
    return View(
        send_address(address, tensor.dtype == wide), SCALE * outer, SCALE * middle, SCALE * inner
    )


def aligned(*tensors: torch.Tensor) -> bool:
    """Whether every line of these tensors is contiguous and starts on a multiple of 16 bytes."""
    for tensor in tensors:
        *strides, last = tensor.stride()
        if last != 1 or tensor.data_ptr() % 16:
            return False
        unit = 16 if tensor.dtype is torch.int8 else 8
        for size, stride in zip(tensor.shape, strides, strict=False):
            if stride % unit and size > 1:
                return False
    return True


@triton.jit
def is_given(view: View) -> tl.tensor:
    return view.address != ABSENT


@triton.jit
def start(view: View, DTYPE: tl.constexpr, ALIGNED: tl.constexpr = False) -> tl.tensor:
    return pointer_to(view.address, DTYPE, ALIGNED)


@triton.jit
def block(
    view: View, outer: tl.tensor, middle: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Pointers to `[outer, middle]`."""
    offset = outer * number(view.outer, ALIGNED) + middle * number(view.middle, ALIGNED)
    return start(view, DTYPE, ALIGNED) + offset


@triton.jit
def element(
    view: View,
    outer: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """Pointers to `[outer, middle, inner]`."""
    return block(view, outer, middle, DTYPE, ALIGNED) + (
        inner if ALIGNED else inner * number(view.inner)
    )


@triton.jit
def _load_either(
    view: View,
    offset: tl.tensor,
    mask: tl.tensor,
    NARROWER: tl.constexpr,
    WIDER: tl.constexpr,
    ALIGNED: tl.constexpr = False,
) -> tl.tuple:
    """Both readings of `view`, the wrong one zero. A branch would serialise the loads."""
    kind = tl.where(is_given(view), wide_bit(view.address), -1)
    kind, offset = tl.broadcast(tl.where(mask, kind, -1), offset)
    return (
        tl.load(start(view, NARROWER, ALIGNED) + offset, kind == 0, 0),
        tl.load(start(view, WIDER, ALIGNED) + offset, kind > 0, 0),
    )


@triton.jit
def load_float(
    view: View,
    outer: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    mask: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr = False,
) -> tl.tensor:
    """As float32, from a tensor of `DTYPE` or float32. A missing tensor reads as zero."""
    offset = outer * number(view.outer, ALIGNED) + middle * number(view.middle, ALIGNED)
    offset += inner if ALIGNED else inner * number(view.inner)
    narrow, wide = _load_either(view, offset, mask, DTYPE, tl.float32, ALIGNED)
    return wide if tl.float32 == DTYPE else widen(narrow) + wide


@triton.jit
def load_index(view: View, outer: tl.tensor, middle: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As int64, from a tensor of int32 or int64."""
    offset = outer * number(view.outer) + middle * number(view.middle)
    narrow, wide = _load_either(view, offset, mask, tl.int32, tl.int64)
    return narrow.to(tl.int64) + wide
