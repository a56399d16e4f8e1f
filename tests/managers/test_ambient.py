"""torch's global settings change no bit, whether a cache is built or used under them."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache as remembered
from functools import partial

import pytest
import torch

from hybridstate import Attention, Extend, MixerWeights, SlotCacheManager, Verify
from hybridstate.testing import SCENARIOS, SLOT_SCENARIOS, Oracle, random_tokens, random_weights
from tests.harness.catalogue import Case, cases


@contextmanager
def changed(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


@contextmanager
def autocast(dtype):
    on_gpu = torch.cuda.is_available()
    with torch.autocast("cpu", dtype), torch.autocast("cuda", dtype) if on_gpu else nullcontext():
        yield


default_dtype = partial(changed, torch.get_default_dtype, torch.set_default_dtype)
SETTINGS = {
    "bfloat16": partial(default_dtype, torch.bfloat16),
    "float64": partial(default_dtype, torch.float64),
    "meta": partial(torch.device, "meta"),
    "autocast-bfloat16": partial(autocast, torch.bfloat16),
    "autocast-float16": partial(autocast, torch.float16),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "matmul": partial(
        changed, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
}
PAGED = {"attention": Attention([2], 1, 16), "page_size": 4, "num_pages": 32}
OPTIONS = {"layers": [1], "max_requests": 4, "num_checkpoints": 2, "checkpoint_interval": 8}
under_each_setting = pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)


def inputs_of(case):
    """Weights and tokens that require gradients, as a model's do."""
    config, generator = case.config, torch.Generator().manual_seed(0)
    drawn = {"dtype": config.dtype, "device": case.device, "generator": generator}
    weights = random_weights(config.mixer, **drawn)
    tokens = random_tokens(config.mixer, 40, **drawn)
    for tensor in (*vars(weights).values(), *tokens):
        if tensor is not None:
            tensor.requires_grad_()
    return MixerWeights(**vars(weights)), tokens


def first(count, tokens):
    return [None if tensor is None else tensor[:count] for tensor in tokens]


def serve_requests(case, building, using):
    """The results of every kind of call on a hybrid cache."""
    weights, tokens = inputs_of(case)
    results, device = [], case.device
    with building():
        cache = case(**OPTIONS, **PAGED)
        frame = cache.frame(2, 4, trees=True)
        cache.allocate("a")

    def run(step):
        x, a, b = first(step.num_tokens, tokens)
        results.append(cache.positions(step))
        results.append(cache.forward(step, 1, weights, x, a, b))
        results.append(cache.attend(step, 2, *x[:, None, :48].split(16, 2)))
        return step

    with using():
        cache.allocate("b")
        cache.promote(run(cache.begin_step([Extend("a", 37), Verify("b", 3)])), [2])
        step = cache.begin_step([Verify("a", 4), Extend("b", 2)], frame)
        step.set_parents(torch.tensor([[-1, 0, 0, 2]], device=device))
        cache.promote(run(step), leaves=torch.tensor([3], device=device))
        cache.abort(cache.begin_step([Verify("a", 2)], frame))
        cache.store_prefix("a", range(40))
        cache.allocate_from_prefix("c", torch.arange(33, device="cpu"))
        cache.fork("a", "d")
        state, away = cache.read("b"), cache.offload(["a"])
    with building():
        cache.write("d", replace(state, ssm=state.ssm.clone().requires_grad_()))
        cache.restore(away)
    with using():
        run(cache.begin_step([Extend(name, 1) for name in "abcd"]))
        cache.flush()
        cache.check()
        for state in map(cache.read, "abcd"):
            results += [state.conv, state.ssm, state.keys]
    return results


def serve_slots(case, building, using):
    """The results of every kind of call on a slot cache."""
    weights, tokens = inputs_of(case)
    config, mixer, device = case.config, case.config.mixer, case.device
    conv = torch.zeros(1, 3, mixer.conv_dim, 3, dtype=config.dtype, device=device)
    shape = (1, 3, mixer.value_heads, mixer.value_dim, mixer.key_dim)
    ssm = torch.zeros(shape, dtype=config.state_dtype, device=device)
    one = torch.ones(1, dtype=torch.int64, device=device)
    with building():
        cache = case(SlotCacheManager, layers=[1], max_requests=4, rollback="ring")
        cache.bind(conv, ssm)
    with using():
        step = cache.begin_step(one, one, 0 * one, 37, final=True)
        results = [cache.forward(step, 1, weights, *first(37, tokens))]
        step = cache.begin_step(one, one, 37 * one, 4)
        results.append(cache.forward(step, 1, weights, *first(4, tokens)))
        cache.promote(step, 3 * one, checkpoint_slots=2 * one, checkpoint_nodes=one)
        cache.fold(one)
        cache.check()
    return [*results, conv, ssm]


@remembered
def plain(serve, case):
    return serve(case, nullcontext, nullcontext)


@cases("gdn", "mamba-snapshot", "kda-snapshot", interpret=())
@under_each_setting
@pytest.mark.parametrize("serve", [serve_requests, serve_slots])
def test_a_setting_changes_no_bit(case, setting, serve):
    for building, using in ((setting, nullcontext), (nullcontext, setting)):
        results = serve(case, building, using)
        torch.testing.assert_close(results, plain(serve, case), rtol=0, atol=0)
        assert not any(tensor.requires_grad for tensor in results)


@under_each_setting
@pytest.mark.parametrize("precision", [torch.float64, torch.float32])
def test_a_setting_changes_no_bit_of_the_oracle(setting, precision):
    def run():
        weights, tokens = inputs_of(Case("gdn"))
        oracle = Oracle(Case("gdn").config.mixer, weights, precision=precision)
        outputs = oracle.extend(*tokens)
        drafts, after = oracle.verify(*first(3, tokens), parents=[-1, 0, 0])
        return outputs, drafts, after[2].ssm, after[2].conv

    with setting():
        results = run()
    torch.testing.assert_close(results, run(), rtol=0, atol=0)


@under_each_setting
def test_the_conformance_kit_runs_under_a_setting(setting):
    case = Case(replace(Case("gdn").config, dtype=torch.float32))
    with setting():
        SCENARIOS[1](partial(case, **OPTIONS, **PAGED))
        SLOT_SCENARIOS[0](partial(case, SlotCacheManager, layers=[1]))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("serve", [serve_requests, serve_slots])
def test_a_cache_works_on_a_gpu_that_is_not_the_current_one(serve):
    here, there = Case("gdn", "triton"), Case("gdn", "triton")
    there.device = "cuda:1"
    results = serve(there, nullcontext, nullcontext)
    torch.testing.assert_close(results, plain(serve, here), rtol=0, atol=0, check_device=False)
