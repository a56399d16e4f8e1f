"""Reads the outputs of a model's inner layers, for drafters such as EAGLE-3 and DFlash."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from hybridstate.errors import whole_number


@contextmanager
def outputs_of(blocks: nn.ModuleList, layers: Sequence[int]) -> Iterator[list[Tensor]]:
    outputs: list[Any] = [None] * len(layers)
    with ExitStack() as hooks:
        for place, layer in enumerate(layers):
            block = blocks[whole_number("each of hidden_layers", layer, 0, len(blocks) - 1)]
            hooks.enter_context(block.register_forward_hook(partial(_keep, outputs, place)))
        yield outputs


def _keep(outputs: list[Any], place: int, block: object, args: object, output: Any) -> None:
    outputs[place] = (output[0] if isinstance(output, tuple) else output)[0]
