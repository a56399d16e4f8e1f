"""Launch configurations, each a pure function of the shapes. Tuned on an H100, with Triton 3.6."""

import functools
from dataclasses import dataclass, replace

import triton

from hybridstate.kernels.gpu.launch import Shape
from hybridstate.memory import CURSOR_ROWS

#: Of the convolution, for each program on windows.
WINDOW_CHANNELS = 256
#: Verify convolves windows up to this width itself. A wider one's inputs crowd its registers.
CONVOLVED_WIDTH = 16


@dataclass(frozen=True)
class Tiling:
    tile: int  # rows of the state at a time
    warps: int
    stages: int  # of the loop's pipeline


@dataclass(frozen=True)
class Form:
    """How verify is compiled. On NVIDIA's GPUs, no choice here changes a bit of the result."""

    rows: int  # of the state, for each program
    tile: int  # rows in one product
    warps: int
    registers: int = 0  # a cap for each thread, which lets more programs share a processor
    parks_factors: bool = False  # they wait in shared memory, and not in registers
    parks_d: bool = False  # so does the history's `d`
    ahead: int = 0  # each program prefetches the state of the one this many later


def _is_light(C: Shape) -> bool:
    """Whether a few keys, in their parts, leave a warp registers to work with."""
    return C.parts < 3 and C.BK <= 128


def _wide_tile(C: Shape) -> int:
    return min(64, triton.next_power_of_2(C.V))


def _heavy_tile(C: Shape) -> int:
    """Rows at a time where a state's parts are large, and shared memory may be small."""
    return _wide_tile(C) if C.roomy else 16


def _shared_bytes(C: Shape, rows: int) -> int:
    """At least the shared memory of a verify with this many rows of the state in a program."""
    exact_parts = 1 if C.dtype.is_bf16() else 2 if C.dtype.is_fp16() else 3
    key_bytes = 2 * C.BK * max(exact_parts, C.fine_parts * C.channel_decay)
    row_bytes = C.BK * C.state_dtype.primitive_bitwidth // 8 + 4 * C.BR
    return (2 * C.BT + C.BH) * key_bytes + rows * row_bytes + 16 * C.BT * (C.BR + C.BT)


def _fits(C: Shape, rows: int) -> bool:
    return _shared_bytes(C, rows) <= 1024 * (227 if C.roomy else 99 if C.is_nvidia else 64)


@functools.cache
def window_fits(C: Shape) -> bool:
    """Whether verify has the shared memory to solve a whole window at once."""
    return _fits(C, CURSOR_ROWS)


def has_room(programs: int, processors: int) -> bool:
    """Whether this many programs of the convolution run all at once."""
    return programs <= 8 * processors


def verify(C: Shape, widest: int, heads: int, processors: int) -> tuple[Shape, Form]:
    """The shape and the form for a step with this many heads in all, in rows at most this wide."""
    size = min(C.BT, max(4, 1 << (widest - 1).bit_length()))
    return _verify(C, size, heads > 4 * processors, processors)


@functools.cache
def _verify(C: Shape, size: int, is_crowded: bool, processors: int) -> tuple[Shape, Form]:
    C = replace(C, tokens=min(C.width, size), BT=size)
    rows = min(C.BV, 128, 64 * 1024 * 8 // (C.BK * C.state_dtype.primitive_bitwidth))
    while not _fits(C, rows):
        rows //= 2
    if not C.is_nvidia:
        return C, Form(min(rows, 64), min(rows, 64), 4)
    form = _form(C, rows, is_crowded, processors)
    return replace(C, warps=form.warps, parks=form.parks_factors), form


def _form(C: Shape, rows: int, is_crowded: bool, processors: int) -> Form:
    """Programs mostly wait for memory, so the best form is the one of which the most fit at once.

    Every warp repeats the window's solve, so two warps beat four where there are programs enough.
    Prefetching pays where a program computes for long, at about half of those that run at once.
    """
    two = functools.partial(Form, rows, min(rows, 32), 2)
    four = functools.partial(Form, rows, min(rows, 64), 4)
    is_fp32 = C.state_dtype.is_fp32()
    if C.BT > 16:
        return four(parks_factors=True)
    if not _is_light(C) or C.channel_decay or C.BR > 32 or (C.BT > 8 and is_fp32):
        return four(parks_factors=True, parks_d=True, ahead=processors)
    if C.BT > 8:
        return four(168, parks_factors=True, parks_d=True, ahead=3 * processors // 2)
    if rows < 128:
        return two(168)
    if is_fp32:
        return four(168)
    if C.BR > 16:
        return (two if is_crowded and C.BT == 4 else four)(168, parks_factors=True, parks_d=True)
    if C.BT > 4:
        return four(128, parks_factors=True, parks_d=True, ahead=2 * processors)
    if is_crowded and not C.scaled:
        return two(168 * (C.BH == 16), parks_d=True, ahead=5 * processors // 2)
    return four(128, parks_d=True)


def solve_warps(C: Shape) -> int:
    return 1 if _is_light(C) and not C.channel_decay else 4


def scan(C: Shape) -> Tiling:
    if not _is_light(C):
        return Tiling(_heavy_tile(C), 4, 1)
    return Tiling(_wide_tile(C), 4, 3 if C.roomy else 2)
