import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hybridstate import CacheConfig
from hybridstate.cli import main

MODEL = {
    "model_type": "qwen3_next",
    "num_hidden_layers": 64,
    "full_attention_interval": 4,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    return tmp_path


@pytest.fixture
def plan(folder, capsys):
    def run(*options):
        try:
            status = main(["plan", str(folder), *options])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_the_table_has_the_buffers_and_both_rollbacks(plan):
    status, out, err = plan("--width", "4", "--state-dtype", "bf16", "--budget", "20GiB")
    config = CacheConfig.from_model(MODEL, max_width=4, state_dtype=torch.bfloat16)
    ring, snapshot = (replace(config, rollback=r).fit(20 * 2**30) for r in ("ring", "snapshot"))
    assert (status, err) == (0, "")
    assert str(ring.memory()) in out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    sizes = ring.memory().bytes_per_request, snapshot.memory().bytes_per_request
    assert "bytes per request {:,} {:,}".format(*sizes) in lines
    assert f"requests that fit in 20 GiB {ring.max_requests} {snapshot.max_requests}" in lines


@pytest.mark.parametrize("rollback", ["ring", "snapshot"])
def test_json_has_each_ranks_exact_plan_and_the_largest_rank_sets_the_count(plan, rollback):
    report = json.loads(plan("--tp", "3", "--budget", "8GB", "--json")[1])
    config = CacheConfig.from_model(MODEL, rollback=rollback)
    requests = config.shard(0, 3).fit(8 * 10**9).max_requests
    assert report["requests"][rollback] == requests
    assert [rank["mixer"]["value_heads"] for rank in report["ranks"]] == [18, 15, 15]
    for rank in report["ranks"]:
        memory = replace(config, max_requests=requests).shard(rank["rank"], 3).memory()
        assert rank[rollback]["total_bytes"] == memory.total_bytes
        listed = [(b["name"], tuple(b["shape"]), b["bytes"]) for b in rank[rollback]["buffers"]]
        assert listed == [(spec.name, spec.shape, spec.bytes) for spec in memory.buffers]


def test_ranks_that_are_alike_are_shown_once(plan):
    titles = [line for line in plan("--tp", "3")[1].splitlines() if line.startswith("rank")]
    assert [title.split(":")[0] for title in titles] == ["rank 0 of 3", "rank 1, 2 of 3"]


@pytest.mark.parametrize(
    ("text", "size"),
    [("20GiB", 20 * 2**30), ("2.5 gb", 25 * 10**8), ("3000MiB", 3000 * 2**20), ("5000000000", 5e9)],
)
def test_budgets(plan, text, size):
    assert json.loads(plan("--budget", text, "--json")[1])["budget_bytes"] == size


def test_a_budget_that_only_the_ring_fits(plan):
    budget = CacheConfig.from_model(MODEL, max_requests=1).memory().total_bytes
    report = json.loads(plan("--budget", str(budget), "--json")[1])
    assert report["requests"] == {"ring": 1, "snapshot": 0}


def test_a_model_with_no_recurrent_layer(plan, folder):
    (folder / "config.json").write_text(json.dumps(MODEL | {"model_type": "qwen3"}))
    status, out, _ = plan("--requests", "7")
    assert status == 0 and "0 recurrent layers" in out and "ssm" not in out
    assert json.loads(plan("--json")[1])["ranks"][0]["mixer"] is None


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--width", "33"], 2, "--width: must be a whole number from 1 to 32"),
        (["--state-dtype", "int8"], 2, "--state-dtype: must be one of bfloat16"),
        (["--budget", "20G"], 2, "such as 20GiB"),
        (["--budget", "99999999999999TiB"], 1, "budget"),
        (["--budget", "1MiB"], 1, "raise --budget"),
        (["--budget", "1GiB", "--requests", "2"], 2, "not allowed with"),
        (["--tp", "0"], 2, "--tp: must be"),
        (["--tp", "49"], 1, "49 ranks cannot share 48 value heads"),
    ],
)
def test_an_error_is_one_line(plan, options, status, message):
    result, out, err = plan(*options)
    assert (result, out, err.count("\n")) == (status, "", 1)
    assert err.startswith("hybridstate: error: ") and message in err


def test_a_bad_model_is_one_line(plan, folder):
    (folder / "config.json").write_text("<html>\n")
    status, out, err = plan()
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "config.json is not valid JSON" in err


def test_the_module_runs_without_triton_or_transformers(folder):
    command = [sys.executable, "-X", "importtime", "-m", "hybridstate", "plan", folder, "--json"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True
    )
    assert len(json.loads(done.stdout)["layers"]) == 48
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "torch" in imported and not imported & {"triton", "transformers"}
