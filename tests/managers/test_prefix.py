"""The prefix cache: what it finds, what it shares and what it evicts."""

import pytest
import torch

from hybridstate import CapacityError, ConfigError, Extend, StepError
from tests.harness.hybrid_rig import Rig, config, text


def remember(rig, tokens, **options):
    rig.allocate("first")
    rig.extend("first", tokens)
    stored = rig.cache.store_prefix("first", tokens, **options)
    rig.free("first")
    return stored


@pytest.mark.parametrize("kinds", [{}, {"attention": None}, {"mixer": None}])
def test_the_longest_stored_prefix_is_reused(kinds, device):
    rig = Rig(config(checkpoint_interval=8, num_checkpoints=8, **kinds), device)
    rig.allocate("a")
    rig.extend("a", text(14))
    rig.verify("a", text(8, 1), 4, on_device=True)
    tokens = rig.history["a"]
    assert rig.cache.store_prefix("a", tokens[:18]) == 16
    assert rig.cache.store_prefix("a", [*tokens, 1]) == 19
    rig.free("a")
    for shared, expected in [(19, 19), (18, 16), (15, 8), (7, 0)]:
        prompt = [*tokens[:shared], 254, 254, 254]
        assert rig.cache.match_prefix(torch.tensor(prompt, dtype=torch.int32)) == expected
        assert rig.reuse("b", prompt) == expected
        rig.extend("b", prompt[expected:])
        rig.assert_all_right()
        rig.free("b")
    rig.assert_idle()


def test_full_pages_are_shared_and_a_partial_one_is_copied(device):
    rig, tokens = Rig(config(num_checkpoints=1), device), text(10)
    rig.allocate("a")
    rig.extend("a", tokens)
    rig.cache.store_prefix("a", tokens)
    rig.extend("a", [1])
    assert rig.reuse("b", tokens) == rig.reuse("c", tokens) == 10
    assert rig.cache.free_pages == 64 - 5
    rig.step([(Extend(name, 3), text(3, ord(name))) for name in "abc"])
    rig.assert_all_right()


def test_truncating_leaves_a_stored_prefix_alone(device):
    rig, tokens = Rig(config(mixer=None, num_checkpoints=1), device), text(10)
    rig.allocate("a")
    rig.extend("a", tokens)
    rig.cache.store_prefix("a", tokens)
    rig.cache.truncate("a", 9)
    del rig.history["a"][9:]
    rig.extend("a", text(2, 1))
    assert rig.reuse("b", tokens) == 10
    rig.assert_all_right()


def test_namespaces_do_not_share(device):
    rig, tokens = Rig(config(num_checkpoints=2), device), text(5)
    remember(rig, tokens, namespace="one")
    found = [rig.cache.match_prefix(tokens, namespace=name) for name in ("one", "two", None)]
    assert found == [5, 0, 0]


@pytest.mark.parametrize("scarce", [{"num_checkpoints": 2}, {"num_checkpoints": 9, "num_pages": 5}])
def test_the_least_recently_used_goes_first_but_never_one_in_use(scarce, device):
    rig, prompts = Rig(config(**scarce), device), [text(8, seed) for seed in range(5)]

    def stored():
        return [number for number, prompt in enumerate(prompts) if rig.cache.match_prefix(prompt)]

    remember(rig, prompts[0])
    remember(rig, prompts[1])
    rig.reuse("user", prompts[0])
    rig.free("user")
    remember(rig, prompts[2])
    assert stored() == [0, 2]
    rig.reuse("user", prompts[0])
    remember(rig, prompts[3])
    remember(rig, prompts[4])
    assert stored() == [0, 4]
    rig.assert_all_right()


def test_a_refused_step_evicts_nothing(device):
    rig, tokens = Rig(config(num_checkpoints=2, num_pages=4), device), text(8)
    remember(rig, tokens)
    rig.allocate("a")
    with pytest.raises(CapacityError):
        rig.cache.begin_step([Extend("a", 17)])
    assert rig.cache.match_prefix(tokens) == 8
    rig.extend("a", text(16, 1))
    assert rig.cache.match_prefix(tokens) == 0


def test_without_a_page_to_copy_into_a_shorter_prefix_is_taken(device):
    rig, tokens = (
        Rig(config(checkpoint_interval=8, num_checkpoints=2, num_pages=3), device),
        text(10),
    )
    assert remember(rig, tokens) == 10
    assert rig.reuse("a", tokens) == 8
    rig.extend("a", tokens[8:])
    rig.assert_all_right()


def test_clearing_forgets_even_what_is_in_use(device):
    rig, tokens = Rig(config(num_checkpoints=2), device), text(6)
    remember(rig, tokens)
    rig.reuse("a", tokens)
    rig.cache.clear_prefixes()
    assert rig.cache.match_prefix(tokens) == 0
    remember(rig, tokens)
    rig.extend("a", [1])
    rig.free("a")
    assert rig.reuse("b", tokens) == 6
    rig.assert_all_right()
    rig.free("b")
    rig.assert_idle()


def test_bad_arguments_are_refused():
    rig = Rig(config())
    rig.allocate("a")
    with pytest.raises(ConfigError, match="num_checkpoints"):
        rig.cache.store_prefix("a", [])
    for tokens in ("hello", [[1], [2]], [[1], [2, 3]], [0.5], None, [2**80]):
        with pytest.raises(StepError, match="token ids"):
            rig.cache.allocate_from_prefix("b", tokens)
    with pytest.raises(StepError, match="hashable"):
        rig.cache.match_prefix([1], namespace=[])
    assert rig.cache.requests == ("a",)
