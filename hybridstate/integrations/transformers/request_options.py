"""Reads the options of `generate` that may differ from prompt to prompt."""

from collections.abc import Collection
from typing import Any

from hybridstate.errors import ConfigError
from hybridstate.spec.choice.noise import check_seed, nth_seed

REQUEST_OPTIONS = ("sampling", "seed", "stop_tokens", "stop_strings", "tokenizer", "logprobs")


def for_each_prompt(count: int, **options: Any) -> list[dict[str, Any]]:
    """The options of `submit` for each prompt, from one value or a list with one per prompt."""
    prompts: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, value in options.items():
        values = value.tolist() if hasattr(value, "tolist") else value
        if not _is_per_prompt(name, values):
            # Prompts must not share their noise, or equal ones would have equal outputs.
            seed = check_seed(values) if name == "seed" else None
            values = [
                values if seed is None else nth_seed(seed, "request", i) for i in range(count)
            ]
        elif len(values) != count:
            raise ConfigError(
                f"{name} has {len(values):,} entries and there are {count:,} prompts; give one "
                "value for all, or one for each"
            )
        for own, entry in zip(prompts, values, strict=True):
            own[name] = entry
    return prompts


def _is_per_prompt(name: str, value: object) -> bool:
    if not isinstance(value, list | tuple | range):
        return False
    if not name.startswith("stop_"):
        return True
    # One value is a list already, so only a list of lists has one for each prompt.
    entries = (entry.tolist() if hasattr(entry, "tolist") else entry for entry in value)
    return any(isinstance(entry, Collection) and not isinstance(entry, str) for entry in entries)
