"""Random weights and tokens with which the state matters: it decays, but not at once."""

import math
from typing import Any

import torch

from hybridstate.mixers import Mixer, MixerWeights

Tensor = torch.Tensor
#: A seed gives the same numbers whatever torch's default dtype and device are.
_DRAWN_AS: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}


def random_weights(
    mixer: Mixer,
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str = "cpu",
    generator: torch.Generator | None = None,
) -> MixerWeights:
    """One layer's weights, drawn on the CPU. A token decays the state by about 2% to 20%."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, **_DRAWN_AS).to(device)

    heads, mamba = mixer.value_heads, not mixer.delta_rule
    spread = torch.rand(heads, generator=generator, **_DRAWN_AS).to(device)
    return MixerWeights(
        conv_weight=(normal(mixer.conv_dim, mixer.conv_width) * mixer.conv_width**-0.5).to(dtype),
        A_log=math.log(0.05) + spread * math.log(10),
        dt_bias=normal(heads * mixer.decay_dim) / 4 - 1,
        conv_bias=(normal(mixer.conv_dim) / 4).to(dtype) if mamba else None,
        D=normal(heads) if mamba else None,
    )


def random_tokens(
    mixer: Mixer,
    count: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str = "cpu",
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`x, a, b` for `count` tokens, drawn on the CPU."""

    def normal(*shape: int) -> Tensor:
        return torch.randn((count, *shape), generator=generator, **_DRAWN_AS).to(device, dtype)

    heads = mixer.value_heads
    a = normal(heads, mixer.key_dim) if mixer.channel_decay else normal(heads)
    return normal(mixer.conv_dim), a, normal(heads) if mixer.delta_rule else None
