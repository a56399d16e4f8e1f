"""An engine in a process of its own, and the handle by which the benchmark drives it."""

import contextlib
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.engines import adapter
from benchmarks.engines.workload import (
    ACTIVE,
    MODELS,
    VARIABLES,
    NoRoom,
    Setup,
    model_config,
)

WARM_UP_TOKENS = 24


class EngineFailed(Exception):
    """The engine ended, hung, or was not the side that it should have been."""


class Worker:
    """It imports at once, but takes no GPU memory until it is admitted."""

    def __init__(self, engine: str, setup: Setup, port: int, scratch: Path, logs: Path) -> None:
        self.setup, self.adapter, self.log = setup, adapter(engine), logs / f"{setup.name}.log"
        model = scratch / setup.name
        model.mkdir()
        (model / "config.json").write_text(json.dumps(model_config(setup.model)))
        self.admission = scratch / f"{setup.name}.admitted"
        variables = {k: v for k, v in os.environ.items() if not k.startswith("HYBRIDSTATE")}
        variables |= VARIABLES.get(setup.side, {})
        variables |= {"ADMISSION_FILE": str(self.admission), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        #: How many requests fit, if the engine has sized its own cache.
        self.room: int | None = None
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs, self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", __name__, str(theirs.fileno())],
                env=variables | self.adapter.environment(setup),
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.pipe.send((engine, setup, model, port))

    def admit(self) -> None:
        self.admission.touch()

    def wait_until_warm(self, seconds: float) -> None:
        self.room = self._receive(seconds)
        if (ACTIVE in self._logged()) != (self.setup.side in VARIABLES):
            raise EngineFailed(f'"{ACTIVE}" must be logged by the plugin\'s sides alone')
        if ("states of int16" in self._logged()) != (self.setup.side == "int16"):
            raise EngineFailed("the int16 side alone must have states of int16")

    def time(self, batch: int, new_tokens: int, seconds: float) -> dict[str, float]:
        with contextlib.suppress(OSError):  # if it has ended, the reply says so
            self.pipe.send((batch, new_tokens))
        if isinstance(reply := self._receive(seconds), NoRoom):
            raise reply
        elapsed, tokens, steps = reply
        if tokens != batch * new_tokens:
            raise EngineFailed(f"{tokens} tokens came back, not {batch * new_tokens}")
        if any(sign in self._logged() for sign in self.adapter.SMALLER_BATCH):
            raise EngineFailed("the engine had no room for the whole batch")
        return {"tokens_per_second": tokens / elapsed, "tokens_per_step": tokens / steps}

    def signal(self, number: int) -> None:
        """To the engine and the processes that it started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def close(self) -> None:
        if not self.pipe.closed:
            self.signal(signal.SIGKILL)
            self.process.wait()
            self.pipe.close()

    def _logged(self) -> str:
        return self.log.read_text(errors="replace")

    def _receive(self, seconds: float) -> Any:
        try:
            if self.pipe.poll(seconds):
                return self.pipe.recv()
            cause = f"no answer in {seconds:.0f} s"
        except (EOFError, OSError):
            cause = "the engine ended"
        raise EngineFailed(f"{cause}; its log ends:\n{self._logged()[-1500:]}")


def serve(pipe: Connection) -> None:
    engine, setup, model, port = pipe.recv()
    generate, chance = adapter(engine).start(setup, model, port), random.Random(0)
    tokens = range(2, min(30000, MODELS[setup.model]["vocab_size"]))

    def timed(batch: int, new_tokens: int) -> tuple[float, int, int] | NoRoom:
        prompts = [chance.choices(tokens, k=setup.prompt_tokens) for _ in range(batch)]
        start = time.perf_counter()
        try:
            counts = generate(prompts, new_tokens)
        except NoRoom as error:
            return error
        return time.perf_counter() - start, *counts

    room = generate.room if setup.whole_gpu else None
    for batch in setup.batches * 2:  # requests that arrive during a compilation batch differently
        timed(min(batch, room or batch), WARM_UP_TOKENS)
    pipe.send(room)
    while True:
        pipe.send(timed(*pipe.recv()))


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)  # so that the pipe closes when this process ends
    serve(Connection(int(sys.argv[1])))
