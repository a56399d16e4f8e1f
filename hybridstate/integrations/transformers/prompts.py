"""Reads a batch of prompts in the forms that people have them in."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

from hybridstate.errors import StepError
from hybridstate.spec.tensors import token_ids


def batch_of(prompts: Any, field: str = "input_ids") -> Any:
    """A field of a tokenizer's output, with a row for each text. Anything else is left as it is."""
    if not isinstance(prompts, Mapping):
        return prompts
    rows: Any = prompts.get(field)
    rows = rows.tolist() if hasattr(rows, "tolist") else rows
    return [rows] if isinstance(rows, list) and rows and isinstance(rows[0], int) else rows


def read_prompts(prompts: Any, attention_mask: Any, model: Any) -> list[list[int]]:
    """Each prompt's token ids, without its padding."""
    if isinstance(prompts, Mapping):
        for name in prompts:
            if str(name).startswith(("pixel_values", "input_features")):
                raise StepError(f"the prompts come with {name}, but only text can run here")
        if attention_mask is None:
            attention_mask = batch_of(prompts, "attention_mask")
    rows = [token_ids("a prompt", row) for row in _rows("prompts", batch_of(prompts))]
    if attention_mask is None:
        _warn_of_padding(rows, model)
        return rows
    masks = _rows("attention_mask", attention_mask)
    if len(masks) != len(rows) or not all(map(_is_mask, masks, rows)):
        raise StepError("attention_mask must have a 0 or a 1 for each token of each prompt")
    return [list(compress(row, mask)) for row, mask in zip(rows, masks, strict=True)]


def _rows(name: str, batch: Any) -> list[Any]:
    batch = batch.tolist() if hasattr(batch, "tolist") else batch
    if not isinstance(batch, Sequence) or isinstance(batch, str):
        raise StepError(
            f"{name} must be a list of lists of ids, or a tokenizer's output with input_ids, not a "
            f"{type(batch).__name__}; tokenize text first"
        )
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in batch]
    if any(isinstance(row, int) for row in rows):
        raise StepError(f"{name} must have a list for each prompt; put a single one in a list")
    return rows


def _is_mask(mask: object, row: list[int]) -> bool:
    return isinstance(mask, list | tuple) and len(mask) == mask.count(0) + mask.count(1) == len(row)


def _warn_of_padding(rows: list[list[int]], model: Any) -> None:
    """A padded batch has rows of one length, and some start or end with the padding token."""
    if len(set(map(len, rows))) != 1 or not rows[0]:
        return
    configs = (model.generation_config, model.config.get_text_config())
    fields = [getattr(c, name, None) for c in configs for name in ("pad_token_id", "eos_token_id")]
    padding = {token for field in fields for token in as_list(field)}
    for inward in (rows, [row[::-1] for row in rows]):
        # Many tokenizers pad with an end token. One that every prompt has just once is only text.
        marked = [row for row in inward if row[0] in padding]
        if marked and (len(marked) < len(rows) or any(row[:1] == row[1:2] for row in marked)):
            warnings.warn(
                "these prompts look padded, and padding would be run as text; pass attention_mask "
                "or the tokenizer's whole output",
                stacklevel=5,
            )
            return


def as_list(tokens: int | Sequence[int] | None) -> list[int]:
    """A config's field of token ids, which may hold one, several or none."""
    return [tokens] if isinstance(tokens, int) else list(tokens or ())
