"""Run SGLang's cases side by side.

python -m tests.integrations.sglang.fleet FOLDER CASE ...
"""

import sys

from benchmarks.engines.sglang import skip_other_models
from tests.integrations.engines import checkpoints, fleet
from tests.integrations.sglang import probe
from tests.integrations.sglang.cases import CASES


class Fleet(fleet.Fleet):
    cases, package = CASES, __package__

    def __init__(self, names, folder, scratch):
        probe.install(scratch)
        super().__init__(names, folder, scratch)

    def environment(self, name):
        return super().environment(name) | {
            **skip_other_models(*checkpoints.CONFIGS),
            "PROBE_COUNTS": str(self.scratch / f"{name}.counts"),
            "SGLANG_MAMBA_CONV_DTYPE": self.dtype_of(name),
            "SGLANG_TEST_RETRACT_INTERVAL": "5",
            # A crash is expected of some, and should be quick.
            "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
            "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
        }


if __name__ == "__main__":
    Fleet.main(*sys.argv[1:])
