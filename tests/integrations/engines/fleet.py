"""Run engines side by side. Each leaves CASE.log and CASE.json in a folder, as it goes.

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

import torch

from benchmarks.engines.throughput import free_ports
from tests.harness.repository import ROOT
from tests.integrations.engines import checkpoints

#: The last line of an engine's log.
EXIT = "The engine's exit status:"
DTYPE = os.environ.get("HYBRIDSTATE_TEST_DTYPE")
SECONDS = float(os.environ.get("HYBRIDSTATE_TEST_SECONDS", 900))
JOBS = int(os.environ.get("HYBRIDSTATE_TEST_JOBS", 64))


class Fleet:
    """Starts the named engines at once; `wait` for one before reading its files."""

    #: An engine's subclass names its cases, and the package that has their scripts.
    cases: dict
    package: str

    def __init__(self, names, folder, scratch):
        self.folder, self.scratch = Path(folder).resolve(), Path(scratch)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.pool, self.processes, self.runs = ThreadPoolExecutor(JOBS), {}, {}
        for name, port in zip(names, free_ports(), strict=False):
            dtype = self.dtype_of(name)
            for model in filter(None, (self.cases[name].model, self.cases[name].draft)):
                if not (self.scratch / dtype / model).exists():
                    checkpoints.save(model, self.scratch / dtype / model, dtype)
            self.runs[name] = self.pool.submit(self.run, name, port)

    def dtype_of(self, name):
        return DTYPE or self.cases[name].dtype

    def environment(self, name):
        case = self.cases[name]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HYBRIDSTATE")}
        path = [str(ROOT), str(self.scratch), *filter(None, [os.environ.get("PYTHONPATH")])]
        return inherited | {
            **({"HYBRIDSTATE": "1"} | case.environment if case.plugin else {}),
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONUNBUFFERED": "1",
            "PROBE_FAULT": case.fault,
            # The engines share the cores, and their few compiled helpers also run eagerly.
            "OMP_NUM_THREADS": "1",
            "TORCHDYNAMO_DISABLE": "1",
        }

    def run(self, name, port):
        result = self.folder / f"{name}.json"
        result.unlink(missing_ok=True)
        models = self.scratch / self.dtype_of(name)
        command = [
            sys.executable,
            "-m",
            f"{self.package}.{self.cases[name].script}",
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

    @classmethod
    def main(cls, folder, *names):
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.closing(cls(names, folder, scratch)) as fleet,
        ):
            for name in fleet.runs:
                fleet.wait(name)

    @classmethod
    @contextlib.contextmanager
    def for_tests(cls, request, tmp_path_factory, engines_for):
        """The engines that the selected tests of a module need, by their parameter `case`."""
        selected = [item for item in request.session.items if item.path == request.path]
        names = dict.fromkeys(n for i in selected for n in engines_for(i.callspec.params["case"]))
        folder = os.environ.get("HYBRIDSTATE_TEST_RESULTS") or tmp_path_factory.mktemp("results")
        threads = torch.get_num_threads()
        request.addfinalizer(lambda: torch.set_num_threads(threads))
        torch.set_num_threads(1)  # with every core busy, more would only wait for each other
        with contextlib.closing(cls(names, folder, tmp_path_factory.mktemp("scratch"))) as fleet:
            yield fleet
