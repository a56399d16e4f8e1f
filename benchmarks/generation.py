"""Decoding speed of a Qwen3.5-9B-shaped model: transformers, plain, snapshots and the ring.

    python benchmarks/generation.py --out generation.json     # one 80 GB GPU
    python benchmarks/generation.py --tiny --out tiny.json    # any machine: checks the script
    python benchmarks/generation.py --suites sampling width --out sampling.json

The suite `methods` compares the four. `sampling` times each kind of sampling against greedy steps,
and `width` times the adaptive width against plain decoding. The method `ring-in-turn` is the ring
with a drafter that waits for the host, which shows what drafting ahead gains.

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
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from hybridstate import CapacityError
from hybridstate.integrations.transformers import MTPHead, make_worker
from hybridstate.spec import Draft, MTPDrafter, Sampling, Stats
from hybridstate.spec.batch import ChoiceBatch
from hybridstate.spec.choice.judge import Judge
from hybridstate.spec.choice.settings import Settings
from hybridstate.spec.graphs import GraphPool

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
OURS = ("ring", "snapshot", "plain", "ring-in-turn")
METHODS = ("ring", "snapshot", "transformers", "transformers-assisted", "plain")
SUITES = ("methods", "sampling", "width")
FILTERS = Sampling(0.7, top_k=20, top_p=0.8)
#: The options of a batch's requests, which take turns with them.
SAMPLINGS = {
    "greedy": [{}],
    "top-k and top-p": [{"sampling": FILTERS}],
    "qwen": [{"sampling": replace(FILTERS, presence_penalty=1.5)}],
    "mixed": [{"sampling": FILTERS}, {}, {"sampling": Sampling(top_p=0.95)}],
    "rollout": [{"sampling": Sampling(), "logprobs": 0}],
    "top logprobs": [{"sampling": FILTERS, "logprobs": 5}],
}
#: Steps that the adaptive width is given to try each width, before it is timed.
SETTLING_STEPS = 20


def following(tokens, ahead):
    return tokens // CYCLE * CYCLE + (tokens + ahead) % CYCLE


class ScriptedDrafter(MTPDrafter):
    def __init__(self, head, depth, chance, in_turn):
        super().__init__(head, depth=depth)
        self.chance, self.in_turn = chance, in_turn

    def can_draft_ahead(self, requests):
        return not self.in_turn and super().can_draft_ahead(requests)

    def draft(self, requests):
        guesses = super().draft(requests).tokens
        ahead = torch.arange(guesses.shape[1], device=guesses.device)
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
        shape = TINY if options.tiny else QWEN35_9B
        layers = {"num_hidden_layers": options.layers} if options.layers else {}
        config = Qwen3_5TextConfig(**shape | layers)
        dtype = torch.bfloat16 if self.on_gpu else torch.float32
        with torch.device(options.device):
            self.model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        self.model.requires_grad_(False)
        embedding = self.model.get_input_embeddings().weight.normal_(std=16)
        before = following(torch.arange(len(embedding), device=options.device), CYCLE - 1)
        output_layer = torch.index_select(embedding, 0, before, out=self.model.lm_head.weight.data)
        output_layer.mul_(4 / config.hidden_size)  # The right token wins by far, also in sampling.
        self.head = MTPHead(self.model, compile=options.compile)

    def prompts(self, batch):
        starts = torch.arange(batch)[:, None] * CYCLE % self.model.config.vocab_size
        return following(starts, torch.arange(self.options.prompt_tokens))

    def ours(self, method, batch, steps, sampling="greedy", chance=None):
        options, width = self.options, self.options.depth + 1
        own_chance = options.chance if chance is None else chance
        drafter = ScriptedDrafter(self.head, options.depth, own_chance, method == "ring-in-turn")
        warm_steps = SETTLING_STEPS if method == "adaptive" else WARM_STEPS
        if chance is not None and method == "plain":  # Its contexts should be as long.
            warm_steps = SETTLING_STEPS
        limit = (-(-batch // PROMPTS_AT_ONCE) + warm_steps + steps + 1) * width
        worker = make_worker(
            self.model,
            None if method == "plain" else drafter,
            max_tokens=options.prompt_tokens + limit,
            max_requests=batch,
            compile=options.compile,
            max_width=width,
            max_step_tokens=PROMPTS_AT_ONCE * options.prompt_tokens + batch * width,
            rollback="snapshot" if method == "snapshot" else "ring",
            adapt_width=method == "adaptive",
        )
        prompts = zip(self.prompts(batch).tolist(), cycle(SAMPLINGS[sampling]))
        requests = [worker.submit(prompt, limit, **own) for prompt, own in prompts]
        while not requests[-1].output:
            worker.step()
        for _ in range(warm_steps):
            worker.step()
        gc.collect()  # Or what compiling has left behind would pause one of the timed steps.
        worker.stats, start = Stats(), self.now()
        for _ in range(steps):
            worker.step()
        seconds, stats = self.now() - start, worker.stats
        worker.cache.check()
        return {
            "tokens_per_second": stats.new_tokens / seconds,
            "ms_per_step": 1e3 * seconds / steps,
            "acceptance_length": stats.acceptance_length,
            "mean_width": 1 + stats.drafted / stats.decode_rows,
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

    def choosing(self, method, batch, steps):
        """The choice of a step's tokens alone, from normal logits that spread over the vocabulary.

        The model's own logits have one clear winner, which is the filters' easiest case. Under
        Zipf's law, top-p cuts far out in a long tail.
        """
        device, rows = self.model.device, batch * (self.options.depth + 1)
        shape, backend = (rows, self.model.config.vocab_size), "triton" if self.on_gpu else "torch"
        normal, times = 2 * torch.randn(shape, dtype=self.model.dtype, device=device), {}
        ranks = 1 + torch.randperm(shape[1], device=device)
        zipf = (15 - 1.1 * ranks.log() + 0.15 * normal).to(normal.dtype)
        draws = torch.arange(3 * rows, device=device).view(rows, 3)
        for name, sampling, logits in [
            ("greedy", None, normal),
            ("top-k and top-p", FILTERS, normal),
            ("top-p", Sampling(top_p=0.95), normal),
            ("top-p, Zipf", Sampling(top_p=0.95), zipf),
        ]:
            settings = sampling and torch.tensor([Settings.of(sampling)] * rows, device=device)
            choices = ChoiceBatch(settings=settings, draws=draws)
            call = partial(Judge(backend, None, None).choose, choices, logits)
            replay = GraphPool(device).record(call) if self.on_gpu else call
            start = self.now()
            for _ in range(steps):
                replay()
            times[f"{name} ms"] = 1e3 * (self.now() - start) / steps
        return times

    def measure(self, method, batch, steps, **variant):
        """One cell. A failure is a result too."""
        cell, start = {"method": method, "batch": batch, **variant}, time.perf_counter()
        run = self.transformers if method.startswith("transformers") else self.ours
        try:
            self.clear()
            torch.manual_seed(0)  # so that each rollback gets the same drafts
            cell |= (self.choosing if method == "choosing" else run)(
                method, batch, steps, **variant
            )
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
        if c["method"] == method and c.get("peak_bytes") and not {"sampling", "chance"} & c.keys()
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
    """Of tokens per second, but for sampling, where they are of a step's time."""
    timed = {
        (c["method"], c["batch"], c.get("sampling"), c.get("chance")): c
        for c in cells
        if "ms_per_step" in c and "largest" not in c
    }
    found = {}
    for (method, batch, sampling, chance), cell in timed.items():
        if sampling:
            name, field = f"{sampling} / greedy ms at batch {batch}", "ms_per_step"
            above, below = cell, timed.get((method, batch, "greedy", None))
        elif chance is not None:
            name, field = f"{method} / plain at batch {batch}, chance {chance}", "tokens_per_second"
            above, below = cell, timed.get(("plain", batch, None, 0))
        else:
            name, field = f"ring / {method} at batch {batch}", "tokens_per_second"
            above, below = timed.get(("ring", batch, None, None)), cell
        if above and below and above is not below:
            found[name] = round(above[field] / below[field], 3)
    return found


def methods_suite(benchmark, options, cells):
    for batch in sorted(options.batches, key=lambda size: (size > 1, -size)):  # headlines first
        for method in options.methods:
            if batch == 1 or "assisted" not in method:
                # A lone request takes more steps for its acceptance length to settle.
                steps = options.steps * (4 if batch == 1 and method in OURS else 1)
                yield benchmark.measure(method, batch, steps)
    for method in options.methods if options.largest else ():
        yield from largest_batches(benchmark, cells, method)


def sampling_suite(benchmark, options, cells):
    batch = max(options.batches)
    for sampling in options.samplings:
        yield benchmark.measure("ring", batch, options.steps, sampling=sampling)
    yield benchmark.measure("choosing", batch, options.steps)


def width_suite(benchmark, options, cells):
    for batch in options.width_batches or options.batches:
        yield benchmark.measure("plain", batch, options.adaptive_steps, chance=0)
        for chance in options.chances:
            yield benchmark.measure("adaptive", batch, options.adaptive_steps, chance=chance)


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the JSON file, rewritten after each cell")
    add("--tiny", action="store_true", help="a tiny model and small batches")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--batches", type=int, nargs="+", help="1 32 128")
    add("--suites", nargs="+", choices=SUITES, default=SUITES[:1])
    add("--methods", nargs="+", choices=sorted({*METHODS, *OURS}), default=METHODS)
    add("--samplings", nargs="+", choices=SAMPLINGS, default=list(SAMPLINGS))
    add("--no-largest", dest="largest", action="store_false", help="skip the largest batches")
    add("--layers", type=int, help="4 is enough to compile every kernel for a later run")
    add("--compile", action="store_true", help="fuse our methods' elementwise work")
    add("--prompt-tokens", type=int, default=128)
    add("--steps", type=int, default=24, help="timed steps in a cell")
    add("--depth", type=int, default=3, help="draft tokens in a row")
    add("--chance", type=float, default=0.8, help="that a draft token is right")
    add("--chances", type=float, nargs="+", default=[0, 0.4, 0.8], help="the same, in width")
    add("--width-batches", type=int, nargs="+", help="in the suite width (--batches)")
    add("--adaptive-steps", type=int, default=128, help="timed steps in the suite width")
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

    suites = {"methods": methods_suite, "sampling": sampling_suite, "width": width_suite}
    for cell in (c for name in options.suites for c in suites[name](benchmark, options, cells)):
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
