"""A worker in TensorRT-LLM's style: contexts first, then one call of `update_mamba_states`.

The model is one Gated DeltaNet layer between an embedding and an output matrix. The drafts are the
tokens of a plain run with some spoiled, so that rows accept different numbers of them.
"""

from types import SimpleNamespace

import torch

from hybridstate import CacheConfig, Extend, GatedDelta, MixerWeights, RecurrentCacheManager, Verify
from hybridstate.spec import accept_greedy

VOCABULARY, NEW_TOKENS = 64, 24
PROMPTS = {"a": [1, 2, 3, 4, 5], "b": [6], "c": [7, 8, 9]}

torch.manual_seed(0)
mixer = GatedDelta(key_heads=2, value_heads=4, key_dim=16, value_dim=32)
cache = RecurrentCacheManager(CacheConfig(mixer, layers=[0], dtype=torch.float32))
with cache.device:
    embedding, unembedding = (
        torch.randn(VOCABULARY, mixer.conv_dim + 8),
        torch.randn(128, VOCABULARY),
    )
    weights = MixerWeights(torch.randn(mixer.conv_dim, 4), torch.full((4,), -3.0), torch.zeros(4))


def model(step, tokens):
    x, a, b = embedding[tokens].split([mixer.conv_dim, 4, 4], dim=1)
    return (cache.forward(step, 0, weights, x, a, b).flatten(1) @ unembedding).argmax(-1)


def iteration(contexts, drafts, width):
    """`contexts` maps requests to prompts, `drafts` to `width` tokens. Returns their new tokens."""
    rows = [Extend(name, len(prompt)) for name, prompt in contexts.items()]
    step = cache.begin_step(rows + [Verify(name, width) for name in drafts])
    packed = [token for row in (*contexts.values(), *drafts.values()) for token in row]
    tokens = torch.tensor(packed, device=cache.device)
    targets = model(step, tokens)

    ends = torch.tensor([row.length for row in rows], dtype=torch.int64).cumsum(0)
    start = len(packed) - len(drafts) * width
    accepted = accept_greedy(tokens[start:].view(-1, width), targets[start:].view(-1, width))
    # One count per sequence, on the device. Those of the contexts are ignored.
    counts = torch.cat([accepted.num_accepted.new_ones(len(contexts)), accepted.num_accepted])
    metadata = SimpleNamespace(num_seqs=len(step.rows), num_contexts=len(contexts))
    cache.update_mamba_states(metadata, counts)  # Without this, the next begin_step raises.

    runs = targets[ends - 1, None].tolist() + accepted.tokens.tolist()
    names = [*contexts, *drafts]
    return {name: [t for t in run if t >= 0] for name, run in zip(names, runs, strict=True)}


def serve(width, guess):
    waiting, outputs, steps = dict(PROMPTS), {}, 0
    while waiting or cache.requests:
        drafts = {name: [outputs[name][-1], *guess(name, outputs[name])] for name in cache.requests}
        contexts = dict([waiting.popitem()]) if waiting else {}  # One arrives in each iteration.
        for name in contexts:
            cache.allocate(name)
        for name, tokens in iteration(contexts, drafts, width).items():
            outputs[name] = (outputs.get(name, []) + tokens)[:NEW_TOKENS]
            if len(outputs[name]) == NEW_TOKENS:
                cache.free(name)
        steps += 1
    cache.check()
    return outputs, steps


def spoiled(name, output):
    right = [*plain[name], 0, 0][len(output) :][:3]
    return [token if token % 4 else token + 1 for token in right]


plain, plain_steps = serve(1, lambda name, output: [])
speculative, steps = serve(4, spoiled)
assert speculative == plain
print(f"The same tokens in {steps} iterations instead of {plain_steps}.")
