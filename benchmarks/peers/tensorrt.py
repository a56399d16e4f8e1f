"""TensorRT-LLM's Triton replay for Gated DeltaNet, as stated times. It has no wheel to fetch.

They were measured once with this harness on one H100, for `cached_replay.py` at commit 4fb601b.
It ran after SGLang's convolution, as the better of its two mappings (128 rows on 4 warps, 64 on 2),
and with its commit for all layers from batch 16 on.
"""

GPU = "H100"
SOURCE = "measured once on an H100 at its commit 4fb601b, and not run by this benchmark"
#: Value heads and batch.
SHAPES = ((32, 1), (32, 8), (32, 64), (32, 256), (16, 32))
#: Microseconds per layer in those shapes, by state and width.
TIMES = {
    ("fp32", 4): (11.8, 24.2, 99.0, 373.0, 31.6),
    ("fp32", 8): (16.0, 31.5, 161.0, 591.0, 46.2),
    ("bf16", 4): (6.8, 12.7, 65.0, 245.0, 21.8),
    ("bf16", 8): (10.1, 17.4, 102.0, 397.0, 31.5),
}


def stated(state: str, width: int, value_heads: int, batch: int) -> dict[str, object]:
    """A result that counts only in a run on the same kind of GPU."""
    time = TIMES[state, width][SHAPES.index((value_heads, batch))]
    return {"us": time, "stated": SOURCE, "gpu": GPU}
