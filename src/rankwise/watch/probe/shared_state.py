"""The state of one process, in a small memory-mapped file. The process writes the file, and its watcher reads it.

Mapped memory survives a SIGKILL. Writing to it needs neither a free file descriptor nor free disk space, so it still
works when those have run out.

The file starts with the counts of the newest DataLoaders. Two slots for the state follow. They are written in turn, so
that a kill in the middle of a write leaves one complete state.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
import zlib
from typing import Any

FILE_BYTES = 2**17
MAX_LOADERS = 4
LOADER_COUNTS = struct.Struct("6q")  # the fields of `LoaderCounts` in watch/ranks.py
SLOT_HEADER = struct.Struct("2I")  # the length and the checksum of the JSON text that follows
LOADERS_BYTES = MAX_LOADERS * LOADER_COUNTS.size
SLOT_BYTES = (FILE_BYTES - LOADERS_BYTES) // 2
SLOT_OFFSETS = (LOADERS_BYTES, LOADERS_BYTES + SLOT_BYTES)


def path(folder: str, pid: int, suffix: str = "state") -> str:
    """Return the path of one of a process's files in the probe's folder."""
    return os.path.join(folder, f"{pid}.{suffix}")


class SharedState:
    """Writes the file of the current process."""

    def __init__(self, folder: str) -> None:
        with open(path(folder, os.getpid()), "w+b") as file:
            file.write(bytes(FILE_BYTES))  # a sparse file on a full disk would give SIGBUS
            file.flush()
            self._memory = mmap.mmap(file.fileno(), FILE_BYTES)
        self._heartbeat = 0

    def post(self, state: dict[str, Any]) -> None:
        """Write the state over the older of the two slots. A state that does not fit is dropped."""
        self._heartbeat += 1
        text = json.dumps(dict(state, beat=self._heartbeat), ensure_ascii=False).encode("utf-8", "replace")
        record = SLOT_HEADER.pack(len(text), zlib.crc32(text)) + text
        if len(record) <= SLOT_BYTES:
            offset = SLOT_OFFSETS[self._heartbeat % 2]
            self._memory[offset : offset + len(record)] = record

    def post_loader_counts(self, number: int, *counts: int) -> None:
        """Write the counts of a DataLoader. The loaders are numbered from 1."""
        offset = (number % MAX_LOADERS) * LOADER_COUNTS.size
        LOADER_COUNTS.pack_into(self._memory, offset, number, *counts)


def read(file: str) -> dict[str, Any] | None:
    """Return the newest complete state in a file, with the counts of its loaders, or None if there is none yet."""
    with open(file, "rb") as opened:
        content = opened.read(FILE_BYTES).ljust(FILE_BYTES, b"\0")

    states = []
    for offset in SLOT_OFFSETS:
        length, checksum = SLOT_HEADER.unpack_from(content, offset)
        start = offset + SLOT_HEADER.size
        text = content[start : start + length]
        if text and zlib.crc32(text) == checksum:
            states.append(json.loads(text))
    if not states:
        return None

    newest = max(states, key=lambda state: state["beat"])
    rows = LOADER_COUNTS.iter_unpack(content[:LOADERS_BYTES])
    loaders = [row for row in rows if row[0] != 0]  # a row that was never written has the number 0
    return dict(newest, loaders=sorted(loaders))
