"""Notices when a model changes, since CUDA graphs and stored prefixes are then out of date."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import nn

_MEMBERS = ("_parameters", "_buffers", "_modules")
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
PROBED_VALUES = 256
_count_of_writes = attrgetter("_version")


class ModelWatch:
    """Compares a module's tensors and submodules with what they were when it last looked.

    With `configs`, it also compares those objects and each module's plain attributes, such as its
    active adapter.
    """

    def __init__(self, module: nn.Module, configs: Iterable[object] = ()) -> None:
        self._module, self._configs = module, list(configs)
        #: Counts the changes that a CUDA graph would miss, which is all but writes in place.
        self.layout = 0
        #: Counts every change.
        self.revision = 0
        self._writes: list[int] = []
        self._sample: torch.Tensor | None = None
        self._record()

    def look(self) -> None:
        """Bring the two counts up to date."""
        try:
            # This runs before every step. It is all in C, and passes quickly over equal objects.
            same = not any(self._empty) and self._containers == self._copies
        except (RuntimeError, ValueError):  # It reached a tensor or an array that was replaced.
            same = False
        if not same or self._identities != self._read_identities():
            self._record()
            self.layout += 1
            self.revision += 1
        elif (writes := self._read_writes()) != self._writes:
            self._writes = writes
            self.revision += 1

    @torch.no_grad()
    def probe(self) -> None:
        """Compare the first values of each weight with the last probe's. This waits for the device.

        It finds the writes that torch does not count: through `.data`, or by a fused optimizer.
        """
        heads = [
            tensor.view(-1)[:PROBED_VALUES].view(torch.uint8)
            for tensor in self._tensors
            if type(tensor) is nn.Parameter and tensor.is_contiguous()
        ]
        if heads:
            sample = torch.cat([head for head in heads if head.device == heads[0].device]).cpu()
            self.revision += self._sample is not None and not torch.equal(sample, self._sample)
            self._sample = sample

    def _record(self) -> None:
        self._modules = list(self._module.modules())
        containers: list[Any] = [vars(config) for config in self._configs]
        for attributes in map(vars, self._modules):
            if self._configs:
                containers.append(attributes)
                containers += [value for name, value in attributes.items() if _matters(name, value)]
            else:
                containers += [attributes[name] for name in _MEMBERS]
        self._empty = [container for container in containers if not container]
        self._containers = [container for container in containers if container]
        self._copies = [container.copy() for container in self._containers]
        parameters = list(self._module.parameters())
        self._tensors = [*parameters, *self._module.buffers()]
        # A module of unknown kind may use its buffers as scratch space.
        weights = self._tensors if self._configs else parameters
        self._counted = [weight for weight in weights if not weight.is_inference()]
        self._identities, self._writes = self._read_identities(), self._read_writes()

    def _read_identities(self) -> list[object]:
        return [*map(torch.Tensor.data_ptr, self._tensors), *map(type, self._modules)]

    def _read_writes(self) -> list[int]:
        return list(map(_count_of_writes, self._counted))


def _matters(name: str, value: object) -> bool:
    return isinstance(value, dict | list) and ("hook" not in name or name in _FORWARD_HOOKS)


def watch_of(model: object) -> ModelWatch:
    """The watch of `model`, or of the model that it wraps. A new one sees only into a module."""
    has_weights = isinstance(model, nn.Module) and next(model.parameters(), None) is not None
    for holder in [model] if has_weights else [model, *getattr(model, "__dict__", {}).values()]:
        if isinstance(watch := getattr(holder, "watch", None), ModelWatch):
            return watch
    return ModelWatch(model if isinstance(model, nn.Module) else nn.Module())
