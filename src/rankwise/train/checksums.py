"""Sharing the check of a checkpoint's checksums among a job's processes, so that no node reads all of it alone.

The processes only report which files are intact. The one that prepares the job reads every other file again, and it
alone decides whether the checkpoint is damaged.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rankwise.core import files
from rankwise.core.console import log
from rankwise.store.checkpoints import READERS


@dataclass(frozen=True)
class ChecksumRequest:
    """A request to all processes of the job to check some files."""

    checksums: dict[str, str]  # by absolute path, in the order of the ranks that wrote the files

    def share(self, index: int, count: int) -> list[str]:
        """Return the files for one of `count` processes. Under the same layout, they are those that it will load."""
        paths = list(self.checksums)
        return [path for number, path in enumerate(paths) if number * count // len(paths) == index]

    def check_share(self, index: int, count: int) -> list[str]:
        """Read the files for one of `count` processes, and return those that are intact."""
        paths = self.share(index, count)
        with ThreadPoolExecutor(READERS) as pool:
            results = list(pool.map(self._is_intact, paths))
        return [path for path, is_intact in zip(paths, results, strict=True) if is_intact]

    def _is_intact(self, path: str) -> bool:
        try:
            return files.sha256(Path(path)) == self.checksums[path]
        except OSError as error:
            log.debug("Could not check %s: %s", path, error)
            return False
