"""Checks on the tensors that a caller hands to a kernel. They run before anything is launched."""

from collections.abc import Sequence

import torch

from hybridstate.errors import StepError
from hybridstate.kernels.buffers import Buffers, overlaps_itself
from hybridstate.mixers import MixerWeights

INDEX_DTYPES = (torch.int32, torch.int64)


def check_tensor(
    name: str,
    tensor: object,
    shape: tuple[int, ...],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise StepError(
            f"{name} must be a tensor of shape {list(shape)}, not {type(tensor).__name__}"
        )
    if tensor.shape != shape:
        raise StepError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        allowed = " or ".join(dict.fromkeys(map(str, dtypes)))
        raise StepError(f"{name} must be {allowed}, not {tensor.dtype}; convert it first")
    if tensor.device != device:
        raise StepError(f"{name} is on {tensor.device}; move it to the cache's device, {device}")


def check_parents(buffers: Buffers, parents: torch.Tensor, count: int) -> None:
    width = parents.shape[-1] if isinstance(parents, torch.Tensor) and parents.ndim else 1
    width = min(max(width, 1), buffers.config.max_width)
    check_tensor("parents", parents, (count, width), INDEX_DTYPES, buffers.device)


def check_convolution(
    buffers: Buffers, tokens: int, weights: MixerWeights, x: torch.Tensor
) -> None:
    mixer, dtype, device = buffers.mixer, buffers.config.dtype, buffers.device
    _check_is_weights(weights)
    either = (dtype, torch.float32)
    check_tensor("x", x, (tokens, mixer.conv_dim), (dtype,), device)
    shape = (mixer.conv_dim, mixer.conv_width)
    check_tensor("conv_weight", weights.conv_weight, shape, either, device)
    if weights.conv_bias is not None:
        check_tensor("conv_bias", weights.conv_bias, shape[:1], either, device)


def check_heads(
    buffers: Buffers, tokens: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> None:
    mixer, dtypes, device = buffers.mixer, (buffers.config.dtype,), buffers.device
    check_tensor("q", q, (tokens, mixer.key_heads, mixer.key_dim), dtypes, device)
    check_tensor("k", k, (tokens, mixer.key_heads, mixer.key_dim), dtypes, device)
    check_tensor("v", v, (tokens, mixer.value_heads, mixer.value_dim), dtypes, device)


def check_gates(
    buffers: Buffers, tokens: int, weights: MixerWeights, a: torch.Tensor, b: torch.Tensor | None
) -> None:
    mixer, device = buffers.mixer, buffers.device
    _check_is_weights(weights)
    heads, either = mixer.value_heads, (buffers.config.dtype, torch.float32)

    def decay_shape(tensor: object, *lead: int) -> tuple[int, ...]:
        """Decay per channel may come with its heads and channels in one dimension or two."""
        if mixer.channel_decay and getattr(tensor, "ndim", 0) == len(lead) + 2:
            return (*lead, heads, mixer.decay_dim)
        return (*lead, heads * mixer.decay_dim)

    check_tensor("a", a, decay_shape(a, tokens), either, device)
    check_tensor("A_log", weights.A_log, (heads,), either, device)
    check_tensor("dt_bias", weights.dt_bias, decay_shape(weights.dt_bias), either, device)
    if mixer.delta_rule:
        check_tensor("b", b, (tokens, heads), either, device)
        if weights.D is not None:
            raise StepError(f"{type(mixer).__name__} has no D; leave it out of MixerWeights")
    else:
        if b is not None:
            raise StepError("Mamba2 has no beta; pass b=None")
        if weights.D is not None:
            check_tensor("D", weights.D, (heads,), either, device)


def output(
    buffers: Buffers,
    out: torch.Tensor | None,
    shape: tuple[int, ...],
    inputs: Sequence[torch.Tensor],
) -> torch.Tensor:
    """The caller's `out` once it is checked, or a new tensor."""
    if out is None:
        return torch.empty(shape, dtype=buffers.config.dtype, device=buffers.device)
    check_tensor("out", out, shape, (buffers.config.dtype,), buffers.device)
    if shape[0] and (overlaps_itself(out) or any(_share_memory(out, other) for other in inputs)):
        raise StepError("out shares memory with itself or with an input; give it memory of its own")
    return out


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two `[tokens, ...]` views collide. Column slices of one matrix do not."""
    if first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
        return False
    gap = second.data_ptr() - first.data_ptr()
    if gap < 0:
        first, second, gap = second, first, -gap
    if gap >= _extent(first):
        return False
    pitch = first.stride(0) * first.element_size()
    if not pitch or pitch != second.stride(0) * second.element_size():
        return True
    return not _extent(first[0]) <= gap % pitch <= pitch - _extent(second[0])


def _extent(tensor: torch.Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


def _check_is_weights(weights: object) -> None:
    if not isinstance(weights, MixerWeights):
        raise StepError(f"weights must be a MixerWeights, not {type(weights).__name__}")
