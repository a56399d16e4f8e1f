"""`hybridstate demo`: teaches a tiny Qwen3.5 three passages, then has it recite them."""

import time
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from tqdm import tqdm
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig, logging

from hybridstate.config import CacheConfig
from hybridstate.errors import HybridStateError
from hybridstate.integrations.transformers import MTPHead, make_worker
from hybridstate.kernels.buffers import resolve_device
from hybridstate.mixers import GatedDelta
from hybridstate.spec import Drafter, MTPDrafter, Stats

PASSAGES = (
    "An attention layer takes back a wrong guess by forgetting a few rows. A recurrent layer "
    "cannot, because the guess is already mixed into its state.",
    "One cure is to keep a whole copy of the state for every guess. It works, but the copies fill "
    "the memory that other requests could have used.",
    "A ring holds only what each guess would add. The accepted ones are folded in later, the rest "
    "are written over, and the text comes out the same.",
)
PROMPT_LENGTH = 12
END = 0
DEPTH = 3
MAX_TRAINING_STEPS = 400
HEAD_ACCURACY = 0.99


def run(seconds: float, device: str) -> None:
    where = resolve_device(device)
    logging.set_verbosity_error()  # Its advice on faster kernels is for models of real size.
    torch.manual_seed(0)
    model, head = train(seconds, where)
    print(f"Trained {model.num_parameters():,} parameters on three passages, a byte to a token.\n")

    prompts = [list(passage[:PROMPT_LENGTH].encode()) for passage in PASSAGES]
    plain, plain_stats, plain_seconds = _recite(model, prompts, None)
    fast, fast_stats, fast_seconds = _recite(model, prompts, MTPDrafter(head, depth=DEPTH))
    for prompt, output in zip(prompts, fast, strict=True):
        text = "".join(letter for letter in map(chr, output) if letter.isprintable())
        print(f"  [{bytes(prompt).decode()}]{text}\n")
    if plain != fast:
        raise HybridStateError("plain and speculative decoding disagree; please report this")
    print("Plain and speculative decoding gave the same tokens.\n")

    print(f"{'':<14}{'tokens':>8}{'steps':>8}{'acceptance length':>20}{'tokens/s':>11}")
    for name, stats, elapsed in (
        ("plain", plain_stats, plain_seconds),
        ("speculative", fast_stats, fast_seconds),
    ):
        print(
            f"{name:<14}{stats.new_tokens:>8}{stats.steps:>8}{stats.acceptance_length:>20.2f}"
            f"{stats.new_tokens / elapsed:>11.0f}"
        )
    print("Text learnt by heart is easy to guess; expect less of a real model.\n")

    print(f"{f'bytes per request at width {DEPTH + 1}':<30}{'ring':>14}{'snapshots':>14}")
    for name, config in (
        ("this model", CacheConfig.from_model(model.config, dtype=model.dtype)),
        ("Qwen3.5-9B", CacheConfig(GatedDelta(16, 32, 128, 128), range(24))),
    ):
        ring = replace(config, max_width=DEPTH + 1, attention=None)
        plans = ring.memory(), replace(ring, rollback="snapshot").memory()
        print(f"{name:<30}" + "".join(f"{plan.bytes_per_request:>14,}" for plan in plans))


def train(seconds: float, device: torch.device) -> tuple[Any, MTPHead]:
    """A model and its MTP head, once they know the passages or the time is up."""
    config = Qwen3_5TextConfig(
        vocab_size=128,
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
        eos_token_id=END,
    )
    model = Qwen3_5ForCausalLM(config).to(device)
    head = MTPHead(model)
    length = max(map(len, PASSAGES)) + 1
    text = torch.tensor([list(p.encode().ljust(length, bytes([END]))) for p in PASSAGES]).to(device)
    parameters = [*model.parameters(), *head.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr=4e-3, betas=(0.9, 0.95))

    deadline = time.monotonic() + seconds
    layout = "{l_bar}{bar}| {elapsed}"
    # With `disable=None`, the bar is drawn on a terminal and never into a log.
    with tqdm(total=100, desc="training", bar_format=layout, disable=None) as progress:
        for _ in range(MAX_TRAINING_STEPS):
            loss, learnt = _loss(model, head, text)
            progress.update(max(int(100 * learnt) - progress.n, 0))
            if learnt == 1 or time.monotonic() > deadline:
                break
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
    return model.eval(), head


def _loss(model: Any, head: MTPHead, text: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Of the model and each level of drafting, and how far the worst of them is to its goal."""
    hidden = model.model(input_ids=text[:, :-1], use_cache=False).last_hidden_state
    losses, learnt = [], []
    for level in range(DEPTH + 1):
        if level:
            hidden = head.predict(0, text[:, level:-1], hidden[:, :-1])
        logits, answers = model.lm_head(hidden), text[:, level + 1 :]
        losses.append(nn.functional.cross_entropy(logits.mT, answers))
        known = (logits.argmax(-1) == answers)[:, PROMPT_LENGTH - 1 :]
        learnt.append(int(known.sum()) / known.numel() / (HEAD_ACCURACY if level else 1))
    return torch.stack(losses).mean(), min(learnt)


def _recite(
    model: Any, prompts: list[list[int]], drafter: Drafter | None
) -> tuple[list[list[int]], Stats, float]:
    limit = max(map(len, PASSAGES))
    worker = make_worker(model, drafter, max_tokens=2 * limit, max_width=DEPTH + 1)
    for _ in range(2 if worker.graphs else 1):  # A GPU compiles and captures in its first pass.
        worker.stats, start = Stats(), time.perf_counter()
        requests = [worker.submit(prompt, limit) for prompt in prompts]
        worker.run()
    return [request.output for request in requests], worker.stats, time.perf_counter() - start
