"""Pools as an engine keeps them, with its list of free slots."""

import torch

from hybridstate.managers import SlotCacheManager
from hybridstate.testing.poison import poison_for

Tensor = torch.Tensor
#: Slots for each ring and group: the request's own, and some for checkpoints and prefixes.
SLOTS_PER_RING = 4


class SlotPools:
    """Full of NaN, and bound to `cache`. A state has a slot in each group of layers.

    With one group they are laid out as SGLang's. With several they are as vLLM's: the groups
    overlay one memory, a layer is a tensor of its own, and the window is turned and longer.
    """

    def __init__(self, cache: SlotCacheManager) -> None:
        config, mixer, first_slot = cache.config, cache.buffers.mixer, cache.buffers.first_slot
        layers = len(config.layers)
        self.num_groups = min(cache.buffers.max_groups, layers)
        self.groups = [index % self.num_groups for index in range(layers)]
        count = first_slot + SLOTS_PER_RING * config.max_requests * self.num_groups
        self.free = list(range(first_slot, count))

        def memories(dtype: torch.dtype, *shape: int) -> list[Tensor]:
            distinct = [
                torch.full((count, *shape), poison_for(dtype), dtype=dtype, device=cache.device)
                for _ in range(-(-layers // self.num_groups))
            ]
            return [distinct[index // self.num_groups] for index in range(layers)]

        heads, taps = mixer.value_heads, mixer.conv_width - 1
        if self.num_groups == 1:
            self.conv = memories(config.dtype, mixer.conv_dim, taps)
            self.ssm = memories(config.state_dtype, heads, mixer.value_dim, mixer.key_dim)
        else:
            turned = memories(config.dtype, taps + 2, mixer.conv_dim)
            spaced = memories(config.state_dtype, heads + 1, mixer.value_dim, mixer.key_dim)
            self.conv = [memory[:, :taps].mT for memory in turned]
            self.ssm = [memory[:, :heads] for memory in spaced]
        cache.bind(self.conv, self.ssm, groups=self.groups)

    def take(self) -> list[int]:
        """The slots that were given back last, with whatever they hold."""
        return [self.free.pop() for _ in range(self.num_groups)]

    def give(self, slots: list[int]) -> None:
        self.free += reversed(slots)

    def read(self, slots: list[int]) -> list[tuple[Tensor, Tensor]]:
        """Views of each layer's window and state."""
        layers = zip(self.conv, self.ssm, self.groups, strict=True)
        return [(conv[slots[group]], ssm[slots[group]]) for conv, ssm, group in layers]

    def copy(self, source: list[int], target: list[int]) -> None:
        """Byte for byte, as an engine does."""
        for old, new in zip(self.read(source), self.read(target), strict=True):
            new[0].copy_(old[0])
            new[1].copy_(old[1])

    def poison(self) -> None:
        for pool in (*self.conv, *self.ssm):
            pool[self.free] = poison_for(pool.dtype)
