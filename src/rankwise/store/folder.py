"""What the folders of all kinds of job have in common. `kinds.py` lists the kinds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from rankwise.core import lock


class JobFolder(ABC):
    """A job's folder, which is all the state that the job has."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = path / "logs"
        self.stop_file = path / "stop-requested"  # `rankwise stop` makes it, and the next start removes it

    @abstractmethod
    def is_job(self) -> bool:
        """Tell whether the folder holds a job of this kind."""

    def is_running(self) -> bool:
        """Tell whether a process is working on the job, on any machine."""
        return lock.is_claimed(self.path)

    def children(self) -> Sequence["JobFolder"]:
        """Return the jobs that are parts of this one: a sweep's trials, or the tasks of an array."""
        return []
