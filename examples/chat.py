"""A chat of several turns in which each turn runs only its new tokens.

    python examples/chat.py

The model is a tiny Qwen3.5 with random weights, so nothing is downloaded and its replies are only
token ids. With a real model, load it and apply its chat template; the rest stays the same.
"""

import torch
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

from hybridstate.integrations.transformers import generate, make_worker
from hybridstate.spec import Stats, SuffixDrafter

SYSTEM = "You are a patient guide to the night sky. Answer in one or two plain sentences.\n"
QUESTIONS = ["Which star is the brightest?", "How far away is it?", "Can I see it in summer?"]


def main() -> None:
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=32,
        initializer_range=0.2,
    )
    model = Qwen3_5ForCausalLM(config).eval().to("cuda" if torch.cuda.is_available() else "cpu")

    # Checkpoints turn the prefix cache on. It lives as long as the worker.
    worker = make_worker(model, SuffixDrafter(), num_checkpoints=8, checkpoint_interval=64)
    chat = list(SYSTEM.encode())
    for question in QUESTIONS:
        chat += f"User: {question}\nGuide: ".encode()
        stats = Stats()
        (reply,) = generate(model, [chat], 16, worker=worker, stats=stats)
        assert [reply] == generate(model, [chat], 16, SuffixDrafter())  # as on a fresh cache
        print(f"{question:30} {stats.reused_tokens:4} tokens reused, {stats.prompt_tokens:4} run")
        chat += reply


if __name__ == "__main__":
    main()
