"""The steps of a chunk's solve that are the same for every kind of decay."""

from typing import Any

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from hybridstate.kernels.gpu.arithmetic import LOG2_E, Parts, split
from hybridstate.kernels.gpu.hopper.inverse import invert
from hybridstate.kernels.gpu.hopper.pipeline import (
    in_rooms,
    one_part,
    product,
    staged,
    turned_rooms,
)
from hybridstate.kernels.gpu.hopper.workspace import MIX, Chunk, Workspace, store_triangle
from hybridstate.kernels.gpu.layouts import columns_in, lines_in


@triton.constexpr_function
def by_head(C: Any) -> Any:
    """Of numbers `[head, token]`: each warp has one head."""
    return gl.BlockedLayout([1, 2], [1, 32], [C.warps, 1], [1, 0]) if C.warps else None


@triton.jit
def in_bits(g: tl.tensor) -> tl.tensor:
    """A log decay to the base of 2. Any that is cut off here leaves nothing in float32 anyway."""
    return tl.where(g * LOG2_E < -160, -160.0, g * LOG2_E)


@triton.jit
def gram(left: tl.tensor, right: tl.tensor, C: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    """`total + left @ rightᵀ`, of two rooms."""
    return product(one_part(left), turned_rooms(one_part(right)), C, total)


@triton.jit
def solve_system(
    to_keys: tl.tensor,
    to_queries: tl.tensor,
    work: Workspace,
    head: tl.tensor,
    chunk: Chunk,
    C: tl.constexpr,
) -> Parts:
    """Store the mix, and return the solution in rooms. The weights are zero above the diagonal."""
    weights = staged(split(to_queries, 2))  # which frees their registers
    system = tl.where(columns_in(to_keys) < lines_in(to_keys), to_keys, 0.0)
    solution = in_rooms(invert(system, C))
    mix = product(weights, Parts(solution.terms[:2], solution.end), C)
    store_triangle(work, head, chunk, MIX, staged(split(mix, C.parts)), C)
    return solution
