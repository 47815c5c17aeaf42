"""One writer to a folder.

The lock is a POSIX record lock. The kernel drops it when its holder dies, so a dead writer never blocks, and cluster
file systems share it between nodes, which not all of them do for flock().
"""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rankwise.core import guard
from rankwise.core.console import log
from rankwise.errors import UserError, ignore

LOCK_FILE = ".lock"
PATIENCE_SECONDS = 2  # outlasts a process that is just dying, and another's `is_claimed`
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

# A process never conflicts with its own POSIX lock, and loses it by closing any descriptor of that file.
_held_here: set[Path] = set()


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Lock `folder` during the block, and hold it as `guard.hold` does.

    A missing folder is made, and removed again if nothing was put in it.
    """
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give a folder for --out.")
    is_new = not folder.exists()
    path = folder.resolve() / LOCK_FILE
    if path in _held_here:
        raise UserError(f"{folder} is in use by this process. Wait for it, or give another --out.")
    descriptor = _acquire(path, folder)
    _held_here.add(path)
    try:
        with ignore(OSError):  # only a courtesy to the next writer, and the disk may be full
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        with guard.hold(folder, path):
            yield
    finally:
        is_ours = False
        with ignore(OSError):
            is_ours = os.path.samestat(os.fstat(descriptor), path.stat())  # the folder may have been replaced
            if is_ours:
                path.unlink()
        os.close(descriptor)
        _held_here.discard(path)
        if is_new and is_ours:
            with ignore(OSError):
                folder.rmdir()


def is_claimed(folder: Path) -> bool:
    """Tell whether a process, on any machine, holds the folder's lock."""
    path = folder.resolve() / LOCK_FILE
    if path in _held_here:
        return True
    try:
        with path.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        # Without locks, the file's presence is all there is to go by.
        return error.errno in (errno.EAGAIN, errno.EACCES, *NO_LOCKS)
    return False


def _acquire(path: Path, folder: Path) -> int:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file between our open and our lock.
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        except OSError as error:
            if error.errno in NO_LOCKS:
                log.warning(f"The file system of {folder} has no locks, so a second writer would go unnoticed.")
                return descriptor
        holder = os.pread(descriptor, 200, 0).decode(errors="replace") or "another process"
        os.close(descriptor)
        if time.monotonic() > deadline:
            raise UserError(f"{folder} is in use by {holder}. Wait for it or stop it, or give another --out.")
        time.sleep(0.1)
