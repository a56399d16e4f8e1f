"""The back end and its kernels suit the cache's own GPU, and the release of Triton."""

from types import SimpleNamespace

import pytest
import torch

from hybridstate import ConfigError
from hybridstate.kernels import hardware
from hybridstate.testing import workloads
from tests.harness.catalogue import CONFIGS, gpu_cases


@pytest.fixture
def gpus(monkeypatch):
    """Stand-ins for a machine with four GPUs, of which the first is current."""
    capabilities = [(9, 0), (8, 6), (7, 5), (12, 0)]

    def properties(device):
        major, minor = capabilities[device.index]
        return SimpleNamespace(major=major, minor=minor, multi_processor_count=80)

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    return [torch.device("cuda", index) for index in range(len(capabilities))]


def test_each_gpu_is_described_by_itself(gpus, monkeypatch):
    found = [hardware.describe(gpu) for gpu in gpus]
    assert [gpu.can_overlap for gpu in found] == [True, False, False, True]
    assert [gpu.is_roomy for gpu in found] == [True, False, False, False]
    monkeypatch.setattr(torch.version, "hip", "7.0")  # AMD's gfx942 also calls itself a 9
    assert not hardware.describe(gpus[0]).can_overlap


def test_a_gpu_before_ampere_gets_the_twins_and_a_warning(monkeypatch):
    from hybridstate.kernels import buffers

    pytest.importorskip("triton")
    gpu, config = torch.device("cuda", 0), CONFIGS["gdn"]
    monkeypatch.setattr(hardware, "describe", lambda device: hardware.Hardware(75, 40))
    monkeypatch.setattr(buffers, "resolve_device", lambda device: gpu)
    monkeypatch.setattr(buffers, "_checked", lambda spec, tensor, device: tensor)

    def on_host(spec):
        return torch.empty(spec.shape, dtype=spec.dtype)

    with pytest.warns(RuntimeWarning, match="sm_80"):
        assert buffers.Buffers(config, gpu, make_buffer=on_host).backend == "torch"
    with pytest.raises(ConfigError, match="sm_80"):
        buffers.Buffers(config, gpu, backend="triton", make_buffer=on_host)


@gpu_cases("gdn")
def test_an_untested_triton_is_launched_the_public_way(case, monkeypatch):
    monkeypatch.setattr("hybridstate.kernels.gpu.internals.IS_TESTED_RELEASE", False)
    monkeypatch.delattr("hybridstate.kernels.gpu.internals.launch_compiled")
    monkeypatch.delattr("hybridstate.kernels.gpu.internals.share_processors")
    workloads.typical(case(), 8).finish()
