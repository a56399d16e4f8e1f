"""Prefill on two ranks, then speculative decoding on three others.

    torchrun --nproc-per-node 5 --master-addr 127.0.0.1 examples/disaggregated.py

It uses NCCL if there is a GPU for each process, and otherwise gloo on the CPU. The model is a few
Gated DeltaNet layers with random weights; its four key heads split 2 + 2, and then 2 + 1 + 1.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F

from hybridstate import CacheConfig, Extend, GatedDelta, RecurrentCacheManager, Verify
from hybridstate.distributed import transfer_state
from hybridstate.parallel import head_range, slice_inputs, slice_weights
from hybridstate.testing import random_weights

PREFILL, DECODE = [0, 1], [2, 3, 4]
VOCABULARY, HIDDEN, WIDTH, NEW_TOKENS = 64, 32, 4, 32
PROMPT = [7 * position % VOCABULARY for position in range(50)]
MIXER = GatedDelta(key_heads=4, value_heads=8, key_dim=16, value_dim=16)
CONFIG = CacheConfig(MIXER, [0, 1], 1, WIDTH, dtype=torch.float32, max_step_tokens=len(PROMPT))


class Shard:
    """One rank's part of the model, and its cache. Every rank draws the same weights."""

    def __init__(self, rank, ranks, group, device):
        generator = torch.Generator().manual_seed(0)

        def normal(*shape):
            return torch.randn(shape, generator=generator).to(device) * shape[0] ** -0.5

        self.group, self.device, heads = group, device, head_range(MIXER, rank, ranks)
        self.embedding = F.rms_norm(normal(VOCABULARY, HIDDEN), [HIDDEN])
        self.head, self.layers = normal(HIDDEN, VOCABULARY), {}
        for layer in CONFIG.layers:
            weights = random_weights(MIXER, dtype=torch.float32, device=device, generator=generator)
            sizes = MIXER.conv_dim, MIXER.value_heads, MIXER.value_heads
            inward = slice_inputs(MIXER, *(normal(HIDDEN, size) for size in sizes), heads)
            outward = normal(MIXER.value_heads, MIXER.value_dim, HIDDEN)[list(heads.values)]
            self.layers[layer] = slice_weights(MIXER, weights, heads), inward, outward
        self.cache = RecurrentCacheManager(CONFIG.shard(rank, ranks), device)
        self.cache.allocate("request")

    def run(self, kind, tokens):
        """Open a step on these tokens. Returns it, and the greedy token after each of them."""
        step = self.cache.begin_step([kind("request", len(tokens))])
        hidden = self.embedding[tokens]
        for layer, (weights, inward, outward) in self.layers.items():
            x, a, b = (F.rms_norm(hidden, [HIDDEN]) @ matrix for matrix in inward)
            update = self.cache.forward(step, layer, weights, x, a, b).flatten(1)
            update = update @ outward.flatten(0, 1)
            if self.group is not None:
                dist.all_reduce(update, group=self.group)
            hidden = hidden + update
        return step, (hidden @ self.head).argmax(-1).tolist()

    def draft(self, token):
        """A cheap guess: the model without its mixers."""
        return int((self.embedding[token] @ self.head).argmax())


def speculate(model, first):
    tokens, steps = [first], 0
    while len(tokens) < NEW_TOKENS:
        window = tokens[-1:]
        while len(window) < WIDTH:
            window.append(model.draft(window[-1]))
        step, greedy = model.run(Verify, window)
        accepted = next((n for n in range(1, WIDTH) if window[n] != greedy[n - 1]), WIDTH)
        model.cache.promote(step, [accepted])
        tokens, steps = tokens + greedy[:accepted], steps + 1
    return tokens[:NEW_TOKENS], steps


def decode_on_one_rank(device):
    model, tokens = Shard(0, 1, None, device), []
    while len(tokens) < NEW_TOKENS:
        tokens.append(model.run(Extend, tokens[-1:] or PROMPT)[1][-1])
    return tokens


def serve(device):
    rank = dist.get_rank()
    groups = dist.new_group(PREFILL), dist.new_group(DECODE)
    team, group = (PREFILL, groups[0]) if rank in PREFILL else (DECODE, groups[1])
    model = Shard(team.index(rank), len(team), group, device)

    state, first = None, torch.zeros(1, dtype=torch.int64, device=device)
    if rank in PREFILL:
        first += model.run(Extend, PROMPT)[1][-1]
        state = model.cache.read("request")
    dist.broadcast(first, src=PREFILL[0])
    state = transfer_state(CONFIG, state, PREFILL, DECODE, device=device)
    if rank in PREFILL:
        model.cache.free("request")  # Until now, a failed transfer could be tried again.
        return

    model.cache.write("request", state)
    tokens, steps = speculate(model, int(first))
    if rank == DECODE[0]:
        if tokens != decode_on_one_rank(device):
            raise SystemExit(f"{tokens} are not the tokens of plain decoding on one rank")
        print(f"{len(tokens)} tokens in {steps} steps, equal to plain decoding on one rank:")
        print(*tokens)


def main():
    if os.environ.get("WORLD_SIZE") != str(len(PREFILL + DECODE)):
        raise SystemExit(__doc__)
    device, backend = "cpu", "gloo"
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device, backend = f"cuda:{os.environ['LOCAL_RANK']}", "nccl"
        torch.cuda.set_device(device)
    dist.init_process_group(backend, timeout=timedelta(minutes=5))
    try:
        serve(device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
