"""Shields the worker from the modes that a program may have left torch in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def autocast_for(cache: Any) -> AbstractContextManager[Any]:
    """Turn autocast off, unless it casts to the cache's dtype: then the model may rely on it."""
    kind = cache.device.type
    if not torch.is_autocast_enabled(kind):
        return nullcontext()
    wanted = torch.get_autocast_dtype(kind) == cache.config.dtype
    # A CUDA graph must not read autocast's cached casts, which are freed when autocast ends.
    return torch.autocast(kind, enabled=wanted, cache_enabled=False)


def precision(device: torch.device) -> tuple[bool, bool]:
    """The modes that decide how a model's products round. A graph keeps those of its capture."""
    return torch.is_autocast_enabled(
        device.type
    ), torch.backends.cuda.matmul.fp32_precision == "tf32"


def lasting_zeros(*shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeros that may be written later, even if inference mode is on now and off by then."""
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=dtype, device=device)
