"""What the engines' plugins share once a rank has its model: its mixer, and its line in the log."""

from collections.abc import Sequence

from hybridstate.config import CacheConfig
from hybridstate.integrations import plugins
from hybridstate.memory import MemoryPlan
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


def active_line(config: CacheConfig, plan: MemoryPlan, prompts_run_in: str) -> str:
    """The proof that the plugin runs, which each rank logs."""
    return (
        f"hybridstate is active: {len(config.layers)} layers of {config.mixer}, drafts of up "
        f"to {config.max_width}, {config.max_requests} rings, {plan.total_bytes:,} bytes; "
        f"prompts run in {prompts_run_in}"
    )
