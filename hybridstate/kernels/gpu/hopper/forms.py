"""How the kernels are launched, as pure functions of the shapes. No choice here changes a bit."""

import functools
import math
from dataclasses import dataclass, replace

from hybridstate.kernels.gpu.arithmetic import INTERPRETED
from hybridstate.kernels.gpu.hopper.pipeline import WARPS
from hybridstate.kernels.gpu.launch import Shape
from hybridstate.memory import Cut


@functools.cache
def with_warps(C: Shape) -> Shape:
    """The interpreter has no layouts, so it has no warps either."""
    return C if INTERPRETED else replace(C, warps=WARPS)


def solve_heads(C: Shape) -> int:
    """For each program of the solve by token. They share their keys, and a warp has one's gates."""
    return math.gcd(C.HV // C.H, WARPS)


def solve_registers(C: Shape) -> int:
    """Its programs mostly wait, so three or four should share a processor."""
    return 168 if C.delta_rule else 128


@dataclass(frozen=True)
class ScanForm:
    """The sets of each kind of room in `feed.py`, and a thread's registers."""

    reader_sets: int
    writer_sets: int
    #: On average. The warps that compute get what those that fetch leave.
    registers: int
    fetching_registers: int


def scan_form(C: Shape) -> ScanForm:
    """A program has a processor to itself, and as many sets as fit."""
    if C.parts == 1:
        return ScanForm(2 if C.channel_decay else 3, 3, 256, 128)
    if C.delta_rule:
        return ScanForm(1 if C.channel_decay else 2, 2, 256, 128)
    return ScanForm(3, 3, 256, 128)


def summary_form(C: Shape, cut: Cut) -> ScanForm:
    """Without the output, two programs fit on a processor, unless they are KDA's largest."""
    if cut.only_halves:  # These programs are too few to share processors.
        return ScanForm(2, 2, 256, 128)
    return ScanForm(1, 2, 128, 48)
