"""Pack an engine's wheels into one archive under 60 MiB, for Python 3.12, torch 2.11 and an H100.

The archive is for a machine with no network. Keep it out of git.
"""

import fnmatch
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks.engines import adapter

TAGS = [f"manylinux_2_{minor}" for minor in (39, 35, 34, 31, 28, 27, 26, 24, 17)]
TAGS += ["manylinux2014", "manylinux1"]


def archive_of(engine: str, folder: Path) -> Path:
    return folder / f"{engine}.tar.xz"


def pack(engine: str, folder: Path) -> Path:
    module, archive = adapter(engine), archive_of(engine, folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        wheels, site = Path(scratch, "wheels"), Path(scratch, "site")
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        pip += ["--python-version=3.12", *(f"--platform={tag}_x86_64" for tag in TAGS)]
        subprocess.run([*pip, "-d", wheels, *module.WHEELS.split()], check=True)
        for path in wheels.iterdir():
            with zipfile.ZipFile(path) as wheel:
                names = set(wheel.namelist())
                for pattern in module.LEFT_OUT:
                    names -= set(fnmatch.filter(names, pattern))
                wheel.extractall(site, names)
        module.finish_packing(site)
        subprocess.run(["tar", "-C", site, "-I", "xz -1 -T2", "-cf", archive, "."], check=True)
    return archive
