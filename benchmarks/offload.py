"""Requests on their way to pinned host memory and back, beside one plain copy of as many bytes."""

import torch

from benchmarks.timing import Call, nothing, wall_time
from benchmarks.workload import Inputs
from hybridstate import CacheConfig, RecurrentCacheManager, Verify
from hybridstate.mixers import Mixer

#: Tokens in each ring when its request leaves, which have to be folded in on the way.
UNFOLDED = 4


def _ours(config: CacheConfig, outward: bool, device: str) -> tuple[Call, Call]:
    cache, requests = RecurrentCacheManager(config, device), range(config.max_requests)
    inputs = Inputs(config.mixer, len(requests) * UNFOLDED, config.dtype, device)
    for request in requests:
        cache.allocate(request)
    step = cache.begin_step([Verify(request, UNFOLDED) for request in requests])
    for layer in config.layers:
        cache.forward(step, layer, inputs.weights, inputs.x, inputs.a, inputs.b)
    cache.promote(step, [UNFOLDED] * len(requests))
    away = cache.offload(requests, keep=True)

    def leave() -> None:
        away.extend(cache.offload(requests, keep=True))

    def make_room() -> None:
        for request in requests:
            cache.free(request)

    def forget() -> None:
        away[-1].wait()
        away.clear()  # so that the next trip finds its pinned memory in torch's cache

    return (forget, leave) if outward else (make_room, lambda: cache.restore(away))


def _plain(size: int, outward: bool, device: str) -> tuple[Call, Call]:
    host = torch.ones(size, dtype=torch.uint8, pin_memory=device != "cpu")
    there = torch.ones(size, dtype=torch.uint8, device=device)
    target, source = (host, there) if outward else (there, host)
    return nothing, lambda: target.copy_(source, non_blocking=True)


def measure_offload(
    mixer: Mixer,
    requests: int,
    outward: bool,
    *,
    plain: bool = False,
    layers: int = 24,
    device: str = "cuda",
    repeats: int = 5,
) -> dict[str, float]:
    """Microseconds on the wall clock until every byte has arrived."""
    config = CacheConfig(mixer, range(layers), max_requests=requests)
    size = sum(spec.bytes for spec in config.memory().buffers if spec.name in ("conv", "ssm"))
    prepare, run = _plain(size, outward, device) if plain else _ours(config, outward, device)
    return {"us": wall_time(run, device, repeats, prepare), "bytes": size} if repeats else {}
