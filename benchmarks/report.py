"""Redraw the plots and tables of docs/performance.md from the stored results.

A suite's table goes between the lines `<!-- table: SUITE -->` and `<!-- end -->`. Four more are
marked in the same way: `machines`, and the leads `equal_dtype`, `equal_error` and `on_prompts`.
All the times in one line of a table come from one run, except those that are marked as stated.
"""

import argparse
import itertools
import re
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import results
from benchmarks.results import Record
from benchmarks.suites import QWEN
from benchmarks.workload import DTYPE_NAMES
from hybridstate import CacheConfig

ROOT = Path(__file__).parents[1]
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
#: The suites whose peers have a state of our dtype, and the one where ours has half the bytes.
EQUAL_DTYPE, EQUAL_ERROR = ("race", "decode", "wide", "mamba2", "kda"), ("integers",)
STATED = "†"
#: These contestants are not peers. They show what one of our features costs.
BASELINES = {"chain", "widest", "without", "narrow", "pinned-copy"}
MIXERS = {"gdn": "Gated DeltaNet", "kda": "KDA", "mamba2": "Mamba2"}
#: Our variants on prompts, by their columns: those that race the peers, and features with a cost.
PROMPT_LEADS = {"ours": "lead", "ours-no-low": "lead of no-low"}
PROMPT_COSTS = {"ours-checkpoints": "checkpoints", "ours-int16": "int16"}
#: Qwen3.5-9B's recurrent layers, and the memory that the second plot gives them.
LAYERS, BUDGET = 24, 20 * 2**30


def _figure(value: float) -> str:
    return f"{value:,.1f}" if value < 1000 else f"{value:,.0f}"


def _time(cell: Record, name: str) -> str:
    result = cell["results"].get(name)
    if result is None:
        return ""
    if (time := results.time_of(cell, name)) is None:
        return "not run" if "skipped" in result else "failed"
    if "stated" in result:
        return _figure(time) + STATED
    return _figure(time)


def _rivals(cell: Record) -> dict[str, float]:
    """The times of all contestants but our own variants, and but those whose result was wrong."""
    times = {name: results.time_of(cell, name) for name in cell["results"]}
    return {name: time for name, time in times.items() if time and not name.startswith("ours")}


def _lead(cell: Record, name: str = "ours") -> float:
    return min(_rivals(cell).values()) / results.time_of(cell, name)


def _spread(leads: list[float]) -> dict[str, str]:
    return {
        "cells": str(len(leads)),
        "mean lead": f"{statistics.geometric_mean(leads):.2f}",
        "least": f"{min(leads):.2f}",
        "most": f"{max(leads):.2f}",
    }


def _row(cell: Record, contestants: list[str]) -> dict[str, str]:
    row = {"cell": cell["name"]}
    if "state" in cell:
        facts = "state", "peers' state", "gate", "width", "max_width", "heads", "batch"
        row = {name: str(cell[name]) for name in facts if name in cell}
        row |= {"rows": cell["shape"]} if cell["shape"] != "chain" else {}
        row["floor"] = _figure(cell["floor_bytes"] / cell["machine"]["copy_bytes_per_us"])
    row |= {name: _time(cell, name) for name in contestants}
    if (ours := results.time_of(cell, "ours")) and (rivals := _rivals(cell)):
        if BASELINES.issuperset(rivals):
            row["ours ÷ baseline"] = f"{ours / min(rivals.values()):.2f}"
        else:
            row["lead"] = f"{_lead(cell):.2f}"
    for key, title in (("device_bytes", "GPU bytes"), ("python_bytes", "Python bytes")):
        if key in (result := cell["results"].get("ours", {})):
            row[title] = f"{result[key]:,}"
    return row


def _errors(cells: list[Record], contestants: list[str]) -> str:
    ranges = []
    for name in contestants:
        found = [cell["results"].get(name, {}).get("error") for cell in cells]
        if errors := sorted(error for error in found if error is not None):
            ends = dict.fromkeys(f"{error:.1e}" for error in (errors[0], errors[-1]))
            ranges.append(f"{' to '.join(ends)} for `{name}`")
    return f"The error of the output is {'; '.join(ranges)}.\n\n" if ranges else ""


def _markdown(rows: list[dict[str, str]]) -> str:
    titles = list(dict.fromkeys(title for row in rows for title in row))
    lines = [titles, ["---"] * len(titles), *([row.get(t, "") for t in titles] for row in rows)]
    return "\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"


def _stated(cells: list[Record]) -> str:
    sources = {
        f"{STATED} The time of `{name}` is stated: it was {result['stated']}.\n\n"
        for cell in cells
        for name, result in cell["results"].items()
        if "stated" in result
    }
    return "".join(sorted(sources))


def _drift_table(cell: Record) -> str:
    return _markdown(
        [
            {"contestant": name, **results.drift_figures(result)}
            if "errors" in result
            else {"contestant": f"{name} ({_time(cell, name)})"}
            for name, result in cell["results"].items()
        ]
    )


def _prompts_row(cell: Record, contestants: list[str]) -> dict[str, str]:
    pack = cell["name"].removeprefix(f"{cell['mixer']} h{cell['heads']} ")
    row = {"heads": cell["heads"], "prompts": pack} | {n: _time(cell, n) for n in contestants}
    for name, title in PROMPT_LEADS.items():
        if results.time_of(cell, name) and _rivals(cell):
            row[title] = f"{_lead(cell, name):.2f}"
    for name, title in PROMPT_COSTS.items():
        if (time := results.time_of(cell, name)) and (ours := results.time_of(cell, "ours")):
            row[title] = f"{round(100 * (time / ours - 1)):+}%"
    return row


def _by_mixer(cells: list[Record]) -> dict[str, list[Record]]:
    return {
        name: own
        for kind, name in MIXERS.items()
        if (own := [c for c in cells if c["mixer"] == kind])
    }


def _prompts_tables(cells: list[Record]) -> str:
    text = "\n"
    for mixer, own in _by_mixer(cells).items():
        names = list(dict.fromkeys(n for c in own for n in c["results"] if n not in PROMPT_COSTS))
        rows = [_prompts_row(cell, names) for cell in own]
        text += f"### {mixer}'s prompts\n{_markdown(rows)}{_errors(own, names)}"
    return text


def table(cells: list[Record]) -> str:
    """One suite in Markdown, with its errors below."""
    if cells[0]["suite"] == "prompts":
        return _prompts_tables(cells)
    if cells[0]["suite"] == "drift":
        return _drift_table(cells[0])
    contestants = list(dict.fromkeys(name for cell in cells for name in cell["results"]))
    rows = [_row(cell, contestants) for cell in cells]
    return _markdown(rows) + _stated(cells) + _errors(cells, contestants)


def _leads_row(title: dict[str, str], cells: list[Record]) -> dict[str, str]:
    fastest = {min(rivals, key=rivals.get) for rivals in map(_rivals, cells)}
    found = [(name, result) for cell in cells for name, result in cell["results"].items()]
    stated = {name for name, result in found if "stated" in result}
    row = title | _spread(list(map(_lead, cells)))
    row["fastest peers"] = ", ".join(name + STATED * (name in stated) for name in sorted(fastest))
    absent = {name for cell in cells for name in cell["results"] if not results.time_of(cell, name)}
    return row | ({"peers without a time": ", ".join(sorted(absent))} if absent else {})


def leads_table(suites: tuple[str, ...], cells: list[Record]) -> str:
    """The geometric mean of our lead over the fastest peer, for each suite and state."""
    raced = [c for c in cells if results.time_of(c, "ours") and set(_rivals(c)) - BASELINES]
    rows = []
    for suite in suites:
        own = [cell for cell in raced if cell["suite"] == suite]
        states = dict.fromkeys(cell["state"] for cell in own)
        for state in states:
            group = [cell for cell in own if cell["state"] == state]
            facts = "suite", "state", "peers' state"
            title = {name: group[0][name] for name in facts if name in group[0]}
            rows.append(_leads_row(title, group))
        if len(states) > 1 and suite in EQUAL_DTYPE:
            rows.append(_leads_row({"suite": suite, "state": "all"}, own))
    return _markdown(rows) + _stated([cell for cell in raced if cell["suite"] in suites])


def prompt_leads_table(cells: list[Record]) -> str:
    raced = [cell for cell in cells if cell["suite"] == "prompts" and _rivals(cell)]
    rows = []
    for (mixer, own), name in itertools.product(_by_mixer(raced).items(), PROMPT_LEADS):
        if leads := [_lead(cell, name) for cell in own if results.time_of(cell, name)]:
            rows.append({"mixer": mixer, "contestant": name} | _spread(leads))
    return _markdown(rows)


def machines_table(cells: list[Record]) -> str:
    """Each machine with its versions, once, and the suites that it ran."""
    suites: dict[tuple[str, str], set[str]] = {}
    for cell in cells:
        machine = cell["machine"]
        gpu = machine["gpu"] if cell["suite"] != "cpu" else None
        hardware = gpu or "{cpu} ({cpu_cores} cores)".format(**machine)
        versions = ", ".join(map(" ".join, machine["versions"].items()))
        suites.setdefault((hardware, versions), set()).add(cell["suite"])
    return _markdown(
        [
            {"hardware": hardware, "versions": versions, "suites": ", ".join(sorted(names))}
            for (hardware, versions), names in suites.items()
        ]
    )


SUMMARIES = {
    "machines": machines_table,
    "equal_dtype": partial(leads_table, EQUAL_DTYPE),
    "equal_error": partial(leads_table, EQUAL_ERROR),
    "on_prompts": prompt_leads_table,
}


def fill(page: str, cells: list[Record]) -> str:
    """`page` with a fresh table between each pair of markers whose suite has results."""

    def refill(match: re.Match[str]) -> str:
        if match[2] in SUMMARIES:
            return match[1] + SUMMARIES[match[2]](cells) + match[3]
        suite = [cell for cell in cells if cell["suite"] == match[2]]
        return match[1] + table(suite) + match[3] if suite else match[0]

    return MARKED.sub(refill, page)


def _style(axes: Any, ticks: list[int], x_label: str, y_label: str, title: str) -> None:
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.set_xticks(ticks, map(str, ticks))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.set(xlabel=x_label, ylabel=y_label, title=title)


def plot_times(figure: Any, cells: list[Record]) -> None:
    cells = [cell for cell in cells if cell["heads"] == cells[0]["heads"]]
    panels = sorted({(cell["state"], cell["width"]) for cell in cells}, reverse=True)
    names = list(dict.fromkeys(name for cell in cells for name in cell["results"]))
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    lines = {}
    for axes, (state, width) in zip(grid, panels, strict=True):
        own = [cell for cell in cells if (cell["state"], cell["width"]) == (state, width)]
        own.sort(key=lambda cell: cell["batch"])
        for number, name in enumerate(names):
            points = [(c["batch"], time) for c in own if (time := results.time_of(c, name))]
            if points:
                style = {"color": f"C{number}", "linewidth": 2.5 if name == "ours" else 1.2}
                label = "hybridstate" if name == "ours" else name
                if any("stated" in cell["results"].get(name, {}) for cell in own):
                    label, style["linestyle"] = f"{name} (stated)", "--"
                (lines[label],) = axes.plot(*zip(*points, strict=True), marker=".", **style)
        y_label = "µs per layer and step" if axes is grid[0] else ""
        _style(axes, [c["batch"] for c in own], "batch", y_label, f"{state} state, width {width}")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"Gated DeltaNet, a whole speculative step, {cells[0]['machine']['gpu']}")


def plot_requests(figure: Any) -> None:
    """The counts come from the memory plan, which is exact, so nothing is measured."""
    axes, widths = figure.subplots(), [2, 4, 8, 16, 32]
    for dtype, line in ((torch.float32, "-"), (torch.bfloat16, "--")):
        for number, rollback in enumerate(("ring", "snapshot")):
            config = CacheConfig(QWEN, range(LAYERS), state_dtype=dtype, rollback=rollback)
            counts = [replace(config, max_width=w).fit(BUDGET).max_requests for w in widths]
            label = f"{rollback}, {DTYPE_NAMES[dtype]} state"
            axes.plot(widths, counts, f"C{number}.{line}", label=label)
            for width, count in zip(widths, counts, strict=True):
                axes.annotate(count, (width, count), (0, 4), textcoords="offset points", size=8)
    title = f"Qwen3.5-9B's recurrent layers in {BUDGET // 2**30} GiB"
    _style(axes, widths, "width", "requests that fit", title)
    axes.legend(frameon=False)


def draw(cells: list[Record], docs: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SystemExit('the plots need matplotlib: pip install ".[benchmarks]"') from None
    figure = Figure((6, 4), layout="constrained")
    plot_requests(figure)
    figure.savefig(docs / "requests-by-width.png", dpi=110)
    if race := [cell for cell in cells if cell["suite"] == "race"]:
        figure = Figure((11, 4), layout="constrained")
        plot_times(figure, race)
        figure.savefig(docs / "time-by-batch.png", dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks" / "results")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs")
    args = parser.parse_args(argv)
    cells, page = results.read(args.results), args.docs / "performance.md"
    if not cells:
        parser.error(f"there are no results; run python -m benchmarks --out {args.results}")
    if not page.exists():
        parser.error(f"there is no {page}; name its folder with --docs")
    text = page.read_text(encoding="utf-8")
    page.write_text(fill(text, cells), encoding="utf-8")
    draw(cells, args.docs)
    marked, measured = {m[2] for m in MARKED.finditer(text)}, {cell["suite"] for cell in cells}
    for suite in sorted((marked ^ measured) - set(SUMMARIES)):
        print(f"{suite} has " + ("no results" if suite in marked else f"no markers in {page.name}"))


if __name__ == "__main__":
    main()
