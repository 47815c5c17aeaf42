"""Giving a checkpoint to another run, while its own run may delete it at any moment.

An open file can still be read after it was deleted. So the files are opened before the slow checks of a new run begin.
"""

import hashlib
import os
import shutil
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from rankwise.core import files
from rankwise.errors import UserError, ignore
from rankwise.store.checkpoints import READERS, Checkpoint, Checkpoints, RankFile


class HeldCheckpoint:
    """A checkpoint with all its files open. They are closed with `close`, or when this object is dropped."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._newest_copy = checkpoint.tensors.folder
        self._files = {}
        with ExitStack() as opened:
            for name in checkpoint.file_checksums:
                if Path(name).name != name:
                    raise UserError(f"{self._newest_copy} lists a file outside that folder. Restore it from a copy.")
                self._files[name] = opened.enter_context((self._newest_copy / name).open("rb"))
            self.close = weakref.finalize(self, opened.pop_all().close)

    def find_damaged(self) -> list[str]:
        """Read all files, and list those that do not match their checksums."""
        with ThreadPoolExecutor(READERS) as pool:
            found = dict(zip(self._files, pool.map(self._compute_checksum, self._files), strict=True))
        return [name for name, expected in self.checkpoint.file_checksums.items() if found[name] != expected]

    def add_to(self, checkpoints: Checkpoints) -> None:
        """Make this a checkpoint of another run. It appears there only when it is complete."""
        step = self.checkpoint.step
        partial = checkpoints.partial(step)
        if partial.exists():
            shutil.rmtree(partial)  # writing to the links in it would change the original
        partial.mkdir(parents=True)
        try:
            for name in self._files:
                self._link_or_copy(name, partial / name)
            checkpoints.commit(step, self._list_parts())
        except OSError:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        self._newest_copy = checkpoints.path(step)  # on another file system, further copies are links to this one

    def _compute_checksum(self, name: str) -> str:
        file = self._files[name]
        file.seek(0)
        return hashlib.file_digest(file, "sha256").hexdigest()

    def _link_or_copy(self, name: str, target: Path) -> None:
        """Make a hard link, which takes no space. Copy a file that is gone, or that is on another file system."""
        file = self._files[name]
        with ignore(OSError):
            os.link((self._newest_copy / name).resolve(), target)
        if target.exists() and self._is_held_or_our_copy(name, target):
            return
        target.unlink(missing_ok=True)
        file.seek(0)
        with files.naming(target), target.open("xb") as copy:
            shutil.copyfileobj(file, copy)
        files.sync(target)

    def _is_held_or_our_copy(self, name: str, link: Path) -> bool:
        """Tell whether a link leads to the right content. The run may have saved this step anew, after a rollback."""
        if self._newest_copy != self.checkpoint.tensors.folder:
            return True
        return os.path.samestat(link.stat(), os.fstat(self._files[name].fileno()))

    def _list_parts(self) -> list[RankFile]:
        rows: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
        for tensor, pieces in self.checkpoint.tensors.pieces.items():
            for piece in pieces:
                rows[piece.file][tensor] = (piece.start, piece.stop)
        parts = []
        for name, checksum in self.checkpoint.file_checksums.items():
            size = os.fstat(self._files[name].fileno()).st_size
            parts.append(RankFile(name, size, checksum, rows[name]))
        return parts
