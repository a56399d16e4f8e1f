import io
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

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
    assert f"host bytes {ring.memory().host_bytes:,} {snapshot.memory().host_bytes:,}" in lines
    assert f"requests that fit in 20 GiB {ring.max_requests} {snapshot.max_requests}" in lines


@pytest.mark.parametrize("name", ["int16", "int8"])
def test_an_integer_state_is_planned_without_snapshots(plan, name):
    config = CacheConfig.from_model(MODEL, state_dtype=getattr(torch, name)).fit(20 * 2**30)
    status, out, _ = plan("--state-dtype", name, "--budget", "20GiB")
    assert status == 0 and str(config.memory()) in out and "snapshot" not in out
    report = json.loads(plan("--state-dtype", name, "--budget", "20GiB", "--json")[1])
    assert report["requests"] == {"ring": config.max_requests}
    assert report["ranks"][0]["ring"]["total_bytes"] == config.memory().total_bytes
    assert plan("--dtype", name)[0] == 2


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
        on_host = sum(buffer["bytes"] for buffer in rank[rollback]["host_buffers"])
        assert rank[rollback]["host_bytes"] == on_host == memory.host_bytes
        listed = [(b["name"], tuple(b["shape"]), b["bytes"]) for b in rank[rollback]["buffers"]]
        assert listed == [(spec.name, spec.shape, spec.bytes) for spec in memory.buffers]


def test_ranks_that_are_alike_are_shown_once(plan):
    titles = [line for line in plan("--tp", "3")[1].splitlines() if line.startswith("rank")]
    assert [title.split(":")[0] for title in titles] == ["rank 0 of 3", "rank 1, 2 of 3"]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *((text, 80 * 10**9) for text in ("80G", "80g", "80GB", " 80 gb ", "80000M", ".08T")),
        *((text, 80 * 10**9) for text in ("80000000000", "80,000,000,000", "8e10", "80000000k")),
        *((text, 80 * 2**30) for text in ("80Gi", "80GiB", "81920Mi", "0.078125Ti")),
    ],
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
        (["--state-dtype", "int4"], 2, "--state-dtype: must be one of bfloat16"),
        (["--budget", "20Gigs"], 2, "such as 20GiB"),
        (["--budget", "1,5GB"], 2, "such as 20GiB"),
        (["--budget", "1,500GB"], 2, "such as 20GiB"),
        (["--budget", "20iB"], 2, "such as 20GiB"),
        (["--budget", "9e99"], 1, "budget"),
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


@pytest.fixture
def generate(monkeypatch):
    """Runs `generate` with a stand-in that prints the prompt, and returns the parsed options."""
    parsed = []
    command = SimpleNamespace(run=lambda given: (parsed.append(given), print(*given.prompt)))
    monkeypatch.setitem(sys.modules, "hybridstate.integrations.transformers.command", command)

    def run(*options):
        assert main(["generate", "model", *options]) == 0
        return parsed.pop()

    return run


def test_a_top_k_of_zero_is_kept_since_it_turns_the_models_own_off(generate):
    assert [generate("--prompt", "a", "--top-k", k).top_k for k in ("0", "1,024")] == [0, 1024]
    assert generate("--prompt", "a").top_k is None


def test_a_prompt_is_utf8_text(generate, capsys):
    assert generate("--prompt", "\ufeffcafé").prompt == ["café"]
    with pytest.raises(SystemExit, match="2"):
        generate("--prompt", b"caf\xe9".decode(errors="surrogateescape"))
    assert "--prompt: is not UTF-8 at character 4" in capsys.readouterr().err


def test_text_that_the_locale_cannot_encode_is_escaped(generate, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    generate("--prompt", "café")
    assert sys.stdout.buffer.getvalue() == b"caf\\xe9\n"


def test_the_module_runs_without_triton_or_transformers(folder):
    command = [sys.executable, "-X", "importtime", "-m", "hybridstate", "plan", folder, "--json"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True
    )
    assert len(json.loads(done.stdout)["layers"]) == 48
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "torch" in imported and not imported & {"triton", "transformers"}
