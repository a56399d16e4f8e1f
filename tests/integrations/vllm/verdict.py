"""Judge the files that engines left in a folder. It needs neither a GPU nor vLLM.

python -m tests.integrations.vllm.verdict FOLDER
"""

import sys
from functools import cache
from pathlib import Path

from tests.integrations.engines import verdict
from tests.integrations.vllm.cases import (
    CASES,
    FAULTY,
    OVER_HTTP,
    PIECEWISE,
    REFUSED,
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
    case, result, forwards = run.case, run.result, run.result["forwards"]
    if case.options.get("enable_prefix_caching", True):
        hits = run.kind("decode_hit") | run.kind("prompt_hit")
        misses = {n: r["cached"] for n, r in hits.items() if r["cached"] < result["block_size"]}
        assert not misses, f"the prefix cache gave too few tokens: {misses}"
    assert sum(r["retractions"] for r in run.kind("retracted").values()) >= 2, "no preemption"
    for answer in run.kind("aborted").values():
        assert answer["finish"] == "abort"
        assert 0 < len(answer["tokens"]) < answer["asked"]
    assert bool(result["speculative_blocks"]) == (case.speculates and not case.plugin)
    assert result["asynchronous"] == case.options.get("async_scheduling", True)
    wanted = ["short prompts"]
    wanted += ["mixed"] * ("long_prefill_token_threshold" not in case.options)
    wanted += ["padded"] * (not case.options.get("enforce_eager"))
    wanted += ["PIECEWISE"] * (case.options.items() >= PIECEWISE.items())
    assert all(map(forwards.get, wanted)), f"not all of {wanted} in {forwards}"
    if case.speculates:
        assert sum(count > 0 for count in run.accepted) >= 3, f"acceptance {run.accepted}"
        inner = sum(request["inner_checkpoints"] for request in run.requests.values())
        assert inner >= 3, "few states were kept from inside a draft"


def check_fault(folder, name):
    if name == "short_promote":
        verdict.check_stopped_by_short_promote(read(folder, name))
    else:
        verdict.check_spoiled_by_early_checkpoint(read(folder, name), read(folder, stock_for(name)))


def check_refusal(folder, name):
    verdict.check_refused(read(folder, name))


def checks_for(name):
    if name in REFUSED | FAULTY:
        return [check_refusal if name in REFUSED else check_fault]
    return [check_tokens] if name in OVER_HTTP else [check_tokens, check_coverage]


def main(folder):
    names = [name for name in CASES if Path(folder, f"{name}.log").exists()]
    return verdict.judge(folder, [(c, name) for name in names for c in checks_for(name)], read)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
