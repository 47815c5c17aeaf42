"""Reading several token files as one long sequence of ids.

The files are read with `pread` and not through memory maps. Mapped pages would count towards the process's resident
memory, and a failure of the file system under a map would be a bus error that names no file.

After each read, the file's size and time are compared with those at the job's start. So no step uses changed tokens.
A file with only a new time is checked against its checksum, since users touch files to save them from a purge.
"""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rankwise.core.files import sha256
from rankwise.errors import JobFailed, fault, ignore
from rankwise.store.fork import DataPosition
from rankwise.verdict import CauseId

DTYPES: dict[str, np.dtype[Any]] = {"uint16": np.dtype("<u2"), "uint32": np.dtype("<u4")}
MAX_OPEN_FILES = 128
# Runs store the fingerprint that these two numbers define, so they are part of the run format.
SURVEY_BLOCK_TOKENS = 2**20
MAX_SURVEY_BLOCKS = 256


class FileStamp(NamedTuple):
    """What changes with every write to a file."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, file: Path | int) -> Self | None:
        """Return the stamp of a path or a descriptor, or None if there is no such file."""
        with ignore(FileNotFoundError, NotADirectoryError):
            status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
            return cls(status.st_size, status.st_mtime_ns)
        return None


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype[Any]
    tokens: int
    offset: int = 0  # the header's size in bytes
    sha256: str | None = None  # of the entire file, if a manifest has it
    stamp: FileStamp | None = field(default=None, compare=False)  # by default, as it is now

    def __post_init__(self) -> None:
        object.__setattr__(self, "stamp", self.stamp or FileStamp.of(self.path))

    def is_untouched(self) -> bool:
        return self.stamp == FileStamp.of(self.path)


@dataclass(frozen=True)
class TokenSurvey:
    """What a stream holds, judging by all of it or by a sample."""

    fingerprint: str
    min_id: int
    max_id: int
    max_id_position: int
    is_complete: bool  # every token was read


class SequenceDraw(NamedTuple):
    """The part of a stream that a training sequence is drawn from."""

    first_token: int
    tokens: int
    number: int  # how many sequences were drawn from that part before


class TokenStream:
    def __init__(self, files: Sequence[TokenFile]) -> None:
        self.files = [file for file in files if file.tokens]
        self._starts = [0, *accumulate(file.tokens for file in self.files)]
        self._open_files: dict[Path, BinaryIO] = {}
        self._stamps = {file.path: file.stamp for file in self.files}

    def __len__(self) -> int:
        return self._starts[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the open files out when the stream is pickled for a rank."""
        return TokenStream, (self.files,)

    def __del__(self) -> None:
        for file in self._open_files.values():
            file.close()

    def draw_at(self, position: int, start: DataPosition) -> SequenceDraw:
        """Say where a run's sequence number `position` comes from. Without a mixture, that is the entire stream."""
        return SequenceDraw(first_token=0, tokens=len(self), number=start.drawn_from(0) + position)

    def locate(self, position: int) -> tuple[TokenFile, int]:
        """Return the file that holds a token of the stream, and the token's position in that file."""
        index = bisect_right(self._starts, position) - 1
        return self.files[index], position - self._starts[index]

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        """Read `count` ids from `start` on, across files. There are fewer only at the end of the stream."""
        ids = np.empty(min(count, len(self) - start), np.int64)
        done = 0
        while done < len(ids):
            file, first = self.locate(start + done)
            wanted = min(len(ids) - done, file.tokens - first)
            id_bytes = file.dtype.itemsize
            content = self._read_unchanged(file, wanted * id_bytes, file.offset + first * id_bytes)
            received = len(content) // id_bytes
            if received == 0:
                raise _changed_error(file, "has become shorter")
            ids[done : done + received] = np.frombuffer(content, file.dtype, received)
            done += received
        return ids

    def survey(self) -> TokenSurvey:
        """Read all of a stream of up to 268M tokens, or that many tokens spread evenly over a longer one."""
        blocks = divide_up(len(self), SURVEY_BLOCK_TOKENS)
        sampled = min(blocks, MAX_SURVEY_BLOCKS)
        digest = hashlib.sha256(str(len(self)).encode())
        min_id = 0
        max_id = 0
        max_id_position = 0
        for index in range(sampled):
            block = index * (blocks - 1) // max(1, sampled - 1)  # the first and the last block are always read
            start = block * SURVEY_BLOCK_TOKENS
            ids = self.read(start, SURVEY_BLOCK_TOKENS)
            digest.update(ids.astype("<u4").data)
            min_id = min(min_id, int(ids.min()))
            if ids.max() > max_id:
                max_id = int(ids.max())
                max_id_position = start + int(ids.argmax())
        return TokenSurvey(digest.hexdigest(), min_id, max_id, max_id_position, is_complete=sampled == blocks)

    def _read_unchanged(self, file: TokenFile, size: int, position: int) -> bytes:
        """Read bytes of a file, and fail unless it still has the contents with which the job started."""
        while True:
            try:
                descriptor = self._descriptor(file.path)
            except (FileNotFoundError, NotADirectoryError):
                raise _changed_error(file, "has been moved or deleted") from None
            content = os.pread(descriptor, size, position)
            stamp = FileStamp.of(descriptor)
            if stamp == self._stamps[file.path]:
                return content
            self._accept_new_time(file, stamp)

    def _accept_new_time(self, file: TokenFile, stamp: FileStamp | None) -> None:
        """Go on with a file whose checksum shows that only its time is new, as after `touch`. Otherwise fail."""
        if stamp is None or file.stamp is None or stamp.size > file.stamp.size:
            raise _changed_error(file, "has been rewritten")
        if stamp.size < file.stamp.size:
            raise _changed_error(file, "has become shorter")
        if file.sha256 is None:
            fix = f"If it was only touched, run the same command to resume. Otherwise restore {file.path} first."
            raise _changed_error(file, "has been rewritten or touched", fix)
        self._open_files.pop(file.path).close()  # the next read must be of the file that is checked here
        self._stamps[file.path] = FileStamp.of(file.path)
        if not file.path.exists() or sha256(file.path) != file.sha256:
            self._stamps[file.path] = file.stamp
            raise _changed_error(file, "has been rewritten")

    def _descriptor(self, path: Path) -> int:
        """Return a descriptor of the file. If too many are open, close the one that was opened first."""
        if path not in self._open_files:
            if len(self._open_files) >= MAX_OPEN_FILES:
                oldest = next(iter(self._open_files))
                self._open_files.pop(oldest).close()
            self._open_files[path] = path.open("rb", buffering=0)
        return self._open_files[path].fileno()


def _changed_error(file: TokenFile, what: str, fix: str | None = None) -> JobFailed:
    summary = f"{file.path.name} {what} since the job started. No step has used the changed file."
    return fault(CauseId.DATA_CHANGED, summary, fix or f"Restore {file.path}, then run the same command to resume.")


def divide_up(numerator: int, denominator: int) -> int:
    """Divide and round up, exactly."""
    return (numerator + denominator - 1) // denominator
