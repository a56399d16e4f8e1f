"""Tests run on the GPU if there is one. Otherwise Triton's kernels run under its interpreter."""

import importlib.util
import os

import pytest
import torch

ON_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def device():
    return "cuda" if ON_GPU else "cpu"


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    """Keyword arguments for a manager: the torch twins on the CPU, then the Triton kernels."""
    if request.param == "triton" and not HAS_TRITON:
        pytest.skip("needs Triton")
    on_gpu = request.param == "triton" and ON_GPU
    return {"backend": request.param, "device": "cuda" if on_gpu else "cpu"}
