"""The runs on which the numerical contract is measured. Each returns its driver, to `finish`."""

import math
import random
from collections.abc import Hashable

import torch

from hybridstate.managers import Extend, RecurrentCacheManager, Verify
from hybridstate.managers.rows import RequestRow
from hybridstate.mixers import MixerWeights
from hybridstate.testing.driver import Driver, cut

Tensor = torch.Tensor


def random_row(
    rng: random.Random, request: Hashable, max_width: int, prompt: int = 0
) -> RequestRow:
    """A chain, a tree, a few final tokens, or sometimes a prompt of up to `prompt` tokens."""
    kind, width = rng.random(), rng.choice([max_width, rng.randint(1, max_width)])
    if kind < 0.4:
        return Verify(request, width)
    if kind < 0.8:
        parents = [rng.choice([node - 1, rng.randrange(node)]) for node in range(1, width)]
        return Verify(request, width, [-1, *parents])
    if kind < 0.95 or not prompt:
        return Extend(request, rng.choice([1, width]))
    return Extend(request, rng.randint(1, prompt))


def random_counts(rng: random.Random, rows: list[RequestRow]) -> list[int]:
    widths = [row.width for row in rows if isinstance(row, Verify)]
    return [rng.choice([width, rng.randint(0, width)]) for width in widths]


def serve(driver: Driver, steps: int, requests: int = 2, prompt: int = 100) -> Driver:
    """Prompts, then steps of random rows, with dead memory poisoned and states read on the way."""
    rng, names = random.Random(0), list(range(requests))
    driver.allocate(*names)
    driver.step([Extend(name, prompt + name) for name in names])
    for number in range(steps):
        rng.shuffle(names)
        rows = [random_row(rng, name, driver.config.max_width, prompt) for name in names]
        driver.step(rows, random_counts(rng, rows), on_device=number % 2 == 0)
        driver.poison()
        if number % 3 == 2:
            driver.check(names[0])
    return driver


def typical(cache: RecurrentCacheManager, steps: int, **sizes: int) -> Driver:
    return serve(Driver(cache), steps, **sizes)


def _slow(weights: MixerWeights) -> None:
    weights.A_log.sub_(math.log(200))  # A token then decays the state by 0.01% to 0.1%.


def slow_decay(cache: RecurrentCacheManager, steps: int, **sizes: int) -> Driver:
    return serve(_slow_driver(cache), steps, **sizes)


def _slow_driver(cache: RecurrentCacheManager) -> Driver:
    if cache.buffers.mixer.gates.lower_bound is None:
        return Driver(cache, edit_weights=_slow, slow_decay=True)

    def nearly_closed(weights: MixerWeights) -> None:
        weights.A_log.zero_()
        weights.dt_bias.sub_(9)

    return Driver(cache, edit_weights=nearly_closed, slow_decay=True)


def repeated_keys(cache: RecurrentCacheManager, steps: int, **sizes: int) -> Driver:
    """One key throughout, beta at its limit and little decay: the hardest system to solve."""
    mixer = cache.config.mixer
    assert mixer is not None

    def edit(x: Tensor, a: Tensor, b: Tensor | None) -> None:
        mixer.split(x)[1].copy_(
            torch.linspace(-2, 2, mixer.key_dim, dtype=torch.float32, device="cpu")
        )
        if b is not None:
            b.add_(7)

    return serve(Driver(cache, edit_tokens=edit), steps, **sizes)


def extreme_gates(cache: RecurrentCacheManager, steps: int, **sizes: int) -> Driver:
    """Gate inputs of ±100, so that a token's log decay is about 0 or -400."""

    def edit(x: Tensor, a: Tensor, b: Tensor | None) -> None:
        for gate in (a,) if b is None else (a, b):
            gate.copy_(torch.where(gate > 0, 100, -100))

    def steep(weights: MixerWeights) -> None:
        weights.A_log.fill_(math.log(4))

    return serve(Driver(cache, edit_weights=steep, edit_tokens=edit), steps, **sizes)


def long_run(cache: RecurrentCacheManager, tokens: int) -> Driver:
    """One request with slow decay, by chains alone, read after every 1,024 tokens.

    A rejected draft is offered again in the next step, so the oracle need not see it twice.
    """
    driver, rng, width = _slow_driver(cache), random.Random(0), cache.config.max_width
    driver.allocate("long")
    for start in range(0, tokens, 1024):
        length = min(1024, tokens - start)
        inputs = driver.draw("long", length + width)
        on_device, kept, done = list(map(driver.upload, inputs)), [], 0
        while done < length:
            count = min(rng.choice([width, rng.randint(1, width)]), length - done)
            step = cache.begin_step([Verify("long", width)])
            window = slice(done, done + width)
            results = driver.forward(step, [cut(layer, window) for layer in on_device])
            cache.promote(step, [count])
            kept.append([(mixed[:count], out[:count]) for mixed, out in results])
            done += count
        joined = [
            (torch.cat([mixed for mixed, _ in layer]).cpu(), torch.cat([o for _, o in layer]).cpu())
            for layer in zip(*kept, strict=True)
        ]
        driver.follow(Extend("long", length), [cut(x, slice(length)) for x in inputs], joined)
        driver.check("long")
    return driver
