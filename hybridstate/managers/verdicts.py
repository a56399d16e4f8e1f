"""The arguments of `promote` and of TensorRT-LLM's form of it, which every manager takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hybridstate.errors import StepError, whole_number

#: One whole number for each row.
PerRow = torch.Tensor | np.ndarray | Sequence[int]


def entry_count(name: str, values: Any) -> int:
    is_array = isinstance(values, (torch.Tensor, np.ndarray))
    if not (values.ndim == 1 if is_array else isinstance(values, Sequence)):
        shape = f"shape {list(values.shape)}" if is_array else repr(values)
        raise StepError(f"{name} must be a list or a one-dimensional tensor, not {shape}")
    return values.shape[0] if is_array else len(values)


def require_verdict(given: dict[str, Any], *, has_trees: bool = False) -> None:
    """Raise unless the counts and leaves, which come first in `given`, say what to keep."""
    (count_name, counts), (leaf_name, leaves), *_ = given.items()
    if counts is None and leaves is None:
        raise StepError(f"give {count_name} or {leaf_name}, with an entry for each row of drafts")
    if leaves is None and has_trees:
        raise StepError(
            f"a count does not say which branch of a tree was accepted; pass {leaf_name}"
        )


def verified_sequences(attn_metadata: Any, most: int) -> range:
    """The sequences of the batch that come after its contexts."""
    total, contexts = (getattr(attn_metadata, name, None) for name in ("num_seqs", "num_contexts"))
    total = whole_number("attn_metadata.num_seqs", total, 0, most, StepError)
    return range(whole_number("attn_metadata.num_contexts", contexts, 0, total, StepError), total)


def entries_of(sequences: range, counts: Any, leaves: Any, slots: Any) -> dict[str, Any]:
    """Each argument by its name, cut down to these sequences. Leaves have none for contexts."""
    given = {}
    for name, values, start in (
        ("num_accepted_tokens", counts, sequences.start),
        ("accepted_leaf_positions", leaves, 0),
        ("state_indices", slots, sequences.start),
    ):
        stop = start + len(sequences)
        if values is not None and (count := entry_count(name, values)) < stop:
            raise StepError(f"{name} has {count} entries, and this batch needs {stop}")
        given[name] = None if values is None else values[start:stop]
    return given
