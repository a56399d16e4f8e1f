"""vLLM's side of the benchmark of whole engines, with a stand-in for the engine."""

import json
import os
from types import FunctionType

import pytest

import benchmarks.engines.__main__ as command
from benchmarks.engines import device_code, inside, vllm, workload

#: As much of vLLM as the benchmark uses. The plugin's side has room for 6 requests, not 2.
STAND_IN = """
import os, sys
from types import SimpleNamespace as Fields

SamplingParams = Fields
ROOM = 6.5 if "HYBRIDSTATE" in os.environ else 2.5
sys.modules["vllm.v1.core.sched.scheduler"] = sys.modules[__name__]

class Scheduler:
    def schedule(self, count):
        return Fields(num_scheduled_tokens=range(min(count, int(ROOM))), preempted_req_ids=None)

class LLM:
    def __init__(self, model, **options):
        print("hybridstate is active" * ("HYBRIDSTATE" in os.environ))
        print("states of", os.environ.get("HYBRIDSTATE_STATE_DTYPE"))
        cache = Fields(kv_cache_max_concurrency=ROOM)
        self.llm_engine = Fields(vllm_config=Fields(cache_config=cache))

    def generate(self, prompts, sampling, use_tqdm):
        print("prompts of", len(prompts[0]["prompt_token_ids"]))
        is_apart = os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] == "1"
        if is_apart and os.fork():
            os.wait()
        else:
            for _ in range(-(-sampling.max_tokens // 3)):
                Scheduler().schedule(len(prompts))
            if is_apart:
                os._exit(0)
        return [Fields(outputs=[Fields(token_ids=[0] * sampling.max_tokens)])] * len(prompts)
"""


TIMING = "time vllm --tiny --widths 4 --prefix-cache off --new-tokens 30"


def cells_of(flags, folder, monkeypatch, action=TIMING):
    (folder / "vllm.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(inside.ROOT)]))
    common = f"{action} --gibibytes 20"
    assert command.main([*f"{common} {flags}".split(), "--out", str(folder / "out.json")]) == 0
    return json.loads((folder / "out.json").read_text())["cells"]


@pytest.mark.parametrize("flags", ["--batches 4 1", "--batches 4 1 --two-processes"])
def test_a_batch_without_room_is_not_timed_and_others_are(flags, tmp_path, monkeypatch, capsys):
    cells = {(c["side"], c["batch"]): c for c in cells_of(flags, tmp_path, monkeypatch)}
    assert "at most 2 requests" in cells.pop(("stock", 4))["no_room"]
    assert [cell["tokens_per_step"] for cell in cells.values()] == [3] * 5
    assert "| off | 4 | 4 | no room |  | " in capsys.readouterr().out


def test_on_a_whole_gpu_each_side_runs_its_own_largest_batch(tmp_path, monkeypatch, capsys):
    cells = cells_of("--batches 5 --whole-gpu", tmp_path, monkeypatch)
    found = [(cell["side"], cell["room"], cell["batch"]) for cell in cells]
    assert found == [("plugin", 6, 5), ("int16", 6, 5), ("stock", 2, 2)]
    assert "| off | 4 | stock | 5 | 2 | 2 | " in capsys.readouterr().out


def test_the_first_token_is_that_of_one_long_prompt(tmp_path, monkeypatch, capsys):
    cells = cells_of(
        "--models granite --sides stock our-prompts", tmp_path, monkeypatch, "first-token vllm"
    )
    stock, ours = (1e3 / cell["tokens_per_second"] for cell in cells)
    assert f"| granite | {stock:.1f} | {ours:.1f} |" in capsys.readouterr().out
    assert ["prompts of 8192" in log.read_text() for log in tmp_path.glob("*/*.log")] == [True] * 2


def test_sides_differ_only_in_their_cache_and_the_grid_fits_an_h100():
    shapes = workload.SIDES, [1, 4, 8], [False, True], [128, 32, 1]
    setups = workload.grid(*shapes, "9B", vllm.RING_WIDTHS)
    assert [setup.width for setup in setups if setup.side == "ring"] == [1, 1]
    stock, ring, plugin, int16, stock4, plugin4 = (
        vllm.options(setup) | {"kv_cache_memory_bytes": None} for setup in setups[:6]
    )
    assert (stock, stock, stock4) == (plugin, int16, plugin4)
    assert ring == stock | {"use_replayssm": True} != stock
    assert max(map(vllm.gibibytes, setups)) < 78


def test_only_the_prompt_kernels_of_gated_deltanet_go_untuned(monkeypatch):
    triton = pytest.importorskip("triton")
    autotuner = triton.runtime.Autotuner
    monkeypatch.setattr(autotuner, "prune_configs", autotuner.prune_configs)  # to be put back
    vllm.skip_autotuning()
    for module, count in {"vllm.third_party.flash_linear_attention.ops": 1, "vllm.ssd": 2}.items():
        kernel = FunctionType((lambda: None).__code__, {"__name__": module})
        configs = [triton.Config({}, num_warps=warps) for warps in (2, 4)]
        assert autotuner(kernel, [], configs, [], None, None).prune_configs({}) == configs[:count]


def test_packing_keeps_the_code_that_an_h100_would_load():
    ampere, hopper = (device_code.Entry(device_code.MACHINE_CODE, n, b"x" * n) for n in (80, 90))
    old_ptx, new_ptx = (device_code.Entry(device_code.PTX, n, b"x" * n) for n in (80, 100))
    assert device_code.needed([ampere, old_ptx, hopper]) == [hopper]
    assert device_code.needed([ampere, old_ptx, new_ptx]) == [old_ptx]
    assert device_code.needed([new_ptx, ampere]) == [ampere]
