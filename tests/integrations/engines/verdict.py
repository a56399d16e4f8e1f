"""Judge the files that engines left in a folder. It needs neither a GPU nor the engine.

The engines run these models in 16 bits, so a near tie may fall either way. Each answer is
therefore read back through transformers in float32, which says how likely each token should be.
"""

import json
import re
import tempfile
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import torch

from hybridstate.integrations.plugins import PROMPTS, STATE_DTYPE
from tests.integrations.engines import checkpoints
from tests.integrations.engines.fleet import EXIT

ACTIVE = "hybridstate is active"
#: We may be this many times further from transformers than the stock engine's worst token.
SLACK = 3
#: One token missing from the state moves a logprob by more than this, within a few answers.
WRONG_STATE = 0.5
#: Were the stock engine so far off that the bound passed this, the comparison would prove little.
LARGEST_BOUND = {"float32": 0.001, "float16": 0.1, "bfloat16": 0.3}


@cache
def reference_model(name, dtype):
    with tempfile.TemporaryDirectory() as folder:
        return checkpoints.load(checkpoints.save(name, folder, dtype))


@dataclass
class Distance:
    """Of one answer from transformers, at its worst token."""

    #: Between the logprob that the engine reported and the right one.
    error: float
    #: Between the right logprobs of the best token and of the one chosen. 0 if they are the same.
    regret: float

    @property
    def implied_error(self):
        """Two logprobs must each be off by half the regret for their order to change."""
        return max(self.error, self.regret / 2)


def distance(model, request):
    prompt, tokens = request["prompt"], request["tokens"]
    logits = model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
    right = logits[0, len(prompt) - 1 :].log_softmax(-1)
    chosen = right[range(len(tokens)), tokens]
    error = torch.zeros(1)
    if request["logprobs"]:
        error = torch.tensor(request["logprobs"], dtype=torch.float64) - chosen
    regret = right.max(-1).values - chosen
    return Distance(*(float(x.abs().nan_to_num(torch.inf).max()) for x in (error, regret)))


class Run:
    """What one engine left behind."""

    def __init__(self, folder, name, case):
        self.name, self.case = name, case
        file, log = Path(folder, f"{name}.json"), Path(folder, f"{name}.log")
        self.log = log.read_text(errors="replace") if log.exists() else "It was never started."
        self.result = json.loads(file.read_text()) if file.exists() else {}
        self.requests = self.result.get("requests", {})

    def assert_complete(self):
        assert self.result.get("complete"), f"{self.name} did not finish:\n{self.log[-4000:]}"
        assert (ACTIVE in self.log) == self.case.plugin
        if self.case.plugin and (integers := self.case.environment.get(STATE_DTYPE)):
            assert f"states of {integers}," in self.log
        if self.case.plugin and self.case.environment.keys() & {PROMPTS, STATE_DTYPE}:
            assert "prompts run in hybridstate" in self.log

    def assert_stopped_by(self, pattern):
        assert not self.result.get("complete"), f"{self.name} went on to the end"
        assert re.search(pattern, self.log), f"no {pattern} in:\n{self.log[-4000:]}"
        assert re.search(rf"{EXIT} -?[1-9]", self.log), f"{self.name} hung, or ended well"

    def kind(self, kind):
        found = {name: r for name, r in self.requests.items() if name.startswith(f"{kind}-")}
        assert found, f"{self.name} has no request of the kind {kind}"
        return found

    @cached_property
    def distances(self):
        model = reference_model(self.case.model, self.result["dtype"])
        return {name: distance(model, request) for name, request in self.requests.items()}

    @property
    def errors(self):
        return {name: found.implied_error for name, found in self.distances.items()}

    @property
    def accepted(self):
        """How many steps accepted 0, 1, 2, ... draft tokens, by the engine's count."""
        rows = [request["accepted"] for request in self.requests.values()]
        return [sum(sum(row[n : n + 1]) for row in rows) for n in range(max(map(len, rows)))]


def bound_from(stock):
    stock.assert_complete()
    bound = SLACK * max(stock.errors.values())
    largest = LARGEST_BOUND[stock.result["dtype"]]
    assert 0 < bound < largest, f"{stock.name} is too far from transformers: {stock.errors}"
    return bound


def nearness(run, stock):
    exact = sum(found.regret == 0 for found in run.distances.values())
    pairs = [(r, stock.requests.get(name)) for name, r in run.requests.items()]
    pairs = [(r, s) for r, s in pairs if s and r["prompt"] == s["prompt"]]
    same = sum(
        all(a == b for a, b in zip(r["tokens"], s["tokens"], strict=False)) for r, s in pairs
    )
    ours, theirs = (max(r.errors.values(), default=torch.nan) for r in (run, stock))
    return (
        f"{run.name} ({run.result['dtype']}): logprobs within {ours:.1e} of transformers', stock's "
        f"within {theirs:.1e}; {exact} of {len(run.requests)} answers identical to transformers', "
        f"{same} of {len(pairs)} to stock's; drafts accepted {run.accepted}"
    )


def check_answers(run, stock):
    run.assert_complete()
    print(nearness(run, stock))
    bound = bound_from(stock)
    wrong = {request: round(error, 4) for request, error in run.errors.items() if error > bound}
    assert not wrong, f"beyond {bound:.1e}: {wrong}"
    for request, answer in run.requests.items():
        if not request.startswith("aborted"):
            assert len(answer["tokens"]) == answer["asked"], request
        assert len(answer["logprobs"]) == len(answer["tokens"]) * request.endswith("/logprobs")


def check_stopped_by_short_promote(run):
    """The state is then shorter than the engine says, which the next step reports."""
    assert ACTIVE in run.log
    run.assert_stopped_by(r"StepError: .*(length|tokens)")


def check_spoiled_by_early_checkpoint(run, stock):
    """Nothing reports this, so the comparison must: in just the answers that use those states."""
    run.assert_complete()
    bound = bound_from(stock)
    wrong = {name: error for name, error in run.errors.items() if error > bound}
    worst = max(run.errors.values())
    print(f"{run.name}: {len(wrong)} answers beyond {bound:.1e}, the worst by {worst:.1e}")
    assert wrong.keys() <= run.kind("decode_hit").keys() | run.kind("retracted").keys()
    assert worst > 4 * bound
    assert any(run.distances[name].regret > 2 * bound for name in wrong), "no token changed"


def check_refused(run):
    assert not run.result, f"{run.name} started"
    (flag,) = run.case.options
    # One line of the message, since the log also has our name in paths and the flag in the options.
    flag = flag.replace("_", "[-_]")
    run.assert_stopped_by(rf"(Error|Exit|Exception): (?=.*hybridstate)(?=.*{flag})")


def judge(folder, checks, read):
    """Run each check, given with its cases' names, and return the command's exit status."""
    failures = 0
    for check, *names in checks:
        try:
            check(folder, *names)
            print("passed", check.__name__, *names)
        except AssertionError as error:
            failures += 1
            print("FAILED", check.__name__, *names, error)
            for run in (read(folder, name) for name in names):
                if run.requests and not run.result["complete"]:
                    worst = max(run.errors.values())
                    print(f"Its first {len(run.requests)} answers were within {worst:.1e}.")
    return int(failures > 0 or not checks)
