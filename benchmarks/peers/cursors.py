"""The cursor update that a lazy ring leaves to its caller, in one launch."""

import triton
import triton.language as tl


@triton.jit
def advance(
    filled, base, places, accepted, batch, flush_at, LENGTH: tl.constexpr, BLOCK: tl.constexpr
):
    """`places` says where each row's cursors are. The verify folded rings of `flush_at` or more."""
    rows = tl.arange(0, BLOCK)
    live = rows < batch
    at = tl.load(places + rows, live, 0)
    before = tl.load(filled + at, live)
    folded = tl.where(before >= flush_at, before, 0)
    tl.store(filled + at, before - folded + tl.load(accepted + rows, live), live)
    tl.store(base + at, (tl.load(base + at, live) + folded) % LENGTH, live)
