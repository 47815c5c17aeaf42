"""Keeping a job's writes out of a folder that is no longer its own.

A job writes by path. If the user moves or deletes its folder and starts another job under the same name, the old paths
lead into the new job's folder. So a job holds its folder open, and before each write it checks that the path still
leads there. The check is an audit hook of Python's. That way it covers every write, also those of a library.
"""

import errno
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rankwise.errors import JobFailed, ignore
from rankwise.verdict import CauseId, Verdict

INHERITED = "RANKWISE_HELD_FOLDERS"  # tells a child process which folders its parent holds
FRESH_SECONDS = 0.01  # if a look at the folder took longer, the process may have been suspended, so it looks again
MAX_LOOKS = 3
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# For each audit event that changes files: where its arguments have the paths, and the folder that they start from.
WRITES: dict[str, tuple[tuple[int, ...], int | None]] = {
    "open": ((0,), None),
    "os.link": ((1,), 3),
    "os.mkdir": ((0,), 2),
    "os.remove": ((0,), 1),
    "os.rename": ((0, 1), 2),
    "os.rmdir": ((0,), 1),
    "os.symlink": ((1,), 2),
    "os.utime": ((0,), 3),
    "shutil.rmtree": ((0,), 1),
}

Identity = list[int]  # the device and the inode


class WriteRefused(OSError):
    """The path is in a folder that this job has lost. Code that can do without a write ignores it like a full disk."""


class FolderLost(JobFailed):
    """A job's folder was moved, deleted or replaced while the job was running."""

    def __init__(self, folder: Path, found: Verdict) -> None:
        super().__init__(f"{found.summary} {found.fix}", found)
        self.folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return FolderLost, (self.folder, self.verdict)


@dataclass(eq=False)
class HeldFolder:
    path: Path  # absolute, with its links as the user gave them
    real_path: Path
    identities: dict[str, Identity]  # by path, of the folder and perhaps of its lock file
    descriptor: int | None = None  # while it is open, no other folder can get the same inode
    was_lost: bool = False

    def covers(self, path: Path) -> bool:
        return path.is_relative_to(_normalize(self.path)) or path.is_relative_to(self.real_path)

    def is_lost(self) -> bool:
        """Tell whether the path has ever been found to lead elsewhere. A fault of the file server does not count."""
        for _ in range(MAX_LOOKS):
            started = time.monotonic()
            with ignore(OSError):
                if not self._is_in_place():
                    self.was_lost = True
            if self.was_lost or time.monotonic() - started < FRESH_SECONDS:
                break
        return self.was_lost

    def find_new_place(self) -> Path | None:
        """Return where the folder was moved to. Only Linux tells that."""
        with ignore(OSError):
            place = Path(f"/proc/self/fd/{self.descriptor}").readlink()
            if place != self.path.resolve() and _identify(place.stat()) == self.identities[str(self.path)]:
                return place
        return None

    def explain_loss(self) -> Verdict:
        place = self.find_new_place()
        if place:
            summary = f"{self.path} was moved to {place} while its job was running, so the job has ended."
            return Verdict(CauseId.FOLDER_LOST, summary, "To resume, run the same command with the new folder.")
        summary = f"{self.path} was deleted, replaced or unlocked while its job was running, so the job has ended."
        fix = "If you still have the folder or a copy of it, run the same command with that folder to resume."
        return Verdict(CauseId.FOLDER_LOST, summary, fix)

    def _is_in_place(self) -> bool:
        try:
            found = {path: _identify(Path(path).stat()) for path in self.identities}
        except (FileNotFoundError, NotADirectoryError):
            return False
        return found == self.identities and not self._was_deleted_elsewhere()

    def _was_deleted_elsewhere(self) -> bool:
        """Ask the descriptor too. Over NFS it does not keep the server from giving the inode to a new folder."""
        try:
            if self.descriptor is not None:
                os.fstat(self.descriptor)
        except OSError as error:
            return error.errno == errno.ESTALE
        return False


_held: list[HeldFolder] = []


@contextmanager
def hold(folder: Path, lock_file: Path | None = None) -> Iterator[HeldFolder]:
    """Refuse all writes to `folder` during the block, from the moment that it is another folder than now.

    Any error that ends the block after that moment becomes FolderLost. A folder is also lost with its `lock_file`,
    because another job can then start in it.
    """
    path = folder.absolute()
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    held = HeldFolder(path, path.resolve(), {str(path): _identify(os.fstat(descriptor))}, descriptor)
    _add(held)
    try:
        if lock_file:
            held.identities[str(lock_file)] = _identify(lock_file.stat())
        yield held
    except Exception as error:
        is_explained = isinstance(error, FolderLost) and error.folder == path
        if held.is_lost() and not is_explained:
            raise FolderLost(path, held.explain_loss()) from error
        raise
    finally:
        _held.remove(held)
        os.close(descriptor)


def is_lost(path: str | Path) -> bool:
    """Tell whether a path is in a folder that this process holds and has lost."""
    absolute = _normalize(path)
    return any(held.covers(absolute) and held.is_lost() for held in tuple(_held))


def check(path: str | Path) -> None:
    """Raise WriteRefused if the path is in a lost folder. A job that writes seldom calls this to find out sooner."""
    if is_lost(path):
        raise WriteRefused(errno.ECANCELED, "The job's folder was moved, deleted or replaced", str(path))


def child_variables(*, outlives_us: bool = False) -> dict[str, str]:
    """Return the variables that make a child process hold our folders. One that outlives us ignores our locks."""
    described = []
    for held in tuple(_held):
        identities = held.identities
        if outlives_us:
            identities = {str(held.path): identities[str(held.path)]}
        described.append([str(held.path), str(held.real_path), identities])
    return {INHERITED: json.dumps(described)}


def _hold_inherited() -> None:
    """Hold the parent's folders. They may have been replaced while this process was starting."""
    for path, real_path, identities in json.loads(os.environ.pop(INHERITED, "[]")):
        _add(HeldFolder(Path(path), Path(real_path), identities))


def _add(held: HeldFolder) -> None:
    _install_hook()
    _held.append(held)


@cache
def _install_hook() -> None:
    sys.addaudithook(_before_event)  # it cannot be removed, but it does nothing while no folder is held


def _before_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in WRITES or not _held:
        return
    if event == "open" and not arguments[2] & WRITE_FLAGS:
        return
    positions, start_position = WRITES[event]
    if start_position and arguments[start_position] not in (None, -1):  # an open folder cannot become another one
        return
    for position in positions:
        if not isinstance(arguments[position], int):
            check(os.fsdecode(arguments[position]))


def _identify(status: os.stat_result) -> Identity:
    return [status.st_dev, status.st_ino]


def _normalize(path: str | Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (unlike `resolve`, this does not ask the file system)


_hold_inherited()
