"""Real SGLang gives the right tokens through the plugin, in each of its modes.

The engines that the selected tests need all start at once, so run these without xdist. Their logs
and answers go to the folder HYBRIDSTATE_TEST_RESULTS, if it is set, for verdict.py to judge again.
"""

import importlib.util

import pytest

pytest.importorskip("transformers")

from tests.integrations.sglang import verdict
from tests.integrations.sglang.cases import OVER_HTTP, REFUSED, SERVING, stock_for
from tests.integrations.sglang.fleet import Fleet

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang"),
]


def engines_for(name):
    return [name] if name in (*REFUSED, "short_promote") else [stock_for(name), name]


@pytest.fixture(scope="module")
def fleet(request, tmp_path_factory):
    with Fleet.for_tests(request, tmp_path_factory, engines_for) as fleet:
        yield fleet


@pytest.fixture
def folder(fleet, case):
    for name in engines_for(case):
        fleet.wait(name)
    return fleet.folder


@pytest.mark.parametrize("case", REFUSED)
def test_the_start_is_refused(folder, case):
    verdict.check_refusal(folder, case)


@pytest.mark.parametrize("case", SERVING | OVER_HTTP)
def test_tokens_are_right(folder, case):
    verdict.check_tokens(folder, case)


@pytest.mark.parametrize("case", SERVING)
def test_every_path_was_taken(folder, case):
    verdict.check_coverage(folder, case)


@pytest.mark.parametrize("case", ["short_promote"])
def test_the_fault_stops_the_engine(folder, case):
    verdict.check_short_promote(folder)


@pytest.mark.parametrize("case", ["early_checkpoint"])
def test_the_fault_shows_in_the_tokens(folder, case):
    verdict.check_early_checkpoint(folder)
