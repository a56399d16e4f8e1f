"""The token driver notices each kind of fault that the conformance kit leaves to it."""

import pytest

from hybridstate import Extend, Verify
from tests.harness.catalogue import Case
from tests.harness.token_driver import TokenDriver


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda results: results.positions[2].add_(1), "positions"),
        (lambda results: results.mixers[1][1][:3].mul_(1 + 1e-5), "relative error"),
        (lambda results: results.attention[1][:3].mul_(1 + 1e-5), "relative error"),
        (lambda results: results.attention[0][3].add_(1), "padding"),
    ],
)
def test_a_wrong_result_is_seen_at_once(spoil, message):
    driver = TokenDriver(Case("hybrid")())
    driver.allocate("a")
    trial = driver.begin([Verify("a", 3, [-1, 0, 0])], driver.cache.frame(1, 4, trees=True))
    results = driver.forward(trial.step, trial.inputs)
    spoil(results)
    with pytest.raises(AssertionError, match=message):
        driver.judge(trial, results)


@pytest.mark.parametrize("name", ["conv", "ssm", "keys", "values"])
def test_a_wrong_state_is_seen_at_once(name):
    driver = TokenDriver(Case("hybrid")())
    driver.allocate("a")
    driver.step([Extend("a", 9)])
    state = driver.check("a")
    getattr(state, name)[-1].mul_(1 + 1e-5)
    with pytest.raises(AssertionError, match="wrong"):
        driver.check_state("the state", state, driver.expected["a"])
