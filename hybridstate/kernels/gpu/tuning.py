"""Launch configurations, each a pure function of the shapes. Tuned on an H100."""

import dataclasses
import json
import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import triton

from hybridstate.kernels.gpu.launch import Shape

OVERRIDE: dict = json.loads(os.environ.get("TUNE", "{}"))


@dataclass(frozen=True)
class Tiling:
    tile: int  # rows of the state at a time
    warps: int
    stages: int = 1
    registers: int | None = None
    prefetch: int = 0

    def options(self, C: Shape) -> dict[str, Any]:
        capped = {"maxnreg": self.registers} if self.registers and C.overlap else {}
        return {"num_warps": self.warps, **capped}


def _over(name, tiling):
    return dataclasses.replace(tiling, **OVERRIDE.get(name, {}))


def convolution(C: Shape) -> tuple[int, int]:
    """Channels and warps per program."""
    return OVERRIDE.get("conv", (512, 4) if C.width <= 8 else (256, 4))


def verify(C: Shape) -> Tiling:
    if C.BT == 8 and C.BH == 16 and C.parts < 3 and C.BK <= 128 and not C.channel_decay:
        return _over("verify", Tiling(16, 1, 3, prefetch=16 if C.state_dtype.is_fp32() else 32))
    return _over("verify", Tiling(16 if C.parts * C.BK > 512 else min(64, triton.next_power_of_2(C.V)), 4, 1))


def shares(C: Shape, T: Tiling, heads: int, processors: int) -> int:
    """Programs per head. A state's rows are independent, so this never changes a bit."""
    tiles = -(-C.V // T.tile)
    wanted = max(1, min(tiles, OVERRIDE.get("fill", 8) * processors // (heads * T.warps)))
    wanted = min(tiles, OVERRIDE.get("shares", wanted))
    return -(-tiles // -(-tiles // wanted))


def solve(C: Shape) -> Tiling:
    return _over("solve", Tiling(0, 1 if C.parts < 3 and C.BK <= 128 else 4))


def scan(C: Shape) -> Tiling:
    return _over("scan", Tiling(min(64, triton.next_power_of_2(C.V)), 4, 3 if C.parts < 3 and C.BK <= 128 else 1))
