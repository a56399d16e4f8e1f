"""Models that mix windowed attention with full attention, which no one `Attention` describes.

Pages behind a window are kept anyway. So the cache is one for full attention, and each windowed
layer passes its own window.
"""

from typing import Any

from hybridstate.mixers import Attention

#: The families whose layers are known to differ in nothing but their window.
_FAMILIES = ("lara_mini", "gemma3", "olmo3", "qwen2", "qwen2_moe", "qwen3")
_FULL, _SLIDING = "full_attention", "sliding_attention"


def mixed_attention(family: str, text_config: Any) -> Attention | None:
    """The attention of such a model as pages hold it, or None if it is not one."""
    is_bidirectional = getattr(text_config, "use_bidirectional_attention", False)
    if family not in _FAMILIES or is_bidirectional or not getattr(text_config, "is_causal", True):
        return None
    kinds, heads = text_config.layer_types, text_config.num_attention_heads
    return Attention(
        [layer for layer, kind in enumerate(kinds) if kind in (_FULL, _SLIDING)],
        text_config.num_key_value_heads or heads,
        getattr(text_config, "head_dim", None) or text_config.hidden_size // heads,
    )


def layer_windows(family: str, text_config: Any) -> dict[int, int]:
    """The window of each layer that has one."""
    kinds = text_config.layer_types if family in _FAMILIES else ()
    return {n: text_config.sliding_window for n, kind in enumerate(kinds) if kind == _SLIDING}
