"""A drafter, put through the life of a serving worker."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from hybridstate.config import CacheConfig
from hybridstate.managers import HybridCacheManager, RecurrentCacheManager, Step
from hybridstate.mixers import GatedDelta
from hybridstate.spec import Drafter, Model, SpecWorker, Stats
from hybridstate.testing.driver import cut
from hybridstate.testing.samples import random_tokens, random_weights

Tensor = torch.Tensor
MIXER = GatedDelta(1, 2, 16, 16, double_beta=True)
#: Prompt lengths and token limits. There are more than fit at once, and one prompt needs chunks.
JOBS = ((1, 9), (20, 1), (150, 24), (2, 2), (33, 40), (7, 17))


class ToyModel:
    """One recurrent layer between a table of tokens and a matrix: every logit needs the state."""

    vocab_size = 16

    def __init__(self, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        drawn: dict[str, Any] = {"dtype": torch.float32, "device": device, "generator": generator}
        self.cache_config = CacheConfig(MIXER, [0], max_width=16, dtype=torch.float32)
        self._weights = random_weights(MIXER, **drawn)
        self._table = random_tokens(MIXER, self.vocab_size, **drawn)
        shape = (MIXER.value_heads * MIXER.value_dim, self.vocab_size)
        self._head = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(
            device
        )

    def __call__(
        self, cache: Any, step: Step, tokens: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden = cache.forward(step, 0, self._weights, *cut(self._table, tokens)).flatten(1)
        return hidden[keep] @ self._head, hidden


def check_drafter(
    make: Callable[[], Drafter],
    *,
    model: Model | None = None,
    device: torch.device | str | None = None,
) -> Stats:
    """Raise `AssertionError` unless a drafter from `make` leaves greedy output as it is.

    Requests queue, stop, reach their limits and are cancelled. `model`, by default a toy with 16
    tokens, should be in float32 so that rounding decides no token. Returns the worker's counts.
    """
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    target = model or ToyModel(place)
    drafter, rng = make(), random.Random(0)
    config = replace(
        target.cache_config,
        max_requests=3,
        max_width=max(target.cache_config.max_width, drafter.width),
        max_step_tokens=128,
    )
    manager = RecurrentCacheManager
    if config.attention is not None:
        manager, config = HybridCacheManager, replace(config, page_size=16, num_pages=64)
    phrase = [rng.randrange(target.vocab_size) for _ in range(5)]
    prompts = [(phrase * length)[:length] for length, _ in JOBS]

    def serve(worker: SpecWorker) -> list[list[int]]:
        cancelled = worker.submit(phrase, 100)
        requests = [worker.submit(p, limit) for p, (_, limit) in zip(prompts, JOBS, strict=True)]
        worker.step()
        worker.step()
        worker.cancel(cancelled)
        worker.run()
        worker.cache.check()
        assert worker.cache.free_slots == config.num_slots, "a slot is still held at the end"
        return [request.output for request in requests]

    def compare(drafter: Drafter, stop_tokens: Sequence[int]) -> tuple[list[list[int]], Stats]:
        plain, drafting = (
            SpecWorker(target, manager(config, place), own, stop_tokens=stop_tokens)
            for own in (None, drafter)
        )
        due, found = serve(plain), serve(drafting)
        assert found == due, f"plain decoding gives {due}, and the drafter's worker {found}"
        return due, drafting.stats

    outputs, stats = compare(drafter, ())
    assert stats.drafted, "the drafter never drafted, so nothing was tested"
    compare(make(), max(outputs, key=len)[-1:])
    return stats
