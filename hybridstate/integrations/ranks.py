"""What the engines' plugins share in a rank: the form of its states, its prompts, and its log."""

from collections.abc import Sequence

import torch

from hybridstate.config import CacheConfig
from hybridstate.integrations import plugins
from hybridstate.kernels import hardware
from hybridstate.memory import MemoryPlan, dtype_name, has_wide_chunks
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


def runs_prompts(config: CacheConfig, device: torch.device) -> bool:
    """Whether prompts run in our kernels: by the user's choice, or where ours are the faster."""
    if (choice := plugins.prompts_choice()) is not None:
        return choice
    # For Gated DeltaNet both engines take FlashInfer's kernel on Hopper, which is faster than ours.
    beats_theirs = has_wide_chunks(config) and not isinstance(config.mixer, GatedDelta)
    return beats_theirs and hardware.describe(device).is_hopper


def active_line(config: CacheConfig, plan: MemoryPlan, prompts_run_in: str) -> str:
    """The proof that the plugin runs, which each rank logs."""
    return (
        f"hybridstate is active: {len(config.layers)} layers of {config.mixer}, states of "
        f"{dtype_name(config.state_dtype)}, drafts of up to {config.max_width}, "
        f"{config.max_requests} rings, {plan.total_bytes:,} bytes; prompts run in {prompts_run_in}"
    )
