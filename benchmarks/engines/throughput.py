"""Tokens per second of each setup, on dummy weights and with a simulated acceptance length.

Starting takes longer than timing, so engines start side by side as far as memory allows. While one
is timed, all the others are suspended.
"""

import contextlib
import random
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.engines import adapter
from benchmarks.engines.worker import EngineFailed, Worker
from benchmarks.engines.workload import NEW_TOKENS, NoRoom, Setup

Cell = dict[str, Any]
#: Engines that do their imports ahead of their turn.
WAITING = 5


def free_gibibytes() -> float:
    """Asked from outside, since a CUDA context here would take memory itself."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query)) / 1024


def free_ports() -> Iterator[int]:
    """Distinct, and below the ports that the system hands out unasked."""
    for port in random.SystemRandom().sample(range(20000, 30000), 1000):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port


@dataclass
class Benchmark:
    engine: str
    scratch: Path
    logs: Path
    #: What the engines may take of the GPU together.
    gibibytes: float
    rounds: int = 1
    new_tokens: int = NEW_TOKENS
    #: The longest wait for any start or round, in seconds.
    patience: float = 400
    workers: dict[Setup, Worker] = field(default_factory=dict)
    ports: Iterator[int] = field(default_factory=free_ports)

    def fitting(self, setups: list[Setup]) -> list[Setup]:
        """As many of the first setups as the GPU has room for, and at least one."""
        needs = [adapter(self.engine).gibibytes(setup) for setup in setups]
        count = sum(sum(needs[: n + 1]) <= self.gibibytes for n in range(len(needs)))
        return setups[: max(count, 1)]

    def launch(self, setups: list[Setup]) -> None:
        for setup in setups:
            if setup not in self.workers:
                port = next(self.ports)
                self.workers[setup] = Worker(self.engine, setup, port, self.scratch, self.logs)

    def start(self, group: list[Setup], later: list[Setup]) -> dict[Setup, str]:
        """Start the group's engines and warm them up. Returns the errors of those that fail."""
        self.launch(group + later[:WAITING])
        errors, deadline = {}, time.monotonic() + self.patience
        for setup in group:
            self.workers[setup].admit()
        for setup in group:
            try:
                self.workers[setup].wait_until_warm(max(deadline - time.monotonic(), 0))
            except EngineFailed as error:
                errors[setup] = str(error)
                self.workers.pop(setup).close()
        return errors

    def compile(self, setups: list[Setup]) -> None:
        """Fill the compilers' caches for every side and width at once, with a shallow model."""
        shallow = [replace(s, model="shallow", prefix_cache=False, whole_gpu=False) for s in setups]
        group = self.fitting(list(dict.fromkeys(shallow)))
        self.start(group, setups)  # whatever fails here fails again, and is reported then
        self.close(group)

    @contextlib.contextmanager
    def alone(self, setup: Setup) -> Iterator[None]:
        others = [worker for key, worker in self.workers.items() if key != setup]
        for worker in others:
            worker.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for worker in others:
                worker.signal(signal.SIGCONT)

    def measure(self, setup: Setup, batch: int) -> Cell:
        worker, cell = self.workers[setup], {}
        if worker.room is not None:
            cell = {"room": worker.room, "batch": min(batch, worker.room), "most_requests": batch}
        try:
            with self.alone(setup):
                rounds = [
                    worker.time(cell.get("batch", batch), self.new_tokens, self.patience)
                    for _ in range(self.rounds)
                ]
        except NoRoom as error:
            return cell | {"no_room": str(error)}
        best = max(rounds, key=lambda result: result["tokens_per_second"])
        return cell | best | {"rounds": [result["tokens_per_second"] for result in rounds]}

    def cells(self, setups: list[Setup]) -> Iterator[Cell]:
        """A cell for each setup and batch, as soon as it is known. A failure is a result too."""
        while setups:
            group = self.fitting(setups)
            setups = setups[len(group) :]
            errors = self.start(group, setups)
            for setup in group:
                cell = {
                    "model": setup.model,
                    "new_tokens": self.new_tokens,
                    "side": setup.side,
                    "width": setup.width,
                    "prefix_cache": setup.prefix_cache,
                }
                for batch in setup.batches:
                    try:
                        result = {} if setup in errors else self.measure(setup, batch)
                    except EngineFailed as error:
                        errors[setup] = str(error)
                    yield (
                        cell
                        | {"batch": batch}
                        | ({"error": errors[setup]} if setup in errors else result)
                    )
            self.close(group)

    def close(self, setups: list[Setup] | None = None) -> None:
        for setup in list(self.workers) if setups is None else setups:
            if setup in self.workers:
                self.workers.pop(setup).close()
