"""Layer calls under torch.compile: one graph for every step, with the manager's checks intact."""

import pytest
import torch
from hybrid_rig import MIXER, Rig, config, text

from hybridstate import Extend, StepError, Verify


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_graph_serves_every_step(compiler, device):
    torch.compiler.reset()
    rig = Rig(config(), device)
    cache = rig.cache

    def layers(step, tokens, x, a, b, first, second):
        outputs = {"positions": cache.positions(step)}
        outputs["mixer", 0] = cache.forward(step, 0, rig.weights[0], x, a, b)
        mixed = cache.convolve(step, 1, rig.weights[1], x)
        outputs["mixer", 1] = cache.recur(step, 1, rig.weights[1], *MIXER.split(mixed), a, b)
        outputs["attention", 1] = cache.attend(step, 1, *first, scale=0.25)
        outputs["attention", 2] = cache.attend(step, 2, *second, out=torch.empty_like(second[0]))
        return outputs

    compiled = torch.compile(layers, fullgraph=True, backend=compiler)

    def run(step, tokens):
        inputs = [values[tokens] for values in rig.mixer_inputs]
        return compiled(step, tokens, *inputs, rig.qkv(1, tokens), rig.qkv(2, tokens))

    rig.layers = run
    rig.allocate("a", "b")
    rig.step([(Extend("a", 9), text(9)), (Verify("b", 2), text(2, 1))], [0])
    with torch.compiler.set_stance("fail_on_recompile"):
        rig.step([(Verify("b", 8), text(8, 2)), (Verify("a", 3), text(3, 3))], [5, 1])
        step, tokens = cache.begin_step([Extend("a", 11)]), torch.tensor(text(11, 4), device=device)
        run(step, tokens)
        with pytest.raises(StepError, match="already taken in"):
            run(step, tokens)
    rig.history["a"] += text(11, 4)
    rig.assert_all_right()


def test_a_call_whose_result_is_unused_still_runs_and_sizes_may_change(device):
    torch.compiler.reset()
    rig = Rig(config(layers=[0], attention=None), device)
    weights = rig.weights[0]
    weights.A_log.requires_grad_()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(step, x, a, b):
        rig.cache.forward(step, 0, weights, x, a, b)
        return rig.cache.positions(step)

    rig.allocate("a")
    for number, size in enumerate([2, 3, 5, 12]):
        tokens, start = text(size, size), len(rig.history["a"])
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            step = rig.cache.begin_step([Extend("a", size)])
            positions = layer(step, *(values[tokens] for values in rig.mixer_inputs))
        assert positions.tolist() == list(range(start, start + size))
        rig.history["a"] += tokens
    rig.assert_all_right()
