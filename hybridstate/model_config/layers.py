"""Each family's way of saying which layer is of which kind."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Flag, auto

from hybridstate.errors import ConfigError
from hybridstate.mixers import MAX_LAYERS
from hybridstate.model_config.fields import Fields, as_whole, shown


class Kind(Flag):
    """What a layer keeps between tokens."""

    STATELESS = 0
    RECURRENT = auto()
    FULL = auto()
    SLIDING = auto()
    SPARSE = auto()


_NAMES = {
    "linear_attention": Kind.RECURRENT,
    "mamba": Kind.RECURRENT,
    "full_attention": Kind.FULL,
    "attention": Kind.FULL,
    "sliding_attention": Kind.SLIDING,
    "indexed_attention": Kind.SPARSE,
    "deepseek_sparse_attention": Kind.SPARSE,
    "qwen_sparse_attention": Kind.SPARSE,
    "hybrid": Kind.RECURRENT | Kind.FULL,
    "mlp": Kind.STATELESS,
    "moe": Kind.STATELESS,
}
_LETTERS = {"M": Kind.RECURRENT, "*": Kind.FULL, "E": Kind.STATELESS, "-": Kind.STATELESS}
_LISTS = ("layer_types", "layers_block_type")


def count(model: Fields) -> int:
    return model.size("num_hidden_layers", high=MAX_LAYERS)


def listed(model: Fields) -> list[Kind]:
    """One name per layer."""
    return _spelled(model, _LISTS, model.items(*_LISTS), _NAMES)


def patterned(model: Fields) -> list[Kind]:
    """Nemotron-H: one letter per layer."""
    name = "hybrid_override_pattern"
    return listed(model) if _is_listed(model, name) else _spelled(model, [name], model.text(name))


def periodic(model: Fields) -> list[Kind]:
    """Qwen: every n-th layer is attention."""
    name = "full_attention_interval"
    return listed(model) if _is_listed(model, name) else _every(model.size(name), count(model))


def grouped(model: Fields) -> list[Kind]:
    """Ling: attention ends each whole group, and fills the layers after the last one."""
    name = "layer_group_size"
    # transformers adds a list of its own to the makers' file, and gets those last layers wrong.
    if _is_listed(model, name) and not (
        model.has("auto_map")
        and model.has(name)
        and listed(model) == _every(model.size(name), count(model))
    ):
        return listed(model)
    size = model.size(name)
    rest = count(model) % size
    return _every(size, count(model) - rest) + [Kind.FULL] * rest


def indexed(model: Fields) -> list[Kind]:
    """Bamba: the numbers of the attention layers, or null for none."""
    name = "attn_layer_indices"
    attention = set() if model.is_null(name) else _numbers(model, name, 0, count(model))
    return [Kind.FULL if layer in attention else Kind.RECURRENT for layer in range(count(model))]


def numbered_from_one(model: Fields) -> list[Kind]:
    """Kimi: a list of layer numbers for each kind."""
    return listed(model) if _is_listed(model, "linear_attn_config") else _numbered(model, first=1)


def numbered_from_zero(model: Fields) -> list[Kind]:
    """GLM: Kimi's lists, but counted from 0."""
    if not _is_listed(model, "linear_attn_config"):
        return _numbered(model, first=0)
    kinds: list[Kind] = [Kind.FULL if kind is Kind.SPARSE else kind for kind in listed(model)]
    # transformers ignores the makers' lists, and adds one with attention in every fourth layer.
    if kinds == _every(4, len(kinds)):
        with suppress(ConfigError):
            return _numbered(model, first=0)
    return kinds


def uniform(model: Fields) -> list[Kind]:
    """Attention throughout, with a window on every layer or on none, unless they are listed."""
    if model.has(*_LISTS):
        return listed(model)
    return [Kind.FULL if model.is_null("sliding_window") else Kind.SLIDING] * count(model)


def switched(model: Fields, on: Callable[[Fields], list[Kind]] = listed) -> list[Kind]:
    """Qwen: attention throughout, with a window only if it is switched on."""
    if model.has("use_sliding_window") and model.flag("use_sliding_window"):
        return on(model)
    return [Kind.FULL] * count(model)


def _every(period: int, total: int) -> list[Kind]:
    return [Kind.RECURRENT if (layer + 1) % period else Kind.FULL for layer in range(total)]


def _numbered(model: Fields, first: int) -> list[Kind]:
    lists, total = model.section("linear_attn_config"), count(model)
    recurrent = _numbers(lists, "kda_layers", first, total)
    attention = _numbers(lists, "full_attn_layers", first, total)
    numbers = range(first, first + total)
    for number in numbers:
        if (number in recurrent) == (number in attention):
            raise ConfigError(
                f"layer {number} must be in exactly one of kda_layers and full_attn_layers"
            )
    return [Kind.FULL if number in attention else Kind.RECURRENT for number in numbers]


def _is_listed(model: Fields, alternative: str) -> bool:
    """Whether there is a list of names, which takes precedence over the `alternative` field."""
    if not model.has(*_LISTS, alternative):
        raise model.wrong([alternative, _LISTS[0]], "there to give each layer's kind")
    return model.has(*_LISTS)


def _spelled(
    model: Fields,
    names: Sequence[str],
    entries: Sequence[object],
    kinds: Mapping[str, Kind] = _LETTERS,
) -> list[Kind]:
    if not 0 < len(entries) <= MAX_LAYERS:
        raise model.wrong(names, f"from 1 to {MAX_LAYERS:,} entries long")
    if model.has("num_hidden_layers") and len(entries) != count(model):
        raise model.wrong(names, f"as long as num_hidden_layers ({count(model)})")
    for layer, entry in enumerate(entries):
        if not isinstance(entry, str) or entry not in kinds:
            raise ConfigError(
                f"layer {layer} is of the unsupported kind {shown(entry)}; "
                f"the kinds in {names[0]} are {', '.join(kinds)}"
            )
    return [kinds[str(entry)] for entry in entries]


def _numbers(model: Fields, name: str, first: int, total: int) -> set[int | None]:
    last = first + total - 1
    numbers = {as_whole(entry, first, last) for entry in model.items(name)}
    if None in numbers:
        raise model.wrong([name], f"a list of layer numbers from {first} to {last}")
    return numbers
