"""Everything that relies on how Triton and CUDA work inside, and why we need it.

1. Addresses and strides are sent as scaled integers. Triton compiles a kernel anew for each pattern
   of ones and multiples of 16 in a tuple argument, so an odd slice could make a server compile. A
   number that is sent times 16 always has the same pattern. Casting an integer to a pointer is
   public, so if another release specialises differently, the cost is a compilation and no more.
2. A kernel of every step is called in its compiled form, because Triton takes longer to find that
   form than to launch it.
3. One attribute of a compiled kernel is set through the driver, as Triton has no option for it.

The last two are used only on a release that has been tested on a GPU. Any other takes the public
route, `kernel[grid](...)`, which gives the same results a little later.
"""

import ctypes
import functools
from typing import Any

import triton
import triton.language as tl

TESTED_RELEASES = ("3.6.",)
IS_TESTED_RELEASE = triton.__version__.startswith(TESTED_RELEASES)

#: A number is sent times this.
SCALE = 16
#: What is sent as the address of a tensor that was not given.
ABSENT = tl.constexpr(2**62)
#: The driver's number for the function attribute.
PREFERRED_SHARED_MEMORY_CARVEOUT = 9


def send_address(address: int, is_wide: bool) -> int:
    """An address as it is sent, with a bit that says which of two types its elements have."""
    return SCALE * (2 * address + is_wide)


@triton.jit
def as_sent(address: tl.tensor) -> tl.tensor:
    """`send_address` inside a kernel. It also converts a distance in bytes."""
    return address * 32


@triton.jit
def number(sent: tl.tensor, ALIGNED: tl.constexpr = False) -> tl.tensor:
    """The number that was sent; if `ALIGNED`, in a form that shows Triton its factor of 8."""
    return ((sent >> 7) * 8 if ALIGNED else sent >> 4).to(tl.int64)


@triton.jit
def pointer_to(sent: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr = False) -> tl.tensor:
    pointer = (sent >> 5).to(tl.pointer_type(DTYPE))
    # The hint must be given here: on the result of a call, it is lost when the call is inlined.
    return tl.multiple_of(pointer, 16) if ALIGNED else pointer


@triton.jit
def wide_bit(sent: tl.tensor) -> tl.tensor:
    """Positive if the elements at this address have the wider type, and zero if not."""
    return (sent & 16).to(tl.int32)


def launch_compiled(compiled: Any, grid: tuple[int, ...], arguments: tuple) -> None:
    """Launch what an earlier `kernel[grid](*arguments)` returned, on the current device."""
    compiled[(*grid, 1, 1)](*arguments)


def share_processors(compiled: Any) -> None:
    """Ask for the same split of L1 and shared memory as the kernels that this one overlaps.

    A multiprocessor changes its split only when idle, so they would crowd onto the other ones.
    It is a hint: if the driver refuses it, only time is lost.
    """
    handle = ctypes.c_void_p(compiled.function)
    _driver().cuFuncSetAttribute(handle, PREFERRED_SHARED_MEMORY_CARVEOUT, 100)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
