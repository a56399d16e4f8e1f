"""The cursor update that FlashInfer's ring leaves to its caller, in one launch."""

import triton
import triton.language as tl


@triton.jit
def advance(filled, base, accepted, batch, flush_at, LENGTH: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.arange(0, BLOCK)
    live = rows < batch
    before = tl.load(filled + rows, live)
    folded = tl.where(before >= flush_at, before, 0)
    tl.store(filled + rows, before - folded + tl.load(accepted + rows, live), live)
    tl.store(base + rows, (tl.load(base + rows, live) + folded) % LENGTH, live)
