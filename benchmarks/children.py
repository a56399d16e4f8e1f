"""Measurements run in child processes, so that a crash or a hang costs one result and no more."""

import gc
import multiprocessing
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.peers import Missing

Result = dict[str, Any]
TIMED_OUT = "no result after"


class Child:
    """One process, which keeps what it compiled. It starts on demand, and anew after a failure."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._process = timeout, None

    def run(self, call: Callable[[], Result]) -> Result:
        """The call's result, or one whose "failed" or "skipped" says why there is none."""
        if self._process is None:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["torch"])
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,))
            self._process.start()
            theirs.close()
        start = time.perf_counter()
        try:
            self._pipe.send(call)
            result, usable = {"failed": f"{TIMED_OUT} {self._timeout:g} s"}, False
            if self._pipe.poll(self._timeout):
                result, usable = self._pipe.recv()
        except (EOFError, OSError):
            result, usable = {"failed": "its process died"}, False
        if not usable or "failed" in result:  # A failed capture, for one, spoils later ones.
            self.close()
        return {**result, "seconds": round(time.perf_counter() - start, 2)}

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Connection) -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # Many children work at once.
    while True:
        try:
            call = pipe.recv()
        except EOFError:
            return
        try:
            result = call()
        except Missing as missing:
            result = {"skipped": str(missing)}
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            result = {"failed": reason[:500], "traceback": traceback.format_exc()[-4000:]}
        pipe.send((result, _tidy()))


def _tidy() -> bool:
    """Give the GPU's memory back. False if a kernel's fault has made this process useless."""
    gc.collect()
    gc.freeze()  # Only modules and kernels are left, which the next collection need not visit.
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
