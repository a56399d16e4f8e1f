"""Tests run on the GPU if there is one. Otherwise Triton's kernels run under its interpreter."""

import importlib.util
import os
from dataclasses import replace

import numpy
import pytest
import torch
from numpy.lib import NumpyVersion

ON_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def speed_up_interpreter():
    """Triton patches its language at every helper call, but once per launch and module will do."""
    from triton.runtime import interpreter

    patch, run, patched = interpreter._patch_lang, interpreter.InterpretedFunction.run, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def run_afresh(*arguments, **options):
        patched.clear()
        return run(*arguments, **options)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, run_afresh
    # A third of its time goes to checks for overflow, whose results it drops.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    if HAS_TRITON and not ON_GPU:
        triton = importlib.import_module("triton")
        if triton.__version__.startswith("3.6.") and NumpyVersion(numpy.__version__) >= "2.4.0":
            raise pytest.UsageError("Triton 3.6's interpreter needs: pip install 'numpy<2.4'")
        speed_up_interpreter()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def device():
    """Where a test of a whole model puts it. A test of a cache takes a `case` instead."""
    return "cuda" if ON_GPU else "cpu"


@pytest.fixture
def stall():
    """A function that keeps the current CUDA stream busy for a number of clock cycles."""
    return torch.cuda._sleep
