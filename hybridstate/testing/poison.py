"""Fills whatever a cache should never read with NaN."""

import torch

from hybridstate.kernels import Buffers
from hybridstate.managers import RecurrentCacheManager
from hybridstate.managers.books import Books

Tensor = torch.Tensor
WORKSPACE = (
    "convolved",
    "prompt_matrices",
    "prompt_scalars",
    "prompt_keys",
    "prompt_totals",
    "prompt_segments",
)
RINGS = ("conv_ring", "ring_d", "ring_k", "ring_g", "snapshots")


def poison_for(dtype: torch.dtype, value: float = torch.nan) -> float:
    """What to fill a tensor with. Integers with every bit set are a state of NaN."""
    return value if dtype.is_floating_point else -1


def poison(cache: RecurrentCacheManager, value: float = torch.nan) -> None:
    """Put `value` in free slots and rings, in dead ring entries, and in the workspace."""
    buffers, config, books = cache.buffers, cache.config, Books.of(cache.buffers)
    requests = books.requests
    if config.mixer is None:
        return

    def on_device(flags: list[bool]) -> Tensor:
        return torch.tensor(flags, device=cache.device)

    free = on_device([books.slots.is_free(slot) for slot in range(config.num_slots)])
    for name in ("ssm", "conv"):
        _fill(buffers, name, free[None], value)
    unused = on_device([ring not in requests.ids for ring in range(config.max_requests)])
    poison_rings(buffers, unused, on_device((requests.status == 0).tolist()), value)


def poison_rings(buffers: Buffers, unused: Tensor, idle: Tensor, value: float) -> None:
    """Put `value` in the workspace, in `unused` rings, and in the dead entries of `idle` ones."""
    for name in WORKSPACE:
        if name in buffers:
            buffers[name].fill_(value)
    for name in RINGS:
        _fill(buffers, name, unused[None], value)
    # A request in mid-step has entries past its cursor that are still needed.
    idle, end = idle & (buffers["owed"] == 0), buffers["committed"].long()

    def dead_entries(start: Tensor, length: int) -> Tensor:
        age = (torch.arange(length, device=buffers.device) - start[..., None]) % length
        return (age >= (end - start)[..., None]) & idle[:, None]

    earliest = buffers["earliest"].long() if "earliest" in buffers else end
    first_input = earliest - (buffers.mixer.conv_width - 1)
    _fill(
        buffers, "conv_ring", dead_entries(first_input, buffers["conv_ring"].shape[2])[None], value
    )
    _fill(buffers, "snapshots", idle[None], value)
    if "folded" in buffers:
        start = buffers["folded"].flatten(2).amin(2).long()
        for name in ("ring_d", "ring_k", "ring_g"):
            _fill(buffers, name, dead_entries(start, buffers[name].shape[3])[:, :, None], value)


def _fill(buffers: Buffers, name: str, dead: Tensor, value: float) -> None:
    if name in buffers:
        buffer = buffers[name]
        buffer.masked_fill_(
            dead.view(*dead.shape, *[1] * (buffer.ndim - dead.ndim)),
            poison_for(buffer.dtype, value),
        )
