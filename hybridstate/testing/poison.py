"""Fills whatever a cache should never read with NaN."""

import torch

from hybridstate.managers import RecurrentCacheManager

WORKSPACE = ("convolved", "prompt_matrices", "prompt_scalars")
RINGS = ("conv_ring", "ring_d", "ring_k", "ring_g", "snapshots")


def poison(cache: RecurrentCacheManager, value: float = torch.nan) -> None:
    """Put `value` in free slots and rings, in dead ring entries, and in the workspace."""
    buffers, config, requests = cache.buffers, cache.config, cache._requests
    if config.mixer is None:
        return

    def on_device(flags: list[bool]) -> torch.Tensor:
        return torch.tensor(flags, device=cache.device)

    def fill(name: str, dead: torch.Tensor) -> None:
        if name in buffers:
            buffer = buffers[name]
            buffer.masked_fill_(dead.view(*dead.shape, *[1] * (buffer.ndim - dead.ndim)), value)

    for name in WORKSPACE:
        if name in buffers:
            buffers[name].fill_(value)
    free = on_device([slot in cache._pool.slots for slot in range(config.num_slots)])
    fill("ssm", free[None])
    fill("conv", free[None])

    rings = range(config.max_requests)
    unused = on_device([ring not in requests.ids for ring in rings])
    for name in RINGS:
        fill(name, unused[None])
    # A request in mid-step has entries past its cursor that are still needed.
    idle = on_device((requests.status == 0).tolist()) & (buffers["owed"] == 0)
    end = buffers["committed"].long()

    def dead_entries(start: torch.Tensor, length: int) -> torch.Tensor:
        age = (torch.arange(length, device=cache.device) - start[..., None]) % length
        return (age >= (end - start)[..., None]) & idle[:, None]

    taps = config.mixer.conv_width - 1
    fill("conv_ring", dead_entries(end - taps, buffers["conv_ring"].shape[2])[None])
    fill("snapshots", idle[None])
    if "folded" in buffers:
        start = buffers["folded"].flatten(2).amin(2).long()
        for name in ("ring_d", "ring_k", "ring_g"):
            fill(name, dead_entries(start, buffers[name].shape[3])[:, :, None])
