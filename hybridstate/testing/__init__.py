"""For testing an engine, a subclass or a drafter against the right answer."""

from hybridstate.testing.drafters import check_drafter
from hybridstate.testing.oracle import Oracle, relative_error
from hybridstate.testing.samples import random_tokens, random_weights
from hybridstate.testing.scenarios import SCENARIOS
from hybridstate.testing.slot_scenarios import SLOT_SCENARIOS

__all__ = [
    "SCENARIOS",
    "SLOT_SCENARIOS",
    "Oracle",
    "check_drafter",
    "random_tokens",
    "random_weights",
    "relative_error",
]
