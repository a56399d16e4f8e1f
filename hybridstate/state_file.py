"""The file format of a request's state: safetensors, with a version and a checksum.

docs/state-files.md defines each version. Every version that a release wrote must keep opening.
"""

import hashlib
import json
import os
import re
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from hybridstate.config import MAX_LENGTH
from hybridstate.errors import HybridStateError, StateFileError, whole_number

FORMAT, VERSION = "hybridstate.state", 2
MAX_ORIGIN_BYTES = 2**20
MAX_DATA_BYTES = 2**37
#: The dtypes that a state may have, whatever its cache keeps, with safetensors' names for them.
DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}

_NUM_DIMS = {"conv": 3, "ssm": 4, "keys": 4, "values": 4}

Tensors = dict[str, torch.Tensor]


def write(
    path: str | os.PathLike[str],
    tensors: Tensors,
    num_tokens: int,
    origin: Mapping[str, str] | None,
) -> None:
    with _naming_the_file("save", path) as target:
        _check_tensors(tensors, num_tokens)
        metadata = {"format": FORMAT, "version": str(VERSION), "num_tokens": str(int(num_tokens))}
        if origin is not None:
            metadata["origin"] = origin_as_json(origin, StateFileError)
        tensors = _on_the_host(tensors)
        metadata["sha256"] = _checksum(tensors, metadata)
        with _replacing(target) as scratch:
            save_file(tensors, scratch, metadata)


def read(path: str | os.PathLike[str]) -> tuple[Tensors, int, dict[str, str] | None]:
    """A file's tensors, token count and origin."""
    with _naming_the_file("load", path) as source:
        tensors, metadata = _open(source)
        num_tokens = _number(metadata, "num_tokens")
        _check_tensors(tensors, num_tokens)
        if not re.fullmatch("[0-9a-f]{64}", recorded := metadata.pop("sha256", "")):
            raise StateFileError("its checksum is missing or damaged")
        if _number(metadata, "version") == 1:
            if _version_1_checksum(source, recorded) != recorded:
                raise StateFileError(
                    "its checksum does not match. It is damaged, or safetensors saved it again, "
                    "which version 1 does not survive; load the original"
                )
        elif _checksum(tensors, metadata) != recorded:
            raise StateFileError("its checksum does not match; it was altered, so copy it again")
        origin = json.loads(metadata.get("origin", "null"))
        origin_as_json(origin, StateFileError)
        return tensors, num_tokens, origin


def origin_as_json(origin: object, error: type[HybridStateError]) -> str:
    """A state's `origin` as ASCII text, or `error` if it is not one that can be stored or sent."""
    if origin is None:
        return "null"
    if not isinstance(origin, Mapping) or not all(
        isinstance(text, str) for entry in origin.items() for text in entry
    ):
        raise error("a state's origin must be a dict of strings, or None")
    if len(text := json.dumps(dict(origin))) > MAX_ORIGIN_BYTES:
        raise error(f"a state's origin may have {MAX_ORIGIN_BYTES:,} bytes; shorten it")
    return text


@contextmanager
def _naming_the_file(verb: str, path: object) -> Iterator[Path]:
    """Name the file in every error, and turn the errors of the system and libraries into ours."""
    if not isinstance(path, str | os.PathLike):
        raise StateFileError(f"{verb} takes a path, not {type(path).__name__}")
    problem = f"cannot {verb} {os.fspath(path)!r}"
    try:
        yield Path(path)
    except StateFileError as error:
        raise StateFileError(f"{problem}: {error}") from None
    except MemoryError as error:
        raise StateFileError(f"{problem}: the state does not fit in the free memory") from error
    except (SafetensorError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise StateFileError(f"{problem}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A scratch file that takes the place and the permissions of `path`, once it is whole."""
    target = Path(os.path.realpath(path))  # A link keeps pointing at the new file.
    if target.exists() and not target.is_file():
        raise StateFileError("it is not a regular file; name a file")
    with tempfile.TemporaryDirectory(".tmp", ".", target.parent) as folder:
        scratch = Path(folder, "state")
        scratch.touch()
        # safetensors replaces the scratch file with one that only its owner can read.
        mode = stat.S_IMODE((target if target.exists() else scratch).stat().st_mode)
        yield scratch
        with open(scratch, "r+b") as file:
            scratch.chmod(mode)
            os.fsync(file.fileno())
        scratch.replace(target)


def _open(path: Path) -> tuple[Tensors, dict[str, str]]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe could wait for ever.
        raise StateFileError("it is not a regular file; name one that RequestState.save wrote")
    if status.st_size > MAX_DATA_BYTES + 4 * MAX_ORIGIN_BYTES:
        raise StateFileError(f"a state file holds at most {MAX_DATA_BYTES >> 30} GiB")
    path.open("rb").close()  # safetensors says that a file it may not read is missing.
    try:
        # Tensors mapped from the file would change if it were overwritten, so they are read.
        with torch.device("cpu"), safe_open(path, "pt", backend="pread") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise StateFileError(
                    "it is not a state file; name one that RequestState.save wrote"
                )
            if not 1 <= (version := _number(metadata, "version")) <= VERSION:
                raise StateFileError(
                    f"it has format version {version}, and this release reads versions 1 to "
                    f"{VERSION}; upgrade hybridstate"
                )
            return file.get_tensors(), metadata
    except SafetensorError as error:
        raise StateFileError(f"it is truncated, damaged or not a state file ({error})") from None


def _number(metadata: dict[str, str], name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", metadata.get(name, "")):
        raise StateFileError(f"its {name} is missing or damaged")
    return int(metadata[name])


def _check_tensors(tensors: Tensors, num_tokens: int) -> None:
    whole_number("num_tokens", num_tokens, 0, MAX_LENGTH, StateFileError)
    if set(tensors) not in ({"conv", "ssm"}, set(_NUM_DIMS)):
        raise StateFileError("a state has conv and ssm, and both keys and values or neither")
    for name, tensor in tensors.items():
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        if not is_dense or tensor.is_meta or tensor.dtype not in DTYPES:
            raise StateFileError(
                f"{name} must be a dense tensor of float64, float32, float16 or bfloat16 values"
            )
        if tensor.ndim != _NUM_DIMS[name]:
            raise StateFileError(f"{name} must have {_NUM_DIMS[name]} dimensions")
    if sum(tensor.nbytes for tensor in tensors.values()) > MAX_DATA_BYTES:
        raise StateFileError(f"a state file holds at most {MAX_DATA_BYTES >> 30} GiB")
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    if shapes["conv"][0] != shapes["ssm"][0]:
        raise StateFileError(f"conv has {shapes['conv'][0]} layers and ssm {shapes['ssm'][0]}")
    if "keys" in shapes and (shapes["keys"] != shapes["values"] or shapes["keys"][1] != num_tokens):
        raise StateFileError(
            f"keys and values must both be [layers, {num_tokens}, kv_heads, dim], not "
            f"{shapes['keys']} and {shapes['values']}"
        )


def _on_the_host(tensors: Tensors) -> Tensors:
    """The tensors as safetensors takes them: contiguous, and sharing no memory with each other."""
    hosted, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        hosted[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return hosted


def _checksum(tensors: Tensors, metadata: dict[str, str]) -> str:
    """A digest of what the file means, whichever way its header and tensors are arranged."""
    forms = {name: [DTYPES[tensor.dtype], list(tensor.shape)] for name, tensor in tensors.items()}
    description = json.dumps([metadata, forms], sort_keys=True, separators=(",", ":"))
    digest = hashlib.sha256(description.encode())
    for name in sorted(tensors):
        if count := tensors[name].numel():
            digest.update(tensors[name].as_strided([count], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _version_1_checksum(path: Path, recorded: str) -> str:
    """A digest of the whole file, with the `recorded` one in its header replaced by zeros."""
    with open(path, "rb") as file:
        length = file.read(8)
        header = file.read(int.from_bytes(length, "little"))
        start = hashlib.sha256(length + header.replace(recorded.encode(), b"0" * 64))
        return hashlib.file_digest(file, lambda: start).hexdigest()
