"""Linear layers that read one input run together, and give what they gave apart."""

from contextlib import nullcontext
from functools import partial
from importlib import import_module

import pytest
import torch
from torch import nn

pytest.importorskip("transformers")

from hybridstate.integrations.transformers.projections import join_projections


class Readers(nn.Module):
    def __init__(self, *, bias=False, between=lambda hidden: None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, size, bias=bias) for size in (48, 5, 32))
        self.between = between

    def forward(self, hidden):
        hidden = hidden + 1
        first = self.layers[0](hidden).relu()
        self.between(hidden)
        return first, self.layers[1](hidden), self.layers[2](self.layers[2](hidden))


@pytest.mark.parametrize(
    "options, mode, joined",
    [
        ({}, nullcontext, [3]),
        ({}, torch.inference_mode, [3]),
        ({"bias": True}, nullcontext, []),
        ({"between": lambda hidden: hidden[0].zero_()}, nullcontext, []),
        ({"between": lambda hidden: hidden[0].zero_()}, torch.inference_mode, []),
        ({}, partial(torch.autocast, "cpu"), []),
    ],
)
def test_only_plain_layers_on_an_unchanged_input_are_joined(options, mode, joined):
    def backend(traced, inputs):
        join_projections(traced.graph)
        calls = traced.graph.find_nodes(op="call_function", target=project)
        found.extend(len(call.args[1]) for call in calls)
        traced.recompile()
        return traced

    found, project = [], torch.ops.hybridstate.project.default
    module, hidden = Readers(**options), torch.randn(1, 4, 32)
    with torch.no_grad(), mode():
        results = torch.compile(module, backend=backend, fullgraph=True)(hidden)
        assert all(map(torch.equal, results, module(hidden)))
    assert found == joined


@pytest.mark.parametrize("tokens, width", [(1, 200), (16, 512)])
@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str
)
def test_the_kernel_rounds_each_layers_exact_product(dtype, tokens, width, device):
    pytest.importorskip("triton")
    kernel = import_module("hybridstate.integrations.transformers.projection_kernel")
    # Sums of small whole numbers are exact in float32, in any order.
    whole = partial(torch.randint, -8, 9, generator=torch.Generator().manual_seed(0))
    hidden, weights = whole((1, tokens, width)), [whole((size, width)) for size in (70, 5, 64, 33)]
    outputs = kernel.project(hidden.to(device, dtype), [own.to(device, dtype) for own in weights])
    for output, weight in zip(outputs, weights, strict=True):
        assert torch.equal(output.cpu(), (hidden @ weight.T).to(dtype))


def test_the_kernel_has_room_for_every_token_that_is_sent_to_it():
    pytest.importorskip("triton")
    from hybridstate.integrations.transformers import projection_kernel, projections

    assert projection_kernel.TOKENS.value >= projections.FEW_TOKENS
