"""The tokens and the text that end an output."""

from collections.abc import Collection
from typing import Any

from hybridstate.errors import ConfigError
from hybridstate.spec.tensors import token_ids

#: The longest stop string, in bytes. Each step decodes about as many tokens again.
MAX_STOP_BYTES = 1024
#: A token decodes differently at the start of a text, so these few before it are decoded too.
CONTEXT_TOKENS = 4


class Stops:
    """An output ends with a stop token, or with the token that completes a stop string."""

    def __init__(self, tokens: object, strings: object = None, tokenizer: Any = None) -> None:
        self.tokens = frozenset(token_ids("stop_tokens", tokens))
        self._strings, self._tokenizer = _checked(strings), tokenizer
        sizes = [len(string.encode(errors="replace")) for string in self._strings]
        if not all(0 < size <= MAX_STOP_BYTES for size in sizes):
            raise ConfigError(f"each of stop_strings must have from 1 to {MAX_STOP_BYTES:,} bytes")
        if sizes and not hasattr(tokenizer, "decode"):
            raise ConfigError("stop_strings are found in decoded text; pass tokenizer= as well")
        # A token holds at least one byte, so a string reaches no further back than this.
        self._window = max(sizes, default=0) + CONTEXT_TOKENS

    def find(self, output: list[int], new: list[int]) -> int | None:
        """How many of the `new` tokens after `output` reach the first stop, if there is one."""
        if self.tokens.isdisjoint(new) and not (self._strings and self._has_string(output, new)):
            return None
        return next(
            count
            for count, token in enumerate(new, 1)
            if token in self.tokens or self._has_string(output, new[:count])
        )

    def _has_string(self, output: list[int], new: list[int]) -> bool:
        if not self._strings:
            return False
        text = self._tokenizer.decode(output[-self._window :] + new)
        return any(string in text for string in self._strings)


def _checked(strings: Any) -> tuple[str, ...]:
    strings = [] if strings is None else [strings] if isinstance(strings, str) else strings
    if not (isinstance(strings, Collection) and all(isinstance(own, str) for own in strings)):
        raise ConfigError(f"stop_strings must be a string or a list of them, not {strings!r}")
    return tuple(strings)
