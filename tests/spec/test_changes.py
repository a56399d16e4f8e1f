"""Neither torch's modes nor a change to the model makes a kept worker give other tokens."""

import copy
import gc
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from types import MethodType

import pytest
import torch

from hybridstate import ConfigError, HybridCacheManager
from hybridstate.integrations.transformers import CachedModel, generate, make_worker
from hybridstate.spec import DraftModelDrafter, MTPDrafter, Sampling, SpecWorker, SuffixDrafter
from tests.harness.tiny_models import (
    MAX_WIDTH,
    PROMPTS,
    assert_idle,
    expected,
    greedy,
    randomise,
    tiny_head,
    tiny_model,
)
from tests.spec.toys import Counting, counted, counting_worker

PROMPT = PROMPTS[2][:12]
OPTIONS = {"max_width": MAX_WIDTH, "max_tokens": 64, "max_requests": 2, "num_checkpoints": 4}
compiled = partial(torch.compile, backend="eager")


@contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


default_dtype = partial(setting, torch.get_default_dtype, torch.set_default_dtype)
MODES = {
    "bfloat16": lambda device: default_dtype(torch.bfloat16),
    "float64": lambda device: default_dtype(torch.float64),
    "device": lambda device: torch.device("meta" if device == "cpu" else device),
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "inference": lambda device: torch.inference_mode(),
    "no_grad": lambda device: torch.no_grad(),
}


@pytest.mark.parametrize("mode", MODES)
def test_no_mode_changes_the_tokens(mode, captures, device):
    model, head = tiny_model("qwen3_5", device), tiny_head("qwen3_5", device)
    inside, outside = partial(MODES[mode], device), nullcontext

    def tokens(built, *used):
        with built():
            drafter = MTPDrafter(head, depth=2, top_k=2)
            worker = make_worker(model, drafter, sampling=Sampling(top_p=0.9), seed=0, **OPTIONS)
        outputs = []
        for context in used:
            with context():
                outputs += generate(model, [PROMPT], 3, worker=worker)
        return outputs

    right = tokens(outside, outside, outside)
    assert tokens(inside, outside, inside) == right
    assert tokens(outside, inside, outside) == right
    with inside():
        plain = generate(model, PROMPTS[1:2], 4, SuffixDrafter())
    assert plain == [expected("qwen3_5")[1][:4]]


@pytest.mark.parametrize("how", ["its own autocast", "a cache of its own dtype"])
def test_activations_may_have_another_dtype_than_the_cache(how):
    model, options = copy.deepcopy(tiny_model("qwen3_5")), {}
    if how == "its own autocast":  # accelerate prepares a model for mixed precision so.
        forward = torch.autocast("cpu", torch.bfloat16)(type(model).forward)
        model.forward = MethodType(forward, model)
    else:
        options["dtype"] = torch.float16
    prompts = torch.tensor(PROMPTS[3]).view(30, 10).tolist()
    pairs = zip(generate(model, prompts, 2, **options), greedy(model, prompts, 2), strict=True)
    assert sum(ours == theirs for ours, theirs in pairs) >= 24


def other_weights(model):
    torch.manual_seed(1)
    return randomise(copy.deepcopy(model)).state_dict()


def write_data(model):
    for name, weight in other_weights(model).items():
        model.get_parameter(name).data.copy_(weight)


def swap_data(model):
    for name, weight in other_weights(model).items():
        model.get_parameter(name).data = weight


def train(model):
    tokens = torch.tensor([PROMPT], device=model.device)
    model(tokens, labels=tokens).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=True).step()


def replace_layer(model):
    model.model.layers[0].mlp = copy.deepcopy(model.model.layers[2].mlp)


def add_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: -output)


def hook_recurrent_layer(model):
    mixer = model.model.layers[0].linear_attn
    mixer.register_forward_hook(lambda module, inputs, output: -output)


def negate_by_subclass(module):
    class Negated(type(module)):
        def forward(self, *arguments, **options):
            return -super().forward(*arguments, **options)

    module.__class__ = Negated


CHANGES = {
    "load": (lambda model: model.load_state_dict(other_weights(model)), False),
    "write_data": (write_data, False),
    "train": (train, False),
    "assign": (lambda model: model.load_state_dict(other_weights(model), assign=True), True),
    "swap_data": (swap_data, True),
    "replace_layer": (replace_layer, True),
    "add_hook": (add_hook, True),
    "swap_class": (lambda model: negate_by_subclass(model.model.layers[0].mlp), True),
    "hook_recurrent_layer": (hook_recurrent_layer, True),
}


def check_turn(model, worker):
    """The prompt continues a stored prefix, so a stale one would show."""
    prompts = [PROMPT, [*PROMPT, 7]]
    outputs = [generate(model, [prompt], 4, worker=worker)[0] for prompt in prompts]
    assert outputs == greedy(model, prompts, 4)
    return outputs


@pytest.mark.parametrize("change", CHANGES)
def test_a_kept_worker_runs_the_model_as_it_now_is(change, captures, device):
    model = copy.deepcopy(tiny_model("qwen3_5", device))
    worker, (apply, outdates_graphs) = make_worker(model, **OPTIONS), CHANGES[change]
    before = check_turn(model, worker)
    assert len(captures) == 1
    apply(model)
    assert check_turn(model, worker) != before
    assert len(captures) == 1 + outdates_graphs
    assert worker.stats.reused_tokens > 0


class Wrapper:
    def __init__(self, inner):
        self.inner, self.vocab_size, self.cache_config = inner, inner.vocab_size, inner.cache_config

    def __call__(self, *arguments):
        return self.inner(*arguments)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_change_between_two_steps_holds_in_the_second(wrapped, captures, device):
    model = copy.deepcopy(tiny_model("qwen3_5", device))
    worker = make_worker(model, **OPTIONS)
    if wrapped:
        worker = SpecWorker(Wrapper(worker.model), worker.cache)
    request = worker.submit(PROMPT, 4)
    for _ in range(3):
        worker.step()
    model.lm_head = copy.deepcopy(model.lm_head)  # The state does not depend on this layer.
    model.lm_head.weight.data.neg_()
    due = greedy(model, [request.tokens()], 1)[0]
    assert worker.step() == {request: due}
    assert len(captures) == 2


def test_an_uncounted_write_is_found_while_other_requests_run(device):
    model = copy.deepcopy(tiny_model("qwen3_5", device))
    worker = make_worker(model, **OPTIONS)
    worker.submit(PROMPT, 8)
    worker.step()
    write_data(model)
    again = worker.submit(PROMPT, 4)
    worker.run()
    assert ([again.output], worker.stats.reused_tokens) == (greedy(model, [PROMPT], 4), 0)


def test_a_draft_graph_follows_a_target_of_any_kind(captures, device):
    class Weighted(Counting, torch.nn.Module):
        def __init__(self):
            torch.nn.Module.__init__(self)
            Counting.__init__(self, device)

    cache = HybridCacheManager(Counting.cache_config, device)
    worker = SpecWorker(Weighted(), cache, DraftModelDrafter(Counting(device), depth=1))
    request = worker.submit([0], 9)
    worker.step(), worker.step()
    before = len(captures)
    worker.model.shared_with_the_drafter = torch.nn.Linear(1, 1)
    worker.step()
    assert len(captures) == 2 * before
    assert request.output == counted(0, 5)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_matmul_precision_reaches_only_the_model_and_no_graph_outlives_it(
    precision, captures, device
):
    def tokens(worker):
        torch.manual_seed(0)
        request = worker.submit([0], 12)
        worker.run()
        return request.output

    drafter = DraftModelDrafter(Counting(device), depth=3, top_k=2, width=4)
    worker = counting_worker(device, drafter, sampling=Sampling(30.0, top_p=0.9))
    right, before = tokens(worker), len(captures)
    read, write = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    with setting(read, write, precision):
        assert tokens(worker) == right != counted(0, 12)
    assert len(captures) == 2 * before


def test_a_request_that_lives_through_a_change_stores_nothing(device):
    model = copy.deepcopy(tiny_model("qwen3_5", device))
    worker = make_worker(model, DraftModelDrafter(CachedModel(model), depth=1), **OPTIONS)
    request = worker.submit(PROMPT, 6)
    worker.step()
    model.load_state_dict(other_weights(model), assign=True)
    worker.run()
    later = [*request.tokens(), 3]
    assert generate(model, [later], 4, worker=worker) == greedy(model, [later], 4)
    assert worker.stats.reused_tokens == 0


def test_adapters_are_followed(captures, device):
    peft = pytest.importorskip("peft")
    lora = partial(
        peft.LoraConfig,
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        init_lora_weights=False,
        lora_dropout=0.5,
    )
    base = copy.deepcopy(tiny_model("qwen3_5", device))
    worker = make_worker(base, **OPTIONS)
    plain = check_turn(base, worker)
    model = peft.get_peft_model(base, lora())
    model.add_adapter("other", lora())
    first = check_turn(model.eval(), worker)
    model.set_adapter("other")
    other = check_turn(model, worker)
    with model.disable_adapter():
        assert check_turn(model, worker) == plain != first != other != plain
    assert generate(model.train(), [PROMPT], 4) == other[:1]
    assert check_turn(model.eval().merge_and_unload(), worker) == other

    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ConfigError, match="adds to the prompt"):
        generate(peft.get_peft_model(copy.deepcopy(tiny_model("qwen3_5")), tuning), [PROMPT])


@pytest.mark.parametrize("part", ["", "model", "model.layers.0", "model.layers.1.self_attn"])
@pytest.mark.parametrize("how", ["forward", "in place", "wrapped"])
def test_a_compiled_model_runs(how, part):
    model = copy.deepcopy(tiny_model("qwen3_5"))
    worker, module = make_worker(model, **OPTIONS), model.get_submodule(part)
    if how == "forward":
        module.forward = compiled(module.forward)
    elif how == "in place":
        module.compile(backend="eager")
    elif part:
        model.set_submodule(part, compiled(module))
    else:
        model = compiled(model)
    assert generate(model, PROMPTS[1:2], 4, worker=worker) == [expected("qwen3_5")[1][:4]]


def test_a_change_that_the_cache_cannot_follow_is_named():
    model = copy.deepcopy(tiny_model("qwen3_5"))
    worker = make_worker(model, **OPTIONS)
    with pytest.raises(ConfigError, match="make a new worker"):
        generate(model.half(), [PROMPT], 2, worker=worker)
    assert_idle(worker)
    check_turn(model.float(), worker)
    original = model.forward
    model.forward = lambda **inputs: original(**inputs)
    with pytest.raises(ConfigError, match="forward of Qwen3_5ForCausalLM was replaced"):
        generate(model, [PROMPT], 2, worker=worker)


def test_a_function_may_replace_the_forward_of_a_layer_without_state():
    model = copy.deepcopy(tiny_model("nemotron_h"))
    mlp = model.model.layers[2].mixer
    mlp.forward = lambda hidden, forward=mlp.forward: -forward(hidden)
    assert generate(model, [PROMPT], 3) == greedy(model, [PROMPT], 3)


def test_a_recurrent_layer_whose_forward_cannot_be_followed_is_named():
    model = copy.deepcopy(tiny_model("qwen3_5"))
    negate_by_subclass(model.model.layers[0].linear_attn)
    with pytest.warns(UserWarning, match="Negated has a forward"):
        CachedModel(model)


def test_a_dropped_worker_frees_its_cache_and_the_weights_without_a_collection():
    model = copy.deepcopy(tiny_model("qwen3_5"))
    with setting(gc.isenabled, lambda on: gc.enable() if on else gc.disable(), False):
        worker = make_worker(model, **OPTIONS)
        generate(model, [PROMPT], 2, worker=worker)
        held = [weakref.ref(worker.cache), weakref.ref(model.lm_head.weight)]
        del model, worker
        assert [reference() for reference in held] == [None, None]


def test_a_subclass_may_set_its_vocabulary():
    class Trimmed(CachedModel):
        def __call__(self, *arguments):
            return super().__call__(*arguments)[0][:, : self.vocab_size], None

    model = Trimmed(tiny_model("qwen3_5"))
    model.vocab_size = 2
    worker = SpecWorker(model, make_worker(model.source, **OPTIONS).cache)
    request = worker.submit([1], 6)
    worker.run()
    assert len(request.output) == 6 and set(request.output) <= {0, 1}


def test_a_vocabulary_may_grow():
    model = copy.deepcopy(tiny_model("qwen3_5"))
    worker = make_worker(model, **OPTIONS)
    model.resize_token_embeddings(260, mean_resizing=False)
    assert generate(model, [[1, 259]], 3, worker=worker) == greedy(model, [[1, 259]], 3)
