"""An environment in which a packed engine imports, offline, and finds this checkout's plugin."""

import contextlib
import os
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
from pathlib import Path

from benchmarks.engines import adapter
from benchmarks.engines.pack import archive_of

ROOT = Path(__file__).resolve().parents[2]
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def unpack(archive: Path, site: Path) -> None:
    stamp, version = site / ".unpacked", str(archive.stat().st_mtime_ns)
    if stamp.exists() and stamp.read_text() == version:
        return
    with tarfile.open(archive) as files:
        files.extractall(site, filter="data")
    # Or each of the engines that start together would compile every file for itself.
    subprocess.run([sys.executable, "-W", "ignore", "-m", "compileall", "-qq", "-j0", site])
    stamp.write_text(version)


def declare_entry_points(site: Path, pyproject: Path = ROOT / "pyproject.toml") -> None:
    """Write the part of an installation by which an engine discovers plugins."""
    project = tomllib.loads(pyproject.read_text())["project"]
    # Under the project's own name, an older installation could hide it.
    name, version = f"{project['name']}_checkout", project["version"]
    info = site / f"{name}-{version}.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = []
    for group, points in project.get("entry-points", {}).items():
        lines += [f"[{group}]", *(f"{point} = {target}" for point, target in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines) + "\n")


def link_cuda_runtime(folder: Path) -> None:
    """SGLang builds a few kernels with -lcudart, a name that torch's copy of it lacks."""
    folder.mkdir(exist_ok=True)
    link = folder / "libcudart.so"
    with contextlib.suppress(FileExistsError):
        link.symlink_to(Path(sysconfig.get_path("purelib"), "nvidia/cu13/lib/libcudart.so.13"))


def environment(engine: str, folder: Path) -> dict[str, str]:
    site = Path(tempfile.gettempdir(), f"{engine}-site")
    unpack(archive_of(engine, folder), site)
    declare_entry_points(site)
    link_cuda_runtime(site / "link")
    variables = {"CUDA_HOME": "/usr/local/cuda", **os.environ, "PYTHONUNBUFFERED": "1"}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    for name, first in (("PYTHONPATH", [site, ROOT]), ("LIBRARY_PATH", [site / "link"])):
        variables[name] = os.pathsep.join(map(str, filter(None, [*first, variables.get(name)])))
    return variables | OFFLINE | adapter(engine).ENVIRONMENT
