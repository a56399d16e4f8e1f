"""Loads a model's config from wherever it is, and reads checked values from it."""

import json
import math
import os
import reprlib
from collections.abc import Mapping, Sequence
from itertools import chain
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Protocol

from hybridstate.errors import ConfigError

MAX_FILE_BYTES = 16 * 2**20
MAX_SIZE = 2**30


class ConfigObject(Protocol):
    """A transformers config."""

    def to_dict(self) -> dict[str, Any]: ...


ModelSource = str | os.PathLike[str] | Mapping[str, Any] | ConfigObject


def load(source: ModelSource) -> tuple[str, Mapping[str, Any]]:
    """What to call `source` in an error, and its fields."""
    values: object = source
    label = "the model's config"
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(os.fsdecode(source)))
        if os.path.isdir(path):
            path /= "config.json"
        label, values = str(path), _parse(path)
    elif not isinstance(source, Mapping | type) and callable(getattr(source, "to_dict", None)):
        label, values = type(source).__name__, source.to_dict()
    if not isinstance(values, Mapping):
        raise ConfigError(
            f"{label} must be a JSON object, not a {type(values).__name__}; "
            "give a config.json, its folder, a dict or a transformers config"
        )
    return label, values


def _parse(path: Path) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(
            f"{path} does not exist; give the path of a config.json or of its folder "
            "(nothing is downloaded)"
        ) from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(
            f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB; give the model's config.json"
        )
    try:
        # Given bytes, json detects UTF-8, UTF-16 and their byte-order marks.
        return json.loads(content, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{path} is not valid JSON ({error}); give the model's config.json"
        ) from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values and values[name] != value:
            raise ValueError(f"{shown(name)} has two different values")
        values[name] = value
    return values


def shown(value: object) -> str:
    """`value`, short enough for a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a huge number"


def as_whole(value: object, low: int, high: int) -> int | None:
    """`value` as an int if it is a whole number in range, be it written 4 or 4.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    return None


def as_number(value: object) -> float | None:
    """`value` as a float, with each spelling of infinity that JSON writers use."""
    if isinstance(value, Mapping):
        value = value.get("__float__")
    if isinstance(value, str):
        return math.inf if value.lower() in ("inf", "infinity") else None
    if isinstance(value, Real) and not isinstance(value, bool):
        try:
            return float(value)
        except OverflowError:
            return None
    return None


class Fields:
    """One JSON object. Each reader takes a field's names in order of precedence; null is absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = values
        self._prefix = prefix

    def get(self, *names: str) -> Any:
        return self._values.get(self._name(names))

    def has(self, *names: str) -> bool:
        return self.get(*names) is not None

    def is_null(self, name: str) -> bool:
        """Whether the field is there, and null."""
        return name in self._values and not self.has(name)

    def mentions(self, text: str, *names: str) -> bool:
        """Whether `text` is part of a string in any of these lists or objects."""
        fields = [field for field in map(self.get, names) if isinstance(field, list | tuple | dict)]
        entries = chain(*(field.values() if isinstance(field, dict) else field for field in fields))
        return any(isinstance(entry, str) and text in entry for entry in entries)

    def size(self, *names: str, low: int = 1, high: int = MAX_SIZE) -> int:
        size = as_whole(self.get(*names), low, high)
        if size is None:
            raise self.wrong(names, f"a whole number from {low:,} to {high:,}")
        return size

    def number(self, *names: str) -> float:
        number = as_number(self.get(*names))
        if number is None:
            raise self.wrong(names, "a number")
        return number

    def flag(self, *names: str) -> bool:
        return self._typed(names, bool, "true or false")

    def text(self, *names: str) -> str:
        return self._typed(names, str, "a string")

    def items(self, *names: str) -> Sequence[Any]:
        return self._typed(names, list | tuple, "a list")

    def section(self, *names: str) -> "Fields":
        values = self._typed(names, Mapping, "an object")
        return Fields(values, f"{self._prefix}{self._name(names)}.")

    def wrong(self, names: Sequence[str], expected: str) -> ConfigError:
        """The error for a field that is missing, or is not what was `expected`."""
        if not self.has(*names):
            spelled = " or ".join(self._prefix + name for name in names)
            return ConfigError(f"{spelled} is missing; it must be {expected}")
        return ConfigError(
            f"{self._prefix}{self._name(names)} must be {expected}, not {shown(self.get(*names))}"
        )

    def _name(self, names: Sequence[str]) -> str:
        return next((name for name in names if self._values.get(name) is not None), names[0])

    def _typed(self, names: Sequence[str], kind: Any, expected: str) -> Any:
        value = self.get(*names)
        if not isinstance(value, kind):
            raise self.wrong(names, expected)
        return value
