"""The file format of a request's state: safetensors, with a version and a checksum.

The container is written and read here, so that the checksum can cover every byte, the header too,
and be verified in a small buffer before any tensor is allocated. See docs/state-files.md.
"""

import hashlib
import json
import math
import os
import re
import secrets
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hybridstate.config import MAX_LENGTH
from hybridstate.errors import StateFileError, whole_number

FORMAT, VERSION = "hybridstate.state", 1
MAX_HEADER_BYTES = 2**20
MAX_DATA_BYTES = 2**37
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_RANKS = {"conv": 3, "ssm": 4, "keys": 4, "values": 4}
_BLANK = "0" * 64
_BLOCK_BYTES = 2**20

Tensors = dict[str, torch.Tensor]
#: The header's line for each tensor: its dtype, shape and data_offsets.
Entries = dict[str, dict[str, Any]]


def write(
    path: str | os.PathLike[str],
    tensors: Tensors,
    num_tokens: int,
    origin: Mapping[str, str] | None,
) -> None:
    with _explaining("save", path) as target:
        entries = _describe(tensors)
        _check_geometry(entries, num_tokens)
        _check_origin(origin)
        metadata = {"format": FORMAT, "version": str(VERSION), "num_tokens": str(int(num_tokens))}
        if origin is not None:
            metadata["origin"] = json.dumps(dict(origin))
        target = Path(os.path.realpath(target))  # a link keeps pointing at the new file
        if target.exists() and not target.is_file():
            raise StateFileError("it is not a regular file; name a file")
        blank = _header(metadata, _BLANK, entries)
        scratch, digest = target.with_name(f".{secrets.token_hex(8)}.tmp"), hashlib.sha256(blank)
        try:
            with open(scratch, "xb") as file:
                if target.exists():
                    scratch.chmod(stat.S_IMODE(target.stat().st_mode))
                file.write(blank)
                for name in entries:
                    data = _bytes(tensors[name].detach().cpu().contiguous())
                    digest.update(data)
                    file.write(data)
                file.seek(0)
                file.write(_header(metadata, digest.hexdigest(), entries))
                file.flush()
                os.fsync(file.fileno())
            os.replace(scratch, target)
        finally:
            scratch.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[Tensors, int, dict[str, str] | None]:
    """A file's tensors, token count and origin."""
    with _explaining("load", path) as source:
        if not stat.S_ISREG(source.stat().st_mode):  # opening a pipe could wait for ever
            raise StateFileError("it is not a regular file; name one that RequestState.save wrote")
        with open(source, "rb") as file:
            before = os.fstat(file.fileno())
            header, metadata, entries = _read_header(file, before.st_size)
            num_tokens = _number(metadata, "num_tokens")
            origin = _parse(metadata.get("origin", "null"))
            _check_origin(origin)
            _check_geometry(entries, num_tokens)
            order = _check_offsets(entries, before.st_size - len(header))
            _check_sum(file, header, metadata.get("sha256", ""))
            file.seek(len(header))
            tensors = {name: _read_tensor(file, entries[name]) for name in order}
            after = os.fstat(file.fileno())
        if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
            raise StateFileError("it changed while it was read; load it again")
        return tensors, num_tokens, origin


@contextmanager
def _explaining(verb: str, path: object) -> Iterator[Path]:
    """Name the file in every error, and turn the system's errors into ours."""
    if not isinstance(path, str | os.PathLike):
        raise StateFileError(f"{verb} takes a path, not {type(path).__name__}")
    try:
        yield Path(path)
    except (StateFileError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        cause = None if isinstance(error, StateFileError) else error
        raise StateFileError(f"cannot {verb} {os.fspath(path)!r}: {reason}") from cause


def _describe(tensors: Tensors) -> Entries:
    codes = {dtype: code for code, dtype in DTYPES.items()}
    for name, tensor in tensors.items():
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        if not is_dense or tensor.is_meta or tensor.dtype not in codes:
            raise StateFileError(
                f"{name} must be a dense tensor of float64, float32, float16 or bfloat16 values"
            )
    entries, end = {}, 0
    for name in sorted(tensors, key=lambda name: -tensors[name].itemsize):  # keeps each aligned
        tensor, start = tensors[name], end
        end += tensor.nbytes
        entries[name] = {
            "dtype": codes[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    return entries


def _header(metadata: dict[str, str], checksum: str, entries: Entries) -> bytes:
    fields = {"__metadata__": {**metadata, "sha256": checksum}, **entries}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise StateFileError(f"its header may have {MAX_HEADER_BYTES:,} bytes; shorten origin")
    return len(text).to_bytes(8, "little") + text


def _bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous tensor."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return (flat.view(torch.uint8).numpy() if len(flat) else np.empty(0, np.uint8)).data


def _parse(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise StateFileError("its header is not JSON; it is damaged, or not a state file") from None


def _read_header(file: BufferedReader, size: int) -> tuple[bytes, dict[str, str], Entries]:
    prefix = file.read(8)
    length = int.from_bytes(prefix, "little")
    if length > min(size - 8, MAX_HEADER_BYTES):
        raise StateFileError("it has no whole header; it is truncated, or not a state file")
    text = file.read(length)
    entries = _parse(text)
    metadata = entries.pop("__metadata__", None) if isinstance(entries, dict) else None
    if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
        raise StateFileError("it is not a state file; name one that RequestState.save wrote")
    if not all(isinstance(value, str) for value in metadata.values()):
        raise StateFileError("its metadata is damaged")
    if (version := _number(metadata, "version")) != VERSION:
        raise StateFileError(
            f"it has format version {version} and this release reads version {VERSION}; "
            "upgrade hybridstate"
        )
    return prefix + text, metadata, entries


def _number(metadata: dict[str, str], name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", metadata.get(name, "")):
        raise StateFileError(f"its {name} is missing or damaged")
    return int(metadata[name])


def _is_sizes(values: object, count: int) -> bool:
    if not isinstance(values, list) or len(values) != count:
        return False
    return all(type(size) is int and size >= 0 for size in values)


def _size(entry: dict[str, Any]) -> int:
    return math.prod(entry["shape"]) * DTYPES[entry["dtype"]].itemsize


def _check_origin(origin: object) -> None:
    if origin is not None and not (
        isinstance(origin, Mapping) and all(isinstance(t, str) for e in origin.items() for t in e)
    ):
        raise StateFileError("origin must be a dict of strings, or None")


def _check_geometry(entries: Entries, num_tokens: int) -> None:
    whole_number("num_tokens", num_tokens, 0, MAX_LENGTH, StateFileError)
    if set(entries) not in ({"conv", "ssm"}, set(_RANKS)):
        raise StateFileError("a state has conv and ssm, and both keys and values or neither")
    for name, entry in entries.items():
        if not (isinstance(entry, dict) and _is_sizes(entry.get("shape"), _RANKS[name])):
            raise StateFileError(f"{name} must have {_RANKS[name]} dimensions")
        if entry.get("dtype") not in tuple(DTYPES):
            raise StateFileError(f"the dtype of {name} must be one of {', '.join(DTYPES)}")
    # An empty tensor's other sizes count too: torch multiplies them for its strides.
    spans = (math.prod(max(size, 1) for size in entry["shape"]) for entry in entries.values())
    if max(*spans, sum(map(_size, entries.values()))) > MAX_DATA_BYTES:
        raise StateFileError(f"a state file holds at most {MAX_DATA_BYTES >> 30} GiB")
    shapes = {name: entry["shape"] for name, entry in entries.items()}
    if shapes["conv"][0] != shapes["ssm"][0]:
        raise StateFileError(f"conv has {shapes['conv'][0]} layers and ssm {shapes['ssm'][0]}")
    if "keys" in shapes and (shapes["keys"] != shapes["values"] or shapes["keys"][1] != num_tokens):
        raise StateFileError(
            f"keys and values must both be [layers, {num_tokens}, kv_heads, dim], not "
            f"{shapes['keys']} and {shapes['values']}"
        )


def _check_offsets(entries: Entries, data_bytes: int) -> list[str]:
    """The tensors in the order of their data, which they must fill exactly."""
    if not all(_is_sizes(entry.get("data_offsets"), 2) for entry in entries.values()):
        raise StateFileError("its offsets are damaged")
    order, end = sorted(entries, key=lambda name: entries[name]["data_offsets"]), 0
    for name in order:
        start, end = end, end + _size(entries[name])
        if entries[name]["data_offsets"] != [start, end]:
            raise StateFileError(f"the offsets of {name} do not match its shape; it is damaged")
    if end != data_bytes:
        raise StateFileError(
            f"it has {data_bytes:,} bytes of data and should have {end:,}; it is "
            f"{'truncated' if data_bytes < end else 'damaged'}, so copy or save it again"
        )
    return order


def _check_sum(file: BufferedReader, header: bytes, checksum: str) -> None:
    if not re.fullmatch("[0-9a-f]{64}", checksum):
        raise StateFileError("its checksum is missing or damaged")
    digest = hashlib.sha256(header.replace(checksum.encode(), _BLANK.encode()))
    while block := file.read(_BLOCK_BYTES):
        digest.update(block)
    if digest.hexdigest() != checksum:
        raise StateFileError(
            "its checksum does not match; it was altered, so copy or save it again"
        )


def _read_tensor(file: BufferedReader, entry: dict[str, Any]) -> torch.Tensor:
    tensor = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device="cpu")
    file.readinto(_bytes(tensor))
    return tensor
