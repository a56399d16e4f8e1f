"""Attention over paged keys and values. `gpu` is the Triton back end, and `twins` the torch one.

Node i of a row is stored at `position + i`, whatever its depth, until its path is moved together.
"""

import functools
from typing import Protocol

from torch import Tensor

from hybridstate.kernels.buffers import Buffers
from hybridstate.kernels.rows import Rows

MAX_HEAD_DIM = 256


class PagedBackend(Protocol):
    def warmup(self, buffers: Buffers, heads: int | None) -> None:
        """Compile the kernels: those of attention itself only if `heads` is given."""

    def positions(self, buffers: Buffers, rows: Rows, out: Tensor) -> None:
        """Write each packed token's position in its request."""

    def attend(
        self,
        buffers: Buffers,
        layer: int,
        rows: Rows,
        inputs: tuple[Tensor, Tensor, Tensor],
        scale: float,
        window: int,
        out: Tensor,
    ) -> None:
        """Store the rows' keys and values, and attend. `inputs` is `(q, k, v)`."""

    def gather_paths(self, buffers: Buffers, rows: Rows) -> None:
        """Move the keys and values of each tree's accepted path next to each other."""


def backend_of(buffers: Buffers) -> PagedBackend:
    return _load(buffers.backend)


@functools.cache
def _load(name: str) -> PagedBackend:
    if name == "triton":
        from hybridstate.kernels.paged import gpu

        return gpu
    from hybridstate.kernels.paged import twins

    return twins
