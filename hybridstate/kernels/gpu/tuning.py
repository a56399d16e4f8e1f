"""Launch configurations, each a pure function of the shapes. Tuned on an H100, with Triton 3.6."""

from dataclasses import dataclass

import triton

from hybridstate.kernels.gpu.launch import Shape

#: Of the convolution, for each program on windows.
WINDOW_CHANNELS = 256


@dataclass(frozen=True)
class Tiling:
    tile: int  # rows of the state at a time
    warps: int
    stages: int  # of the loop's pipeline


def is_light(C: Shape) -> bool:
    """Whether a few keys, in their parts, leave a warp registers to work with."""
    return C.parts < 3 and C.BK <= 128


def _wide_tile(C: Shape) -> int:
    return min(64, triton.next_power_of_2(C.V))


def _heavy_tile(C: Shape) -> int:
    """Rows at a time where a state's parts are large, and shared memory may be small."""
    return _wide_tile(C) if C.roomy else 16


def has_room(programs: int, processors: int) -> bool:
    """Whether this many programs of the convolution run all at once."""
    return programs <= 8 * processors


def solve_warps(C: Shape) -> int:
    return 1 if is_light(C) and not C.channel_decay else 4


def scan(C: Shape) -> Tiling:
    if not is_light(C):
        return Tiling(_heavy_tile(C), 4, 1)
    return Tiling(_wide_tile(C), 4, 3 if C.roomy else 2)
