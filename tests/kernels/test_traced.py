"""Layer calls under torch.compile: one graph for every step, with the manager's checks intact."""

import pytest
import torch

from hybridstate import Extend, StepError, Verify, kernels
from tests.harness.catalogue import cases
from tests.harness.token_driver import StepResults, TokenDriver, text


@cases("hybrid", interpret=())
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_graph_serves_every_step(case, compiler):
    torch.compiler.reset()
    driver = TokenDriver(case())
    cache, weights, mixer = driver.cache, driver.weights, driver.config.mixer

    @torch.compile(fullgraph=True, backend=compiler)
    def layers(step, first, second, third, fourth):
        positions, outputs = cache.positions(step), [cache.forward(step, 0, weights[0], *first)]
        mixed = cache.convolve(step, 1, weights[1], second[0])
        outputs.append(cache.recur(step, 1, weights[1], *mixer.split(mixed), *second[1:]))
        outputs.append(cache.attend(step, 1, *third, scale=0.25, sliding_window=1000))
        outputs.append(cache.attend(step, 2, *fourth, out=torch.empty_like(fourth[0])))
        return positions, mixed, outputs

    def forward(step, inputs):
        positions, mixed, outputs = layers(step, *inputs)
        convolved = cache.buffers["convolved"][: len(mixed)], mixed
        return StepResults(list(zip(convolved, outputs, strict=False)), outputs[2:], positions)

    driver.forward = forward
    driver.allocate("a", "b")
    driver.step([Extend("a", 9), Verify("b", 2)], [1])
    with torch.compiler.set_stance("fail_on_recompile"):
        driver.step([Verify("b", 8), Verify("a", 3)], [6, 2])
        trial = driver.step([Extend("a", 11)])
        with pytest.raises(StepError, match="already taken in"):
            driver.run(trial)
    driver.finish()


@cases("recurrent-only", interpret=())
def test_a_call_whose_result_is_unused_still_runs_and_sizes_may_change(case):
    torch.compiler.reset()
    driver = TokenDriver(case(layers=[0]))
    weights = driver.weights[0]
    weights.A_log.requires_grad_()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(step, x, a, b):
        driver.cache.forward(step, 0, weights, x, a, b)
        return driver.cache.positions(step)

    driver.allocate("a")
    for number, size in enumerate([2, 3, 5, 12]):
        tokens, past = text(size, size), driver.tokens("a")
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            with torch.inference_mode():
                step = driver.cache.begin_step([Extend("a", size)])
            positions = layer(step, *driver.upload(driver.inputs(tokens)[0]))
        assert positions.tolist() == list(range(len(past), len(past) + size))
        driver.assume("a", past + tokens)
    driver.finish()


@cases("recurrent-only", interpret=())
def test_the_kernels_compile_without_a_manager(case):
    torch.compiler.reset()
    driver = TokenDriver(case(layers=[0]))
    weights, mixer, device = driver.weights[0], driver.config.mixer, case.device

    def layer(buffers, rows, counts, x, a, b):
        mixed = kernels.convolve(buffers, 0, rows, weights, x)
        arguments = buffers, 0, rows, weights, *mixer.split(mixed), a, b
        out = kernels.prefill(*arguments, out=kernels.verify(*arguments))
        kernels.commit(buffers, rows, counts)
        return out

    def serve(run):
        buffers, outputs = kernels.Buffers(driver.config, device, backend=case.backend), []
        slots, final = torch.tensor([1, 0]).to(device), torch.tensor([True, False]).to(device)
        kernels.reset(buffers, 0)
        kernels.reset(buffers, 1)
        for number, sizes in enumerate([(11, 4), (2, 3), (20, 8)]):
            widths, counts = torch.tensor([sizes, (0, 2)], device=device)
            rows = kernels.begin(buffers, slots, widths, num_tokens=sum(sizes), final=final)
            inputs = driver.upload(driver.inputs(text(sum(sizes), number))[0])
            with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
                outputs.append(run(buffers, rows, counts.clone(), *inputs))
        kernels.check(buffers)
        assert buffers["committed"][:2].tolist() == [6, 33]
        kernels.commit(buffers, rows, counts)
        with pytest.raises(StepError, match="promoted twice"):
            kernels.check(buffers)
        return torch.cat(outputs)

    assert torch.equal(serve(torch.compile(layer, fullgraph=True)), serve(layer))
