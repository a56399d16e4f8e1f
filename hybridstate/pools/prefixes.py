"""A radix tree of token lists, whose lookups take time by the list's length alone."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from hybridstate.config import MAX_LENGTH
from hybridstate.errors import StepError

TokenIds = Sequence[int] | np.ndarray | torch.Tensor
Value = TypeVar("Value")
#: Tokens are held as the bytes of int64s, which Python compares and hashes quickly.
TOKEN_BYTES = 8


def check_namespace(namespace: Hashable) -> None:
    try:
        hash(namespace)
    except TypeError:
        raise StepError(f"a namespace must be hashable, and {namespace!r} is not") from None


class Prefix(NamedTuple):
    """The first `length` tokens of `data`, in a namespace. Shorter cuts share that data."""

    namespace: Hashable
    data: bytes
    length: int

    @classmethod
    def of(cls, tokens: TokenIds, namespace: Hashable) -> "Prefix":
        check_namespace(namespace)
        try:
            array = np.asarray(tokens.tolist() if isinstance(tokens, torch.Tensor) else tokens)
        except ValueError:
            array = np.asarray(None)
        if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
            raise StepError(
                "tokens must be one flat list of token ids; tokenize text first, and pass one row "
                "of a tokenizer's input_ids"
            )
        if len(array) > MAX_LENGTH:
            raise StepError(f"a prefix may have {MAX_LENGTH:,} tokens, not {len(array):,}")
        return cls(namespace, array.astype(np.int64).tobytes(), len(array))

    def cut(self, length: int) -> "Prefix":
        return Prefix(self.namespace, self.data, length)


@dataclass(eq=False, slots=True)
class _Node(Generic[Value]):
    #: The tokens that lead here from the parent.
    edge: bytes
    value: Value | None = None
    #: By the first token of each one's edge.
    children: dict[bytes, "_Node[Value]"] = field(default_factory=dict)

    def attach(self, child: "_Node[Value]") -> "_Node[Value]":
        self.children[child.edge[:TOKEN_BYTES]] = child
        return child


class PrefixTree(Generic[Value]):
    """Maps prefixes to values. Every node but a root has a value, or at least two children."""

    def __init__(self) -> None:
        self._roots: dict[Hashable, _Node[Value]] = {}

    def matches(self, prefix: Prefix) -> list[Value]:
        """The values of this prefix and of those that it starts with, longest first."""
        path, _, _ = self._walk(prefix)
        return [node.value for node in reversed(path) if node.value is not None]

    def get(self, prefix: Prefix) -> Value | None:
        path, rest, _ = self._walk(prefix)
        return None if rest else path[-1].value

    def num_shared(self, prefix: Prefix) -> int:
        """The most leading tokens that this prefix has in common with any in the tree."""
        _, rest, child = self._walk(prefix)
        within_edge = _common_bytes(rest, child.edge) if child else 0
        return prefix.length - (len(rest) - within_edge) // TOKEN_BYTES

    def add(self, prefix: Prefix, value: Value) -> None:
        path, rest, child = self._walk(prefix)
        self._roots[prefix.namespace], node = path[0], path[-1]
        if child:
            common = _common_bytes(rest, child.edge)
            node = node.attach(_Node(rest[:common]))
            child.edge, rest = child.edge[common:], rest[common:]
            node.attach(child)
        (node.attach(_Node(rest)) if rest else node).value = value

    def remove(self, prefix: Prefix) -> None:
        path, _, _ = self._walk(prefix)
        node = path.pop()
        node.value = None
        if not node.children:
            del path[-1].children[node.edge[:TOKEN_BYTES]]
            node = path.pop()
        if path and node.value is None and len(node.children) == 1:
            [child] = node.children.values()
            child.edge = node.edge + child.edge
            path[-1].attach(child)
        elif not path and not node.children:
            del self._roots[prefix.namespace]

    def _walk(self, prefix: Prefix) -> tuple[list[_Node[Value]], bytes, _Node[Value] | None]:
        """The nodes that it passes, its tokens after them, and the edge where it ends."""
        data, start, stop = prefix.data, 0, prefix.length * TOKEN_BYTES
        path = [self._roots.get(prefix.namespace) or _Node(b"")]
        while start < stop and (child := path[-1].children.get(data[start : start + TOKEN_BYTES])):
            if not data.startswith(child.edge, start, stop):
                return path, data[start:stop], child
            path.append(child)
            start += len(child.edge)
        return path, data[start:stop], None


def _common_bytes(first: bytes, second: bytes) -> int:
    """The size of the whole tokens with which both begin."""
    count = min(len(first), len(second)) // TOKEN_BYTES
    differs = np.frombuffer(first, np.int64, count) != np.frombuffer(second, np.int64, count)
    return TOKEN_BYTES * (int(differs.argmax()) if differs.any() else count)
