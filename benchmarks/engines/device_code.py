"""Dropping the device code that an H100 would not load from a library, so that it packs small."""

import re
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

FAT_BINARY_MAGIC = b"\x50\xed\x55\xba"
PTX, MACHINE_CODE = 1, 2
HOPPER = 90


class Entry(NamedTuple):
    """One translation unit's code for one architecture, with its header."""

    kind: int
    architecture: int
    content: bytes


def read_entries(body: bytes) -> list[Entry]:
    entries, at = [], 0
    while at < len(body):
        kind, _, header_size, size = struct.unpack_from("<HHIQ", body, at)
        (architecture,) = struct.unpack_from("<I", body, at + 28)
        entries.append(Entry(kind, architecture, body[at : at + header_size + size]))
        at += header_size + size
    return entries


def needed(entries: list[Entry]) -> list[Entry]:
    """What the driver would choose from. A fat binary must not be empty, even if it is unused."""
    machine_code = [e for e in entries if (e.kind, e.architecture) == (MACHINE_CODE, HOPPER)]
    ptx = [e for e in entries if e.kind == PTX and e.architecture <= HOPPER]
    return machine_code or ptx or [min(entries, key=lambda entry: len(entry.content))]


def keep_only_sm90(library: Path) -> None:
    """The rest is overwritten with zeros, so no address in the file moves."""
    data = bytearray(library.read_bytes())
    sections = subprocess.check_output(["readelf", "-SW", library], text=True)
    found = re.search(r"\.nv_fatbin\s+\w+\s+\w+\s+(\w+)\s+(\w+)", sections)
    at, size = (int(number, 16) for number in found.groups())
    end = at + size
    while at < end:
        if data[at : at + 4] != FAT_BINARY_MAGIC:
            at += 8
            continue
        header_size, length = struct.unpack_from("<HQ", data, at + 6)
        body = slice(at + header_size, at + header_size + length)
        kept = b"".join(entry.content for entry in needed(read_entries(bytes(data[body]))))
        data[body] = kept.ljust(length, b"\0")
        struct.pack_into("<Q", data, at + 8, len(kept))
        at = body.stop
    library.write_bytes(data)
