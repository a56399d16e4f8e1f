"""Launch configurations, each a pure function of the shapes. Tuned on an H100."""

from dataclasses import dataclass

import triton

from hybridstate.kernels.gpu.launch import Shape

#: Warps of the verify kernel that one multiprocessor has registers for.
RESIDENT_WARPS = 8


@dataclass(frozen=True)
class Tiling:
    tile: int  # rows of the state at a time
    warps: int
    stages: int  # of the loop's pipeline
    prefetch: int = 0  # rows to ask for while the window is solved


def _is_light(C: Shape) -> bool:
    """Whether a few keys, in their parts, leave a warp registers to work with."""
    return C.parts < 3 and C.BK <= 128


def _wide_tile(C: Shape) -> int:
    return min(64, triton.next_power_of_2(C.V))


def convolution_channels(C: Shape) -> int:
    return 512 if C.width <= 8 else 256


def verify(C: Shape) -> Tiling:
    if _is_light(C) and C.BT == 8 and C.BH == 16 and not C.channel_decay:
        # One warp: Triton would repeat the window's 16 x 16 work in each.
        return Tiling(16, 1, 3, prefetch=16 if C.state_dtype.is_fp32() else 32)
    return Tiling(16 if C.parts * C.BK > 512 else _wide_tile(C), 4, 1)


def shares(C: Shape, T: Tiling, heads: int, processors: int) -> int:
    """Programs per head, to fill the GPU. Rows of a state are independent: no bit changes."""
    tiles = -(-C.V // T.tile)
    wanted = max(1, min(tiles, RESIDENT_WARPS * processors // (heads * T.warps)))
    return -(-tiles // -(-tiles // wanted))


def solve_warps(C: Shape) -> int:
    return 1 if _is_light(C) and not C.channel_decay else 4


def scan(C: Shape) -> Tiling:
    # A third stage needs more shared memory than GPUs other than NVIDIA's recent ones have.
    return Tiling(_wide_tile(C), 4, (3 if C.overlap else 2) if _is_light(C) else 1)
