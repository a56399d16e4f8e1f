"""Which heads each tensor-parallel rank holds. `hybridstate.parallel` exports these."""

from dataclasses import dataclass

from hybridstate.errors import ConfigError, whole_number
from hybridstate.mixers import MAX_HEADS, Mixer


@dataclass(frozen=True)
class HeadRange:
    """Some of a mixer's heads, by their numbers in the whole mixer."""

    keys: range
    values: range


def head_range(mixer: Mixer, rank: int, ranks: int) -> HeadRange:
    """The heads that `rank` holds of the whole `mixer`. Earlier ranks take any extra ones.

    With more ranks than key heads, several ranks repeat a key head and share its value heads.
    """
    check_rank(rank, ranks)
    if not isinstance(mixer, Mixer):
        raise ConfigError(f"mixer must be a GatedDelta, Mamba2 or KimiDelta, not {mixer!r}")
    if ranks > mixer.value_heads:
        raise ConfigError(
            f"{ranks} ranks cannot share {mixer.value_heads} value heads; use at most that many"
        )
    keys, group = kv_head_range(mixer.key_heads, rank, ranks), mixer.value_heads // mixer.key_heads
    values = range(keys.start * group, keys.stop * group)
    if ranks > mixer.key_heads:
        sharers = _share(range(ranks), keys.start, mixer.key_heads)
        values = _share(values, sharers.index(rank), len(sharers))
    return HeadRange(keys, values)


def kv_head_range(kv_heads: int, rank: int, ranks: int) -> range:
    """The KV heads that `rank` holds: its share, or one that it repeats if there are too few."""
    kv_heads = whole_number("kv_heads", kv_heads, 1, MAX_HEADS)
    check_rank(rank, ranks)
    if ranks <= kv_heads:
        return _share(range(kv_heads), rank, ranks)
    head = next(head for head in range(kv_heads) if rank in _share(range(ranks), head, kv_heads))
    return range(head, head + 1)


def conv_channels(mixer: Mixer, heads: HeadRange) -> list[range]:
    """The channels of `heads` in the whole `mixer`'s convolution: one run in each section."""
    runs, start = [], 0
    for section in mixer.sections:
        if section == "v":
            held, total, width = heads.values, mixer.value_heads, mixer.value_dim
        else:
            held, total, width = heads.keys, mixer.key_heads, mixer.key_dim
        runs.append(range(start + held.start * width, start + held.stop * width))
        start += total * width
    return runs


def check_rank(rank: int, ranks: int) -> None:
    whole_number("rank", rank, 0, whole_number("ranks", ranks, 1, MAX_HEADS) - 1)


def _share(items: range, index: int, count: int) -> range:
    size, extra = divmod(len(items), count)
    start = index * size + min(index, extra)
    return items[start : start + size + (index < extra)]
