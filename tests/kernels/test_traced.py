"""Layer calls under torch.compile: one graph for every step, with the manager's checks intact."""

import pytest
import torch

from hybridstate import Extend, StepError, Verify, kernels
from tests.harness.hybrid_rig import MIXER, Rig, config, text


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
            with torch.inference_mode():
                step = rig.cache.begin_step([Extend("a", size)])
            positions = layer(step, *(values[tokens] for values in rig.mixer_inputs))
        assert positions.tolist() == list(range(start, start + size))
        rig.history["a"] += tokens
    rig.assert_all_right()


def test_the_kernels_compile_without_a_manager(device):
    torch.compiler.reset()
    rig = Rig(config(layers=[0], attention=None), device)
    weights = rig.weights[0]

    def layer(buffers, rows, counts, x, a, b):
        mixed = kernels.convolve(buffers, 0, rows, weights, x)
        arguments = buffers, 0, rows, weights, *MIXER.split(mixed), a, b
        out = kernels.prefill(*arguments, out=kernels.verify(*arguments))
        kernels.commit(buffers, rows, counts)
        return out

    def serve(run):
        buffers, outputs = kernels.Buffers(rig.config, device), []
        slots, final = torch.tensor([1, 0]).to(device), torch.tensor([True, False]).to(device)
        kernels.reset(buffers, 0)
        kernels.reset(buffers, 1)
        for number, sizes in enumerate([(11, 4), (2, 3), (20, 8)]):
            widths, counts = torch.tensor([sizes, (0, 2)], device=device)
            rows = kernels.begin(buffers, slots, widths, num_tokens=sum(sizes), final=final)
            inputs = [values[text(sum(sizes), number)] for values in rig.mixer_inputs]
            with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
                outputs.append(run(buffers, rows, counts.clone(), *inputs))
        kernels.check(buffers)
        assert buffers["committed"][:2].tolist() == [6, 33]
        kernels.commit(buffers, rows, counts)
        with pytest.raises(StepError, match="promoted twice"):
            kernels.check(buffers)
        return torch.cat(outputs)

    assert torch.equal(serve(torch.compile(layer, fullgraph=True)), serve(layer))
