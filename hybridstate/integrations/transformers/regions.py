"""Runs parts of a model through `torch.compile`, which fuses their elementwise work.

A compiled layer sees neither the cache, nor the step, nor its own number. So all layers of one
kind share one compiled form, which serves any number of tokens and any worker.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, _dynamo, fx, nn
from torch.utils._pytree import tree_map_only

from hybridstate.errors import ConfigError
from hybridstate.integrations.transformers.projections import join_projections
from hybridstate.mixers import MixerWeights

BACKEND = "inductor"
#: Every region of every model is a form of one function, and torch would stop at eight.
MAX_FORMS = 256
#: The `context` and the `layer_idx` of the region that this thread is running.
_running = threading.local()


def compile_decoder(decoder: Any) -> None:
    """Make regions of a mirror's layers, its rotary embedding and its last norm."""
    for number, block in enumerate(decoder.layers):
        _make_region(getattr(block, "_orig_mod", block), number)
    for name, part in decoder.named_children():
        if name == "rotary_emb" or "norm" in name:
            _make_region(part, None)


def _make_region(module: nn.Module, layer: int | None) -> None:
    for inner in _within(module):
        # transformers leaves these behind once it has been asked for attentions or hidden states.
        hooks = vars(inner)["_forward_hooks"]
        for key, hook in list(hooks.items()):
            if getattr(hook, "__module__", None) == "transformers.utils.output_capturing":
                del hooks[key]
    # A twin keeps the old forward. If the module held that itself, only a collection could free it.
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    module.forward = functools.partial(run_region, twin, "forward", layer)


def run_region(
    module: nn.Module, method: str, layer: int | None, /, *args: Any, **kwargs: Any
) -> Any:
    """Call a method of `module`, compiled. Its calls to the cache are for `layer`.

    The tokens are the last dimension of an input of integers, and the last but one of any other.
    """
    if torch.compiler.is_compiling() or any(map(_has_hooks, _within(module))):
        return getattr(module, method)(*args, **kwargs)
    args, kwargs = tree_map_only(Tensor, _of_any_length, (args, kwargs))
    if (context := kwargs.get("hybridstate")) is not None:
        mixer = context.cache.config.mixer
        size = mixer.value_heads * mixer.value_dim if mixer else 0
        kwargs["hybridstate"] = _OpaqueContext(context.dtype, size)
    _running.context, _running.layer_idx = context, layer
    try:
        with torch.no_grad(), _dynamo.config.patch(recompile_limit=MAX_FORMS):
            return _compiled_call()(module, method, args, kwargs)
    except _dynamo.exc.TorchDynamoException as error:
        raise ConfigError(
            f"torch cannot compile this model's {type(module).__name__} "
            f"({str(error).strip().splitlines()[0][:200]}); leave compile off"
        ) from error
    finally:
        _running.context = None


def _of_any_length(tensor: Tensor) -> Tensor:
    # Detached, it is no view, so that a form does not depend on the shape of what it was cut from.
    tensor = tensor.detach()
    _dynamo.maybe_mark_dynamic(tensor, tensor.ndim - (2 if tensor.is_floating_point() else 1))
    return tensor


def _has_hooks(module: nn.Module) -> bool:
    """torch does not look for hooks again when it reuses a form, so such a region stays eager."""
    return bool(vars(module)["_forward_hooks"] or vars(module)["_forward_pre_hooks"])


def _within(module: nn.Module) -> list[nn.Module]:
    return list(module.modules())[1:]


@functools.cache
def _compiled_call() -> Callable[..., Any]:
    def call(module: nn.Module, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return getattr(module, method)(*args, **kwargs)

    return torch.compile(call, fullgraph=True, dynamic=False, backend=_compile_graph)


def _compile_graph(traced: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    join_projections(traced.graph)
    traced.recompile()
    return _dynamo.lookup_backend(BACKEND)(traced, inputs)


@dataclass(frozen=True)
class _OpaqueContext:
    """Stands for a `StepContext` within a region. Its calls find the real one as they run."""

    dtype: torch.dtype
    mixer_size: int

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return _attend(q, k, v, scale)

    def mix(self, module: Any, w: MixerWeights, x: Tensor, a: Tensor, b: Tensor | None) -> Tensor:
        weights = [w.conv_weight, w.A_log, w.dt_bias, w.conv_bias, w.D]
        return _mix(x, a, b, weights, self.mixer_size)


@torch.library.custom_op("hybridstate::region_attend", mutates_args=())
def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return _running.context.attend(_running, q, k, v, scale)


@torch.library.custom_op("hybridstate::region_mix", mutates_args=())
def _mix(x: Tensor, a: Tensor, b: Tensor | None, weights: list[Tensor | None], size: int) -> Tensor:
    return _running.context.mix(_running, MixerWeights(*weights), x, a, b)  # type: ignore[arg-type]


_attend.register_fake(lambda q, *others: q.new_empty(q.shape))
_mix.register_fake(lambda x, a, b, weights, size: x.new_empty(x.shape[0], size))
