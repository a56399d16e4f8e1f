"""Attention over pages, on both back ends, against a dense float64 softmax."""

import pytest
import torch

from hybridstate import Attention, Extend, Verify
from tests.harness.hybrid_rig import POISON, Rig, config, text

TREE = [-1, 0, 0, 2, 2, 4, 1, 5]


def attention_only(kv_heads=2, dim=16, window=None, layers=(3,), **options):
    attention = Attention(layers, kv_heads, dim, sliding_window=window)
    return config(mixer=None, attention=attention, **options)


@pytest.mark.parametrize(
    ("page_size", "kv_heads", "group", "dim", "window"),
    [(1, 1, 1, 16, None), (5, 2, 3, 24, 3), (64, 1, 2, 256, 20)],
)
def test_prompts_decoding_and_trees_in_one_step(page_size, kv_heads, group, dim, window, backend):
    chosen = attention_only(kv_heads, dim, window, page_size=page_size, num_pages=100)
    rig = Rig(chosen, **backend, group=group)
    rig.allocate("a", "b", "c", "d")
    rig.step([(Extend("a", 35), text(35)), (Extend("b", 1), [7]), (Extend("c", 9), text(9, 1))])
    rows = [
        (Verify("c", 8, TREE), text(8, 2)),
        (Extend("a", 10), text(10, 3)),
        (Verify("d", 3), text(3, 4)),
        (Extend("b", 1), [9]),
    ]
    rig.step(rows, [7, 1])
    rig.assert_all_right()


@pytest.mark.parametrize("page_size", [1, 4])
def test_an_accepted_path_moves_over_itself_and_across_pages(page_size, backend):
    rig = Rig(attention_only(1, layers=(0, 1), page_size=page_size), **backend)
    rig.allocate("a")
    rig.extend("a", text(2))
    rig.verify("a", text(8, 1), 7, [-1, 0, 0, 2, 3, 4, 5, 6], on_device=True)
    rig.assert_all_right()


def test_the_widest_tree(backend):
    rig = Rig(attention_only(1, window=4, max_width=32), **backend, group=1)
    rig.allocate("a")
    rig.verify("a", text(32), 31, [-1, *(max(node - 3, 0) for node in range(1, 32))])
    rig.verify("a", text(32, 1), 31)
    rig.assert_all_right()


def test_a_draft_that_is_nan_spoils_only_its_descendants(backend):
    rig = Rig(attention_only(1), **backend)
    rig.allocate("a")
    rig.verify("a", [1, POISON, 3, 4, 5, 6, 7, 8], 7, TREE)
    rig.verify("a", [1, 2, POISON, 4], 1)
    rig.extend("a", [5])


@pytest.mark.parametrize(
    ("dtype", "tolerance", "window"),
    [(torch.float32, 3e-6, None), (torch.float16, 1e-3, 258), (torch.bfloat16, 8e-3, None)],
)
def test_a_long_context_in_segments(dtype, tolerance, window, backend):
    chosen = attention_only(1, window=window, dtype=dtype, page_size=16)
    rig = Rig(chosen, **backend, tolerance=tolerance)
    rig.plant("long", text(530))
    rig.allocate("new")
    rig.step([(Extend("new", 2), [1, 2]), (Verify("long", 8, TREE), text(8, 1))], [5])


def test_a_frame_pads_and_gives_the_bits_of_a_row_alone(backend):
    rig = Rig(attention_only(1, page_size=16), **backend)
    rig.plant("a", text(270))
    rig.allocate("b")
    cache, frame = rig.cache, rig.cache.frame(3, 8, trees=True)
    rows = [(Verify("b", 3), text(3)), (Verify("a", 8, TREE), text(8, 1))]
    step = cache.begin_step([Verify("b", 3), Verify("a", 8)], frame=frame)
    step.set_parents(torch.tensor([list(range(-1, 7)), TREE], device=cache.device))
    together = rig.layers(step, rig.packed(rows, 24))
    rig.compare(rows, together)
    cache.abort(step)
    alone = rig.layers(cache.begin_step([rows[1][0]]), rig.packed(rows[1:], 8))
    assert torch.equal(alone["attention", 3], together["attention", 3][3:11])


def test_strided_inputs_and_out(backend):
    rig = Rig(attention_only(), **backend)
    rig.allocate("a")
    step, inputs = rig.cache.begin_step([Verify("a", 3)]), rig.qkv(3, text(3))
    expected = rig.cache.attend(step, 3, *inputs)
    wide = torch.zeros(3, 4, 35, device=rig.cache.device)
    reordered = (x.permute(2, 1, 0).contiguous().permute(2, 1, 0) for x in inputs)
    rig.cache.attend(step, 3, *reordered, out=wide[..., 3:19])
    assert torch.equal(wide[..., 3:19], expected)
    assert not wide[..., :3].any() and not wide[..., 19:].any()


@pytest.mark.gpu
@pytest.mark.parametrize(("kv_heads", "group", "dim"), [(4, 4, 256), (2, 7, 128)])
def test_a_graph_serves_changing_rows_without_waiting(kv_heads, group, dim):
    chosen = attention_only(kv_heads, dim, dtype=torch.bfloat16, page_size=64)
    rig = Rig(chosen, "cuda", group=group, tolerance=8e-3)
    cache, frame = rig.cache, rig.cache.frame(3, 8, trees=True)
    rig.allocate("a", "b")
    rig.step([(Extend("a", 700), text(700)), (Extend("b", 61), text(61, 1))])
    tokens, leaves = rig.packed([], 24), torch.full((3,), -1, device="cuda")
    step = cache.begin_step([], frame=frame)

    def run():
        outputs = rig.layers(step, tokens)
        cache.promote(step, leaves=leaves)
        return outputs

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = run()
    for seed, requests in enumerate(["ab", "b", "ba", "ab", "a"]):
        rows = [(Verify(name, 8, TREE), text(8, seed + ord(name))) for name in requests]
        tokens.copy_(rig.packed(rows, 24))
        leaves.fill_(7 - seed)
        torch.cuda.set_sync_debug_mode("error")
        try:
            cache.begin_step([row for row, _ in rows], frame=frame)
            graph.replay()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        rig.compare(rows, outputs)
        rig.record(rows, [7 - seed] * len(rows))
    rig.assert_all_right()


def test_warming_up_touches_no_request_and_leaves_nothing_to_compile(backend, monkeypatch):
    rig = Rig(attention_only(1, page_size=16), **backend)
    rig.plant("a", text(5))
    rig.cache.warmup(heads=2)
    compiled = []
    if backend["device"] == "cuda":
        knobs = pytest.importorskip("triton").knobs.runtime
        monkeypatch.setattr(knobs, "jit_post_compile_hook", lambda **call: compiled.append(call))
    rig.extend("a", text(9, 1))
    rig.verify("a", text(8, 2), 7, TREE)
    rig.extend("a", [1])
    rig.assert_all_right()
    assert not compiled
