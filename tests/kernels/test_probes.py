"""Inputs whose right result can be read off: sums in binary, windows of ones, exact gates."""

import pytest
import torch
import torch.nn.functional as F

from hybridstate import Extend, MixerWeights, Verify
from hybridstate.testing import Oracle, random_tokens, random_weights
from hybridstate.testing.driver import Driver
from tests.harness.catalogue import COMMON, CONFIGS, cases

TREE = [-1, 0, 0, 2]


def plain_weights(cache):
    """A convolution of ones, and no decay."""
    mixer, dtype = cache.config.mixer, cache.config.dtype
    heads = torch.zeros(mixer.value_heads, device=cache.device)
    return MixerWeights(
        heads.new_ones(mixer.conv_dim, mixer.conv_width, dtype=dtype),
        heads - 200,
        heads.repeat(mixer.decay_dim),
        heads.new_zeros(mixer.conv_dim, dtype=dtype) if not mixer.delta_rule else None,
        heads if not mixer.delta_rule else None,
    )


def constant(cache, tokens, a=0.0, b=0.0):
    drawn = random_tokens(cache.config.mixer, tokens, dtype=cache.config.dtype, device=cache.device)
    return drawn[0].zero_(), drawn[1].fill_(a), None if drawn[2] is None else drawn[2].fill_(b)


class SumProbe:
    """Mamba2 with `dt·B = 1`, fed 1, 2, 4, …: its state spells which tokens it has seen."""

    def __init__(self, case):
        self.cache, self.fed = case(layers=[3]), 0
        Driver(self.cache).allocate("a")

    def step(self, row, a=32.0, key=1 / 32, **accepted):
        cache, weights = self.cache, plain_weights(self.cache)
        x, a, _ = constant(cache, row.width, a)  # softplus is exact above 20
        q, k, v = cache.config.mixer.split(x)
        q[..., 0], k[..., 0] = 1, key
        v.copy_(2.0 ** torch.arange(self.fed, self.fed + row.width)[:, None, None])
        self.fed += row.width
        step = cache.begin_step([row])
        cache.convolve(step, 3, weights, x)
        self.out = cache.recur(step, 3, weights, q, k, v, a)[:, 0, 0].tolist()
        cache.promote(step, **accepted)
        (total,) = cache.read("a").ssm[..., 0].unique().tolist()
        return total


@cases("mamba", "mamba-snapshot", interpret=["mamba-snapshot"])
def test_sum_probe_after_a_step_without_drafts(case):
    probe = SumProbe(case)
    assert probe.step(Verify("a", 4), num_accepted=[4]) == 15
    assert probe.out == [1, 3, 7, 15]
    assert probe.step(Extend("a", 1)) == 31
    assert probe.step(Verify("a", 4), num_accepted=[4]) == 511


@cases("mamba", "mamba-snapshot", interpret=["mamba-snapshot"])
def test_sum_probe_through_trees_rejections_and_a_fold(case):
    probe = SumProbe(case)
    assert probe.step(Verify("a", 4, TREE), leaves=[3]) == 0b1101
    assert probe.out == [0b1, 0b11, 0b101, 0b1101]
    assert probe.step(Verify("a", 1), num_accepted=[0]) == 0b0_1101
    assert probe.step(Extend("a", 8)) == 0b11111111_0_1101
    tree = Verify("a", 8, [-1, 0, 1, 0, 3, 2, 4, 4])
    assert probe.step(tree, leaves=[7]) == 0b10011001_11111111_0_1101
    assert probe.step(Verify("a", 3), num_accepted=[2]) == 0b011_10011001_11111111_0_1101


@cases("mamba-limits")
@pytest.mark.parametrize(("a", "dt"), [(32.0, 0.5), (-32.0, 0.2)])
def test_prompt_decode_and_verify_clamp_dt_alike(case, a, dt):
    probe = SumProbe(case)
    assert probe.step(Extend("a", 9), a, 1) == pytest.approx(dt * 511, rel=1e-6)
    assert probe.step(Extend("a", 1), a, 1) == pytest.approx(dt * 1023, rel=1e-6)
    total = probe.step(Verify("a", 3), a, 1, num_accepted=[2])
    assert total == pytest.approx(dt * 4095, rel=1e-6)


@cases(*COMMON, interpret=["mamba"])
def test_window_probe(case):
    cache = case(layers=[3])
    Driver(cache).allocate("a")
    weights = plain_weights(cache)

    def convolve(row, values, **accepted):
        x, a, b = constant(cache, len(values))
        x.copy_(torch.tensor(values)[:, None])
        step = cache.begin_step([row])
        mixed = cache.convolve(step, 3, weights, x)
        cache.recur(step, 3, weights, *cache.config.mixer.split(mixed), a, b)
        cache.promote(step, **accepted)
        return mixed.float().round().unique(dim=1)[:, 0].tolist()  # SiLU hardly moves these

    convolve(Extend("a", 3), [1, 2, 3])
    assert convolve(Verify("a", 4, TREE), [10, 20, 30, 40], leaves=[3]) == [16, 35, 45, 83]
    assert cache.read("a").conv[0].unique(dim=0).tolist() == [[10, 30, 40]]


@cases("gdn", "kda", "gdn-snapshot", interpret=["kda"])
@pytest.mark.parametrize("row", [Extend("a", 1), Extend("a", 9)], ids=["decode", "prompt"])
def test_beta_is_not_rounded_to_bf16(case, row):
    cache = case(layers=[3])
    cache.allocate("a")
    x, a, b = constant(cache, row.width, b=0.5)
    q, k, v = cache.config.mixer.split(x)
    k[0, :, 0], v[0] = 64, 1
    step, weights = cache.begin_step([row]), plain_weights(cache)
    cache.convolve(step, 3, weights, x)
    cache.recur(step, 3, weights, q, k, v, a, b)
    assert cache.read("a").ssm[0, 0, 0, 0].item() == pytest.approx(0.62245935, rel=2e-5)


@cases("gdn", "mamba", "kda-snapshot", interpret=["mamba"])
def test_the_convolution_rounds_to_nearest(case):
    driver = Driver(case())
    driver.allocate("a", "b")
    trial = driver.begin([Extend("a", 40), Verify("b", 8)])
    x = trial.inputs[-1][0]
    mixed = driver.cache.convolve(trial.step, 3, driver.weights[3], x.to(case.device)).cpu()
    oracle = driver.expected["a"].layers[-1].exact
    expected = torch.cat([oracle.convolve(x[:40]), oracle.convolve(x[40:])])
    assert (mixed != expected).float().mean() < 0.005


@cases(*COMMON)
def test_nan_reaches_a_tokens_descendants_and_nothing_else(case):
    """It is not hidden either: a request that accepts it must not go on with a plausible state."""
    driver = Driver(case(layers=[3]))
    driver.allocate("a")
    trial = driver.begin([Verify("a", 8, [-1, 0, 0, 1, 3, 4, 5, 2])])
    trial.inputs[0][0][1] = torch.nan
    spoiled = driver.run(trial).outputs["a"][0].isnan().flatten(1)
    assert spoiled.all(1).tolist() == spoiled.any(1).tolist() == [0, 1, 0, 1, 1, 1, 1, 0]
    driver.promote(trial, [7])
    assert driver.cache.read("a").ssm.isnan().all()


@pytest.mark.parametrize("name", ["gdn", "mamba", "kda"])
def test_the_oracle_gives_a_tree_node_what_its_path_gives(name):
    mixer = CONFIGS[name].mixer
    weights = random_weights(mixer, dtype=torch.float32)
    tokens = random_tokens(mixer, 4, dtype=torch.float32)
    outputs, after = Oracle(mixer, weights).verify(*tokens, parents=TREE)
    path = Oracle(mixer, weights)
    along = path.extend(*(None if values is None else values[[0, 2, 3]] for values in tokens))
    torch.testing.assert_close(outputs[[0, 2, 3]], along)
    torch.testing.assert_close((after[3].ssm, after[3].conv), (path.ssm, path.conv))
    padded = F.pad(tokens[0].T, (3, 0))
    direct = F.conv1d(padded, weights.conv_weight[:, None], weights.conv_bias, groups=len(padded))
    torch.testing.assert_close(Oracle(mixer, weights).convolve(tokens[0]), F.silu(direct).T)
