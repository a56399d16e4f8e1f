"""The manager for engines that own their slots: its conformance kit, and seeded schedules."""

from dataclasses import replace

import pytest
from catalogue import RINGS, case_list, cases

from hybridstate import SlotCacheManager
from hybridstate.testing import SLOT_SCENARIOS
from hybridstate.testing.slot_driver import SlotDriver
from hybridstate.testing.slot_schedule import Schedule

#: SGLang has one group and keeps slot 0 for padding. vLLM's groups overlay one memory.
LAYOUTS = {"sglang": {"first_slot": 1}, "vllm": {"max_groups": 2}}


def make(case, layout):
    layers = [3, 5] if case.interpreted else [0, 2, 3]
    config = replace(case.config, layers=layers, max_requests=4, max_step_tokens=256)
    return SlotCacheManager(config, case.device, backend=case.backend, **LAYOUTS[layout])


@pytest.mark.parametrize("scenario", SLOT_SCENARIOS, ids=lambda scenario: scenario.__name__)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", case_list(["gdn"], ["gdn"]), ids=repr)
def test_scenario(case, layout, scenario):
    scenario(lambda: make(case, layout))


@cases(*RINGS, "gdn-48x80", "gdn-width1", "gdn-doubled", "mamba-limits", interpret=["mamba-limits"])
def test_a_seeded_schedule_matches_the_oracle(case):
    layout = "vllm" if case.name in ("kda", "gdn-48x80", "mamba-limits") else "sglang"
    driver = SlotDriver(make(case, layout))
    schedule = Schedule(driver, seed=case.config.mixer.conv_dim)
    for _ in range(4 if case.interpreted else 60 if case.name in RINGS else 15):
        schedule.step()
    driver.finish()
