"""Every cell: what is measured, who takes part, and the ratios that we aim for."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from benchmarks import cpu, prompts
from benchmarks.drift import measure_drift
from benchmarks.host import measure_host
from benchmarks.offload import measure_offload
from benchmarks.peers import (
    fla,
    flashinfer,
    flashinfer_mamba2,
    flashinfer_prompts,
    sglang,
    sglang_decode,
    ssd,
    tensorrt,
    tuning,
    vllm,
)
from benchmarks.steps import Waiting, measure_steps
from benchmarks.workload import DTYPE_NAMES, Case
from hybridstate import GatedDelta, KimiDelta, Mamba2

QWEN = GatedDelta(16, 32, 128, 128)  # Qwen3.5-9B
QWEN_RANK = GatedDelta(4, 16, 128, 128)  # one of four ranks of Qwen3.5-397B
NEMOTRON = Mamba2(64, 64, 128, 8)  # Nemotron 3 Nano, of the Nemotron-H family
KIMI = KimiDelta(32, 128, 128)  # Kimi Linear
KIMI_BOUNDED = replace(KIMI, gate_lower_bound=-5.0)  # Kimi K3's gate, which fused kernels need
FP32, BF16 = torch.float32, torch.bfloat16

#: Takes `repeats`, of which 0 only compiles. Returns figures by name, the time as "us".
Measure = Callable[..., dict[str, Any]]


@dataclass(frozen=True)
class Target:
    """The fastest of `against`, or `budget_us`, over the time of `subject`: at least `ratio`."""

    subject: str
    against: tuple[str, ...]
    ratio: float | None
    budget_us: float | None = None
    #: The least geometric mean of this ratio, over the suite's cells that name the same figure.
    mean: float | None = None
    #: Whether the subject's error must also be no larger than that of the fastest.
    no_more_error: bool = False


@dataclass(frozen=True)
class Cell:
    name: str
    contestants: dict[str, Measure]
    targets: list[Target]
    #: Cells of a suite with the same `kernels` compile the same code.
    kernels: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    needs_gpu: bool = True
    #: The results of peers that cannot be run, by name.
    stated: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: Whether the right answer is slow to compute, and is kept for the next contestant.
    shares_answer: bool = False


def _with_autotuning(measure: Measure, *, share: int = 0, repeats: int = 5) -> dict[str, Any]:
    with tuning.autotuning(None if repeats else share):
        return measure(repeats=repeats)


def _step_cell(
    case: Case, others: dict[str, Measure], targets: list[Target], label: str = "", **more: Any
) -> Cell:
    state, heads = DTYPE_NAMES[case.state_dtype], f"{case.mixer.key_heads}/{case.mixer.value_heads}"
    kernels = f"{state} w{case.width} h{heads}"
    facts = {"state": state, "width": case.width, "heads": heads, "batch": case.batch}
    return Cell(
        f"{kernels} b{case.batch} {label}".strip(),
        {"ours": partial(measure_steps, case), **others},
        targets,
        kernels + label,
        {**facts, "shape": case.shape, "floor_bytes": case.floor_bytes, **more},
    )


def _peers(case: Case, kinds: dict[str, Any]) -> dict[str, Measure]:
    return {name: partial(measure_steps, case, kind) for name, kind in kinds.items()}


def _race_cases(dtype: torch.dtype) -> Iterator[Case]:
    shapes = [(QWEN, 1), (QWEN, 8), (QWEN, 64), (QWEN, 256), (QWEN_RANK, 32)]
    for width, (mixer, batch) in itertools.product((4, 8), shapes):
        yield Case(mixer, batch, width, dtype, layers=24 if batch <= 64 else 6)


def _race_cell(case: Case, our_state: torch.dtype, ratio: float | None, mean: float) -> Cell:
    """Ours with a state of its own dtype, against every peer that can run the case."""
    kinds: dict[str, Any] = {
        "sglang-replay": sglang.Replay,
        "sglang-snapshot": sglang.Snapshot,
        "sglang-refold": sglang.Refold,
        "sglang-ring": sglang.Ring,
    }
    if case.state_dtype == BF16:
        kinds["flashinfer"] = flashinfer.Ring
    theirs = DTYPE_NAMES[case.state_dtype]
    shape = case.width, case.mixer.value_heads, case.batch
    stated = {"tensorrt-llm": tensorrt.stated(theirs, *shape)}
    target = Target("ours", (*kinds, *stated), ratio, mean=mean)
    facts = {"peers' state": theirs} if our_state != case.state_dtype else {}
    others = _peers(case, kinds if facts else {"ours-waiting": Waiting} | kinds)
    cell = _step_cell(replace(case, state_dtype=our_state), others, [target], **facts)
    return replace(cell, stated=stated)


def race() -> Iterator[Cell]:
    for dtype in (FP32, BF16):
        for case in _race_cases(dtype):
            yield _race_cell(case, dtype, 1.15, 1.55)


def integers() -> Iterator[Cell]:
    """Integer states beside the peers with twice the bytes. `drift` compares their errors."""
    for case in _race_cases(FP32):
        yield _race_cell(case, torch.int16, None, 2.2)
    for case in _race_cases(BF16):
        if case.batch >= 64:
            yield _race_cell(case, torch.int8, 1.4, 1.4)


def drift() -> Iterator[Cell]:
    contestants = {
        "ours-fp32": partial(measure_drift, 4, FP32),
        "ours-int16": partial(measure_drift, 4, torch.int16),
        "sglang-replay-fp32": partial(measure_drift, 4, FP32, sglang.Replay),
        "sglang-ring-fp32": partial(measure_drift, 4, FP32, sglang.Ring),
        "sglang-decode-ring-fp32": partial(measure_drift, 1, FP32, sglang_decode.Ring),
        "vllm-decode-ring-fp32": partial(measure_drift, 1, FP32, vllm.RingDecode),
        "ours-bf16": partial(measure_drift, 4, BF16),
        "ours-int8": partial(measure_drift, 4, torch.int8),
        "sglang-snapshot-bf16": partial(measure_drift, 4, BF16, sglang.Snapshot),
        "flashinfer-bf16": partial(measure_drift, 4, BF16, flashinfer.Ring),
    }
    yield Cell("32768 tokens", contestants, [])


def _decoders(case: Case) -> dict[str, Measure]:
    """The peers for plain decoding with the delta rule."""
    kinds: dict[str, Any] = {"sglang": sglang_decode.Recurrent, "sglang-ring": sglang_decode.Ring}
    if not case.mixer.channel_decay:
        kinds["vllm-ring"] = vllm.RingDecode
    peers = _peers(case, kinds)
    for name, values_first in (("fla", False), ("fla-vk", True)):
        measure = partial(measure_steps, case, fla.Decode, values_first=values_first)
        peers[name] = partial(_with_autotuning, measure)
    return peers


def decode() -> Iterator[Cell]:
    for batch in (1, 8, 32, 64, 256):
        case = Case(QWEN, batch, 1, layers=24 if batch <= 64 else 6, steps=sglang.RING_LENGTH)
        peers = _decoders(case)
        yield _step_cell(case, peers, [Target("ours", tuple(peers), 1.0)])


def wide() -> Iterator[Cell]:
    """Block drafters' widths, then narrow steps in a cache that was built for them."""
    budgets = {(16, FP32): 125, (16, BF16): 90, (32, FP32): 250, (32, BF16): 250}
    for (width, dtype), budget in budgets.items():
        case = Case(QWEN, 64, width, dtype)
        peers = _peers(case, {"sglang-replay": sglang.Replay, "sglang-refold": sglang.Refold})
        targets = [Target("ours", (), 1.0, budget), Target("ours", tuple(peers), None)]
        yield _step_cell(case, peers, targets, max_width=width)
    # Each pass has enough steps to fill the longest ring, so that it pays for a fold.
    narrow_steps = ((1, 64, FP32), (4, 26, FP32), (4, 26, BF16))
    for (width, steps, dtype), most in itertools.product(narrow_steps, (16, 32)):
        case = Case(QWEN, 64, width, dtype, steps=steps)
        narrow = partial(measure_steps, case)
        contestants = {"ours": partial(narrow, max_width=most), "narrow": narrow}
        target = Target("ours", ("narrow",), 1 / 1.1)
        yield _step_cell(case, contestants, [target], f"of {most}", max_width=most)


def trees() -> Iterator[Cell]:
    for width, batch in itertools.product((8, 16), (8, 64)):
        case = Case(QWEN, batch, width, shape="tree")
        chain = partial(measure_steps, replace(case, shape="shallow"))
        yield _step_cell(case, {"chain": chain}, [Target("ours", ("chain",), 1 / 1.15)], "tree")
    for width in (8, 16):
        case = Case(QWEN, 64, width, shape="ragged")
        widest = partial(measure_steps, replace(case, shape="chain"))
        yield _step_cell(case, {"widest": widest}, [Target("ours", ("widest",), 1.0)], "ragged")


def _prompt_peers(case: prompts.Prompts) -> tuple[dict[str, Measure], list[Target]]:
    measure = partial(prompts.measure_prompts, case)

    def tuned(kind: type[prompts.Peer]) -> Measure:
        return partial(_with_autotuning, partial(measure, kind))

    if not case.mixer.delta_rule:
        peers = {"vllm-ssd": tuned(ssd.Vllm), "sglang-ssd": tuned(ssd.Sglang)}
        return peers, [Target("ours", tuple(peers), 1.2)]
    if case.mixer.channel_decay:
        return {"fla": tuned(fla.Chunked)}, [Target("ours", ("fla",), 1.1)]
    fastest: dict[str, Measure] = {
        "flashinfer-whole": partial(measure, flashinfer_prompts.Whole),
        "flashinfer-split": partial(measure, flashinfer_prompts.Split),
    }
    return {"fla": tuned(fla.Chunked), **fastest}, [
        Target("ours", tuple(fastest), 0.8),
        Target("ours-no-low", tuple(fastest), 1.0, no_more_error=True),
    ]


def prompt_cells() -> Iterator[Cell]:
    """Each mixer with all its heads, and with those of one rank in four."""
    packs = {f"1 x {length}": (length,) for length in (512, 2048, 8192, 16384)}
    packs |= {f"{count} x {16384 // count}": (16384 // count,) * count for count in (4, 32)}
    packs["8 uneven"] = (517, 3001, 730, 6100, 1290, 2222, 905, 1619)
    packs["11 short, 1 long"] = (37, 210, 64, 129, 9, 333, 90, 18, 451, 77, 260, 6514)
    mixers = {
        "gdn": (QWEN, QWEN_RANK),
        "kda": (KIMI, KIMI.with_heads(8, 8)),
        "mamba2": (NEMOTRON, NEMOTRON.with_heads(2, 16)),
    }
    shapes = [(kind, mixer) for kind, both in mixers.items() for mixer in both]
    costs = [Target("ours-checkpoints", ("ours",), 1 / 1.1), Target("ours-int16", ("ours",), 1.0)]
    for (kind, mixer), (pack, lengths) in itertools.product(shapes, packs.items()):
        case, heads = prompts.Prompts(mixer, lengths), f"{mixer.key_heads}/{mixer.value_heads}"
        measure = partial(prompts.measure_prompts, case)
        peers, targets = _prompt_peers(case)
        contestants = {
            "ours": measure,
            "ours-no-low": partial(measure, low_parts=False),
            "ours-checkpoints": partial(measure, checkpoint_interval=256),
            "ours-int16": partial(measure, state_dtype=torch.int16),
            **peers,
        }
        kernels = f"{kind} h{heads}"
        name = pack if mixer == QWEN else f"{kernels} {pack}"  # as the stored results have it
        facts = {"mixer": kind, "heads": heads, "tokens": sum(lengths)}
        yield Cell(name, contestants, [*targets, *costs], kernels, facts, shares_answer=True)


def host() -> Iterator[Cell]:
    modes = {"ours": "eager", "ours-list": "list", "ours-graph": "graph"}
    for requests in (256, 2560):
        contestants = {name: partial(measure_host, requests, mode) for name, mode in modes.items()}
        contestants["ours-changing"] = partial(measure_host, requests, changing=True)
        budgets = {"ours-graph": 100, "ours-changing": 200}  # for 256 requests
        targets = [Target(name, (), 1.0, us * requests / 256) for name, us in budgets.items()]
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
    for dtype, width in itertools.product((FP32, BF16), (1, 4)):
        case = Case(NEMOTRON, 64, width, dtype, steps=sglang.RING_LENGTH if width == 1 else 12)
        kinds: dict[str, Any] = {"flashinfer-lazy": flashinfer_mamba2.LazyRing}
        if width == 1:
            kinds |= {"vllm-ring": vllm.Mamba2Decode, "sglang": sglang_decode.Mamba2}
        else:
            kinds |= {"vllm-ring": vllm.Mamba2Ring, "sglang-snapshot": sglang.Snapshot}
        if (dtype, width) == (FP32, 4):
            kinds["sglang-ring"] = flashinfer_mamba2.Ring
        yield _step_cell(case, _peers(case, kinds), [Target("ours", tuple(kinds), 1.25)])


def kda() -> Iterator[Cell]:
    verifiers = {"sglang-snapshot": sglang.Snapshot, "sglang-refold": sglang.Refold}
    for width, budget in ((1, 72), (4, 100), (8, 130)):
        case = Case(KIMI, 64, width, layers=8, steps=sglang.RING_LENGTH if width == 1 else 12)
        peers = _decoders(case) if width == 1 else _peers(case, verifiers)
        targets = [Target("ours", (), 1.0, budget), Target("ours", tuple(peers), 1.0)]
        yield _step_cell(case, peers, targets, gate="softplus")
    for dtype, width in itertools.product((FP32, BF16), (4, 8)):
        case = Case(KIMI_BOUNDED, 64, width, dtype, layers=8)
        kinds: dict[str, Any] = {"sglang-refold": sglang.Refold, "sglang-fused": sglang.FusedKda}
        if dtype == BF16:
            kinds["flashinfer"] = flashinfer.KdaRing
        target = Target("ours", tuple(kinds), 1.0)
        yield _step_cell(case, _peers(case, kinds), [target], "bounded", gate="bounded")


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
    "drift": drift,
    "decode": decode,
    "wide": wide,
    "trees": trees,
    "prompts": prompt_cells,
    "host": host,
    "cpu": cpu_cells,
    "mamba2": mamba2,
    "kda": kda,
    "checkpoints": checkpoints,
    "offload": offload,
}
