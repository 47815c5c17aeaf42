"""A task: one process that does a part of a job, such as a shard of a lens fit. It has attempts of its own."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from rankwise.errors import ignore
from rankwise.store.folder import JobFolder
from rankwise.store.single_job import SingleJobFolder
from rankwise.verdict import CauseId, Verdict

MERGE = "merge"  # the task that runs after all numbered ones


class TaskOwner(JobFolder):
    """The folder of a job that has tasks."""

    worker: ClassVar[str]  # the module whose `run_task(task)` does the work
    unit: ClassVar[str]  # of the work that a task reports, such as "prompts"
    fixes: ClassVar[Mapping[CauseId, str]] = {}  # advice in place of doctor's usual, which is for training
    resume_advice: ClassVar[str] = "Run the same command to resume."

    @abstractmethod
    def task(self, key: str) -> "TaskFolder":
        """Return the task with this key: its number in the array, or a name such as MERGE."""

    def on_task_failed(self, verdict: Verdict) -> None:
        """Store that an attempt of a task did not finish, if the job's users look for that somewhere else."""


class TaskFolder(SingleJobFolder):
    """It holds only the task's attempts and telemetry. The task's results go into its owner's folder."""

    def __init__(self, owner: TaskOwner, key: str, *, name: str, script: Path) -> None:
        super().__init__(owner.logs / "tasks" / name)
        self.owner = owner
        self.key = key
        self.name = name
        self.index = int(key) if key.isdecimal() else None
        self.script_file = script  # all numbered tasks share one
        self.log = owner.logs / f"{name}.log"
        self.progress_file = self.path / "progress"

    def is_job(self) -> bool:
        return self.attempts_file.is_file()

    def slurm_log(self, job_id: str) -> Path:
        return self.log

    def write_progress(self, done: float) -> None:
        """Store how much of its work the task has done. The time of this file shows that the task is not hung."""
        with ignore(OSError):
            partial = self.progress_file.with_suffix(".partial")
            partial.write_text(str(done))
            partial.replace(self.progress_file)

    def read_progress(self) -> float:
        with ignore(OSError, ValueError):
            return float(self.progress_file.read_text())
        return 0.0
