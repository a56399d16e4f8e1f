"""Time a whole engine on Qwen3.5-9B's shape, with and without the plugin.

    python -m benchmarks.engines pack sglang    # where there is a network
    python -m benchmarks.engines inside sglang python -m benchmarks.engines time sglang --out x.json

Where the engine and hybridstate are both installed, `time` needs neither `pack` nor `inside`.
The same commands take vllm in the place of sglang, and first-token in the place of time.
"""

import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.engines import ENGINES, adapter, inside, report, workload
from benchmarks.engines.pack import pack
from benchmarks.engines.throughput import Benchmark, free_gibibytes


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.engines",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--folder", type=Path, default=inside.ROOT / ".engine", help="of archives")
    actions = parser.add_subparsers(dest="action", required=True)
    packing = actions.add_parser("pack", help="fetch an engine's wheels into one archive")
    running = actions.add_parser("inside", help="run a command with the packed engine importable")
    timing = actions.add_parser("time", help="measure tokens per second")
    waiting = actions.add_parser("first-token", help="measure the wait for a long prompt's answer")
    for action in (packing, running, timing, waiting):
        action.add_argument("engine", choices=ENGINES)
    running.add_argument("command", nargs=argparse.REMAINDER)
    for add in (timing.add_argument, waiting.add_argument):
        add("--out", type=Path, required=True, help="the JSON file, rewritten after each cell")
        add("--logs", type=Path, help="a folder for the engines' logs (default: beside that file)")
        add("--gibibytes", type=float, help="of GPU memory for engines side by side (default: all)")
    add, sides = waiting.add_argument, workload.FIRST_TOKEN_SIDES
    add("--sides", nargs="+", choices=sides, default=sides)
    add("--models", nargs="+", choices=workload.MODELS, default=["9B", "granite"])
    waiting.set_defaults(rounds=7, new_tokens=1, untuned=False, compiled=True, tiny=False)
    add = timing.add_argument
    add("--sides", nargs="+", choices=workload.SIDES, default=["plugin", "int16", "stock", "ring"])
    add("--widths", nargs="+", type=int, choices=workload.ACCEPTED, default=[4, 8, 1])
    add("--prefix-cache", nargs="+", choices=("off", "on"), default=["off", "on"])
    add("--batches", nargs="+", type=int, default=[128, 32, 1])
    add("--rounds", type=int, default=1, help="timed rounds in a cell, of which the best counts")
    add("--new-tokens", type=int, default=workload.NEW_TOKENS)
    add("--whole-gpu", action="store_true", help="vLLM sizes its cache, which limits the batches")
    add("--untuned", action="store_true", help="start sooner: vLLM's prompt kernels are not tuned")
    add("--two-processes", action="store_true", help="vLLM's core runs apart, as in its server")
    add("--compiled", action="store_true", help="the caches are full: skip compiling side by side")
    add("--tiny", action="store_true", help="a tiny model, to check the benchmark itself")
    tabling = actions.add_parser("table", help="print the table of saved results")
    tabling.add_argument("files", nargs="+", type=Path)
    options = parser.parse_args(arguments)
    if options.action == "inside" and not options.command:
        parser.error("name a command to run")
    if (
        options.action == "time"
        and options.engine != "vllm"
        and (options.whole_gpu or options.untuned or options.two_processes)
    ):
        parser.error("--whole-gpu, --untuned and --two-processes are for vllm")
    return options


def chosen_setups(options: argparse.Namespace) -> list[workload.Setup]:
    if options.action == "first-token":
        return [
            workload.Setup(side, 1, True, (1,), model, prompt_tokens=workload.LONG_PROMPT_TOKENS)
            for model in options.models
            for side in options.sides
        ]
    model = "tiny" if options.tiny else "9B"
    caches = [choice == "on" for choice in options.prefix_cache]
    shapes = options.sides, options.widths, caches, options.batches
    ring_widths = adapter(options.engine).RING_WIDTHS
    setups = workload.grid(*shapes, model, ring_widths, options.whole_gpu, options.untuned)
    return [replace(setup, two_processes=options.two_processes) for setup in setups]


def measure(options: argparse.Namespace) -> int:
    setups = chosen_setups(options)
    logs = options.logs or options.out.with_name(f"{options.out.stem}-logs")
    for folder in (logs, options.out.parent):
        folder.mkdir(parents=True, exist_ok=True)
    cells, start = [], time.monotonic()
    results = report.describe_machine(options.engine) | {
        "weights": "dummy",
        "prompt_tokens": max((setup.prompt_tokens for setup in setups), default=0),
        "new_tokens": options.new_tokens,
        "untuned": options.untuned,
        "two_processes": any(setup.two_processes for setup in setups),
        "complete": False,
        "cells": cells,
    }
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        room = options.gibibytes or free_gibibytes()
        benchmark = Benchmark(
            options.engine, scratch, logs, room, options.rounds, options.new_tokens
        )
        stack.callback(lambda: print(report.table(cells), flush=True))
        stack.callback(benchmark.close)
        if not (options.compiled or options.tiny) and benchmark.fitting(setups) != setups:
            benchmark.compile(setups)
            print(f"{time.monotonic() - start:4.0f} s compiled", flush=True)
        for cell in benchmark.cells(setups):
            cells.append(cell)
            print(f"{time.monotonic() - start:4.0f} s", *(f"{k}={v}" for k, v in cell.items()))
            report.write(options.out, results)
    report.write(options.out, results | {"complete": True})
    return int(any("error" in cell for cell in cells))


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    if options.action in ("time", "first-token"):
        return measure(options)
    if options.action == "inside":
        variables = inside.environment(options.engine, options.folder)
        os.execvpe(options.command[0], options.command, variables)
    if options.action == "pack":
        print(pack(options.engine, options.folder.resolve()))
    else:
        runs = [json.loads(file.read_text()) for file in options.files]
        print(report.table([cell for run in runs for cell in run["cells"]]))
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engines are ended too
    sys.exit(main())
