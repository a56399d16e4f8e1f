"""Run engines side by side. Each leaves CASE.log and CASE.json in a folder, as it goes.

python -m tests.integrations.sglang.fleet FOLDER CASE ...

HYBRIDSTATE_TEST_DTYPE, _SECONDS and _JOBS set every model's dtype, each engine's time limit, and
how many run at once.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.engines.sglang import skip_other_models
from benchmarks.engines.throughput import free_ports
from tests.harness.repository import ROOT
from tests.integrations.sglang import checkpoints, probe
from tests.integrations.sglang.cases import CASES, EXIT

DTYPE = os.environ.get("HYBRIDSTATE_TEST_DTYPE")
SECONDS = float(os.environ.get("HYBRIDSTATE_TEST_SECONDS", 900))
JOBS = int(os.environ.get("HYBRIDSTATE_TEST_JOBS", len(CASES)))


def dtype_of(name):
    return DTYPE or CASES[name].dtype


class Fleet:
    """Starts the named engines at once; `wait` for one before reading its files."""

    def __init__(self, names, folder, scratch):
        self.folder, self.scratch = Path(folder).resolve(), Path(scratch)
        self.folder.mkdir(parents=True, exist_ok=True)
        probe.install(self.scratch)
        self.pool, self.processes, self.runs = ThreadPoolExecutor(JOBS), {}, {}
        for name, port in zip(names, free_ports(), strict=False):
            dtype = dtype_of(name)
            for model in filter(None, (CASES[name].model, CASES[name].draft)):
                if not (self.scratch / dtype / model).exists():
                    checkpoints.save(model, self.scratch / dtype / model, dtype)
            self.runs[name] = self.pool.submit(self.run, name, port)

    def environment(self, name):
        case = CASES[name]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HYBRIDSTATE")}
        path = [str(ROOT), str(self.scratch), *filter(None, [os.environ.get("PYTHONPATH")])]
        return inherited | {
            **({"HYBRIDSTATE": "1"} | case.environment if case.plugin else {}),
            **skip_other_models(*checkpoints.CONFIGS),
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONUNBUFFERED": "1",
            "PROBE_COUNTS": str(self.scratch / f"{name}.counts"),
            "PROBE_FAULT": case.fault,
            "SGLANG_MAMBA_CONV_DTYPE": dtype_of(name),
            "SGLANG_TEST_RETRACT_INTERVAL": "5",
            # The engines share the cores, and SGLang's few compiled helpers also run eagerly.
            "OMP_NUM_THREADS": "1",
            "TORCHDYNAMO_DISABLE": "1",
            # A crash is expected of some, and should be quick.
            "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
            "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
        }

    def run(self, name, port):
        result = self.folder / f"{name}.json"
        result.unlink(missing_ok=True)
        models = self.scratch / dtype_of(name)
        command = [
            sys.executable,
            "-m",
            f"{__package__}.{CASES[name].script}",
            name,
            models,
            result,
            str(port),
        ]
        with result.with_suffix(".log").open("wb", buffering=0) as log:
            self.processes[name] = process = subprocess.Popen(
                command, env=self.environment(name), stdout=log, stderr=log, process_group=0
            )
            try:
                status = process.wait(SECONDS)
            except subprocess.TimeoutExpired:
                status = "timeout"
            self.stop(name)
            log.write(f"\n{EXIT} {status}\n".encode())

    def wait(self, name):
        self.runs[name].result()

    def stop(self, name):
        """End the engine and the processes that it started."""
        if process := self.processes.pop(name, None):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def close(self):
        self.pool.shutdown(wait=False, cancel_futures=True)
        for name in list(self.processes):
            self.stop(name)
        self.pool.shutdown()


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(Fleet(sys.argv[2:], sys.argv[1], scratch)) as fleet,
    ):
        for name in fleet.runs:
            fleet.wait(name)
