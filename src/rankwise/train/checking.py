"""Sharing the check of a checkpoint's checksums among a job's processes, so that no node reads all of it alone.

They only vouch for files. Whoever prepares the job reads again any file that nobody vouched for, and alone decides.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rankwise.core import files
from rankwise.store.checkpoints import READERS


@dataclass(frozen=True)
class Check:
    """A request to all processes of the job."""

    checksums: dict[str, str]  # by absolute path, in the order of the ranks that wrote the files

    def share(self, index: int, count: int) -> list[str]:
        """Return the files for one of `count` processes. Under the same layout, they are those that it will load."""
        paths = list(self.checksums)
        return [path for number, path in enumerate(paths) if number * count // len(paths) == index]

    def run(self, index: int, count: int) -> list[str]:
        """Read that share, and return its files that are whole."""
        paths = self.share(index, count)
        with ThreadPoolExecutor(READERS) as pool:
            results = list(pool.map(self._is_whole, paths))
        return [path for path, is_whole in zip(paths, results, strict=True) if is_whole]

    def _is_whole(self, path: str) -> bool:
        try:
            return files.sha256(Path(path)) == self.checksums[path]
        except OSError:
            return False
