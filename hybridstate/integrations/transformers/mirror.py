"""Copies a model's tree of modules, so that its layers can be swapped without touching it."""

import copy
import inspect
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from hybridstate.errors import ConfigError


def mirror(model: nn.Module) -> Any:
    """New modules in evaluation mode, uncompiled, with new configs and the very same tensors."""
    copies = {module: object.__new__(type(module)) for module in model.modules()}
    configs: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return copies.get(value, value)
        if isinstance(value, PreTrainedConfig):
            return copy.deepcopy(value, configs)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, copied(value.__self__))
        if isinstance(value, partial):
            return partial(copied(value.func), *map(copied, value.args), **value.keywords)
        return copy.copy(value) if isinstance(value, dict | list | set) else value

    for module, new in copies.items():
        attributes = {name: copied(value) for name, value in vars(module).items()}
        attributes["_modules"] = {name: copied(own) for name, own in attributes["_modules"].items()}
        attributes.pop("_compiled_call_impl", None)  # `Module.compile` binds it to the original.
        if "_orig_mod" in attributes["_modules"]:  # `torch.compile` has wrapped a whole module.
            attributes["forward"] = attributes["_modules"]["_orig_mod"]
        elif "forward" in attributes:
            attributes["forward"] = copied(_own_forward(module))
        vars(new).update(attributes, training=False)
    mirrored = copies[model]
    copies.clear()  # `copied` refers to itself, and would keep the weights until a collection.
    return mirrored


def _own_forward(module: nn.Module) -> Any:
    """A `forward` that was set on a module, without `torch.compile` around it."""
    forward = module.forward
    while not inspect.ismethod(forward) and hasattr(forward, "_torchdynamo_orig_callable"):
        forward = vars(forward)["_torchdynamo_orig_callable"]
    numbered = [inner for inner in module.modules() if hasattr(inner, "layer_idx")]
    holds_state = not all(type(inner).__name__.endswith("MLP") for inner in numbered)
    if holds_state and not isinstance(forward, MethodType | partial):
        raise ConfigError(
            f"the forward of {type(module).__name__} was replaced by a function that would run the "
            "original layers, not the cache's; bind it with types.MethodType, or use a forward hook"
        )
    return forward
