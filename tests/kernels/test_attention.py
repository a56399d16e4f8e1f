"""Attention over pages, on both back ends, against a dense float64 softmax."""

import pytest
import torch

from hybridstate import Attention, Extend, StepError, Verify
from tests.harness.catalogue import cases, gpu_cases, triton_cases
from tests.harness.compilations import compiled_after
from tests.harness.token_driver import POISON, TokenDriver, text

TREE = [-1, 0, 0, 2, 2, 4, 1, 5]


def paged(case, kv_heads=2, dim=16, window=None, layers=(3,), **changes):
    return case(attention=Attention(layers, kv_heads, dim, sliding_window=window), **changes)


@cases("attention-only")
@pytest.mark.parametrize(
    ("page_size", "kv_heads", "group", "dim", "window"),
    [(1, 1, 1, 16, None), (5, 2, 3, 24, 3), (64, 1, 2, 256, 20)],
)
def test_prompts_decoding_and_trees_in_one_step(case, page_size, kv_heads, group, dim, window):
    cache = paged(case, kv_heads, dim, window, page_size=page_size, num_pages=100)
    driver = TokenDriver(cache, group=group)
    driver.allocate("a", "b", "c", "d")
    driver.step([Extend("a", 35), Extend("b", 1), Extend("c", 9)])
    driver.step([Verify("c", 8, TREE), Extend("a", 10), Verify("d", 3), Extend("b", 1)], [8, 2])
    driver.finish()


@cases("attention-only")
@pytest.mark.parametrize("page_size", [1, 4])
def test_an_accepted_path_moves_over_itself_and_across_pages(case, page_size):
    driver = TokenDriver(paged(case, 1, layers=(0, 1), page_size=page_size))
    driver.allocate("a")
    driver.extend("a", text(2))
    driver.verify("a", text(8, 1), 8, [-1, 0, 0, 2, 3, 4, 5, 6], on_device=True)
    driver.finish()


@cases("attention-only")
def test_the_widest_tree(case):
    driver = TokenDriver(paged(case, 1, window=4, max_width=32), group=1)
    driver.allocate("a")
    driver.verify("a", text(32), 32, [-1, *(max(node - 3, 0) for node in range(1, 32))])
    driver.verify("a", text(32, 1), 32)
    driver.finish()


@cases("attention-only")
def test_a_draft_that_is_nan_spoils_only_its_descendants(case):
    driver = TokenDriver(paged(case, 1))
    driver.allocate("a")
    driver.verify("a", [1, POISON, 3, 4, 5, 6, 7, 8], 8, TREE)
    driver.verify("a", [1, 2, POISON, 4], 2)
    driver.extend("a", [5])


@cases("attention-only")
@pytest.mark.parametrize(
    ("dtype", "tolerance", "window"),
    [(torch.float32, 3e-6, None), (torch.float16, 1e-3, 258), (torch.bfloat16, 8e-3, None)],
)
def test_a_long_context_in_segments(case, dtype, tolerance, window):
    cache = paged(case, 1, window=window, dtype=dtype, page_size=16)
    driver = TokenDriver(cache, tolerance=tolerance)
    driver.plant("long", text(530))
    driver.allocate("new")
    driver.step([Extend("new", 2), Verify("long", 8, TREE)], [6])


@cases("attention-only")
def test_a_frame_pads_and_gives_the_bits_of_a_row_alone(case):
    driver = TokenDriver(paged(case, 1, page_size=16))
    driver.plant("a", text(270))
    driver.allocate("b")
    cache, frame = driver.cache, driver.cache.frame(3, 8, trees=True)
    trial = driver.begin([Verify("b", 3), Verify("a", 8)], frame, tokens={"a": text(8, 1)})
    trial.step.set_parents(driver.tensor([list(range(-1, 7)), TREE], torch.int64))
    trial.rows[1] = Verify("a", 8, TREE)
    together = driver.forward(trial.step, list(map(driver.upload, trial.inputs)))
    driver.judge(trial, together)
    cache.abort(trial.step)
    inputs = list(map(driver.upload, driver.inputs(text(8, 1))))
    alone = driver.forward(cache.begin_step(trial.rows[1:]), inputs)
    assert torch.equal(alone.attention[0], together.attention[0][3:11])


@triton_cases("attention-only")
def test_a_long_context_has_the_same_bits_alone_and_among_many(case):
    # Alone, each of its six segments has a program. Among five rows, they share four programs.
    driver = TokenDriver(paged(case, 1, page_size=64, num_pages=96, max_requests=128))
    driver.plant("a", text(5130))
    driver.allocate(*"bcde")
    rows = [Verify("a", 8, TREE), *(Verify(name, 1) for name in "bcde")]
    trial = driver.begin(rows, tokens={"a": text(8, 1)})
    together = driver.forward(trial.step, list(map(driver.upload, trial.inputs)))
    driver.judge(trial, together)
    driver.cache.abort(trial.step)
    inputs = list(map(driver.upload, driver.inputs(text(8, 1))))
    alone = driver.forward(driver.cache.begin_step(rows[:1]), inputs)
    assert torch.equal(alone.attention[0], together.attention[0][:8])


@cases("attention-only")
def test_a_layer_may_have_a_window_of_its_own(case):
    inputs = torch.randn(3, 12, 1, 16, generator=torch.Generator().manual_seed(0))

    def attend(cache, **options):
        cache.allocate("a")
        step = cache.begin_step([Extend("a", 12)])
        with pytest.raises(StepError, match="sliding_window must be a whole number"):
            cache.attend(step, 3, *inputs.to(case.device, cache.config.dtype), sliding_window=0)
        return cache.attend(step, 3, *inputs.to(case.device, cache.config.dtype), **options)

    own = attend(paged(case, 1), sliding_window=3)
    assert torch.equal(own, attend(paged(case, 1, window=3)))
    assert not torch.equal(own, attend(paged(case, 1)))


@cases("attention-only")
def test_strided_inputs_and_out(case):
    driver = TokenDriver(cache := paged(case))
    driver.allocate("a")
    trial = driver.begin([Verify("a", 3)])
    inputs = driver.upload(trial.inputs[0])
    expected = cache.attend(trial.step, 3, *inputs)
    wide = torch.zeros(3, 4, 35, device=case.device)
    reordered = (x.permute(2, 1, 0).contiguous().permute(2, 1, 0) for x in inputs)
    cache.attend(trial.step, 3, *reordered, out=wide[..., 3:19])
    assert torch.equal(wide[..., 3:19], expected)
    assert not wide[..., :3].any() and not wide[..., 19:].any()


@gpu_cases("attention-only")
@pytest.mark.parametrize(("kv_heads", "group", "dim"), [(4, 4, 256), (2, 7, 128)])
def test_a_graph_serves_changing_rows_without_waiting(case, kv_heads, group, dim):
    cache = paged(case, kv_heads, dim, dtype=torch.bfloat16, page_size=64)
    driver = TokenDriver(cache, group=group, tolerance=8e-3)
    frame = cache.frame(3, 8, trees=True)
    driver.allocate("a", "b")
    driver.step([Extend("a", 700), Extend("b", 61)])
    inputs, leaves = driver.upload(driver.padding(24)[0]), torch.full((3,), -1, device="cuda")
    step = cache.begin_step([], frame=frame)

    def run():
        results = driver.forward(step, [inputs])
        cache.promote(step, leaves=leaves)
        return results

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run()
    for count, requests in zip(range(8, 3, -1), ["ab", "b", "ba", "ab", "a"], strict=True):
        leaves.fill_(count - 1)
        torch.cuda.set_sync_debug_mode("error")
        try:
            trial = driver.begin([Verify(name, 8, TREE) for name in requests], frame)
            for target, source in zip(inputs, trial.inputs[0], strict=True):
                target.copy_(source, non_blocking=True)
            graph.replay()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        driver.keep(driver.judge(trial, results), [count] * len(requests))
    driver.finish()


@triton_cases("attention-only")
def test_warming_up_touches_no_request_and_leaves_nothing_to_compile(case, monkeypatch):
    driver = TokenDriver(paged(case, 1, page_size=16))
    driver.plant("a", text(5))
    compiled = compiled_after(lambda: driver.cache.warmup(heads=2), monkeypatch)
    driver.step([Extend("a", 9)])
    driver.step([Verify("a", 8, TREE)], [8])
    driver.step([Extend("a", 1)])
    driver.finish()
    assert compiled == []


@triton_cases("attention-only")
def test_attention_is_compiled_late_if_warmup_is_not_given_the_heads(case, monkeypatch):
    driver = TokenDriver(paged(case, 1, page_size=16))
    driver.allocate("a")
    compiled = compiled_after(driver.cache.warmup, monkeypatch)
    driver.step([Extend("a", 1)])
    assert "attend" in str(compiled)
