"""Results as data: one JSON file per run, with the machine and the versions."""

import importlib.metadata
import json
import os
import platform
import statistics
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from benchmarks import peers
from benchmarks.timing import copy_bandwidth

Record = dict[str, Any]
#: A contestant with a larger error computes something else, and its time proves nothing.
MAX_ERROR = 0.03


def describe_machine() -> Record:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "transformers"):
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    machine: Record = {"gpu": None, "cpu": _cpu_name(), "cpu_cores": os.cpu_count()}
    if torch.cuda.is_available():
        machine |= {"gpu": torch.cuda.get_device_name(), "copy_bytes_per_us": copy_bandwidth()}
        torch.cuda.empty_cache()
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return {"date": date, **machine, "versions": versions | peers.installed()}


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def write(path: Path, machine: Record, cells: list[Record]) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps({"machine": machine, "cells": cells}, indent=1) + "\n")
    partial.replace(path)


def read(folder: Path) -> list[Record]:
    """The newest measurement of each cell in the folder's files, each with its "machine"."""
    runs = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    newest = {}
    ours = [run for run in runs if "machine" in run]  # the scripts' files have their own form
    for run in sorted(ours, key=lambda run: run["machine"]["date"]):
        for cell in run["cells"]:
            newest[cell["suite"], cell["name"]] = {**cell, "machine": run["machine"]}
    return list(newest.values())


def on_machine(stated: Record, machine: Record) -> Record:
    """A stated result, unless it was measured on another kind of GPU."""
    if stated["gpu"] in (machine["gpu"] or ""):
        return stated
    return {"skipped": f"its time is stated only for an {stated['gpu']}"}


def is_wrong(result: Record) -> bool:
    return max(result.get("error", 0), result.get("state_error", 0)) > MAX_ERROR


def time_of(cell: Record, contestant: str) -> float | None:
    result = cell["results"].get(contestant, {})
    return None if is_wrong(result) else result.get("us")


def ratio(cell: Record, target: Record) -> float | None:
    """How many times faster the subject is than the fastest of those that it is held against."""
    others = [time_of(cell, name) for name in target["against"]] or [target["budget_us"]]
    ours, best = time_of(cell, target["subject"]), min(filter(None, others), default=None)
    return best / ours if best and ours else None


def _has_more_error(cell: Record, target: Record) -> bool:
    times = {name: time for name in target["against"] if (time := time_of(cell, name))}
    ours, fastest = (
        cell["results"][name] for name in (target["subject"], min(times, key=times.get))
    )
    return ours["error"] > fastest["error"]


def verdict(cell: Record, target: Record) -> str:
    achieved = ratio(cell, target)
    if achieved is None or target["ratio"] is None:
        return ""
    if achieved < target["ratio"]:
        return "missed"
    if target.get("no_more_error") and _has_more_error(cell, target):
        return "missed on error"
    return "met" if all(time_of(cell, name) for name in target["against"]) else "incomplete"


def means(cells: list[Record]) -> list[str]:
    """A line for each geometric mean that the targets ask for."""
    groups: dict[tuple[str, float], list[tuple[Record, Record]]] = {}
    for cell in cells:
        for target in cell["targets"]:
            if target.get("mean") and ratio(cell, target):
                groups.setdefault((cell["suite"], target["mean"]), []).append((cell, target))
    lines = []
    for (suite, aim), pairs in groups.items():
        ratios = [ratio(*pair) for pair in pairs]
        states = " and ".join(dict.fromkeys(cell["state"] for cell, _ in pairs))
        whole = all(time_of(cell, name) for cell, target in pairs for name in target["against"])
        lines.append(
            f"{suite}, {states}: {statistics.geometric_mean(ratios):.2f}x for {aim:.2f} in the "
            f"geometric mean of {len(ratios)} cells, and {min(ratios):.2f}x at least"
            + ("" if whole else "; some peers are missing")
        )
    return lines


def line(cell: Record) -> str:
    """One cell for a terminal: each time with its error in brackets, then the ratios."""
    parts = []
    for name, result in cell["results"].items():
        text = "skipped" if "skipped" in result else "FAILED"
        if "us" in result:
            text = f"{result['us']:.1f}" + (
                f"/{result['wall_us']:.0f}" if "wall_us" in result else ""
            )
            text += f" ({result['error']:.1e})" if "error" in result else ""
            text += " (stated)" if "stated" in result else ""
            text += "" if time_of(cell, name) else " WRONG"
        elif "errors" in result:
            text = ", ".join(drift_figures(result).values())
        parts.append(f"{name} {text}")
    for target in cell["targets"]:
        if (achieved := ratio(cell, target)) is not None:
            aim = f" for {target['ratio']:.2f} {verdict(cell, target)}" if target["ratio"] else ""
            parts.append(f"{achieved:.2f}x{aim}")
    separator = "\n    " if cell["suite"] == "drift" else " | "
    return f"{cell['suite']} {cell['name']:20} " + separator.join(parts)


def drift_figures(result: Record) -> dict[str, str]:
    """By speed of decay: the error, and in brackets its part beyond the output's rounding."""
    return {
        speed: f"{error:.2e} ({result['beyond_rounding'][speed]:.1e})"
        for speed, error in result["errors"].items()
    }
