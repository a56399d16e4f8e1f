"""The model families, and the fields in which each keeps its geometry."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from hybridstate.errors import ConfigError
from hybridstate.mixers import Attention, GatedDelta, KimiDelta, Mamba2, Mixer
from hybridstate.model_config import layers
from hybridstate.model_config.fields import Fields, as_number, shown
from hybridstate.model_config.layers import Kind

_SILU = ("silu", "swish")


def _require_silu(model: Fields, name: str = "hidden_act", names: tuple[str, ...] = _SILU) -> None:
    if model.has(name) and model.text(name) not in names:
        raise model.wrong([name], "silu, the only activation that the convolution has")


def _gated_delta(model: Fields) -> GatedDelta:
    _require_silu(model)
    if model.has("ple_layer_ids") and model.items("ple_layer_ids"):
        raise model.wrong(["ple_layer_ids"], "empty (such layers keep a state that no cache holds)")
    return GatedDelta(
        model.size("linear_num_key_heads"),
        model.size("linear_num_value_heads"),
        model.size("linear_key_head_dim"),
        model.size("linear_value_head_dim"),
        model.size("linear_conv_kernel_dim"),
    )


def _olmo(model: Fields) -> GatedDelta:
    return replace(_gated_delta(model), double_beta=model.flag("linear_allow_neg_eigval"))


def _dt_limit(model: Fields) -> tuple[float, float]:
    names = ("mamba_dt_limit", "time_step_limit")
    if not model.has(*names):
        return 0.0, math.inf
    bounds = model.items(*names)
    if len(bounds) == 2:
        # JSON has no infinity, and most writers put null in its place.
        low, high = as_number(bounds[0]), math.inf if bounds[1] is None else as_number(bounds[1])
        if low is not None and high is not None and 0 <= low <= high:
            return low, high
    raise model.wrong(names, "[low, high] with 0 <= low <= high")


def _expanded_width(model: Fields) -> int:
    return model.size("mamba_expand") * model.size("hidden_size")


def _bamba(model: Fields) -> Mamba2:
    _require_silu(model)
    heads = model.size("mamba_n_heads")
    if isinstance(model.get("mamba_d_head"), str) and model.text("mamba_d_head") == "auto":
        width = model.size("mamba_d_ssm") if model.has("mamba_d_ssm") else _expanded_width(model)
        head_dim = width // heads
    else:
        head_dim = model.size("mamba_d_head")
    return Mamba2(
        heads,
        head_dim,
        model.size("mamba_d_state"),
        model.size("mamba_n_groups"),
        model.size("mamba_d_conv"),
        _dt_limit(model),
    )


def _nemotron(model: Fields) -> Mamba2:
    _require_silu(model, "mamba_hidden_act")
    return Mamba2(
        model.size("mamba_num_heads"),
        model.size("mamba_head_dim"),
        model.size("ssm_state_size"),
        model.size("mamba_n_groups", "n_groups"),
        model.size("mamba_d_conv", "conv_kernel"),
        _dt_limit(model),
    )


def _mamba2(model: Fields) -> Mamba2:
    _require_silu(model)
    return Mamba2(
        model.size("num_heads"),
        model.size("head_dim"),
        model.size("state_size"),
        model.size("n_groups"),
        model.size("conv_kernel"),
        _dt_limit(model),
    )


def _zamba2(model: Fields) -> Mamba2:
    heads = model.size("n_mamba_heads")
    return Mamba2(
        heads,
        _expanded_width(model) // heads,
        model.size("mamba_d_state"),
        model.size("mamba_ngroups"),
        model.size("mamba_d_conv"),
        (model.number("time_step_min"), math.inf),
    )


def _kda_size(model: Fields, nested: str, flat: str) -> int:
    """Published files keep KDA's sizes in `linear_attn_config`; transformers saves them flat."""
    if model.has("linear_attn_config"):
        section = model.section("linear_attn_config")
        if section.has(nested) or not model.has(flat):
            return section.size(nested)
    elif not model.has(flat):
        raise model.wrong([flat, f"linear_attn_config.{nested}"], "a whole number")
    return model.size(flat)


def _kimi(model: Fields) -> KimiDelta:
    # Kimi K3's "situ" is for its MLPs alone.
    _require_silu(model, names=(*_SILU, "situ"))
    head_dim, bound = _kda_size(model, "head_dim", "linear_head_dim"), None
    if model.has("linear_attn_config"):
        section = model.section("linear_attn_config")
        bound = section.number("gate_lower_bound") if section.has("gate_lower_bound") else None
    return KimiDelta(
        _kda_size(model, "num_heads", "linear_num_heads"),
        head_dim,
        head_dim,
        _kda_size(model, "short_conv_kernel_size", "linear_conv_kernel_dim"),
        bound,
    )


def _glm(model: Fields) -> KimiDelta:
    mixer = _kimi(model)
    if mixer.gate_lower_bound is not None:
        return mixer
    nested = model.section("linear_attn_config") if model.has("linear_attn_config") else None
    names = ("gate_lower_bound", "linear_lower_bound")
    is_null = model.is_null(names[1]) or (nested and nested.is_null(names[0]))
    if model.has(names[0]) or not is_null:
        return replace(mixer, gate_lower_bound=model.number(*names))
    # A null bound stands for the family's own, unless the bounded gate is switched off.
    bounded = nested and (not nested.has("safe_gate") or nested.flag("safe_gate"))
    return replace(mixer, gate_lower_bound=-5.0 if bounded else None)


def _bailing(model: Fields) -> KimiDelta:
    # Ling 2 shares Ling 3's model_type, and transformers gives its config Ling 3's defaults.
    if model.mentions("BailingMoeV2", "architectures", "auto_map"):
        raise ConfigError(
            "this is a Ling 2 model (BailingMoeV2), whose lightning attention is none of the "
            "supported recurrences; of this family, only Ling 3 has KDA layers"
        )
    _require_silu(model)
    # transformers overwrites head_dim with the rotary width, and saves the mixer's beside it.
    head_dim = model.size("linear_head_dim", "head_dim")
    return KimiDelta(
        model.size("linear_num_heads", "num_attention_heads"),
        head_dim,
        head_dim,
        model.size("linear_conv_kernel_dim", "short_conv_kernel_size"),
        model.number("kda_lower_bound") if model.flag("kda_safe_gate") else None,
    )


def _kv_heads(model: Fields) -> int:
    name = "num_key_value_heads"
    return model.size("num_attention_heads" if model.is_null(name) else name)


def _attention(model: Fields, where: list[int]) -> Attention:
    """The attention of a family whose head size need not follow from the hidden size."""
    return Attention(where, _kv_heads(model), model.size("head_dim", "attention_head_dim"))


def _head_dim(model: Fields) -> int:
    if model.has("head_dim"):
        return model.size("head_dim")
    return model.size("hidden_size") // model.size("num_attention_heads")


def _divided_attention(model: Fields, where: list[int]) -> Attention:
    return Attention(where, _kv_heads(model), _head_dim(model))


def _llama_attention(model: Fields, where: list[int]) -> Attention:
    # Files from before grouped attention have no count of KV heads.
    kv_heads = model.size("num_key_value_heads", "num_attention_heads")
    return Attention(where, kv_heads, _head_dim(model))


def _granite_attention(model: Fields, where: list[int]) -> Attention:
    return replace(_divided_attention(model, where), scale=model.number("attention_multiplier"))


def _zamba2_attention(model: Fields, where: list[int]) -> Attention:
    # It attends over the hidden state joined to the embedding, but scales for one of them.
    head_dim = 2 * model.size("hidden_size") // model.size("num_attention_heads")
    if model.has("attention_head_dim"):
        head_dim = model.size("attention_head_dim")
    attention = Attention(where, _kv_heads(model), head_dim)
    return replace(attention, scale=(head_dim / 2) ** -0.5)


def _latent_attention(model: Fields, where: list[int]) -> Attention:
    head_dim = model.size("qk_nope_head_dim") + model.size("qk_rope_head_dim", low=0)
    return Attention(where, model.size("num_attention_heads"), head_dim, latent=True)


def _bailing_attention(model: Fields, where: list[int]) -> Attention:
    attention, names = _latent_attention(model, where), ("rope_scaling", "rope_parameters")
    if not model.has(*names) or not (rope := model.section(*names)).has("mscale_all_dim"):
        return attention
    if rope.text("rope_type", "type") == "default" or rope.number("factor") <= 1:
        return attention
    yarn = 1 + 0.1 * rope.number("mscale_all_dim") * math.log(rope.number("factor"))
    return replace(attention, scale=attention.head_dim**-0.5 * yarn * yarn)


@dataclass(frozen=True)
class Family:
    kinds: Callable[[Fields], list[Kind]]
    mixer: Callable[[Fields], Mixer] | None
    #: None where `Attention` cannot describe the family's attention, or it has none.
    attention: Callable[[Fields, list[int]], Attention] | None


def _all(kind: Kind) -> Callable[[Fields], list[Kind]]:
    return lambda model: [kind] * layers.count(model)


_QWEN_HYBRID = Family(layers.periodic, _gated_delta, _attention)
_QWEN_SPARSE = Family(layers.periodic, _gated_delta, None)
_LLAMA = Family(_all(Kind.FULL), None, _llama_attention)
_MISTRAL = Family(layers.uniform, None, _divided_attention)
_QWEN2 = Family(layers.switched, None, _divided_attention)
_GRANITE = Family(_all(Kind.FULL), None, _granite_attention)
_MIXED_WINDOWS = Family(_all(Kind.FULL | Kind.SLIDING), None, None)

#: The keys are values of `model_type`, less any "_text" at the end.
FAMILIES = {
    "qwen3_5": _QWEN_HYBRID,
    "qwen3_5_moe": _QWEN_HYBRID,
    "qwen3_next": _QWEN_HYBRID,
    "qwen4": _QWEN_SPARSE,
    "qwen4_moe": _QWEN_SPARSE,
    "qwen4_exp": _QWEN_SPARSE,
    "olmo_hybrid": Family(layers.listed, _olmo, _divided_attention),
    "lara_mini": Family(layers.listed, _gated_delta, _attention),
    "nemotron_h": Family(layers.patterned, _nemotron, _attention),
    "granitemoehybrid": Family(layers.listed, _bamba, _granite_attention),
    "falcon_h1": Family(_all(Kind.RECURRENT | Kind.FULL), _bamba, _divided_attention),
    "bamba": Family(layers.indexed, _bamba, _divided_attention),
    "zamba2": Family(layers.listed, _zamba2, _zamba2_attention),
    "mamba2": Family(_all(Kind.RECURRENT), _mamba2, None),
    "kimi_linear": Family(layers.numbered_from_one, _kimi, _latent_attention),
    "glm5_next": Family(layers.numbered_from_zero, _glm, None),
    "bailing_hybrid": Family(layers.grouped, _bailing, _bailing_attention),
    "llama": _LLAMA,
    "olmo2": _LLAMA,
    "mistral": _MISTRAL,
    "mixtral": _MISTRAL,
    "phi3": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen2_moe": _QWEN2,
    "qwen3": Family(layers.switched, None, _attention),
    "qwen3_moe": Family(partial(layers.switched, on=layers.uniform), None, _divided_attention),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "gemma": Family(_all(Kind.FULL), None, _attention),
    "gemma2": _MIXED_WINDOWS,
    "gemma3": _MIXED_WINDOWS,
    "gpt_oss": _MIXED_WINDOWS,
    "olmo3": _MIXED_WINDOWS,
}


@dataclass(frozen=True)
class Geometry:
    """What a text model's config declares."""

    #: One for each layer.
    kinds: list[Kind]
    mixer: Mixer | None
    #: The numbers of the layers that have the mixer.
    layers: list[int]
    attention: Attention | None
    #: Why `attention` is None although some layers attend.
    obstacle: str | None


def describe(model_type: str, model: Fields) -> Geometry:
    family = FAMILIES.get(model_type.removesuffix("_text"))
    if family is None:
        raise ConfigError(
            f"model_type {shown(model_type)} is not supported; build a CacheConfig by hand, "
            f"or use one of {', '.join(sorted(FAMILIES))}"
        )
    overrides = model.get("per_layer_config")
    if overrides is not None and not (isinstance(overrides, dict) and not overrides):
        raise model.wrong(["per_layer_config"], "empty (the layers of a cache are all alike)")
    kinds = family.kinds(model)
    recurrent = [layer for layer, kind in enumerate(kinds) if Kind.RECURRENT in kind]
    mixer = None
    if recurrent:
        if family.mixer is None:
            raise ConfigError(f"layer {recurrent[0]} is recurrent, but {model_type} has no mixer")
        mixer = family.mixer(model)
    attending = {
        layer: rest for layer, kind in enumerate(kinds) if (rest := kind & ~Kind.RECURRENT)
    }
    found, attention = set(attending.values()), None
    obstacle = _obstacle(family, model, found) if found else None
    if found and not obstacle and family.attention:
        attention = family.attention(model, list(attending))
        if found == {Kind.SLIDING}:
            attention = replace(attention, sliding_window=model.size("sliding_window"))
    return Geometry(kinds, mixer, recurrent, attention, obstacle)


def _obstacle(family: Family, model: Fields, found: set[Kind]) -> str | None:
    """Why no one `Attention` is true of every layer that attends, in the ways `found`."""
    if Kind.SPARSE in found or (family.attention is None and family.mixer):
        return "its attention is sparse"
    if model.get("is_causal") is False or model.get("use_bidirectional_attention") is True:
        return "attention must be causal"
    if found not in ({Kind.FULL}, {Kind.SLIDING}):
        return "it mixes windowed attention with full attention"
    return None
