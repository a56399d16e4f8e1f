"""With `compile`, the tokens stay the same, and each kind of layer is compiled once."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

from hybridstate import ConfigError
from hybridstate.integrations.transformers import CachedModel, generate, make_worker, regions
from hybridstate.spec import MTPDrafter, Stats, SuffixDrafter
from tests.harness.tiny_models import MAX_WIDTH, PROMPTS, greedy, tiny_head, tiny_model

OPTIONS = {"compile": True, "max_width": MAX_WIDTH}


@pytest.fixture(autouse=True, scope="module")
def only_traced_on_a_cpu():
    """Building C++ would take a minute."""
    backend = "inductor" if torch.cuda.is_available() else "aot_eager"
    with mock.patch.object(regions, "BACKEND", backend):
        yield


def test_layers_workers_and_batch_sizes_share_their_forms(device):
    torch.compiler.reset()
    counters.clear()
    model, stats = tiny_model("qwen3_5", device), Stats()
    right = greedy(model, PROMPTS, 12)
    drafter = MTPDrafter(tiny_head("qwen3_5", device, compile=True), depth=2, top_k=2)
    assert generate(model, PROMPTS[:1], 12, drafter, **OPTIONS) == right[:1]
    # Two kinds of layer, the rotary embedding, the last norm, and the head in whole and in part.
    assert counters["stats"]["unique_graphs"] == 6
    assert generate(model, PROMPTS, 12, drafter, stats=stats, **OPTIONS) == right
    assert generate(model, PROMPTS[2:3], 12, **OPTIONS) == right[2:3]
    assert counters["stats"]["unique_graphs"] == 6
    assert device == "cpu" or stats.graph_steps >= stats.steps - 1

    eager, plain = Stats(), MTPDrafter(tiny_head("qwen3_5", device), depth=2, top_k=2)
    generate(model, PROMPTS, 12, plain, stats=eager, max_width=MAX_WIDTH)
    assert stats.accepted == eager.accepted > 0


@pytest.mark.parametrize("family", ["falcon_h1", "kimi_linear"])
def test_other_recurrences_compile(family, device):
    model, prompts = tiny_model(family, device), PROMPTS[1:3]
    assert generate(model, prompts, 8, SuffixDrafter(), **OPTIONS) == greedy(model, prompts, 8)


def test_a_layer_that_differs_does_not_run_as_the_others(device):
    model, prompts = copy.deepcopy(tiny_model("qwen3_5", device)), PROMPTS[1:2]
    worker, outputs = make_worker(model, max_tokens=16, **OPTIONS), []
    mlp = model.model.layers[2].mlp
    for change in (
        lambda: None,
        lambda: mlp.down_proj.weight.data.mul_(4),
        lambda: setattr(mlp, "act_fn", torch.nn.Tanh()),
        lambda: mlp.register_forward_hook(lambda module, inputs, output: -output),
    ):
        change()
        outputs += generate(model, prompts, 8, worker=worker)
        assert outputs[-1:] == greedy(model, prompts, 8)
    assert len(set(map(tuple, outputs))) == 4


def test_the_model_is_left_as_it_was_and_is_freed():
    model = copy.deepcopy(tiny_model("qwen3_5"))
    model(torch.tensor([[1]]), output_hidden_states=True)  # This leaves hooks behind.

    def state():
        return [(list(vars(m)), len(vars(m)["_forward_hooks"])) for m in model.modules()]

    before = state()
    generate(model, PROMPTS[:2], 2, **OPTIONS)
    assert state() == before
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    model = None
    gc.collect()
    assert weight() is None


def test_what_cannot_be_compiled_is_named():
    class Branching(torch.nn.Module):
        def forward(self, hidden):
            return hidden if hidden.sum() > 0 else -hidden

    model = copy.deepcopy(tiny_model("qwen3_5"))
    model.model.layers[0].mlp = Branching()
    with pytest.raises(ConfigError, match=r"Qwen3_5DecoderLayer.*leave compile off"):
        generate(model, PROMPTS[:1], 2, **OPTIONS)
    with pytest.raises(ConfigError, match="True or False"):
        CachedModel(model, compile="max-autotune")
