"""A request's tokens are chosen by its own `SamplingState`, whatever its neighbours have."""

import pytest
import torch

from hybridstate.spec import Sampling
from hybridstate.spec.sampler import Sampler, SamplingState
from tests.spec.toys import Ahead, counted, counting_worker


@pytest.mark.parametrize("drafter", [None, Ahead])
def test_requests_with_different_states_share_a_step(drafter, captures, device, monkeypatch):
    def add(sampler, request):
        start = request.prompt[0]
        sampling = Sampling(30.0 if start == 0 else 0)
        generator = torch.Generator(device).manual_seed(0)
        sampler.states[request] = SamplingState(
            request, sampling, generator, frozenset([start + 4])
        )

    def outputs(*starts):
        worker = counting_worker(device, drafter and drafter())
        requests = [worker.submit([start], 6) for start in starts]
        worker.run()
        return [request.output for request in requests]

    monkeypatch.setattr(Sampler, "add", add)
    (alone,) = outputs(0)
    assert alone != counted(0, len(alone))
    assert outputs(10, 0, 12) == [counted(10, 4), alone, counted(12, 4)]
