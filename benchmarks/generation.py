"""Decoding speed of a Qwen3.5-9B-shaped model: transformers, plain, snapshots and the ring.

    python benchmarks/generation.py --out generation.json     # one 80 GB GPU
    python benchmarks/generation.py --tiny --out tiny.json    # any machine: checks the script

The weights are random, so no real head would be accepted. Instead the output layer is the embedding
moved by one, which makes the model count in cycles at the cost of any other text. The drafter runs
a real MTP head for its cost, then replaces each guess with one that is right by a stated chance.
"""

import argparse
import gc
import json
import platform
import sys
import time
import traceback
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from hybridstate import CapacityError
from hybridstate.integrations.transformers import MTPHead, make_worker
from hybridstate.spec import Draft, MTPDrafter, Stats

QWEN35_9B = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
TINY = dict(zip(QWEN35_9B, (256, 64, 128, 4, 4, 2, 32, 2, 4, 16, 32), strict=True))
CYCLE = 32
WARM_STEPS = 3
#: Prompts in one of our steps.
PROMPTS_AT_ONCE = 32
OURS = ("ring", "snapshot", "plain")
METHODS = ("ring", "snapshot", "transformers", "transformers-assisted", "plain")


def following(tokens, ahead):
    return tokens // CYCLE * CYCLE + (tokens + ahead) % CYCLE


class ScriptedDrafter(MTPDrafter):
    def __init__(self, head, depth, chance):
        super().__init__(head, depth=depth)
        self.chance = chance

    def draft(self, requests):
        guesses = super().draft(requests).tokens
        ahead = torch.arange(self.width, device=guesses.device)
        wrong = torch.rand(guesses.shape, device=guesses.device) >= self.chance
        return Draft(following(guesses[:, :1], ahead + wrong * (CYCLE // 2)))


class Clock:
    """A streamer for transformers that notes when each step's tokens reach the host."""

    def __init__(self):
        self.marks = []

    def put(self, tokens):
        self.marks.append((time.perf_counter(), tokens.numel()))

    def end(self):
        pass


class Benchmark:
    def __init__(self, options):
        self.options, self.on_gpu = options, options.device.startswith("cuda")
        torch.manual_seed(0)
        config = Qwen3_5TextConfig(**(TINY if options.tiny else QWEN35_9B))
        dtype = torch.bfloat16 if self.on_gpu else torch.float32
        with torch.device(options.device):
            self.model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        self.model.requires_grad_(False)
        embedding = self.model.get_input_embeddings().weight.normal_(std=16)
        before = following(torch.arange(len(embedding), device=options.device), CYCLE - 1)
        torch.index_select(embedding, 0, before, out=self.model.lm_head.weight.data).mul_(2**-10)
        self.head = MTPHead(self.model)

    def prompts(self, batch):
        starts = torch.arange(batch)[:, None] * CYCLE % self.model.config.vocab_size
        return following(starts, torch.arange(self.options.prompt_tokens))

    def ours(self, method, batch, steps):
        options, width = self.options, self.options.depth + 1
        drafter = ScriptedDrafter(self.head, options.depth, options.chance)
        limit = (-(-batch // PROMPTS_AT_ONCE) + WARM_STEPS + steps + 1) * width
        worker = make_worker(
            self.model,
            None if method == "plain" else drafter,
            max_tokens=options.prompt_tokens + limit,
            max_requests=batch,
            max_width=width,
            max_step_tokens=PROMPTS_AT_ONCE * options.prompt_tokens + batch * width,
            rollback="snapshot" if method == "snapshot" else "ring",
        )
        requests = [worker.submit(prompt, limit) for prompt in self.prompts(batch).tolist()]
        while not requests[-1].output:
            worker.step()
        for _ in range(WARM_STEPS):
            worker.step()
        worker.stats, start = Stats(), self.now()
        for _ in range(steps):
            worker.step()
        seconds, stats = self.now() - start, worker.stats
        worker.cache.check()
        return {
            "tokens_per_second": stats.new_tokens / seconds,
            "ms_per_step": 1e3 * seconds / steps,
            "acceptance_length": stats.acceptance_length,
            "graphs": stats.graph_steps == steps,
            "cache_bytes": worker.cache.config.memory().total_bytes,
            "right_tokens": all(is_counting(request.tokens()) for request in requests),
        }

    def transformers(self, method, batch, steps):
        clock, prompts = Clock(), self.prompts(batch).to(self.options.device)
        # Looking up a prompt of cycles is never wrong, and costs next to nothing: its best case.
        lookup = {"prompt_lookup_num_tokens": self.options.depth} if "assisted" in method else {}
        output = self.model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=(WARM_STEPS + steps) * (self.options.depth + 1 if lookup else 1),
            do_sample=False,
            streamer=clock,
            **lookup,
        )
        (start, _), *marks = clock.marks[WARM_STEPS:]  # the first mark is the prompt
        seconds, tokens = marks[-1][0] - start, sum(count for _, count in marks)
        return {
            "tokens_per_second": tokens / seconds,
            "ms_per_step": 1e3 * seconds / len(marks),
            "acceptance_length": tokens / len(marks) / batch,
            "graphs": False,
            "right_tokens": all(map(is_counting, output.tolist())),
        }

    def measure(self, method, batch, steps):
        """One cell. A failure is a result too."""
        cell, start = {"method": method, "batch": batch}, time.perf_counter()
        try:
            self.clear()
            torch.manual_seed(0)  # so that each rollback gets the same drafts
            cell |= (self.ours if method in OURS else self.transformers)(method, batch, steps)
            cell["peak_bytes"] = torch.cuda.max_memory_allocated() if self.on_gpu else None
        except Exception as error:
            cell["error"] = f"{type(error).__name__}: {error}"[:400]
            cell["out_of_memory"] = isinstance(error, CapacityError) or "out of memory" in str(
                error
            )
            if not cell["out_of_memory"] and "assisted" not in method:
                traceback.print_exc()
        return cell | {"wall_seconds": time.perf_counter() - start}

    def capacity(self):
        self.clear()
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()

    def clear(self):
        gc.collect()
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def now(self):
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


def is_counting(tokens):
    return tokens == [following(tokens[0], ahead) for ahead in range(len(tokens))]


def largest_batches(benchmark, cells, method):
    """Cells at the batch where peak memory should reach the GPU's, then 6% less until one runs."""
    sizes = [
        (c["batch"], c["peak_bytes"])
        for c in cells
        if c["method"] == method and c.get("peak_bytes")
    ]
    if len(sizes) < 2:
        return
    (small, low), (large, high) = sorted(sizes)[-2:]
    batch = large + (0.95 * benchmark.capacity() - high) * (large - small) / max(high - low, 1)
    for _ in range(6):
        cell = benchmark.measure(method, max(min(int(batch), 4096), 1), 4)
        yield cell | {"largest": "error" not in cell}
        if not cell.get("out_of_memory"):
            return
        batch *= 0.94


def ratios(cells):
    timed = [cell for cell in cells if "error" not in cell and "largest" not in cell]
    speed = {(c["method"], c["batch"]): c["tokens_per_second"] for c in timed}
    return {
        f"ring / {method} at batch {batch}": round(speed["ring", batch] / other, 3)
        for (method, batch), other in speed.items()
        if method != "ring" and ("ring", batch) in speed
    }


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the JSON file, rewritten after each cell")
    add("--tiny", action="store_true", help="a tiny model and small batches")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--batches", type=int, nargs="+", help="1 32 128")
    add("--methods", nargs="+", choices=METHODS, default=METHODS)
    add("--prompt-tokens", type=int, default=128)
    add("--steps", type=int, default=24, help="timed steps in a cell")
    add("--depth", type=int, default=3, help="draft tokens in a row")
    add("--chance", type=float, default=0.8, help="that a draft token is right")
    add("--seconds", type=float, default=85, help="start no cell after this long")
    options = parser.parse_args()
    if options.device == "cpu" and not options.tiny:
        parser.error("the full model needs a GPU; add --tiny")
    options.batches = options.batches or ([1, 4] if options.tiny else [1, 32, 128])
    return options


def main():
    options, start = parse(), time.perf_counter()
    benchmark, cells = Benchmark(options), []
    report = {
        "device": torch.cuda.get_device_name() if benchmark.on_gpu else platform.machine(),
        "versions": {
            "python": platform.python_version(),
            "cuda": torch.version.cuda,
            **{
                name: version(name)
                for name in ("torch", "triton", "transformers")
                if find_spec(name)
            },
        },
        "transformers_kernels": [name for name in ("fla", "causal_conv1d") if find_spec(name)],
        "model": {"weights": "random", "parameters": benchmark.model.num_parameters()},
        "options": vars(options) | {"out": options.out.name},
        "expected_acceptance_length": sum(options.chance**n for n in range(options.depth + 1)),
        "complete": False,
        "cells": cells,
    }

    def save():
        summary = {"ratios": ratios(cells), "wall_seconds": time.perf_counter() - start}
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(json.dumps(report | summary, indent=1) + "\n")

    def every_cell():
        for batch in sorted(options.batches, key=lambda size: (size > 1, -size)):  # headlines first
            for method in options.methods:
                if batch == 1 or "assisted" not in method:
                    # A lone request takes more steps for its acceptance length to settle.
                    steps = options.steps * (4 if batch == 1 and method in OURS else 1)
                    yield benchmark.measure(method, batch, steps)
        for method in options.methods:
            yield from largest_batches(benchmark, cells, method)

    for cell in every_cell():
        cells.append(cell)
        print({k: round(v, 2) if isinstance(v, float) else v for k, v in cell.items()}, flush=True)
        save()
        if time.perf_counter() - start > options.seconds:
            break
    else:
        report["complete"] = True
    save()
    print(json.dumps(ratios(cells), indent=1))


if __name__ == "__main__":
    main()
