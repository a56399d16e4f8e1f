"""What the engines' plugins share in a rank: the form of its states, and its line in the log."""

from collections.abc import Sequence

import torch

from hybridstate.config import CacheConfig
from hybridstate.integrations import plugins
from hybridstate.memory import MemoryPlan, dtype_name
from hybridstate.mixers import GatedDelta, KimiDelta, Mamba2, Mixer


def mixer_of(architecture: str, conv_dim: int, conv_width: int, state: Sequence[int]) -> Mixer:
    """The shapes of an engine's pools are already those of one tensor-parallel rank."""
    heads, value_dim, key_dim = state
    if architecture in plugins.KDA:
        return KimiDelta(heads, key_dim, value_dim, conv_width)
    key_heads = (conv_dim - heads * value_dim) // (2 * key_dim)
    if architecture in plugins.MAMBA2:
        return Mamba2(heads, value_dim, key_dim, key_heads, conv_width)
    return GatedDelta(key_heads, heads, key_dim, value_dim, conv_width)


def state_dtype(engines_own: torch.dtype) -> torch.dtype:
    """The dtype that the engine is to size and build its pool of states with."""
    name = plugins.integer_states()
    return getattr(torch, name) if name else engines_own


def active_line(config: CacheConfig, plan: MemoryPlan, prompts_run_in: str) -> str:
    """The proof that the plugin runs, which each rank logs."""
    return (
        f"hybridstate is active: {len(config.layers)} layers of {config.mixer}, states of "
        f"{dtype_name(config.state_dtype)}, drafts of up to {config.max_width}, "
        f"{config.max_requests} rings, {plan.total_bytes:,} bytes; prompts run in {prompts_run_in}"
    )
