"""Reads a model's own config.json into the arguments of a `CacheConfig`."""

from collections.abc import Mapping
from typing import Any

import torch

from hybridstate.errors import ConfigError
from hybridstate.model_config.agreement import require_agreement
from hybridstate.model_config.families import Geometry, describe
from hybridstate.model_config.fields import Fields, ModelSource, load

__all__ = ["DTYPE_NAMES", "ModelSource", "read_model", "why_no_attention"]

DTYPE_NAMES = {
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
    "float32": torch.float32,
    "fp32": torch.float32,
}
_DTYPE_FIELDS = {
    "dtype": ("dtype", "torch_dtype"),
    "state_dtype": ("mamba_ssm_dtype", "mamba_ssm_cache_dtype"),
}
_GEOMETRY_FIELDS = ("mixer", "layers", "attention")
_TEXT_FIELDS = ("text_config", "llm_config", "language_config")
_MAX_NESTING = 4


def read_model(source: ModelSource, options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that `source` declares, and `options`, which may not contradict them."""
    label, values = load(source)
    try:
        levels = _levels(Fields(values))
        model = _geometry(levels)
        require_agreement(model, options)
        arguments: dict[str, Any] = {name: getattr(model, name) for name in _GEOMETRY_FIELDS}
        for option, names in _DTYPE_FIELDS.items():
            if option not in options and (dtype := _declared_dtype(levels, names, option)):
                arguments[option] = dtype
    except ConfigError as error:
        raise ConfigError(f"{label}: {error}") from None
    return {**arguments, **options}


def why_no_attention(source: ModelSource) -> str | None:
    """Why `read_model` gives no attention for a model that has some, as a clause."""
    return _geometry(_levels(Fields(load(source)[1]))).obstacle


def _geometry(levels: list[Fields]) -> Geometry:
    # A wrapper's text config may leave out its own model_type.
    named = next((level for level in levels if level.has("model_type")), levels[-1])
    return describe(named.text("model_type"), levels[0])


def _levels(top: Fields) -> list[Fields]:
    """The text model's config, then each wrapper around it."""
    levels = [top]
    while levels[0].has(*_TEXT_FIELDS):
        if len(levels) > _MAX_NESTING:
            raise ConfigError(f"text configs are nested more than {_MAX_NESTING} deep")
        levels.insert(0, levels[0].section(*_TEXT_FIELDS))
    return levels


def _declared_dtype(
    levels: list[Fields], names: tuple[str, ...], option: str
) -> torch.dtype | None:
    for level in levels:
        declared = level.get(*names)
        name = (
            str(declared).removeprefix("torch.") if isinstance(declared, str | torch.dtype) else ""
        )
        if name in DTYPE_NAMES:
            return DTYPE_NAMES[name]
        if declared is not None and name != "auto":
            raise level.wrong(names, f"bfloat16, float16 or float32 (or pass {option} yourself)")
    return None
