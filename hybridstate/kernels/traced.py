"""Calls under `torch.compile`: one opaque op that runs the eager function, checks and all.

The graph sees buffers, managers and steps only as small CPU tensors, so new ones compile nothing.
"""

import enum
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch

from hybridstate.kernels.rows import Rows
from hybridstate.mixers import MixerWeights

Tensor = torch.Tensor
Function = TypeVar("Function", bound=Callable[..., Any])
_functions: dict[str, tuple[Callable[..., Any], list[str]]] = {}
_owners: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = itertools.count()


class Argument(enum.IntEnum):
    """An op takes only lists of tensors and numbers. These say how to rebuild each argument."""

    TENSOR = enum.auto()
    WEIGHTS = enum.auto()
    ROWS = enum.auto()
    INTEGER = enum.auto()
    REAL = enum.auto()
    #: Buffers, a manager or a step, which is found again by its handle.
    OWNER = enum.auto()


def traceable(function: Function) -> Function:
    """Let `trace` name this function or method, which stays as it is."""
    _functions[function.__qualname__] = function, list(inspect.signature(function).parameters)
    return function


def handle_of(owner: object) -> Tensor:
    """What `owner` keeps as `trace_handle`, to be an argument of `trace`."""
    if torch.is_inference_mode_enabled():  # its tensors could not be mutated outside it
        with torch.inference_mode(False):
            return handle_of(owner)
    _owners[number := next(_numbers)] = owner
    return torch.from_numpy(np.array([number]))


def trace(
    name: str,
    arguments: Sequence[Any],
    shape: Sequence[int] = (0,),
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Put a call in the graph. `arguments` are the function's own, in order, but for `out`.

    The first is buffers or a manager. The result has this `shape`, and by default its dtype.
    """
    real = None
    kinds: list[int] = []
    state: list[Tensor] = []
    tensors: list[Tensor | None] = []
    numbers: list[int] = []
    for value in arguments:
        if value is None or isinstance(value, Tensor):
            kinds.append(Argument.TENSOR.value)
            tensors.append(value)
        elif isinstance(value, MixerWeights):
            kinds.append(Argument.WEIGHTS.value)
            tensors += [value.conv_weight, value.A_log, value.dt_bias, value.conv_bias, value.D]
        elif isinstance(value, Rows):
            kinds.append(Argument.ROWS.value)
            state.append(value.table)
            numbers += [value.num_tokens, value.kinds, value.num_prompts]
            numbers += [int(value.trees), int(value.checkpoints), value.widest]
        elif isinstance(value, int):
            kinds.append(Argument.INTEGER.value)
            numbers.append(value)
        elif isinstance(value, float):
            kinds.append(Argument.REAL.value)
            real = value
        else:
            kinds.append(Argument.OWNER.value)
            state.append(value.trace_handle)
    tensors = [None if tensor is None else tensor.detach() for tensor in tensors]
    dtype, device = dtype or arguments[0].config.dtype, arguments[0].device
    fresh = list(shape) if out is None else [0]
    result = _call(name, kinds, state, tensors, numbers, real, out, fresh, dtype, device)
    return result if out is None else out


# Handles count as mutated, so that calls are neither dropped nor reordered. The host's checks must
# run in each call, so torch must not replay the op from a graph of its own.
@torch.library.custom_op(
    "hybridstate::call", mutates_args=("state", "out"), tags=(torch.Tag.cudagraph_unsafe,)
)
def _call(
    name: str,
    kinds: Sequence[int],
    state: list[Tensor],
    tensors: Sequence[Tensor | None],
    numbers: Sequence[int],
    real: float | None,
    out: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    held = iter(state)
    inputs: Any = iter(tensors)
    sizes: Any = iter(numbers)
    unpack: dict[int, Callable[[], Any]] = {
        Argument.TENSOR: lambda: next(inputs),
        Argument.WEIGHTS: lambda: MixerWeights(*itertools.islice(inputs, 5)),
        Argument.ROWS: lambda: Rows(next(held), *itertools.islice(sizes, 6)),
        Argument.INTEGER: lambda: next(sizes),
        Argument.REAL: lambda: real,
        Argument.OWNER: lambda: _owners[int(next(held))],
    }
    function, names = _functions[name]
    values = [*(unpack[kind]() for kind in kinds), out]
    result = function(**dict(zip(names, values, strict=False)))
    if result is None or result is out:  # an op may not return one of its inputs
        return torch.empty(shape, dtype=dtype, device=device)
    return result


@_call.register_fake
def _(*arguments: Any) -> Tensor:
    shape, dtype, device = arguments[-3:]
    return torch.empty(shape, dtype=dtype, device=device)
