"""Checking whole numbers and getting them onto a device, without waiting for it."""

from collections.abc import Sequence
from typing import Any

import torch

from hybridstate.errors import StepError, whole_number

Integers = torch.Tensor | Sequence[Any]


def integers(
    name: str, values: Integers, shape: Sequence[int | None], device: torch.device | None = None
) -> torch.Tensor:
    """`values` as an int32 or int64 tensor of `shape`, in which None is any size."""
    if isinstance(values, torch.Tensor):
        tensor = values
        if device is not None and tensor.device != device:
            raise StepError(f"{name} is on {tensor.device}; move it to {device}")
    else:
        try:
            tensor = torch.tensor(values, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise StepError(f"{name} must be a tensor or evenly nested lists: {error}") from None
        if device is not None and device.type == "cuda":
            tensor = tensor.pin_memory().to(device, non_blocking=True)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise StepError(f"{name} must be int32 or int64, not {tensor.dtype}")
    sizes = zip(shape, tensor.shape, strict=False)
    if tensor.ndim != len(shape) or any(want not in (None, got) for want, got in sizes):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise StepError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}")
    return tensor


def token_ids(name: str, tokens: object, vocab_size: int = 2**31) -> list[int]:
    """`tokens` as a list of ids below `vocab_size`."""
    if hasattr(tokens, "tolist"):
        tokens = tokens.tolist()
    if not isinstance(tokens, Sequence | set | frozenset) or isinstance(tokens, str):
        cure = "; tokenize text first" if isinstance(tokens, str) else ""
        cure = "; pass its input_ids" if hasattr(tokens, "input_ids") else cure
        raise StepError(f"{name} must be a list of token ids, not a {type(tokens).__name__}{cure}")
    label = f"each token of {name}"
    return [
        token
        if type(token) is int and 0 <= token < vocab_size
        else whole_number(label, token, 0, vocab_size - 1, StepError)
        for token in tokens
    ]
