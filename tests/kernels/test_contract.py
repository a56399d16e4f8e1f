"""The numerical contract, for every config of the catalogue, and builds that must break it."""

import json
import math
import sys

import pytest
import torch

from benchmarks import accuracy
from hybridstate import Extend, RequestState, Verify
from hybridstate.kernels.backend import backend_of
from hybridstate.testing import workloads
from hybridstate.testing.driver import Driver
from tests.harness.catalogue import COMMON, CONFIGS, RINGS, UNUSUAL, cases

DOUBLED = ("gdn-doubled", "gdn-doubled-fp32")
#: Of 16-bit states, these hide the least of the arithmetic's own error.
FP16_STATES = ("gdn-48x80", "kda-short")
NO_LOW_PARTS = ("gdn-no-low-parts", "kda-256x24", "mamba-80x256")


def run(workload, case, steps):
    if case.interpreted:
        return workload(case(), 4, requests=1, prompt=35)
    return workload(case(), steps if case.device == "cuda" else steps // 2)


@cases(*CONFIGS, interpret=[name for name in UNUSUAL if name not in ("gdn-48x80", "mamba-80x256")])
def test_prompts_chains_and_trees_across_many_wraps(case):
    run(workloads.typical, case, 60).finish()


@cases(
    *COMMON,
    *DOUBLED,
    *FP16_STATES,
    *NO_LOW_PARTS,
    *accuracy.CONFIGS,
    "kda-bounded",
    "kda-serial",
    interpret=["gdn-doubled-fp32", "kda-short", "gdn-no-low-parts"],
)
def test_repeated_keys_with_beta_at_its_limit(case):
    run(workloads.repeated_keys, case, 20).finish()


@cases(
    *COMMON, *DOUBLED, "gdn128-fp32", "kda128-fp32", "kda-bounded", "kda-serial", interpret=RINGS
)
def test_extreme_gates(case):
    run(workloads.extreme_gates, case, 20).finish()


@cases(*COMMON, *DOUBLED, "kda-bounded", "mamba-limits", "gdn128-no-low-parts", interpret=())
def test_slow_decay(case):
    run(workloads.slow_decay, case, 60).finish()


@cases("gdn128-fp16", "gdn", "kda", "mamba", interpret=())
@pytest.mark.parametrize("scale", [1e-3, 16])
def test_tiny_and_large_inputs(case, scale):
    """Tiny keys meet the norm's epsilon, and low parts of tiny values would underflow in fp16."""
    driver = Driver(case(), edit_tokens=lambda x, a, b: x.mul_(scale))
    workloads.serve(driver, 8, prompt=40).finish()


@cases(*RINGS, "gdn-doubled-fp32", interpret=())
def test_a_long_run_does_not_drift(case):
    whole = case.device == "cuda"
    workloads.long_run(case(layers=[3]), 32768 if whole else 2048).finish()


@cases(*RINGS, interpret=["mamba"])
def test_a_window_whose_log_decay_sums_below_minus_1000(case):
    driver = Driver(case(), edit_weights=lambda weights: weights.A_log.fill_(math.log(4)))
    driver.allocate("a")
    for row, counts in [(Extend("a", 40), []), (Verify("a", 8), [8]), (Verify("a", 8), [7])]:
        trial = driver.begin([row])
        for _, a, _ in trial.inputs:
            a[1:5] = 100  # what comes after must not lose its digits to these
        driver.promote(driver.run(trial), counts)
        driver.check("a")
    driver.finish()


@cases("gdn", "kda", interpret=["kda"])
def test_the_cursor_one_short_breaks_the_contract(case, monkeypatch):
    cache = case()
    accept = backend_of(cache.buffers).accept

    def one_short(buffers, rows, accepted):
        accept(buffers, rows, accepted)
        buffers["committed"].sub_(1).clamp_(min=0)

    monkeypatch.setattr(backend_of(cache.buffers), "accept", one_short)
    driver = Driver(cache)
    driver.allocate("a")
    driver.step([Verify("a", 4)], [3])
    with pytest.raises(AssertionError, match="is wrong"):
        driver.step([Verify("a", 4)], [3])


@cases(*RINGS)
def test_ignoring_the_low_parts_breaks_the_contract(case, monkeypatch):
    cache = case()
    verify = backend_of(cache.buffers).verify

    def high_parts_only(buffers, *arguments):
        verify(buffers, *arguments)
        buffers["ring_d"].copy_(buffers["ring_d"].bfloat16())

    monkeypatch.setattr(backend_of(cache.buffers), "verify", high_parts_only)
    driver = Driver(cache)
    driver.allocate("a")
    with pytest.raises(AssertionError, match="contract"):
        driver.step([Verify("a", 8)], [8])
        driver.finish()


def decayed(case, tokens, width):
    """What is left of a state near 1 after `tokens` that bring no input and decay by 0.999."""

    def constant_decay(weights):
        weights.A_log.fill_(math.log(-math.log(0.999) / math.log(2)))
        weights.dt_bias.zero_()
        if weights.conv_bias is not None:
            weights.conv_bias.zero_()

    cache = case(layers=[3])
    driver = Driver(cache, edit_weights=constant_decay)
    cache.allocate("a")
    zero = cache.read("a")
    cache.write("a", RequestState(zero.conv, zero.ssm + 1, 0))
    (silence,) = driver.draw("a", width)
    silence = driver.upload([None if values is None else values * 0 for values in silence])
    for _ in range(tokens // width):
        cache.forward(cache.begin_step([Extend("a", width)]), 3, driver.weights[3], *silence)
    return cache.read("a").ssm.float()


@cases("gdn128-bf16-state", "mamba-stochastic", interpret=())
def test_a_bf16_state_keeps_decaying(case):
    left = decayed(case, 4096, 1 if case.device == "cuda" else 4)
    assert left.mean().item() == pytest.approx(0.999**4096, rel=0.1)


@cases("mamba-stochastic", "gdn-snapshot-stochastic", interpret=["mamba-stochastic"])
def test_stochastic_rounding_is_unbiased_and_repeats(case):
    tokens = 4 if case.interpreted else 200
    left = decayed(case, tokens, 4)
    assert left.unique().numel() > 1
    standard_error = left.std().item() / left.numel() ** 0.5
    assert abs(left.mean().item() - 0.999**tokens) < 4 * standard_error
    assert torch.equal(left, decayed(case, tokens, 4))


def test_the_accuracy_benchmark_writes_its_results(tmp_path, monkeypatch, capsys):
    out = tmp_path / "accuracy.json"
    options = f"--only gdn128-fp16 --steps 3 --jobs 1 --out {out}"
    monkeypatch.setattr(sys, "argv", ["accuracy.py", *options.split()])
    assert accuracy.main() == 0
    written = json.loads(out.read_text())
    assert written["torch"] == torch.__version__
    assert [result["workload"] for result in written["results"]] == list(accuracy.WORKLOADS)
    assert all(0 < entry["state"]["error"] <= 2e-5 for entry in written["results"])
    assert "repeated_keys" in capsys.readouterr().out
