"""Whatever a rejected draft token holds, the tokens that do not descend from it keep their bits."""

import pytest
import torch

from hybridstate import Attention, CacheConfig, HybridCacheManager, Verify
from hybridstate.testing import random_tokens, random_weights
from tests.harness.catalogue import RINGS, cases

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter overflows

PARENTS = [-1, 0, 0, 1, 3, 4, 5, 2]
#: Node 1 and its descendants are rejected.
REJECTED, KEPT = [1, 3, 4, 5, 6], [0, 2, 7]
#: Values whose squares overflow, that nearly overflow themselves, and that are not finite.
WILD = [1e20, 1e36, 2.9e38, float("inf"), float("nan")]


def spoil(tensor, value):
    """The first rejected token becomes huge and the next ones tiny, for the largest ratios."""
    spoiled = tensor.clone()
    spoiled[REJECTED[0]] = value
    spoiled[REJECTED[1::2]] *= 1e-4
    return spoiled


def recurrence_of(case):
    """Clean `[q, k, v, a, b]`, and a function from inputs to the kept outputs and the state."""
    cache = case(layers=[3])
    mixer, drawn = cache.config.mixer, {"dtype": cache.config.dtype, "device": case.device}
    generator = torch.Generator().manual_seed(0)
    weights = random_weights(mixer, generator=generator, **drawn)
    x, *gates = random_tokens(mixer, len(PARENTS), generator=generator, **drawn)

    def run(inputs):
        cache.allocate("a")
        step = cache.begin_step([Verify("a", len(PARENTS), PARENTS)])
        cache.convolve(step, 3, weights, x)
        out = cache.recur(step, 3, weights, *inputs)
        cache.promote(step, leaves=[KEPT[-1]])
        state = cache.read("a").ssm
        cache.free("a")
        return out[KEPT], state

    return [*mixer.split(x), *gates], run


@cases(
    *RINGS,
    "gdn-doubled-fp32",
    "mamba-limits",
    "kda-bounded",
    "kda-serial",
    "gdn-snapshot",
    interpret=RINGS,
)
def test_a_wild_draft_leaves_the_recurrence_of_other_tokens_alone(case):
    clean, run = recurrence_of(case)
    expected = run(clean)
    for index in [1] if case.interpreted else range(4 if clean[4] is None else 5):
        for value in WILD:
            inputs = [*clean[:index], spoil(clean[index], value), *clean[index + 1 :]]
            assert all(map(torch.equal, run(inputs), expected)), ("qkvab"[index], value)


@cases("gdn", "kda", "gdn-doubled-fp32", interpret=["gdn"])
def test_keys_that_overflow_only_in_the_solve_leave_other_tokens_alone(case):
    """Each coupling of two keys is finite here, but their product along a path is not."""
    (q, k, v, a, b), run = recurrence_of(case)
    expected = run([q, k, v, a, b])
    k, a, b = k.clone(), a.clone(), b.clone()
    for node, size in zip(REJECTED, [1e36, 1.0, 1e-3, 1e-3, 1e-3], strict=True):
        k[node], a[node], b[node] = size, -20, 20
    assert all(map(torch.equal, run([q, k, v, a, b]), expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@cases("attention-only")
def test_a_wild_draft_leaves_the_attention_of_other_tokens_alone(case, dtype):
    config = CacheConfig(None, [], dtype=dtype, attention=Attention([0], 1, 16), num_pages=2)
    cache = HybridCacheManager(config, case.device, backend=case.backend)
    cache.allocate("a")
    clean = 8 * torch.randn(3, len(PARENTS), 1, 16, generator=torch.Generator().manual_seed(0))
    clean = list(clean.to(case.device, dtype))

    def run(inputs):
        step = cache.begin_step([Verify("a", len(PARENTS), PARENTS)])
        out = cache.attend(step, 0, *inputs)
        cache.promote(step, leaves=[-1])
        return out[KEPT]

    expected = run(clean)
    for index in range(3):
        for value in WILD:
            inputs = [*clean[:index], spoil(clean[index], value), *clean[index + 1 :]]
            assert torch.equal(run(inputs), expected), ("qkv"[index], value)
