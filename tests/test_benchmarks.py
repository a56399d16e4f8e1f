"""The benchmarks on tiny shapes: they compute the right thing, survive failures and report."""

import builtins
import contextlib
import json
import os
import pickle
import time
from dataclasses import asdict
from functools import partial
from unittest import mock

import pytest
import torch

from benchmarks import cpu, drift, peers, prompts, report, results, rounding, run, suites
from benchmarks.children import Child
from benchmarks.host import measure_host
from benchmarks.offload import measure_offload
from benchmarks.peers import fla, sglang, sglang_decode, ssd, tuning, vllm
from benchmarks.steps import Ours, measure_steps
from benchmarks.workload import Case, Inputs, Workload
from hybridstate import CacheConfig, GatedDelta, KimiDelta, Mamba2

GDN, KDA, MAMBA = GatedDelta(1, 2, 32, 32), KimiDelta(1, 32, 32), Mamba2(2, 16, 32)
BOUNDED = KimiDelta(1, 32, 32, gate_lower_bound=-5.0)
#: Twice the error of rounding a result to fp16, and four times for peers, which round more often.
OURS, THEIRS = 5e-4, 1e-3


def tiny(mixer, width, device, batch=2, **fields):
    fields = {"layers": 1, "steps": 6, "dtype": torch.float16, **fields}
    return Case(mixer, batch, width, device=device, **fields)


@pytest.mark.parametrize(
    ("mixer", "width", "shape", "options"),
    [
        (GDN, 1, "chain", {}),
        (GDN, 8, "ragged", {}),
        (GDN, 8, "shallow", {}),
        (GDN, 8, "tree", {}),
        (GDN, 4, "chain", {"checkpoint_interval": 8, "num_checkpoints": 64}),  # 16 take turns
        (GDN, 4, "chain", {"max_width": 16}),
        (MAMBA, 4, "chain", {}),
        (KDA, 4, "chain", {"rollback": "snapshot"}),
    ],
)
def test_our_timed_steps_are_right(device, mixer, width, shape, options):
    case = tiny(mixer, width, device, shape=shape, layers=2)
    result = measure_steps(case, repeats=1, **options)
    assert result["error"] < OURS
    assert result["us"] > 0


def test_our_timed_steps_are_right_with_an_integer_state():
    assert measure_steps(tiny(GDN, 4, "cpu", state_dtype=torch.int16), repeats=0)["error"] < OURS


def test_integer_states_have_less_error_than_the_peers_under_slow_decay():
    errors = rounding.measure(rounding.draw(2048, 8, torch.nn.functional.silu), 0.999, 0.1)
    assert errors["our ring over int16"][0] < errors["a peer's ring over float32"][0] / 4
    assert errors["our ring over int16"][1] < 3e-4
    assert errors["our ring over int8"][0] < errors["bfloat16 snapshots"][0]


def test_the_convolutions_products_need_no_rounding():
    inputs = Inputs(GDN, 50, torch.bfloat16, "cpu")
    x, weight = inputs.x[..., None], inputs.weights.conv_weight
    assert torch.equal((x * weight).double(), x.double() * weight.double())
    assert weight.abs().unique().numel() > 4


def test_drift_tells_the_states_apart(device):
    measure = partial(drift.measure_drift, 4, tokens=300, device=device)
    fine, coarse = measure(torch.float32), measure(torch.int8)
    for speed in drift.SPEEDS:
        assert 1e-3 < fine["errors"][speed] < 2e-3  # the output's own rounding
        assert fine["beyond_rounding"][speed] < 1e-4
        assert 1e-3 < coarse["beyond_rounding"][speed] < coarse["errors"][speed] < 3e-2


def test_a_models_distribution_is_compared_for_each_state():
    pytest.importorskip("transformers")
    from benchmarks import distributions

    found = distributions.measure(steps=1, sequences=1, length=40)
    names = "int16", "int8", "stored state erased"
    fine, coarse, erased = (found[name]["mean KL"] for name in names)
    assert 0 < fine < coarse < erased


def test_the_error_check_notices_a_wrong_commit(device):
    class KeepsTooMuch(Ours):
        def __init__(self, work):
            work.accepted[-2].fill_(work.case.width)
            super().__init__(work)

    case = tiny(GDN, 8, device)
    assert measure_steps(case, KeepsTooMuch, repeats=0)["error"] > results.MAX_ERROR


@pytest.fixture
def untimed(monkeypatch):
    for clock in ("queued_time", "wall_time"):
        monkeypatch.setattr(prompts, clock, lambda *args: 1.0)


@pytest.mark.parametrize(
    ("mixer", "options"),
    [(GDN, {}), (KDA, {"state_dtype": torch.int16}), (MAMBA, {"checkpoint_interval": 48})],
)
def test_our_timed_prompts_are_right(device, mixer, options):
    case = prompts.Prompts(mixer, (20, 90), torch.float16, device)
    result = prompts.measure_prompts(case, repeats=1, **options)
    assert max(result["error"], result["state_error"]) < OURS
    assert min(result["us"], result["wall_us"]) > 0


def test_the_error_check_notices_a_prompts_late_tokens_and_its_state(untimed):
    class StopsEarly(prompts.Ours):
        def run(self):
            return super().run().index_fill(0, torch.arange(200, 220), 0)

    class StoresNothing(prompts.Ours):
        def last_state(self):
            return self.inputs.ssm[-1]

    case = prompts.Prompts(GDN, (20, 200), torch.float16, "cpu")
    kinds = prompts.Ours, StopsEarly, StoresNothing
    wrong = [results.is_wrong(prompts.measure_prompts(case, kind)) for kind in kinds]
    assert wrong == [False, True, True]


def test_prompts_are_not_timed_if_checkpoints_are_skipped(monkeypatch):
    def with_one_slot(*args, **fields):
        return CacheConfig(*args, **fields | {"num_checkpoints": 1})

    monkeypatch.setattr(prompts, "CacheConfig", with_one_slot)
    case = prompts.Prompts(GDN, (100,), torch.float16, "cpu")
    with pytest.raises(RuntimeError, match="1 checkpoints of 3"):
        prompts.measure_prompts(case, checkpoint_interval=32)


def test_the_gates_that_flashinfer_is_given(device):
    pytest.importorskip("triton")
    from benchmarks.peers.gates import gates

    inputs = Inputs(GatedDelta(1, 3, 32, 32), 400, torch.float16, device)
    a, weights = inputs.a * 40, inputs.weights
    decay, beta = gates(a, inputs.b, weights)
    dt = torch.nn.functional.softplus(a + weights.dt_bias)
    torch.testing.assert_close(decay, (-weights.A_log.exp() * dt).exp())
    torch.testing.assert_close(beta, inputs.b.float().sigmoid())


def test_host_and_offload(device):
    for mode in ("eager", "list", "graph"):
        result = measure_host(8, mode, device=device, repeats=1)
        assert result["us"] >= result["begin_us"] > 0
    assert measure_host(8, changing=True, device=device, repeats=1)["us"] > 0
    for outward in (True, False):
        measure = partial(measure_offload, GDN, 2, outward, layers=3, device=device, repeats=1)
        assert measure()["bytes"] == measure(plain=True)["bytes"] == 2 * 3 * (8192 + 768)


@pytest.mark.parametrize(("width", "kernel"), [(4, "recurrent"), (90, "chunk")])
def test_both_sides_of_the_cpu_suite_compute_the_same_layer(width, kernel):
    pytest.importorskip("transformers")
    measure = partial(cpu.measure_cpu, GDN, 2, width, repeats=1)
    assert measure()["error"] < 2e-6
    assert measure(cpu.transformers_layer, kernel=kernel)["error"] < 2e-6


@pytest.fixture
def interpreted_peers(device, monkeypatch):
    """What the peers' code assumes of a GPU and of compiled Triton, supplied on a CPU."""
    if device != "cpu" or not {"sglang", "vllm", "fla-core"} <= set(peers.installed()):
        pytest.skip("runs on a CPU, after python -m benchmarks.peers .peers --triton-only")
    tl = pytest.importorskip("triton.language")

    class Index(int):
        def to(self, dtype):
            return self

    for module in (
        sglang.kernels("attention.linear.gdn_replayssm_spec_fold"),
        fla.kernels("ops.common.chunk_delta_h"),
    ):
        monkeypatch.setitem(vars(module), "range", lambda *a: map(Index, builtins.range(*a)))
    monkeypatch.setattr(sglang.kernels("attention.fla.fused_recurrent"), "exp", lambda x: tl.exp(x))
    monkeypatch.setitem(vars(sglang.kernels("replay")), "_REPLAY_USE_PTX", False)
    monkeypatch.setattr(torch.accelerator, "device_index", contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setitem(vars(torch.cpu), "device", contextlib.nullcontext)

    # The newest interpreter makes integers of `scalar & mask`, and then refuses them as a mask.
    builder = pytest.importorskip("triton.runtime.interpreter").InterpreterBuilder
    create_and = builder.create_and

    def keeping_masks(self, left, right):
        result = create_and(self, left, right)
        if bool in (left.data.dtype, right.data.dtype):
            result.data, result.dtype = result.data.astype(bool), tl.int1
        return result

    monkeypatch.setattr(builder, "create_and", keeping_masks)


@pytest.mark.filterwarnings("ignore:Triton is not supported")
@pytest.mark.parametrize(
    ("kind", "mixer", "width", "steps"),
    [
        (sglang.Snapshot, GDN, 4, 2),
        (sglang.Snapshot, KDA, 4, 2),
        (sglang.Snapshot, MAMBA, 4, 2),
        (sglang.Replay, GDN, 4, 3),
        (sglang.Refold, GDN, 4, 2),
        (sglang.Refold, KDA, 4, 2),
        (sglang.Refold, BOUNDED, 4, 2),
        (sglang.Ring, GDN, 8, 5),
        (sglang_decode.Recurrent, GDN, 1, 2),
        (sglang_decode.Recurrent, KDA, 1, 2),
        (sglang_decode.Ring, GDN, 1, 18),
        (sglang_decode.Ring, KDA, 1, 18),
        (sglang_decode.Mamba2, MAMBA, 1, 2),
        (vllm.RingDecode, GDN, 1, 18),
        (vllm.Mamba2Decode, MAMBA, 1, 18),
        (vllm.Mamba2Ring, MAMBA, 8, 9),
        (fla.Decode, GDN, 1, 2),
        (fla.Decode, KDA, 1, 2),
    ],
)
def test_peers_are_called_rightly(interpreted_peers, kind, mixer, width, steps):
    with tuning.autotuning(tuning.SHARES - 1):
        result = measure_steps(tiny(mixer, width, "cpu", steps=steps), kind, repeats=0)
    assert result["error"] < THEIRS


@pytest.mark.filterwarnings("ignore:Triton is not supported", "ignore::RuntimeWarning")
@pytest.mark.parametrize("mixer", [GDN, KDA])
def test_sglang_rolls_back_windows_of_bfloat16(interpreted_peers, mixer):
    """They take another kernel than float16, and the interpreter can only copy them."""
    work = Workload(tiny(mixer, 4, "cpu", layers=2, dtype=torch.bfloat16))
    peer = sglang.Verifier(work)
    peer.convolve(1, 0)
    peer.commit(0, 0)
    for x, slot, count in zip(work.x[1].split(4), work.slots[0], work.accepted[0], strict=True):
        assert torch.equal(peer.conv[1, slot], torch.cat([work.conv[slot], x[:count].T], 1)[:, -3:])


@pytest.mark.filterwarnings("ignore:Triton is not supported")
@pytest.mark.parametrize(("kind", "width"), [(sglang.Replay, 4), (vllm.RingDecode, 1)])
def test_peers_follow_the_long_runs_tokens(interpreted_peers, kind, width):
    options = {"tokens": 12 * width, "dtype": torch.float16, "device": "cpu"}
    result = drift.measure_drift(width, torch.float32, kind, **options)
    assert max(result["errors"].values()) < THEIRS


@pytest.mark.filterwarnings("ignore:Triton is not supported")
@pytest.mark.parametrize(
    ("kind", "mixer"),
    [(fla.Chunked, GDN), (fla.Chunked, KDA), (ssd.Vllm, MAMBA), (ssd.Sglang, MAMBA)],
)
def test_peers_are_called_rightly_for_prompts(interpreted_peers, untimed, kind, mixer):
    """The last prompt starts inside a chunk of the pack, and is longer than a chunk."""
    case = prompts.Prompts(mixer, (20, 70 if mixer.delta_rule else 140), torch.float16, "cpu")
    with tuning.autotuning(0):
        result = prompts.measure_prompts(case, kind)
    assert max(result["error"], result["state_error"]) < THEIRS


def test_every_cell_can_be_sent_to_a_worker_and_is_compiled():
    chosen = run.choose(list(suites.SUITES), "", ["*"])
    keys = [(suite, cell.name, name) for suite, cell in chosen for name in cell.contestants]
    assert len(set(keys)) == len(keys)
    assert sum(suite == "race" for suite, _ in chosen) == 20
    jobs = pickle.loads(pickle.dumps(run.compile_jobs(chosen)))
    measures = [measure for _, cell in chosen for measure in cell.contestants.values()]
    assert {call.key for job in jobs for call in job} == set(map(run.identity, measures))
    for _, cell in chosen:
        for target in cell.targets:
            assert {target.subject, *target.against} <= {*cell.contestants, *cell.stated}


def test_integers_share_the_peers_measurements_with_the_race():
    race, both = (run.choose(names, "", ["*"]) for names in (["race"], ["race", "integers"]))
    calls = [sum(map(len, run.compile_jobs(chosen))) for chosen in (race, both)]
    assert calls[1] - calls[0] == len(both) - len(race) == 14


def test_a_stated_time_counts_only_on_its_own_gpu():
    cell = next(cell for cell in suites.race() if cell.name == "bf16 w8 h4/16 b32")
    stated = cell.stated["tensorrt-llm"]
    assert results.on_machine(stated, {"gpu": "NVIDIA H100 80GB HBM3"})["us"] == 31.5
    assert all("skipped" in results.on_machine(stated, {"gpu": gpu}) for gpu in ("H200", None))


@pytest.mark.parametrize(
    "argv", [["racing"], ["race", "--cells", "("], ["--only", "nobody"], ["cpu", "--repeats", "0"]]
)
def test_bad_arguments_are_refused(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        run.main(argv)
    assert "error:" in capsys.readouterr().err


def test_a_worker_outlives_a_crash_and_a_hang():
    child, impatient = Child(timeout=120), Child(timeout=0.05)
    try:
        assert child.run(partial(os._exit, 1))["failed"] == "its process died"
        assert child.run(partial(dict, us=1))["us"] == 1
        assert "no result after" in impatient.run(partial(time.sleep, 60))["failed"]
    finally:
        child.close()
        impatient.close()


@pytest.mark.parametrize(
    ("reason", "tries", "final"),
    [("no result after 9 s", 1, 5), ("TypeError", 5, 5), ("CUDA out of memory", 5, 0)],
)
def test_a_failed_compile_is_repeated_only_if_it_may_pass(reason, tries, final):
    child = mock.Mock(**{"run.return_value": {"failed": reason}})
    _, failures = run.compile_all(run.choose(["decode"], "", ["vllm-ring"]), [child])
    assert (child.run.call_count, len(failures)) == (tries, final)


def test_prompts_are_timed_in_one_child_unless_their_kernels_are_in_another(monkeypatch):
    args = run.parse(["prompts", "--cells", "^1 x 512", "--compile", "--jobs", "1"])
    first, home = (mock.Mock(**{"run.return_value": {"us": us, "error": 0}}) for us in (1, 2))
    ((_, cell),) = args.chosen
    homes = {run.identity(measure): home for measure in cell.contestants.values()}
    monkeypatch.setattr(run, "Child", lambda timeout: first)
    monkeypatch.setattr(run, "compile_all", lambda chosen, children: (homes, {}))
    (record,) = run.measure_all(args.chosen, args)
    at_home = [name for name, result in record["results"].items() if result["us"] == 2]
    assert at_home == ["flashinfer-whole", "flashinfer-split"]


def absent(repeats):
    peers.require("no/such/peer.py")


def test_a_run_records_failures_and_goes_on(tmp_path, monkeypatch, capsys):
    measure = partial(cpu.measure_cpu, GDN, 2, 4)
    contestants = {"broken": partial(measure, None), "absent": absent, "ours": measure}
    targets = [suites.Target("ours", (), 1.0, 1e9)]
    cell = suites.Cell("tiny", contestants, targets, needs_gpu=False)
    monkeypatch.setitem(suites.SUITES, "cpu", lambda: [cell])
    assert run.main(["cpu", "--compile", "--jobs", "1", "--out", str(tmp_path)]) == 1
    (stored,) = results.read(tmp_path)
    assert "TypeError" in stored["results"]["broken"]["failed"]
    assert "python -m benchmarks.peers" in stored["results"]["absent"]["skipped"]
    assert stored["machine"]["versions"]["torch"] == torch.__version__
    assert "for 1.00 met" in capsys.readouterr().out


def test_the_report_shows_the_newest_results_and_losses(tmp_path):
    pytest.importorskip("matplotlib")
    machine = {"gpu": "A GPU", "copy_bytes_per_us": 3e6, "versions": {"torch": "2"}}
    cell = next(suites.race())
    target = {"subject": "ours", "against": ["slow"], "ratio": 1.4}  # The page ignores targets.
    for date, ours in (("2026-02", 12.5), ("2026-01", 1.0)):
        times = {"ours": ours, "slow": 20.0, "fast": 10.0, "wrong": 0.1}
        found = {n: {"us": t, "error": 1.0 if n == "wrong" else 2e-3} for n, t in times.items()}
        record = {"suite": "race", "name": "a", **cell.facts, "targets": [target], "results": found}
        results.write(tmp_path / f"{ours}.json", {**machine, "date": date}, [record])
    (tmp_path / "generation.json").write_text(json.dumps({"cells": [{}]}))
    page = tmp_path / "performance.md"
    marked = [f"<!-- table: {name} -->\nstale\n<!-- end -->\n" for name in ("race", "machines")]
    page.write_text("".join(["Before.\n", *marked, "After.\n"]))
    report.main(["--results", str(tmp_path), "--docs", str(tmp_path)])
    text = page.read_text()
    assert "| fp32 | 4 | 16/32 | 1 | 0.7 | 12.5 | 20.0 | 10.0 | failed | 0.80 |\n" in text
    assert "| A GPU | torch 2 | race |" in text and text.count("torch 2") == 1
    assert text.startswith("Before.") and text.endswith("After.\n") and "stale" not in text
    assert report.fill(text, results.read(tmp_path)) == text
    assert len(list(tmp_path.glob("*.png"))) == 2


def recorded(suite, cell, **times):
    found = {name: {"us": time} for name, time in times.items()}
    targets = [asdict(target) for target in cell.targets]
    return {"suite": suite, "name": cell.name, **cell.facts, "targets": targets} | {
        "results": found | cell.stated,
        "machine": {"copy_bytes_per_us": 3e6},
    }


def test_means_are_against_the_fastest_peer_even_a_stated_one():
    (first, second, *_), integer = suites.race(), next(suites.integers())
    narrow = list(suites.wide())[-1]
    cells = [
        recorded("race", first, ours=11.8, **{"sglang-ring": 20.0}),  # 11.8 is stated
        recorded("race", second, ours=5.0, **{"sglang-ring": 20.0}),  # 24.2 is stated
        recorded("integers", integer, ours=5.9),
        recorded("wide", narrow, ours=1.0, narrow=1.0),
    ]
    names = "race", "equal_dtype", "equal_error"
    race, dtype, error = (report.fill(f"<!-- table: {n} -->\n<!-- end -->", cells) for n in names)
    assert "| 11.8 | 20.0 | 11.8† | 1.00 |" in race and "† The time of `tensorrt-llm`" in race
    assert "| race | fp32 | 2 | 2.00 | 1.00 | 4.00 | sglang-ring, tensorrt-llm† |" in dtype
    assert "| integers | int16 | fp32 | 1 | 2.00 |" in error
    assert "int16" not in dtype and "wide" not in dtype and "race" not in error
    assert results.means(cells)[0] == (
        "race, fp32: 2.00x for 1.55 in the geometric mean of 2 cells, and 1.00x at least; "
        "some peers are missing"
    )


@pytest.mark.parametrize(
    ("us", "error", "verdict"),
    [(9, 4e-3, "met"), (11, 4e-3, "missed"), (9, 5e-3, "missed on error")],
)
def test_prompts_must_match_the_faster_of_flashinfers_kernels_in_time_and_error(us, error, verdict):
    times = {"ours-no-low": us, "flashinfer-whole": 20.0, "flashinfer-split": 10.0}
    cell = recorded("prompts", next(suites.prompt_cells()), **times)
    for name, found in zip(times, (error, 6e-3, 4e-3), strict=True):
        cell["results"][name]["error"] = found
    (target,) = (target for target in cell["targets"] if target["subject"] == "ours-no-low")
    assert results.verdict(cell, target) == verdict


def test_the_report_holds_prompts_against_the_fastest_peer():
    first, *_, last = suites.prompt_cells()
    ours = {"ours": 20.0, "ours-no-low": 8.0, "ours-checkpoints": 22.0, "ours-int16": 19.0}
    cells = [
        recorded("prompts", first, **ours, slow=30.0, fast=10.0),
        recorded("prompts", last, ours=5.0, peer=10.0),
    ]
    tables, leads = report.table(cells), report.prompt_leads_table(cells)
    assert "| 16/32 | 1 x 512 | 20.0 | 8.0 | 30.0 | 10.0 | 0.50 | 1.25 | +10% | -5% |" in tables
    assert "| 2/16 | 11 short, 1 long | 5.0 | 10.0 | 2.00 |" in tables
    assert "| Gated DeltaNet | ours-no-low | 1 | 1.25 |" in leads and "KDA" not in leads


def test_the_stored_prompts_are_still_cells():
    """A new run would otherwise stand beside them in the manual, and not replace them."""
    stored = results.read(report.ROOT / "benchmarks" / "results")
    names = {cell["name"] for cell in stored if cell["suite"] == "prompts"}
    assert "1 x 512" in names and names <= {cell.name for cell in suites.prompt_cells()}


def test_the_report_shows_drift():
    good = {"errors": {"fast": 2e-3}, "beyond_rounding": {"fast": 1e-3}}
    cell = {
        "suite": "drift",
        "name": "",
        "targets": [],
        "results": {"a": good, "b": {"failed": ""}},
    }
    assert "| a | 2.00e-03 (1.0e-03) |\n| b (failed) |  |" in report.table([cell])
    assert "a 2.00e-03 (1.0e-03)" in results.line(cell)


def test_the_manual_shows_the_stored_results():
    """After adding results, run `python -m benchmarks.report`."""
    page = (report.ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    assert report.fill(page, results.read(report.ROOT / "benchmarks" / "results")) == page
