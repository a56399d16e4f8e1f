"""Run a prompt, verify a chain and a tree of drafts, and roll the rejected tokens back.

It downloads nothing, and uses the GPU if there is one.
"""

from dataclasses import replace

from hybridstate import CacheConfig, Extend, GatedDelta, RecurrentCacheManager, Verify
from hybridstate.testing import Oracle, random_tokens, random_weights, relative_error

mixer = GatedDelta(key_heads=1, value_heads=2, key_dim=128, value_dim=128)
config = CacheConfig(mixer, layers=[0], max_requests=8, max_width=8, max_step_tokens=512)
cache = RecurrentCacheManager(config)
print(f"Running on {cache.device} with the {cache.backend} back end.")
for rollback in ("ring", "snapshot"):
    size = replace(config, rollback=rollback).memory().bytes_per_request
    print(f"With {rollback} rollback, a request takes {size:,} bytes.")

# Random stand-ins for a layer's weights and for its projections of the hidden states.
weights = random_weights(mixer, device=cache.device)
oracle = Oracle(mixer, weights)  # It works in float64, and sees only the tokens that we keep.

cache.allocate("request")
for row, kept in [
    (Extend("request", 100), list(range(100))),  # A prompt's tokens are final.
    (Verify("request", 4), [0, 1]),  # The first two tokens of this chain are accepted.
    (Verify("request", 4, parents=[-1, 0, 0, 2]), [0, 2, 3]),  # This tree's second branch wins.
]:
    x, a, b = random_tokens(mixer, row.width, device=cache.device)
    step = cache.begin_step([row])
    out = cache.forward(step, 0, weights, x, a, b)  # [tokens, value_heads, value_dim]
    if isinstance(row, Verify):
        cache.promote(step, leaves=[kept[-1]])

    oracle.extend(x[kept], a[kept], b[kept])
    state = cache.read("request")
    error = relative_error(state.ssm[0], oracle.ssm)
    print(f"Kept {len(kept)} of {len(out)} tokens: length {state.num_tokens}, error {error:.1e}")
cache.free("request")
