"""What the kernels need to know about a cache's own GPU, which need not be the current one."""

from typing import NamedTuple

import torch


class Hardware(NamedTuple):
    #: NVIDIA's compute capability, such as 90 for sm_90. Any other device has none.
    capability: int | None
    processors: int

    @property
    def is_too_old(self) -> bool:
        return self.capability is not None and self.capability < 80

    @property
    def can_overlap(self) -> bool:
        """Whether a kernel can start before the one before it has ended."""
        return (self.capability or 0) >= 90

    @property
    def is_hopper(self) -> bool:
        """Its warpgroups' products are in no other generation, earlier or later."""
        return self.capability == 90

    @property
    def is_roomy(self) -> bool:
        """Whether a program may have 227 KB of shared memory. Elsewhere we keep within 99 KB."""
        return (self.capability or 0) // 10 in (9, 10)


def describe(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(None, 1)
    found = torch.cuda.get_device_properties(device)
    capability = None if torch.version.hip else 10 * found.major + found.minor
    return Hardware(capability, found.multi_processor_count)


def capturing(device: torch.device) -> bool:
    """Whether a graph is being captured on the current stream of this device."""
    if device.type != "cuda":
        return False
    if device.index == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
