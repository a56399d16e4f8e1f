"""Run vLLM's cases side by side.

python -m tests.integrations.vllm.fleet FOLDER CASE ...
"""

import itertools
import sys
from concurrent.futures import wait

from tests.integrations.engines import fleet
from tests.integrations.vllm.cases import CASES


class Fleet(fleet.Fleet):
    cases, package = CASES, __package__

    def __init__(self, names, folder, scratch):
        super().__init__(sorted(names, key=lambda name: CASES[name].runs_alone), folder, scratch)

    def environment(self, name):
        # The probe reaches the scheduler and the worker in the script's own process.
        return super().environment(name) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

    def run(self, name, port):
        if CASES[name].runs_alone:
            runs = self.runs.copy()
            wait([runs[other] for other in itertools.takewhile(name.__ne__, runs)])
        super().run(name, port)


if __name__ == "__main__":
    Fleet.main(*sys.argv[1:])
