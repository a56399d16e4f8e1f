"""Launch configurations, each a pure function of the shapes. Tuned on an H100, with Triton 3.6."""

from dataclasses import dataclass

import triton

from hybridstate.kernels.gpu.launch import Shape

#: Of one multiprocessor. Each has registers for two warps of 255, or three of 168.
SCHEDULERS = 4
#: Of the convolution, for each program on windows.
WINDOW_CHANNELS = 256


@dataclass(frozen=True)
class Tiling:
    tile: int  # rows of the state at a time
    warps: int
    stages: int  # of the loop's pipeline
    prefetch: int = 0  # rows to ask for while the window is solved
    registers: int = 0  # a cap for each thread


def _is_light(C: Shape) -> bool:
    """Whether a few keys, in their parts, leave a warp registers to work with."""
    return C.parts < 3 and C.BK <= 128


def _wide_tile(C: Shape) -> int:
    return min(64, triton.next_power_of_2(C.V))


def _heavy_tile(C: Shape) -> int:
    """Rows at a time where a state's parts are large, and shared memory may be small."""
    return _wide_tile(C) if C.roomy else 16


def window_fits(C: Shape) -> bool:
    """Whether verify has the shared memory to solve a whole window at once.

    With a decay per channel it keeps the window's and the ring's keys there, decayed, in parts.
    """
    key_bytes = (2 * C.BT + C.BH) * C.BK * 2 * (C.fine_parts + 1)
    return not C.channel_decay or key_bytes <= (192 if C.roomy else 64) * 1024


def has_room(programs: int, processors: int) -> bool:
    """Whether this many programs of the convolution run all at once."""
    return programs <= 8 * processors


def verify(C: Shape, heads: int, processors: int) -> Tiling:
    """Only `registers` may follow the batch, since the rest could change the result's bits.

    Large batches run at the memory's speed, so only fewer bytes can make them faster: other numbers
    of warps or stages, longer prefetches and eviction hints do not. Small batches wait for each
    program's chain of dependent loads, and for its solve.
    """
    if not _is_light(C):
        return Tiling(16 if C.parts * C.BK > 512 else _heavy_tile(C), 4, 1)
    if C.channel_decay:
        is_short = C.width <= 4 and C.BH == 16
        return Tiling(32, 2, 2, prefetch=32) if is_short else Tiling(_wide_tile(C), 4, 1, 128)
    # int8's longer ring still fits two warps' registers. This choice has not been timed.
    has_long_ring = C.BH > 32 if C.state_dtype.is_int8() else C.BH > 16
    if C.BT > 8 or has_long_ring:
        return Tiling(_wide_tile(C), 4, 2 if C.roomy and C.BT <= 16 and C.BH <= 32 else 1)
    # Few warps: Triton repeats the window's 16 x 16 work in each.
    if C.V <= 64:
        return Tiling(16, 1, 3, prefetch=16)
    # A third warp for each scheduler pays only if the launch then takes fewer rounds.
    with_two, with_three = (-(-2 * heads // (n * SCHEDULERS * processors)) for n in (2, 3))
    is_lean = C.BH == 16 and not C.state_dtype.is_fp32()
    is_capped = with_three < with_two and C.overlap and is_lean
    return Tiling(32, 2, 3, prefetch=32, registers=168 * is_capped)


def tiles_per_program(C: Shape, T: Tiling, heads: int, processors: int) -> int:
    """A head is shared while schedulers are idle. Its rows are independent: no bit changes."""
    shares = max(1, SCHEDULERS * processors // (heads * T.warps))
    return -(-C.V // (T.tile * shares))


def solve_warps(C: Shape) -> int:
    return 1 if _is_light(C) and not C.channel_decay else 4


def scan(C: Shape) -> Tiling:
    if not _is_light(C):
        return Tiling(_heavy_tile(C), 4, 1)
    return Tiling(_wide_tile(C), 4, 3 if C.roomy else 2)
