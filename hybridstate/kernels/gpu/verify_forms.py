"""How verify is compiled for a shape and a step. Tuned on an H100, with Triton 3.6."""

import enum
import functools
from dataclasses import dataclass, replace

from hybridstate.kernels.gpu.launch import Shape
from hybridstate.kernels.gpu.tuning import is_light
from hybridstate.memory import CURSOR_ROWS

#: Verify convolves windows up to this width itself. A wider one's inputs crowd its registers.
CONVOLVED_WIDTH = 16


@dataclass(frozen=True)
class Form:
    """On NVIDIA's GPUs, no choice here changes a bit of the result."""

    rows: int  # of the state, for each program
    warps: int
    registers: int = 0  # a cap for each thread, which lets more programs share a processor
    parks_factors: bool = False  # they wait in shared memory, and not in registers
    parks_d: bool = False  # so does the history's `d`
    folds_late: bool = False  # after the window's solve, which then hides the state's fetch
    ahead: int = 0  # each program prefetches the state of the one this many later

    @property
    def tile(self) -> int:
        """Rows in one product."""
        return min(self.rows, 16 * self.warps)


class Load(enum.Enum):
    """How a step's heads compare with the GPU's processors."""

    SPARSE = enum.auto()  # each has a processor to itself
    FULL = enum.auto()  # they run at about the same time
    CROWDED = enum.auto()  # most wait for their turn

    @staticmethod
    def of(heads: int, processors: int) -> "Load":
        if heads <= processors:
            return Load.SPARSE
        return Load.FULL if heads <= 4 * processors else Load.CROWDED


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


def choose_form(C: Shape, widest: int, load: Load, processors: int) -> tuple[Shape, Form]:
    """The shape and the form for a step whose rows are at most this wide."""
    return _choose(C, min(C.BT, max(4, 1 << (widest - 1).bit_length())), load, processors)


@functools.cache
def _choose(C: Shape, size: int, load: Load, processors: int) -> tuple[Shape, Form]:
    C = replace(C, tokens=min(C.width, size), BT=size)
    rows = min(C.BV, 128, 64 * 1024 * 8 // (C.BK * C.state_dtype.primitive_bitwidth))
    while not _fits(C, rows):
        rows //= 2
    if not C.is_nvidia:
        return C, Form(min(rows, 64), 4)
    form = _fastest_timed(C, load, processors) or _estimated(C, rows, load, processors)
    return replace(C, warps=form.warps, parks=form.parks_factors), form


def _fastest_timed(C: Shape, load: Load, processors: int) -> Form | None:
    """The winner of a search, if these are the published models' heads and a narrow step.

    With a processor to itself, a program folds early, while the kernel before it still runs.
    """
    is_usual = C.roomy and C.dtype.is_bf16() and is_light(C) and C.K == 128 and C.BR == 16
    # A long ring's fold takes registers and shared memory, which a crowd cannot spare.
    if not is_usual or C.channel_decay or (C.BH > 16 and load is Load.CROWDED):
        return None
    parked = functools.partial(Form, parks_factors=True, parks_d=True)
    late = functools.partial(Form, parks_d=True, folds_late=True)
    state = "half" if C.state_dtype.name in ("bf16", "fp16") else C.state_dtype.name
    match C.V, state, load, C.BT:
        case 128, "fp32" | "int16", Load.SPARSE, 4 | 8:
            return Form(64, 4, 128)
        case 128, "half", Load.SPARSE, 4:
            return Form(128, 4, 128, parks_d=True)
        case 128, "fp32", Load.FULL, 4 | 8:
            return parked(128, 4, 168, folds_late=True, ahead=2 * processors)
        case 128, "int16", Load.FULL, 4 | 8:
            return parked(128, 4, 128, folds_late=True)
        case 128, "half", Load.FULL, 4 | 8:
            return parked(128, 2, 168, folds_late=True)
        case 128, "fp32", Load.CROWDED, 4:
            return Form(128, 4, 168, folds_late=True)
        case 128, "fp32", Load.CROWDED, 8:
            return Form(128, 4, 168, ahead=3 * processors // 2)
        case 128, "half", Load.CROWDED, 4:
            return Form(128, 2, 168, parks_d=True, ahead=5 * processors // 2)
        case 128, "half" | "int16", Load.CROWDED, 4 | 8:
            return late(128, 2, ahead=2 * processors)
        case 64, "half", Load.CROWDED, 4:
            return late(64, 1, ahead=4 * processors)
    return None


def _estimated(C: Shape, rows: int, load: Load, processors: int) -> Form:
    """Programs mostly wait for memory, so the best form is the one of which the most fit at once.

    Every warp repeats the window's solve, so two warps beat four where there are programs enough.
    Prefetching pays where a program computes for long, at about half of those that run at once.
    """
    parked = functools.partial(Form, rows, 4, parks_factors=True, parks_d=True)
    is_fp32 = C.state_dtype.is_fp32()
    if C.BT > 16:
        return Form(rows, 4, parks_factors=True)
    is_heavy = not is_light(C) or C.BR > 32 or (C.channel_decay and C.BH > 16)
    computes_long = C.BT > 8 or C.channel_decay
    if is_heavy or (computes_long and is_fp32):
        return parked(ahead=processors)
    if computes_long:
        return parked(168, ahead=3 * processors // 2)
    if rows < 128:
        return Form(rows, 2, 168)
    if is_fp32:
        return Form(rows, 4, 168)
    if load is Load.CROWDED and C.BT == 4:
        return Form(rows, 2, parks_d=True, ahead=2 * processors)
    return parked(128, ahead=2 * processors)
