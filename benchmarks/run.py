"""The command: choose cells, compile side by side, then time one contestant at a time."""

import argparse
import os
import queue
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import results
from benchmarks.children import TIMED_OUT, Child, Result
from benchmarks.peers import tuning
from benchmarks.suites import SUITES, Cell, Measure

try:
    from tqdm import tqdm
except ImportError:
    raise SystemExit('the benchmarks need tqdm: pip install ".[benchmarks]"') from None

MAX_WORKERS = 16
#: Suites that are programs of their own, with their own files. They come last.
SCRIPTS = ("accuracy", "generation")
ALL_SUITES = (*SUITES, *SCRIPTS)
Chosen = list[tuple[str, Cell]]
#: Failures that may come only from compiling side by side, and so deserve a second try.
CROWDING = re.compile(r"out of memory|alloc|died", re.IGNORECASE)
#: Contestants whose kernels are compiled for each shape, and kept only in memory.
CUTE = ("flashinfer", "flashinfer-bf16", "sglang-fused")
#: These are kept only in memory too, but serve any number of tokens.
CUTE_PROMPTS = ("flashinfer-whole", "flashinfer-split")
#: Contestants that try many candidates for each kernel.
TUNED = ("fla", "fla-vk", "vllm-ssd", "sglang-ssd")


class Call(NamedTuple):
    """One call that compiles."""

    label: str
    #: The `identity` of the measurement that it prepares.
    key: str
    run: partial


def identity(measure: Measure) -> str:
    """Cells that hold the same measurement, as race and integers do, share one result."""
    return repr(measure)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Time hybridstate beside the peers that `python -m benchmarks.peers` fetched.",
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(ALL_SUITES)} (default: all)")
    add("--out", type=Path, help="the folder for this run's JSON file")
    add("--cells", default="", metavar="REGEX", help="only cells whose name matches: 'w8.*b64'")
    add("--only", nargs="+", default=["*"], metavar="NAME", help="contestants: ours 'sglang*'")
    add("--compile", action="store_true", help="first compile in parallel, which saves minutes")
    add("--jobs", type=int, default=min(MAX_WORKERS, os.cpu_count() or 1), help="for --compile")
    add("--repeats", type=int, default=5, help="the most timed passes; the median is kept")
    add("--timeout", type=float, default=300, help="seconds for one contestant in one cell")
    add("--list", action="store_true", help="only print the chosen cells and contestants")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.suites if name not in ALL_SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(ALL_SUITES)}")
    if not (args.repeats > 0 and args.timeout > 0 and 0 < args.jobs <= MAX_WORKERS):
        parser.error(f"--repeats and --timeout must be positive, and --jobs 1 to {MAX_WORKERS}")
    narrowed = args.cells or args.only != ["*"]
    suites = args.suites or list(SUITES if narrowed else ALL_SUITES)
    args.scripts = [name for name in SCRIPTS if name in suites]
    if args.scripts and not (args.out or args.list):
        parser.error(f"{' and '.join(args.scripts)} need --out; give it, or name other suites")
    try:
        args.chosen = choose([name for name in suites if name in SUITES], args.cells, args.only)
    except re.error as error:
        parser.error(f"--cells is not a regular expression: {error}")
    if not (args.chosen or args.scripts):
        parser.error("no cell matches --cells and --only; --list alone shows them all")
    return args


def choose(suites: list[str], pattern: str, only: list[str]) -> Chosen:
    chosen = []
    for suite in dict.fromkeys(suites):
        for cell in SUITES[suite]():
            kept = {
                name: measure
                for name, measure in cell.contestants.items()
                if any(fnmatch(name, wanted) for wanted in only)
            }
            if kept and re.search(pattern, cell.name):
                chosen.append((suite, replace(cell, contestants=kept)))
    return chosen


def compile_jobs(chosen: Chosen) -> list[list[Call]]:
    """Calls that compile, grouped so that a kernel is compiled by one child. Slowest first."""
    jobs: dict[tuple, list[Call]] = {}
    seen = set()
    for suite, cell in chosen:
        for name, measure in cell.contestants.items():
            if (key := identity(measure)) in seen:
                continue
            seen.add(key)
            call = Call(f"{suite} {cell.name} {name}", key, partial(measure, repeats=0))
            if name in TUNED:
                for share in range(tuning.SHARES):
                    part = call._replace(run=partial(call.run, share=share))
                    jobs.setdefault((0, 0, suite, cell.kernels, name, share), []).append(part)
            elif name in CUTE_PROMPTS:
                jobs.setdefault((-1, 0, cell.kernels, name), []).append(call)
            elif name in CUTE:
                jobs[2, 0, key] = [call]
            else:
                rank = 3 if name.startswith(("sglang", "vllm", "flashinfer")) else 1
                owner = name.removesuffix("-waiting")
                group = (rank, -cell.facts.get("width", 0), suite, cell.kernels, owner)
                jobs.setdefault(group, []).append(call)
    return [jobs[group] for group in sorted(jobs, key=lambda group: group[:2])]


def compile_all(
    chosen: Chosen, children: list[Child]
) -> tuple[dict[str, Child], dict[str, Result]]:
    """By `identity`: the child that compiled each measurement, and failures that would recur."""
    waiting: queue.SimpleQueue = queue.SimpleQueue()
    jobs, homes, failures = compile_jobs(chosen), {}, {}
    for job in [*jobs, *[None] * len(children)]:
        waiting.put(job)

    def work(child: Child) -> None:
        for job in iter(waiting.get, None):
            hung = None
            for call in job:
                homes[call.key], result = child, hung or child.run(call.run)
                bar.update()
                if reason := result.get("failed"):
                    bar.write(f"compiling {call.label}: {reason[:200]}")
                    hung = result if reason.startswith(TIMED_OUT) else None
                    if not CROWDING.search(reason):
                        failures[call.key] = result

    with _bar(sum(map(len, jobs)), "compiling") as bar, ThreadPoolExecutor(len(children)) as pool:
        list(pool.map(work, children))
    return homes, failures


def _bar(total: int, name: str) -> tqdm:
    return tqdm(total=total, desc=name, leave=False, disable=None)


def measure_all(chosen: Chosen, args: argparse.Namespace) -> list[results.Record]:
    machine, start = results.describe_machine(), time.perf_counter()
    print(machine["gpu"] or machine["cpu"], *map(" ".join, machine["versions"].items()), sep=", ")
    path = args.out and args.out / f"{re.sub(r'[-:]', '', machine['date'][:19])}.json"
    children = [Child(args.timeout) for _ in range(args.jobs if args.compile else 1)]
    records: list[results.Record] = []
    try:
        homes, known = compile_all(chosen, children) if args.compile else ({}, {})
        compiled = time.perf_counter()
        with _bar(sum(len(cell.contestants) for _, cell in chosen), "timing") as bar:
            for suite, cell in chosen:
                found = {}
                for name, measure in cell.contestants.items():
                    if (key := identity(measure)) not in known:
                        # Triton's kernels are on the disk by now, where any child finds them.
                        moves = cell.shares_answer and name not in CUTE_PROMPTS
                        child = children[0] if moves else homes.get(key, children[0])
                        known[key] = child.run(partial(measure, repeats=args.repeats))
                    found[name] = known[key]
                    bar.update()
                for name, result in cell.stated.items():
                    found[name] = results.on_machine(result, machine)
                about = {"suite": suite, "name": cell.name, **cell.facts}
                targets = list(map(asdict, cell.targets))
                records.append({**about, "targets": targets, "results": found})
                if path:
                    results.write(path, machine, records)
                bar.write(results.line(records[-1]))
    finally:
        for child in children:
            child.close()
    for mean in results.means(records):
        print(mean)
    print(f"compiling {compiled - start:.0f} s, timing {time.perf_counter() - compiled:.0f} s")
    print("microseconds per layer[/on the wall clock] (error); " + str(path or "no --out given"))
    return records


def report_problems(records: list[results.Record]) -> bool:
    """Print each reason for a missing result once. True if anything failed or was wrong."""
    problems: dict[str, str] = {}
    failed = False
    for cell in records:
        for name, result in cell["results"].items():
            failed |= "failed" in result or results.is_wrong(result)
            if reason := result.get("failed", result.get("skipped")):
                problems.setdefault(reason[:300], f"{cell['suite']} {cell['name']} {name}")
    for reason, first in problems.items():
        print(f"{first}: {reason}")
    return failed


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    chosen, scripts = args.chosen, args.scripts
    if args.list:
        cells = [f"{suite} {cell.name:24} {' '.join(cell.contestants)}" for suite, cell in chosen]
        print(*cells, *scripts, sep="\n")
        return 0
    if not torch.cuda.is_available():
        chosen = [pair for pair in chosen if not pair[1].needs_gpu]
        scripts = [name for name in scripts if name != "generation"]
        if (chosen, scripts) != (args.chosen, args.scripts):
            print("There is no GPU, so every suite but cpu and accuracy is left out.")
    if args.out:
        try:
            args.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SystemExit(f"--out must be a folder that can be written: {error}") from None
    failed = report_problems(measure_all(chosen, args)) if chosen else not scripts
    for name in scripts:
        out = args.out.resolve() / f"{name}.json"
        command = [sys.executable, "-m", f"benchmarks.{name}", "--out", out]
        failed |= subprocess.run(command, cwd=Path(__file__).parents[1]).returncode != 0
    return int(failed)
