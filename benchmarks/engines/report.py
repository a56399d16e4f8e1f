"""The throughput benchmark's results, as JSON and as a table."""

import importlib.metadata
import json
import platform
import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.engines import adapter
from benchmarks.engines.workload import FIRST_TOKEN_SIDES, SIDES

RATIOS = (("plugin", "stock"), ("plugin", "ring"), ("int16", "stock"))


def describe_machine(engine: str) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    ours = ("hybridstate", "hybridstate_checkout")
    for name in (*adapter(engine).DISTRIBUTIONS, *ours, "torch", "triton", "transformers"):
        for found in importlib.metadata.distributions(name=name):
            versions.setdefault(name, found.version)
    gpu = None
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        gpu, versions["driver"] = subprocess.check_output(query, text=True).strip().split(", ")
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return {"date": date, "engine": engine, "gpu": gpu, "versions": versions}


def write(path: Path, report: dict[str, Any]) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(report, indent=1) + "\n")
    partial.replace(path)


def table(cells: list[dict[str, Any]]) -> str:
    """Tokens per second of each side, then the ratios. int16 has columns only if it was timed."""
    if any(cell.get("new_tokens") == 1 for cell in cells):
        return first_token_table(cells)
    if any("room" in cell for cell in cells):
        return room_table(cells)
    rows: dict[tuple[bool, int, int], dict[str, float | None]] = {}
    for cell in cells:
        row = rows.setdefault((cell["prefix_cache"], cell["width"], cell["batch"]), {})
        row[cell["side"]] = 0 if "no_room" in cell else cell.get("tokens_per_second")
    sides = [side for side in SIDES if side != "int16" or any(side in r for r in rows.values())]
    ratios = [pair for pair in RATIOS if pair[0] in sides]
    heads = ["prefix cache", "width", "batch", *sides, *map(" / ".join, ratios)]
    lines = []
    for (cache, width, batch), row in sorted(rows.items()):
        words = {None: "failed", 0: "no room"}
        texts = {side: words.get(speed) or f"{speed:,.0f}" for side, speed in row.items()}
        line = [
            "on" if cache else "off",
            str(width),
            str(batch),
            *(texts.get(s, "") for s in sides),
        ]
        for pair in ratios:
            ours, theirs = map(row.get, pair)
            line.append(f"{ours / theirs:.2f}×" if ours and theirs else "")
        lines.append(line)
    return markdown(heads, lines)


def room_table(cells: list[dict[str, Any]]) -> str:
    """For engines that had the whole GPU: the requests that fit, and the speed with that batch."""
    heads = ["prefix cache", "width", "side", "most requests", "room", "batch", "tokens/s"]
    lines = []
    for cell in cells:
        counts = [cell.get(key) for key in ("most_requests", "room", "batch", "tokens_per_second")]
        texts = ["failed" if count is None else f"{count:,.0f}" for count in counts]
        cache = "on" if cell["prefix_cache"] else "off"
        lines.append([cache, str(cell["width"]), cell["side"], *texts])
    return markdown(heads, lines)


def first_token_table(cells: list[dict[str, Any]]) -> str:
    """Milliseconds from a request to its first token."""
    rows: dict[str, dict[str, str]] = {}
    for cell in cells:
        speed = cell.get("tokens_per_second")
        rows.setdefault(cell["model"], {})[cell["side"]] = (
            f"{1e3 / speed:.1f}" if speed else "failed"
        )
    sides = [side for side in FIRST_TOKEN_SIDES if any(side in row for row in rows.values())]
    lines = [[model, *(row.get(side, "") for side in sides)] for model, row in rows.items()]
    return markdown(["model", *sides], lines)


def markdown(heads: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (heads, ["---"] * len(heads), *lines))
