"""The benchmark of whole engines, with a stand-in for the engine."""

import importlib.metadata
import json
import os
import tarfile
from pathlib import Path

import benchmarks.engines.__main__ as command
from benchmarks.engines import inside, report, sglang, workload
from benchmarks.engines.throughput import Benchmark

#: As much of SGLang as the benchmark uses. It notes when it is admitted and when it generates.
STAND_IN = """
import os, time

def note(event, options):
    with open(os.environ["EVENTS"], "a") as file:
        print(event, os.path.basename(options["model_path"]), file=file)

class Engine:
    def __init__(self, **options):
        self.options = options
        self.run_scheduler_process_func()
        note("admitted", options)
        if options.get("enable_linear_replayssm_spec"):
            raise RuntimeError("no ring here")
        if os.environ.get("HYBRIDSTATE") and not options["disable_radix_cache"]:
            return  # a plugin that failed in silence
        print("hybridstate is active" * ("HYBRIDSTATE" in os.environ))

    def generate(self, input_ids, sampling_params):
        count = sampling_params["max_new_tokens"]
        note(f"generated-{count}", self.options)
        steps = count / float(os.environ["SGLANG_SIMULATE_ACC_LEN"])
        counts = {"completion_tokens": count, "spec_verify_ct": steps}
        return [{"meta_info": counts}] * len(input_ids)
"""


def test_a_run_times_each_side_and_survives_failures(tmp_path, monkeypatch, capsys):
    for name, source in {
        "sglang/__init__.py": "",
        "sglang/srt/entrypoints/engine.py": STAND_IN,
        "sglang/srt/managers/scheduler.py": "def run_scheduler_process(): pass",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(inside.ROOT)]))
    monkeypatch.setenv("EVENTS", str(tmp_path / "events"))
    monkeypatch.setenv("HYBRIDSTATE", "1")  # must not reach the stock sides
    out = tmp_path / "out.json"
    flags = "time sglang --tiny --widths 4 --batches 4 1 --new-tokens 30 --gibibytes 11"
    flags += " --sides plugin stock ring"
    assert command.main([*flags.split(), "--out", str(out)]) == 1

    results = json.loads(out.read_text())
    assert results["complete"] and "torch" in results["versions"]
    cells = {(c["side"], c["prefix_cache"], c["batch"]): c for c in results["cells"]}
    assert len(cells) == 12
    for key in (("plugin", False, 4), ("stock", False, 1), ("stock", True, 4)):
        assert cells[key]["tokens_per_second"] > 0
        assert cells[key]["tokens_per_step"] == 3
    assert "no ring here" in cells["ring", False, 1]["error"]
    assert workload.ACTIVE in cells["plugin", True, 4]["error"]
    assert report.table(results["cells"]) in capsys.readouterr().out

    # Two engines fit at a time, so the third must wait until both have been timed.
    events = (tmp_path / "events").read_text().splitlines()
    timed = [n for n, event in enumerate(events) if event.startswith("generated-30")]
    assert sum(event.startswith("admitted") for event in events[: timed[3]]) == 2
    assert timed[:4] == list(range(timed[0], timed[0] + 4))


def test_the_table_has_the_plugins_ratios():
    cell = {"prefix_cache": True, "width": 4, "batch": 128}
    speeds = {"stock": 12000, "plugin": 15600}
    cells = [cell | {"side": side, "tokens_per_second": speed} for side, speed in speeds.items()]
    last = report.table([*cells, cell | {"side": "ring", "error": "?"}]).splitlines()[-1]
    assert last == "| on | 4 | 128 | 12,000 | failed | 15,600 | 1.30× |  |"
    last = report.table([*cells, cell | {"side": "int16", "tokens_per_second": 18000}])
    assert last.endswith("| 12,000 |  | 15,600 | 18,000 | 1.30× |  | 1.50× |")


def test_sides_differ_only_in_the_ring_and_the_grid_fits_an_h100(tmp_path):
    shapes = workload.SIDES, [4, 8, 1], [False, True], [128, 32, 1]
    setups = workload.grid(*shapes, "9B", sglang.RING_WIDTHS)
    stock, ring, plugin, int16 = map(sglang.options, setups[:4])
    assert stock == plugin == int16
    assert ring == stock | {"enable_linear_replayssm_spec": True} != stock
    assert len(setups) == 22
    assert max(map(sglang.gibibytes, setups)) < 78
    assert Benchmark("sglang", tmp_path, tmp_path, 78).fitting(setups) == setups[:2]


def test_the_wrapper_shows_the_archive_and_the_entry_points(tmp_path, monkeypatch):
    (tmp_path / "engine.py").write_text("")
    with tarfile.open(tmp_path / "sglang.tar.xz", "w:xz") as archive:
        archive.add(tmp_path / "engine.py", "engine.py")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    site, root, *_ = inside.environment("sglang", tmp_path)["PYTHONPATH"].split(os.pathsep)
    assert Path(site, "engine.py").exists() and Path(root, "hybridstate").is_dir()

    pyproject = tmp_path / "pyproject.toml"
    pyproject.write_text(
        '[project]\nname = "some"\nversion = "1"\nentry-points."a.b" = {name = "c.d:e"}'
    )
    inside.declare_entry_points(Path(site), pyproject)
    (found,) = importlib.metadata.distributions(name="some_checkout", path=[site])
    assert [(p.group, p.name, p.value) for p in found.entry_points] == [("a.b", "name", "c.d:e")]
