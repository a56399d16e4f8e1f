"""A short, seeded run of the state machine. `machine.py` runs it at length."""

import zlib

import pytest

from tests.harness.catalogue import cases
from tests.managers import machine


@cases("gdn", "kda", "mamba-snapshot", interpret=())
@pytest.mark.parametrize("hybrid", [False, True], ids=["recurrent", "hybrid"])
def test_random_operations_agree_with_the_oracle(case, hybrid):
    counts = machine.run(case, hybrid, 200, first_seed=zlib.crc32(f"{case}{hybrid}".encode()))
    assert len(counts) >= len(machine.OPERATIONS) - 2
