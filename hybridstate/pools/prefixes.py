"""Names for prefixes of token lists."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
import torch

from hybridstate.config import MAX_LENGTH
from hybridstate.errors import StepError

Tokens = Sequence[int] | np.ndarray | torch.Tensor
#: A namespace and the SHA-256 of the tokens.
Key = tuple[Hashable, bytes]


def check_namespace(namespace: Hashable) -> None:
    try:
        hash(namespace)
    except TypeError:
        raise StepError(f"a namespace must be hashable, and {namespace!r} is not") from None


class Prefixes:
    """A checked token list in a namespace."""

    def __init__(self, tokens: Tokens, namespace: Hashable) -> None:
        check_namespace(namespace)
        try:
            array = np.asarray(tokens.tolist() if isinstance(tokens, torch.Tensor) else tokens)
        except ValueError:
            array = np.asarray(None)
        if (
            array.ndim != 1
            or len(array) > MAX_LENGTH
            or (len(array) and array.dtype.kind not in "iu")
        ):
            raise StepError("tokens must be one flat list of token ids; tokenize text first")
        self._tokens, self._namespace = array.astype(np.int64), namespace

    def __len__(self) -> int:
        return len(self._tokens)

    def keys(self, lengths: Iterable[int]) -> Iterator[tuple[int, Key]]:
        """The key at each of these lengths that the tokens reach, shortest first, in one pass."""
        digest, done = hashlib.sha256(), 0
        for length in sorted({length for length in lengths if 0 < length <= len(self)}):
            digest.update(self._tokens[done:length].data)
            done = length
            yield length, (self._namespace, digest.digest())
