"""One request's recurrent state, as a value that belongs to no cache."""

from dataclasses import KW_ONLY, dataclass

import torch


@dataclass(frozen=True, eq=False)
class RequestState:
    """The state after `num_tokens` tokens, with layers in the order of `config.layers`."""

    #: The convolution's last inputs, oldest first: `[layers, conv_dim, conv_width - 1]`.
    conv: torch.Tensor
    #: `[layers, value_heads, value_dim, key_dim]`.
    ssm: torch.Tensor
    num_tokens: int
    _: KW_ONLY
    #: From a hybrid cache, each `[attention layers, tokens, kv_heads, dim]`.
    keys: torch.Tensor | None = None
    values: torch.Tensor | None = None
