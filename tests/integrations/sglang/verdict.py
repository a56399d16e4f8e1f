"""Judge the files that engines left in a folder. It needs neither a GPU nor SGLang.

python -m tests.integrations.sglang.verdict FOLDER
"""

import re
import sys
from functools import cache
from pathlib import Path

from tests.integrations.engines import verdict
from tests.integrations.sglang.cases import (
    CASES,
    GRAPHS,
    NO_BUFFER,
    OPTIONS,
    OVER_HTTP,
    REFUSED,
    SERVING,
    TRACK,
    stock_for,
)


@cache
def read(folder, name):
    return verdict.Run(folder, name, CASES[name])


def check_tokens(folder, name):
    verdict.check_answers(read(folder, name), read(folder, stock_for(name)))


def check_coverage(folder, name):
    """The engine did what the traffic was meant to make it do."""
    run = read(folder, name)
    run.assert_complete()
    hits = run.kind("decode_hit")  # a first turn's prompt is shorter than TRACK
    if run.case.options.get("enable_mixed_chunk"):  # a mixed step keeps no decoded state
        hits = {name: answer for name, answer in hits.items() if name.endswith("/logprobs")}
    if run.case.options != NO_BUFFER:  # which keeps only the last state of each request
        hits |= run.kind("prompt_hit")
    misses = {name: answer["cached"] for name, answer in hits.items() if answer["cached"] < TRACK}
    assert not misses, f"the radix cache gave too few tokens: {misses}"
    assert sum(r["retractions"] for r in run.kind("retracted").values()) >= 2, "no retraction"
    for answer in run.kind("aborted").values():
        assert answer["finish"] == "abort"
        assert 0 < len(answer["tokens"]) < answer["asked"]
    (pools,) = re.findall("Mamba Cache is allocated.*", run.log)
    assert ("intermediate" in pools) == (run.case.speculates and not run.case.plugin), pools
    late = re.findall(r"kernel '(_\w+_slots|_gather_paths)' took .* after serving started", run.log)
    assert not (late and run.case.plugin), f"compiled while serving: {late}"
    forwards = run.result["forwards"]
    if not (OPTIONS | run.case.options)["disable_prefill_cuda_graph"]:
        assert any(mode == "EXTEND" and graph for mode, graph, *_ in forwards), forwards
    if run.case.options.get("enable_mixed_chunk"):
        assert any(mode == "MIXED" for mode, *_ in forwards), f"no mixed step: {forwards}"
    if run.case.speculates:
        assert sum(count > 0 for count in run.accepted) >= 3, f"acceptance {run.accepted}"
    if run.case.speculates and not run.case.draft:  # DFlash commits where the probe does not look
        assert run.result["inner_checkpoints"] >= 3, "few states were kept from inside a draft"
    if run.case.branches:
        assert run.result["later_branches"] >= 10, "few paths left the first branch"
    padded = [size for _, graph, size, _ in forwards if graph and size not in GRAPHS]
    assert padded, f"no padded batch ran in a graph: {forwards}"


def check_short_promote(folder):
    verdict.check_stopped_by_short_promote(read(folder, "short_promote"))


def check_early_checkpoint(folder):
    name = "early_checkpoint"
    verdict.check_spoiled_by_early_checkpoint(read(folder, name), read(folder, stock_for(name)))


def check_refusal(folder, name):
    verdict.check_refused(read(folder, name))


def main(folder):
    checks = []
    for name in (name for name in CASES if Path(folder, f"{name}.log").exists()):
        if name in REFUSED:
            checks.append((check_refusal, name))
        elif name in OVER_HTTP:
            checks.append((check_tokens, name))
        elif name in SERVING or not CASES[name].plugin:
            checks += [(check_tokens, name), (check_coverage, name)]
        else:
            checks.append((globals()[f"check_{name}"],))
    return verdict.judge(folder, checks, read)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
