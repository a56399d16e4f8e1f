"""How the warps that fetch hand rooms to the warps that compute, and get them back.

Chunks are counted from zero in turns. A relay guards some rooms, of which there are one or more
sets. Each set is filled, read and given back in its turn.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from hybridstate.kernels.gpu.arithmetic import INTERPRETED
from hybridstate.kernels.gpu.hopper.interpreted import Copies, SideBySide, Signals
from hybridstate.kernels.gpu.hopper.pipeline import WARPS

FETCHING_WARPS = tl.constexpr(WARPS)
#: Runs one function in the program's own warps, and another in more warps with fewer registers.
side_by_side = SideBySide if INTERPRETED else gl.warp_specialize


class Relay(NamedTuple):
    filled: Any
    emptied: Any


@triton.jit
def _signals(SETS: tl.constexpr, ARRIVALS: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        return Signals(SETS)
    else:
        signals = gl.allocate_shared_memory(gl.int64, (SETS, 1), mbarrier.MBarrierLayout())
        for i in tl.static_range(SETS):
            mbarrier.init(signals.index(i), ARRIVALS)
        return signals


@triton.jit
def make_relay(SETS: tl.constexpr) -> Relay:
    """Every fetching thread reports its own copies, and one thread gives a set back for all."""
    return Relay(_signals(SETS, 32 * FETCHING_WARPS), _signals(SETS, 1))


@triton.jit
def _await(signals: tl.tensor, turn: tl.tensor, BEHIND: tl.constexpr) -> tl.tensor:
    SETS: tl.constexpr = signals.shape[0]
    index, lap = turn % SETS, turn // SETS - BEHIND
    if INTERPRETED:
        signals.wait(index, lap)
    else:
        mbarrier.wait(signals.index(index), lap & 1)
    return index


@triton.jit
def await_empty(relay: Relay, turn: tl.tensor) -> tl.tensor:
    """The set that this turn may fill."""
    return _await(relay.emptied, turn, 1)


@triton.jit
def hand_over(relay: Relay, index: tl.tensor) -> None:
    """The set counts as filled once the fetches so far have arrived."""
    if INTERPRETED:
        relay.filled.arrive(index, Copies().take_started())
    else:
        tl.debug_barrier()  # The signal waits for copies, but not for plain loads and stores.
        async_copy.mbarrier_arrive(relay.filled.index(index), increment_count=False)


@triton.jit
def await_filled(relay: Relay, turn: tl.tensor) -> tl.tensor:
    """The set that holds this turn's chunk."""
    return _await(relay.filled, turn, 0)


@triton.jit
def give_back(relay: Relay, index: tl.tensor) -> None:
    """Every product that reads the set must have been finished."""
    if INTERPRETED:
        relay.emptied.arrive(index)
    else:
        tl.debug_barrier()
        mbarrier.arrive(relay.emptied.index(index))
