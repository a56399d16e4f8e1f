"""Reads the outputs of a model's inner layers, for drafters such as EAGLE-3 and DFlash."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from hybridstate.errors import whole_number
from hybridstate.integrations.transformers.model import CachedModel
from hybridstate.pools.staging import capturing


class TappedModel(CachedModel):
    """A `CachedModel` that serves a drafter's `hidden_layers`."""

    @contextmanager
    def tap(self, layers: Sequence[int]) -> Iterator[list[Tensor]]:
        """A list that a call within fills with these layers' outputs, each `[tokens, hidden]`."""
        if not capturing(self.device):
            self._follow_source()  # The hooks must be on the mirror that the call will run.
        blocks = self._model.get_decoder().layers
        outputs: list[Any] = [None] * len(layers)
        with ExitStack() as hooks:
            for place, layer in enumerate(layers):
                block = blocks[whole_number("each of hidden_layers", layer, 0, len(blocks) - 1)]
                hooks.enter_context(block.register_forward_hook(partial(_keep, outputs, place)))
            yield outputs


def _keep(outputs: list[Any], place: int, block: object, args: object, output: Any) -> None:
    outputs[place] = (output[0] if isinstance(output, tuple) else output)[0]
