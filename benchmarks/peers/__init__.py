"""Other projects' kernels, each called the way its own engine calls it.

They are loaded from the folder that `python -m benchmarks.peers` fills, without their engines.
"""

import fcntl
import functools
import importlib
import os
import site
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

FOLDER = Path(os.environ.get("PEERS", Path(__file__).parents[2] / ".peers"))
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
VERSIONS = {
    "sglang": "1.0.1",
    "vllm": "0.35.0",
    "fla-core": "0.6.2",
    "flashinfer-python": "0.7.8",
    "nvidia-cutlass-dsl": "4.8.0",
    "apache-tvm-ffi": "0.1.16",
}


def cute_name(python: str = PYTHON) -> str:
    """Of the archive of the CuTe compiler, which works under one version of Python only."""
    return f"cute-{VERSIONS['nvidia-cutlass-dsl']}-python{python}"


#: A file that shows whether each part of the folder is there.
MARKERS = {
    "sglang": "sglang/kernels/numerics.py",
    "vllm": "vllm/model_executor",
    "fla-core": "fla/__init__.py",
    "flashinfer-python": f"{cute_name()}.tar.xz",
}


class Missing(Exception):
    """A peer is not installed. Its measurements are skipped."""


def installed() -> dict[str, str]:
    return {name: VERSIONS[name] for name, path in MARKERS.items() if (FOLDER / path).exists()}


def require(path: str) -> Path:
    if not (FOLDER / path).exists():
        raise Missing(f"no {path}: run python -m benchmarks.peers {FOLDER.name}")
    return FOLDER / path


def load(module: str) -> Any:
    """Import one of the peers' modules."""
    path = module.replace(".", "/")
    require(path if (FOLDER / path).is_dir() else path + ".py")
    _put_first()
    return importlib.import_module(module)


@functools.cache
def unpack(name: str) -> Path:
    """The folder of an archive's files, from which Python can then import."""
    archive = require(f"{name}.tar.xz")
    folder = Path(
        tempfile.gettempdir(), f"hybridstate-{name}-{os.getuid()}-{archive.stat().st_size}"
    )
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user; set TMPDIR")
    with open(folder / "lock", "w") as lock:  # several workers get here at once
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "unpacked").exists():
            subprocess.run(["tar", "-C", folder, "-xf", archive], check=True)
            (folder / "unpacked").touch()
    site.addsitedir(str(folder))
    return folder


def stand_in(name: str, **members: object) -> None:
    """Replace an engine's module that its kernels import, but do not need for their work."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__dict__.update(members)


@functools.cache
def _put_first() -> None:
    sys.path.insert(0, str(FOLDER))
    sys.dont_write_bytecode = True
    for name in [name for name in sys.modules if name.partition(".")[0] == "fla"]:
        del sys.modules[name]  # transformers imports any version that is installed
    for name in ("sglang", "vllm", "flashinfer"):  # an installed one would win over a bare folder
        stand_in(name, __path__=[str(FOLDER / name)])
