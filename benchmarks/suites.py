"""Every cell: what is measured, who takes part, and the ratios that we aim for."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from benchmarks import cpu, prompts
from benchmarks.host import measure_host
from benchmarks.offload import measure_offload
from benchmarks.peers import fla, flashinfer, sglang
from benchmarks.steps import measure_steps
from benchmarks.workload import DTYPE_NAMES, Case
from hybridstate import GatedDelta, KimiDelta, Mamba2

QWEN = GatedDelta(16, 32, 128, 128)  # Qwen3.5-9B
QWEN_RANK = GatedDelta(4, 16, 128, 128)  # one of four ranks of Qwen3.5-397B
NEMOTRON = Mamba2(64, 64, 128, 8)  # Nemotron 3 Nano, of the Nemotron-H family
KIMI = KimiDelta(32, 128, 128)  # Kimi Linear

#: Takes `repeats`, of which 0 only compiles. Returns figures by name, the time as "us".
Measure = Callable[..., dict[str, Any]]


@dataclass(frozen=True)
class Target:
    """The fastest of `against`, or `budget_us`, over the time of `subject`: at least `ratio`."""

    subject: str
    against: tuple[str, ...]
    ratio: float | None
    budget_us: float | None = None


@dataclass(frozen=True)
class Cell:
    name: str
    contestants: dict[str, Measure]
    targets: list[Target]
    #: Cells of a suite with the same `kernels` compile the same code.
    kernels: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    needs_gpu: bool = True


def _with_autotuning(measure: Measure, *, share: int = 0, repeats: int = 5) -> dict[str, Any]:
    with fla.autotuning(None if repeats else share):
        return measure(repeats=repeats)


def _step_cell(
    case: Case, others: dict[str, Measure], targets: list[Target], label: str = ""
) -> Cell:
    state, heads = DTYPE_NAMES[case.state_dtype], f"{case.mixer.key_heads}/{case.mixer.value_heads}"
    kernels = f"{state} w{case.width} h{heads}"
    facts = {"state": state, "width": case.width, "heads": heads, "batch": case.batch}
    return Cell(
        f"{kernels} b{case.batch} {label}".strip(),
        {"ours": partial(measure_steps, case), **others},
        targets,
        kernels + label,
        {**facts, "shape": case.shape, "floor_bytes": case.floor_bytes},
    )


def _peers(case: Case, kinds: dict[str, Any]) -> dict[str, Measure]:
    return {name: partial(measure_steps, case, kind) for name, kind in kinds.items()}


def _race_cases(dtype: torch.dtype) -> Iterator[tuple[Case, dict[str, Measure]]]:
    """Each case with a state of this dtype, and the peers that can run it."""
    shapes = [(QWEN, 1), (QWEN, 8), (QWEN, 64), (QWEN, 256), (QWEN_RANK, 32)]
    kinds: dict[str, Any] = {
        "sglang-snapshot": sglang.Snapshot,
        "sglang-refold": sglang.Refold,
        "sglang-ring": sglang.Ring,
    }
    if dtype == torch.bfloat16:
        kinds["flashinfer"] = flashinfer.Ring
    for width, (mixer, batch) in itertools.product((4, 8), shapes):
        case = Case(mixer, batch, width, dtype, layers=24 if batch <= 64 else 6)
        yield case, _peers(case, kinds)


def race() -> Iterator[Cell]:
    for dtype in (torch.float32, torch.bfloat16):
        for case, peers in _race_cases(dtype):
            ratio = 1.25 if dtype == torch.bfloat16 else {4: 1.55, 8: 2.3}[case.width]
            target = Target("ours", tuple(peers), ratio if case.batch >= 32 else 1.4)
            yield _step_cell(case, peers, [target])


def integers() -> Iterator[Cell]:
    """Integer states beside the peers with twice the bytes, and beside our own 16-bit floats."""
    for dtype, theirs, floats, least_batch, ratio in (
        (torch.int16, torch.float32, torch.float16, 1, 2.2),
        (torch.int8, torch.bfloat16, torch.bfloat16, 64, 1.4),
    ):
        for case, peers in _race_cases(theirs):
            if case.batch >= least_batch:
                name = f"ours-{DTYPE_NAMES[floats]}"
                others = {name: partial(measure_steps, replace(case, state_dtype=floats)), **peers}
                targets = [Target("ours", tuple(peers), ratio), Target("ours", (name,), 1.0)]
                ours = replace(case, state_dtype=dtype)
                if dtype == torch.int8:  # A shorter ring has fewer bytes, but rounds more often.
                    others["ours-history16"] = partial(measure_steps, ours, history=16)
                yield _step_cell(ours, others, targets)


def decode() -> Iterator[Cell]:
    for batch in (1, 8, 32, 64, 256):
        case = Case(QWEN, batch, 1, layers=24 if batch <= 64 else 6, steps=sglang.RING_LENGTH)
        others = _peers(case, {"sglang": sglang.Decode, "sglang-ring": sglang.RingDecode})
        for name, values_first in (("fla", False), ("fla-vk", True)):
            measure = partial(measure_steps, case, fla.Decode, values_first=values_first)
            others[name] = partial(_with_autotuning, measure)
        target = Target("ours", ("sglang", "fla", "fla-vk"), 1.0 if batch >= 8 else None)
        yield _step_cell(case, others, [target])


def trees() -> Iterator[Cell]:
    for width, batch in itertools.product((8, 16), (8, 64)):
        case = Case(QWEN, batch, width, shape="tree")
        chain = partial(measure_steps, replace(case, shape="shallow"))
        yield _step_cell(case, {"chain": chain}, [Target("ours", ("chain",), 1 / 1.15)], "tree")
    for width in (8, 16):
        case = Case(QWEN, 64, width, shape="ragged")
        widest = partial(measure_steps, replace(case, shape="chain"))
        yield _step_cell(case, {"widest": widest}, [Target("ours", ("widest",), 1.0)], "ragged")


def prompt_cells() -> Iterator[Cell]:
    packs = {f"1 x {length}": (length,) for length in (512, 2048, 8192, 16384)}
    packs |= {f"{count} x {16384 // count}": (16384 // count,) * count for count in (4, 32)}
    packs["8 uneven"] = (517, 3001, 730, 6100, 1290, 2222, 905, 1619)
    for name, lengths in packs.items():
        measure = partial(prompts.measure_prompts, prompts.Prompts(QWEN, lengths))
        contestants = {
            "ours": measure,
            "ours-no-low": partial(measure, low_parts=False),
            "fla": partial(_with_autotuning, partial(measure, prompts.chunked)),
        }
        targets = [Target("ours", ("fla",), 0.6), Target("ours-no-low", ("fla",), 1.0)]
        yield Cell(name, contestants, targets, facts={"tokens": sum(lengths)})


def host() -> Iterator[Cell]:
    modes = {"ours": "eager", "ours-list": "list", "ours-graph": "graph"}
    for requests in (256, 2560):
        contestants = {name: partial(measure_host, requests, mode) for name, mode in modes.items()}
        contestants["ours-changing"] = partial(measure_host, requests, changing=True)
        targets = [Target(name, (), 1.0, 150 * requests / 256) for name in contestants]
        yield Cell(f"{requests} requests", contestants, targets)


def cpu_cells() -> Iterator[Cell]:
    for name, batch, width, kernel in (
        ("verify w4 b1", 1, 4, "recurrent"),  # the faster of its two kernels at this width
        ("verify w4 b8", 8, 4, "recurrent"),
        ("prompt 1 x 1024", 1, 1024, "chunk"),
    ):
        measure = partial(cpu.measure_cpu, QWEN, batch, width)
        others = {"transformers": partial(measure, cpu.transformers_layer, kernel=kernel)}
        target = Target("ours", tuple(others), 1.0)
        yield Cell(name, {"ours": measure, **others}, [target], needs_gpu=False)


def mamba2() -> Iterator[Cell]:
    case = Case(NEMOTRON, 64, 4)
    others = _peers(
        case, {"sglang-snapshot": sglang.Snapshot, "sglang-ring": flashinfer.Mamba2Ring}
    )
    targets = [Target("ours", ("sglang-snapshot",), 2.0), Target("ours", ("sglang-ring",), 1.0)]
    yield _step_cell(case, others, targets)


def kda() -> Iterator[Cell]:
    for width in (4, 8):
        case = Case(KIMI, 64, width, layers=8)
        others = {
            "ours-snapshot": partial(measure_steps, case, rollback="snapshot"),
            **_peers(case, {"sglang-snapshot": sglang.Snapshot, "sglang-refold": sglang.Refold}),
        }
        snapshots = Target("ours", ("ours-snapshot", "sglang-snapshot"), 1.5)
        yield _step_cell(case, others, [snapshots, Target("ours", ("sglang-refold",), None)])


def checkpoints() -> Iterator[Cell]:
    for width, batch in itertools.product((4, 8), (8, 64)):
        case = Case(QWEN, batch, width)
        plain = partial(measure_steps, case)
        marked = partial(plain, checkpoint_interval=64, num_checkpoints=2 * case.turns * batch)
        target = Target("ours", ("without",), 1 / 1.1)
        yield _step_cell(case, {"ours": marked, "without": plain}, [target])


def offload() -> Iterator[Cell]:
    for count, (name, outward) in itertools.product((1, 16), (("to", True), ("from", False))):
        measure = partial(measure_offload, QWEN, count, outward)
        contestants = {"ours": measure, "pinned-copy": partial(measure, plain=True)}
        yield Cell(f"{count} {name} the host", contestants, [Target("ours", ("pinned-copy",), 0.8)])


SUITES: dict[str, Callable[[], Iterator[Cell]]] = {
    "race": race,
    "integers": integers,
    "decode": decode,
    "trees": trees,
    "prompts": prompt_cells,
    "host": host,
    "cpu": cpu_cells,
    "mamba2": mamba2,
    "kda": kda,
    "checkpoints": checkpoints,
    "offload": offload,
}
