"""What the worker and the drafters need of a model."""

from typing import Any, Protocol

import torch

from hybridstate.config import CacheConfig
from hybridstate.managers import Step


class Model(Protocol):
    """A language model whose state lives in the cache that it is handed.

    For a drafter with `hidden_layers` it also needs a method `tap(layers)`. That is a context
    manager, whose list holds those layers' outputs, each `[tokens, hidden]`, after a call within.
    """

    vocab_size: int
    #: The layers that it needs of a cache. The limits are left to whoever makes one.
    cache_config: CacheConfig

    def __call__(
        self, cache: Any, step: Step, tokens: torch.Tensor, keep: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Run every layer on the step's packed `tokens`, and promote nothing.

        Returns the logits after the tokens that `keep` indexes, `[len(keep), vocab_size]`, and for
        drafters that want them every token's last hidden state, `[tokens, hidden]`.
        """


class MTPLayers(Protocol):
    """Multi-token prediction: layers that turn a hidden state and the next token into the next.

    They may also have a method `fill_cache`, which takes the place of a call whose result is not
    read. It returns a tensor of the same shape, and may skip what follows the layer's attention.
    """

    num_layers: int
    hidden_size: int
    #: Of one layer. Each is given requests of its own, and so its own KV.
    cache_config: CacheConfig

    def __call__(
        self, cache: Any, step: Step, layer: int, tokens: torch.Tensor, hidden: torch.Tensor
    ) -> torch.Tensor:
        """The hidden state at each of `tokens`, given in `hidden` that of the token before it."""

    def logits(self, hidden: torch.Tensor) -> torch.Tensor: ...
