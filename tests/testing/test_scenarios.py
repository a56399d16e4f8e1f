"""The conformance kit on our own manager, and on managers that it must catch out."""

import subprocess
import sys

import pytest

from hybridstate import ConfigError, HybridCacheManager, RecurrentCacheManager, Verify
from hybridstate.spec import Drafter, SuffixDrafter
from hybridstate.testing import SCENARIOS, check_drafter
from tests.harness.catalogue import COMMON, Case, case_list, cases
from tests.managers.machine import PAGES

#: The interpreter runs each scenario on one config. That is "gdn" unless it is named here.
INTERPRETED = {
    "reused_slot_starts_from_zero": "kda-snapshot",
    "short_prompts_are_final": "mamba",
    "prompts_may_be_cut_anywhere": "kda",
    "padding_touches_nothing": "gdn-snapshot",
    "rows_do_not_affect_each_other": "mamba-snapshot",
    "a_step_without_drafts_forgets_the_last_count": "kda-snapshot",
    "counts_follow_the_steps_rows": "mamba",
    "an_old_step_spares_a_slots_new_owner": "kda",
    "promote_comes_exactly_once": "gdn-snapshot",
    "copies_include_unfolded_tokens": "mamba-snapshot",
    "an_aborted_step_keeps_nothing": "kda-snapshot",
}
RUNS = [
    pytest.param(scenario, case, id=f"{scenario.__name__}-{case}")
    for scenario in SCENARIOS
    for case in case_list(COMMON, [INTERPRETED.get(scenario.__name__, "gdn")])
]


@pytest.mark.parametrize(("scenario", "case"), RUNS)
def test_scenario(scenario, case):
    scenario(case)


@cases("gdn", interpret=())
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario_with_attention(scenario, case):
    scenario(lambda: case(HybridCacheManager, **PAGES | {"num_pages": 128}))


def test_the_kit_passes_a_sound_drafter(device):
    assert check_drafter(SuffixDrafter, device=device).accepted > 0


class Silent(Drafter):
    def draft(self, requests):
        return [[] for _ in requests]


class Meddles(Drafter):
    def draft(self, requests):
        for request in requests:
            request.output[-1] = 0
        return [[1] for _ in requests]


@pytest.mark.parametrize(("drafter", "message"), [(Silent, "never"), (Meddles, "plain decoding")])
def test_the_kit_catches_a_faulty_drafter(drafter, message):
    with pytest.raises(AssertionError, match=message):
        check_drafter(drafter, device="cpu")


class KeepsOldState(RecurrentCacheManager):
    def on_allocate(self, request, slot):
        self.buffers["ssm"][:, slot] += 0.01


class KeepsEveryDraft(RecurrentCacheManager):
    def promote(self, step, num_accepted=None, leaves=None):
        super().promote(
            step, leaves=[row.width - 1 for row in step.rows if isinstance(row, Verify)]
        )


class ForksStaleState(RecurrentCacheManager):
    def fork(self, source, request):
        state = self.read(source)
        state.ssm.copy_(self.buffers["ssm"][:, self.slot(source)])
        self.allocate(request)
        self.write(request, state)


@pytest.mark.parametrize("manager", [KeepsOldState, KeepsEveryDraft, ForksStaleState])
def test_the_kit_catches_a_faulty_subclass(manager):
    with pytest.raises(AssertionError, match=r"is wrong|tokens, not"):
        for scenario in SCENARIOS:
            scenario(lambda: Case("gdn", "torch")(manager))


def test_the_kit_refuses_a_cache_that_is_too_small():
    with pytest.raises(ConfigError, match="4 or more"):
        SCENARIOS[0](lambda: Case("gdn", "torch")(max_width=2))


def test_the_core_and_the_kit_need_no_triton_and_no_test_packages():
    program = """
import sys
sys.modules.update(dict.fromkeys(["triton", "transformers", "pytest", "hypothesis"]))
from hybridstate import CacheConfig, ConfigError, GatedDelta, RecurrentCacheManager
from hybridstate.testing import SCENARIOS
config = CacheConfig(GatedDelta(1, 2, 16, 16), [0], 4, 4)
SCENARIOS[0](lambda: RecurrentCacheManager(config, "cpu"))
try:
    RecurrentCacheManager(config, "cpu", backend="triton")
except ConfigError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Triton is not installed" in done.stdout, done.stderr
