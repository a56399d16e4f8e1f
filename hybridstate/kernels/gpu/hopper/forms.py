"""How the kernels are launched, as pure functions of the shapes. No choice here changes a bit."""

import functools
import math
from dataclasses import replace

from hybridstate.kernels.gpu.arithmetic import INTERPRETED
from hybridstate.kernels.gpu.hopper.pipeline import WARPS
from hybridstate.kernels.gpu.launch import Shape


@functools.cache
def with_warps(C: Shape, warps: int) -> Shape:
    """The interpreter has no layouts, so it has no warps either."""
    return C if INTERPRETED else replace(C, warps=warps)


def solve_heads(C: Shape) -> int:
    """For each program of the solve by token. They share their keys, and a warp has one's gates."""
    return math.gcd(C.HV // C.H, WARPS)


def solve_registers(C: Shape) -> int:
    """Its programs mostly wait, so three or four should share a processor."""
    return 168 if C.delta_rule else 128


def scan_warps(C: Shape, warpgroups: int, processors: int) -> int:
    """Two warpgroups share a program's rooms where two programs would not fit on a processor."""
    is_bulky = C.channel_decay and C.parts > 1 and C.K > 64
    return 2 * WARPS if is_bulky and C.V % 128 == 0 and warpgroups > processors else WARPS
