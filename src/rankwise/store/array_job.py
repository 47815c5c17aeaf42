"""The folder of a job whose numbered tasks work independently, and are followed by a merge."""

import shutil
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from rankwise.core import files
from rankwise.core.validation import fits, has_declared_types
from rankwise.errors import UserError, ignore
from rankwise.store.events import EndState
from rankwise.store.single_job import is_copy
from rankwise.store.task import MERGE, TaskFolder, TaskOwner
from rankwise.verdict import Verdict, parse_verdict

FORMAT = 1


@dataclass(frozen=True)
class ArrayAttempt:
    """The latest start of the job. The names of the fields are a stored format."""

    total: int  # the units of work in the whole job, such as prompts; 0 if the job does not count them
    shards: list[int] = field(default_factory=list)  # the units that each task was given
    log_starts: list[int] = field(default_factory=list)  # where this start begins in each task's log
    ending: EndState | None = None  # None while it runs, and if it was killed
    verdict: Verdict | None = None


class ArrayFolder(TaskOwner):
    kind: ClassVar[str]  # as `status` shows it
    activity: ClassVar[str]  # the subject of a sentence, such as "The fit"
    task_prefix: ClassVar[str] = "task"
    total_key: ClassVar[str] = "total"  # the stored name of `ArrayAttempt.total`
    merge_repairs: ClassVar[bool] = False  # whether the merge also does the work that a failed task has left

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.attempt_file = path / "attempt.json"
        self.jobs_file = path / "jobs.json"
        self.array_script = path / "tasks.sbatch"
        self.merge_script = path / "merge.sbatch"
        self.saved_folder = path / "saved"

    @abstractmethod
    def is_finished(self) -> bool:
        """Tell whether the job's result is complete."""

    def set_aside_damaged(self) -> None:
        """Put damaged work out of the way before a start, if the kind has to know of that when it plans."""

    def is_listed(self) -> bool:
        """Tell whether `status` shows this job among others."""
        return self.is_job()

    def task(self, key: str) -> TaskFolder:
        if key == MERGE:
            return TaskFolder(self, key, name=key, script=self.merge_script)
        return TaskFolder(self, key, name=f"{self.task_prefix}-{key}", script=self.array_script)

    def numbered_tasks(self) -> list[TaskFolder]:
        attempt = self.attempt()
        count = len(attempt.shards) if attempt else 0
        return [self.task(str(index)) for index in range(count)]

    def children(self) -> Sequence[TaskFolder]:
        return [*self.numbered_tasks(), self.task(MERGE)]

    def attempt(self) -> ArrayAttempt | None:
        """Read the record of the latest start, if there is one."""
        try:
            stored = files.read_manifest(self.attempt_file, FORMAT)
        except (FileNotFoundError, NotADirectoryError):
            return None
        with ignore(KeyError, TypeError, ValueError):
            ending = EndState(stored["ending"]) if stored["ending"] else None
            verdict = parse_verdict(stored["verdict"])
            attempt = ArrayAttempt(stored[self.total_key], stored["shards"], stored["log_starts"], ending, verdict)
            if has_declared_types(attempt):
                return attempt
        raise UserError(f"{self.attempt_file} is damaged. Remove it; no saved work is lost by that.")

    def record_start(self, total: int, shards: list[int]) -> None:
        """Forget the earlier start's tasks and Slurm jobs, and record how the work is shared this time."""
        shutil.rmtree(self.saved_folder, ignore_errors=True)
        shutil.rmtree(self.task(MERGE).path.parent, ignore_errors=True)
        self.jobs_file.unlink(missing_ok=True)
        logs = [self.task(str(index)).log for index in range(len(shards))]
        log_starts = [log.stat().st_size if log.exists() else 0 for log in logs]
        self._write_attempt(ArrayAttempt(total, shards, log_starts))

    def record_end(self, ending: EndState, verdict: Verdict | None = None) -> None:
        with ignore(OSError, UserError):  # the disk may be full, and then that is the error to report
            attempt = self.attempt()
            if attempt:
                self._write_attempt(replace(attempt, ending=ending, verdict=verdict))

    def record_finished(self, total: int) -> None:
        finished = ArrayAttempt(total, ending=EndState.FINISHED)
        with ignore(OSError, UserError):
            if self.attempt() == finished:
                return
        self._write_attempt(finished)
        shutil.rmtree(self.saved_folder, ignore_errors=True)

    def record_saved(self, index: int, units: int) -> None:
        """Store how many of its units of work a task has saved."""
        self.saved_folder.mkdir(exist_ok=True)
        files.write_atomic(self.saved_folder / str(index), str(units))

    def saved(self, index: int) -> int:
        with ignore(OSError, ValueError):
            return int((self.saved_folder / str(index)).read_text())
        return 0

    def units_left(self, attempt: ArrayAttempt) -> list[int]:
        """Return the units of work that each task has not saved yet."""
        return [given - self.saved(index) for index, given in enumerate(attempt.shards)]

    def record_jobs(self, job_ids: list[str]) -> None:
        files.write_json(
            self.jobs_file, {"format": FORMAT, "jobs": job_ids, "folder": str(self.jobs_file.parent.resolve())}
        )

    def submitted_jobs(self) -> list[str]:
        """Return the Slurm job ids of the array and of its merge. A copy of the folder has none."""
        try:
            stored = files.read_manifest(self.jobs_file, FORMAT)
        except (FileNotFoundError, NotADirectoryError):
            return []
        if not fits(stored.get("jobs", []), list[str]) or not fits(stored.get("folder", ""), str):
            raise UserError(f"{self.jobs_file} is damaged. Check with squeue that its jobs have ended, and remove it.")
        if "folder" in stored and is_copy(self.jobs_file.parent, stored["folder"]):
            return []
        return stored.get("jobs", [])

    def job_ids(self) -> list[str]:
        """Return the ids of the Slurm jobs that may still work here, with the successors of tasks."""
        submitted = self.submitted_jobs()
        if not submitted:
            return []
        histories = [task.history() for task in self.children()]
        if all(history.released for history in histories):
            return []
        return submitted + [history.job_id for history in histories if history.job_id]

    def _write_attempt(self, attempt: ArrayAttempt) -> None:
        stored = asdict(attempt)
        total = stored.pop("total")
        files.write_json(self.attempt_file, {"format": FORMAT, self.total_key: total, **stored})
