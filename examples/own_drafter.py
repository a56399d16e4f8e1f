"""A drafter of your own is one small class. Needs no download: the model is tiny and random."""

import torch
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

from hybridstate.integrations.transformers import generate
from hybridstate.spec import Drafter, Stats


class SuccessorDrafter(Drafter):
    """Guesses that each token is followed by whatever followed it last, in any request."""

    width = 4  # the last token and three guesses

    def __init__(self):
        self.successor = {}

    def after_accept(self, committed):
        for request, tokens in zip(committed.requests, committed.tokens, strict=True):
            self.successor.update(zip(tokens, [*tokens[1:], request.output[-1]], strict=True))

    def draft(self, requests):
        return [self.guesses(request.output[-1]) for request in requests]

    def guesses(self, token):
        guesses = []
        while token in self.successor and len(guesses) < self.width - 1:
            token = self.successor[token]
            guesses.append(token)
        return guesses


torch.manual_seed(0)
config = Qwen3_5TextConfig(
    vocab_size=32,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=32,
)
model = Qwen3_5ForCausalLM(config)
prompts, stats = [[1, 2, 3], [4, 5]], Stats()

tokens = generate(model, prompts, 32, SuccessorDrafter(), stats=stats)
assert tokens == generate(model, prompts, 32)
print(f"The same tokens as plain decoding, {stats.acceptance_length:.2f} in each step.")
