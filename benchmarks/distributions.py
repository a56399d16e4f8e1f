"""Train a tiny hybrid, and measure what each state dtype does to its next-token distribution.

python -m benchmarks.distributions

Every sequence has its own table of which token tends to follow which, and the model must learn that
table as it reads. Its one attention layer comes first, where it cannot see which token followed
which, so the table has to live in the recurrent state.
"""

import argparse
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig, logging

from hybridstate import Extend, HybridCacheManager
from hybridstate.integrations.transformers import CachedModel
from hybridstate.memory import dtype_name

Tensor = torch.Tensor
VOCABULARY = 32
#: How often a token is the one that the sequence's table names. The others are random.
FAITHFUL = 0.7
WIDTH = 4
#: Each is compared with a float32 state on the ring.
OPTIONS: list[dict[str, Any]] = [
    {"state_dtype": torch.bfloat16, "rollback": "snapshot"},
    {"state_dtype": torch.bfloat16},
    {"state_dtype": torch.float16},
    {"state_dtype": torch.int16},
    {"state_dtype": torch.int8},
    {"state_dtype": torch.int8, "history": 16},
]


def draw(count: int, length: int) -> Tensor:
    tables, tokens = (
        torch.rand(count, VOCABULARY).argsort(),
        torch.randint(VOCABULARY, (count, length)),
    )
    for place, is_faithful in enumerate(torch.rand(length - 1, count) < FAITHFUL):
        named = tables[range(count), tokens[:, place]]
        tokens[:, place + 1] = torch.where(is_faithful, named, tokens[:, place + 1])
    return tokens


@torch.no_grad()
def give_head_start(layer: Any) -> None:
    """Start with slow decay, and with each key as the query of the token before.

    From the default weights, the loss does not move within the few minutes that training may take.
    """
    queries, keys = slice(layer.key_dim), slice(layer.key_dim, 2 * layer.key_dim)
    layer.A_log.uniform_(-7, -4)
    layer.in_proj_qkv.weight.normal_(0, 0.2)
    layer.in_proj_qkv.weight[keys] = layer.in_proj_qkv.weight[queries]
    layer.conv1d.weight[:, 0, -1] += 1
    layer.conv1d.weight[keys] = layer.conv1d.weight[keys].roll(-1, -1)


def train(steps: int) -> Any:
    config = Qwen3_5TextConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=3,
        layer_types=["full_attention", "linear_attention", "linear_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=64,
        linear_value_head_dim=32,
    )
    model = Qwen3_5ForCausalLM(config)
    for layer in model.model.layers[1:]:
        give_head_start(layer.linear_attn)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        tokens = draw(8, 256)
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def predict(model: Any, tokens: Tensor, forgets: bool = False, **options: Any) -> Tensor:
    """Log probabilities after each token. With `forgets`, only the ring's tokens are remembered."""
    cached, (count, length) = CachedModel(model), tokens.shape
    sizes = {"max_requests": count, "max_width": WIDTH, "page_size": length, "num_pages": count}
    cache = HybridCacheManager(replace(cached.cache_config, **sizes, **options), "cpu")
    for request in range(count):
        cache.allocate(request)
    logits = []
    for window in tokens.split(WIDTH, 1):
        step = cache.begin_step([Extend(request, window.shape[1]) for request in range(count)])
        found, _ = cached(cache, step, window.flatten(), torch.arange(window.numel()))
        logits.append(found.unflatten(0, window.shape))
        if forgets:
            cache.buffers["ssm"].zero_()
    return torch.cat(logits, 1).double().log_softmax(-1)


def compare(found: Tensor, exact: Tensor, tokens: Tensor) -> dict[str, float]:
    divergences = (exact.exp() * (exact - found)).sum(-1)
    return {
        "loss": float(F.nll_loss(found[:, :-1].mT, tokens[:, 1:])),
        "mean KL": float(divergences.mean()),
        "largest KL": float(divergences.max()),
        "other top token": float((found.argmax(-1) != exact.argmax(-1)).double().mean()),
    }


def measure(steps: int, sequences: int, length: int) -> dict[str, dict[str, float]]:
    torch.manual_seed(0)
    model, tokens = train(steps), draw(sequences, length)
    found = {"float32": predict(model, tokens)}
    for options in OPTIONS:
        name = ", ".join(
            dtype_name(value) if key == "state_dtype" else f"{key}={value}"
            for key, value in options.items()
        )
        found[name] = predict(model, tokens, **options)
    found["stored state erased"] = predict(model, tokens, forgets=True)
    return {name: compare(own, found["float32"], tokens) for name, own in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200, help="of training")
    parser.add_argument("--sequences", type=int, default=8, help="that are compared")
    parser.add_argument("--length", type=int, default=1024, help="of each of those")
    options = parser.parse_args()
    if min(options.steps, options.sequences, options.length - 1) < 1:
        parser.error("--steps and --sequences must be positive, and --length at least 2")
    logging.set_verbosity_error()  # Its advice on faster kernels is for models of real size.
    results = measure(options.steps, options.sequences, options.length)
    print(" " * 28, *(f"{title:>16}" for title in results["float32"]))
    for name, figures in results.items():
        print(f"{name:<28}", *(f"{figure:>16.5g}" for figure in figures.values()))


if __name__ == "__main__":
    main()
