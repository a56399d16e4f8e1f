"""A manager's layer calls under `torch.compile`: one opaque op that runs the eager method.

The graph sees the manager and the step only as small CPU tensors, so a new step compiles nothing.
"""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from hybridstate.mixers import MixerWeights

if TYPE_CHECKING:
    from hybridstate.managers.recurrent import RecurrentCacheManager
    from hybridstate.managers.step import Step

Tensor = torch.Tensor
_owners: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = itertools.count()


def handle_of(owner: object) -> Tensor:
    _owners[number := next(_numbers)] = owner
    return torch.from_numpy(np.array([number]))


def trace(
    cache: "RecurrentCacheManager",
    method: str,
    step: "Step",
    layer: int,
    weights: MixerWeights | None,
    inputs: Sequence[Tensor | None],
    shape: Sequence[int],
    out: Tensor | None,
    scale: float | None = None,
) -> Tensor:
    """Put a call of `method` in the graph. Its result has this `shape`, or goes to `out`."""
    fresh, dtype = out is None, torch.int64 if method == "positions" else cache.config.dtype
    if out is None:
        out = torch.empty(shape, dtype=dtype, device=cache.device)
    if weights is not None:
        w = weights
        inputs = [w.conv_weight, w.A_log, w.dt_bias, w.conv_bias, w.D, *inputs]
    tensors = [None if tensor is None else tensor.detach() for tensor in inputs]
    _layer(cache._handle, step._handle, method, layer, tensors, scale, fresh, out)
    return out


# The step counts as mutated, so that calls are neither dropped nor reordered. The host's checks
# must run in each call, so torch must not replay the op from a graph of its own.
@torch.library.custom_op(
    "hybridstate::layer", mutates_args=("step", "out"), tags=(torch.Tag.cudagraph_unsafe,)
)
def _layer(
    cache: Tensor,
    step: Tensor,
    method: str,
    layer: int,
    tensors: Sequence[Tensor | None],
    scale: float | None,
    fresh: bool,
    out: Tensor,
) -> None:
    manager, running = _owners[int(cache)], _owners[int(step)]
    # A subclass's override has been traced already, so this takes the first definition.
    call = next(vars(kind)[method] for kind in type(manager).__mro__[::-1] if method in vars(kind))
    given: list[Any] = list(tensors)
    if method == "positions":
        out.copy_(call(manager, running))
    elif method == "attend":
        call(manager, running, layer, *given, scale=scale, out=out)
    else:
        if fresh and layer in running._borrowed:
            out.zero_()
        call(manager, running, layer, MixerWeights(*given[:5]), *given[5:], out=out)
