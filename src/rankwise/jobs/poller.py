"""Following jobs for a long time without burdening Slurm's controller, which all users of a cluster share.

The folders are read often, and they show most ends by themselves. Slurm is asked once a minute. It is asked sooner
only if a folder contradicts its last answer, and then less and less often while that lasts.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rankwise import slurm
from rankwise.core import files
from rankwise.core.console import log
from rankwise.errors import UserError, ignore
from rankwise.jobs.array_status import may_be_queued
from rankwise.jobs.queued import Queue, entries_of
from rankwise.jobs.single_status import is_over
from rankwise.jobs.states import Status
from rankwise.jobs.status import SLURM_SECONDS, needs_slurm, statuses_in
from rankwise.slurm.script import SCRIPT_FAILED
from rankwise.store.array_job import ArrayFolder
from rankwise.store.events import Action, RecoveryEvent
from rankwise.store.folder import JobFolder
from rankwise.store.history import History
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.task import MERGE

ASK_SECONDS = 60.0
DOUBT_SECONDS = 1.0  # from a contradiction to the question; most clear up by themselves before that
SECONDS_PER_JOB = 0.1  # among many jobs something always changes, so their number sets the shortest pause
# A job that was just submitted gets its real reason from the scheduler's next round.
FIRST_REASONS = ("", "Priority", "Resources")
SCHEDULER_SECONDS = 5.0
LOG_TAIL_BYTES = 2000

JobKey = tuple[Path, str]  # a folder, and the id of a Slurm job that it waits for
Doubt = tuple[Path, int, str]  # a folder, the number of its attempts, and what it shows


class QueuePoller:
    def __init__(self) -> None:
        self.is_absent = False  # this machine has no Slurm
        self.is_silent = False  # Slurm did not answer the last question
        self._queue: Queue | None = None
        self._asked_at = -math.inf
        self._answered_at = -math.inf
        self._ask_at = -math.inf  # in any case
        self._doubt_at = math.inf  # if a contradiction lasts until then
        self._pause = DOUBT_SECONDS
        self._log_sizes: dict[JobKey, int] = {}  # of the jobs that were known when Slurm was last asked
        self._doubts: set[Doubt] = set()

    def statuses(self, folders: Sequence[JobFolder]) -> list[Status]:
        """Return the status of each job."""
        while True:
            unsettled = list(filter(needs_slurm, folders))
            found = statuses_in(self.queue(unsettled) if unsettled else {}, folders)
            if not self.has_missed(list(filter(needs_slurm, folders))):
                return found

    def queue(self, folders: Sequence[JobFolder]) -> Queue | None:
        """Return an answer of Slurm that is recent enough for these jobs. Return None if there is none."""
        log_sizes = _log_sizes(folders)
        has_new_job = not log_sizes.keys() <= self._log_sizes.keys()
        if has_new_job:
            self._queue = None  # it would say that the new job has ended
        if has_new_job or self._is_due(folders):
            self._log_sizes = log_sizes
            self._ask()
        return self._aged_queue()

    def entries(self, job_ids: Sequence[str]) -> list[slurm.QueueEntry]:
        """Return these jobs as they were in Slurm's last answer."""
        return entries_of(job_ids, self._queue or {})

    def has_missed(self, folders: Sequence[JobFolder]) -> bool:
        """Tell whether a folder has got a new Slurm job, such as a successor, since Slurm's last answer."""
        return not _log_sizes(folders).keys() <= self._log_sizes.keys()

    def _is_due(self, folders: Sequence[JobFolder]) -> bool:
        now = time.monotonic()
        doubts = set()
        if self._queue is not None and not self.is_silent:
            doubts = set(self._find_doubts(folders, self._queue))
        if doubts - self._doubts:
            self._pause = DOUBT_SECONDS
            earliest = self._asked_at + SECONDS_PER_JOB * len(self._log_sizes)
            self._doubt_at = min(self._doubt_at, max(now + DOUBT_SECONDS, earliest))
        self._doubts = doubts
        if not doubts:
            self._doubt_at = math.inf
        return now >= min(self._ask_at, self._doubt_at)

    def _ask(self) -> None:
        is_first = self._asked_at == -math.inf
        try:
            self._queue = slurm.queue(timeout=SLURM_SECONDS)
            self._answered_at = time.monotonic()
            self.is_silent = False
        except UserError as error:
            if not self.is_silent:
                log.warning(f"Slurm did not answer, so only the folders are followed until it does. {error}")
            self.is_silent = True
            self.is_absent = isinstance(error, slurm.Absent)
        self._asked_at = time.monotonic()
        self._ask_at = self._asked_at + ASK_SECONDS
        self._pause = min(2 * self._pause, ASK_SECONDS)
        self._doubt_at = self._asked_at + self._pause
        entries = self.entries([job_id for _, job_id in self._log_sizes])
        if is_first and any(entry.state == "PENDING" and entry.reason in FIRST_REASONS for entry in entries):
            self._ask_at = self._asked_at + SCHEDULER_SECONDS

    def _aged_queue(self) -> Queue | None:
        """Return the last answer, with the time that running jobs have left by now."""
        if self._queue is None:
            return None
        age = round(time.monotonic() - self._answered_at)
        aged = dict(self._queue)
        for entry in self._queue.values():
            if entry.state == "RUNNING" and entry.seconds_left:
                aged[entry.id] = replace(entry, seconds_left=max(0, entry.seconds_left - age))
        return aged

    def _find_doubts(self, folders: Sequence[JobFolder], queue: Queue) -> Iterator[Doubt]:
        """Yield all that the folders show, and Slurm's last answer did not."""
        for folder in folders:
            with ignore(OSError, UserError):
                if isinstance(folder, ArrayFolder) and _has_ended(folder) and entries_of(folder.job_ids(), queue):
                    yield folder.path, 0, "ended"
        for folder, history in _unsettled_jobs(folders):
            entry = queue.get(history.job_id or "")
            if entry is None:
                continue
            with ignore(OSError):
                shown = self._contradiction(folder, history, entry)
                if shown:
                    yield folder.path, len(history.attempts), shown

    def _contradiction(self, folder: SingleJobFolder, history: History, entry: slurm.QueueEntry) -> str | None:
        if entry.state == "COMPLETING":
            return "ending"
        if not history.awaits_attempt:
            is_working = history.last is not None and history.last.end is None and folder.is_running()
            if entry.state == "PENDING" and is_working:
                return "started"
            if entry.state == "RUNNING" and not is_working:
                return "ending"
            return None
        job_log = folder.slurm_log(entry.id)
        if entry.state == "PENDING":
            has_written = _size(job_log) != self._log_sizes.get((folder.path, entry.id), 0)
            return "started" if has_written else None
        if SCRIPT_FAILED in files.read_tail(job_log, LOG_TAIL_BYTES):
            return "ending"
        if isinstance(history.trigger, RecoveryEvent) and history.trigger.action is Action.REQUEUE:
            return "ending"
        return None


def _unsettled_jobs(folders: Sequence[JobFolder]) -> Iterator[tuple[SingleJobFolder, History]]:
    """Yield each single job, or task of an array, that has a Slurm job and shows no end."""
    for folder in folders:
        with ignore(OSError, UserError):
            for job in folder.children() if isinstance(folder, ArrayFolder) else [folder]:
                if not isinstance(job, SingleJobFolder):
                    continue
                history = job.history()
                if history.job_id and not is_over(history):
                    yield job, history


def _log_sizes(folders: Sequence[JobFolder]) -> dict[JobKey, int]:
    """Return each Slurm job that the folders wait for, with the size of its log."""
    sizes: dict[JobKey, int] = {}
    for folder in folders:
        if isinstance(folder, ArrayFolder):
            with ignore(OSError, UserError):
                sizes |= {(folder.path, job_id): 0 for job_id in folder.job_ids()}
    for job, history in _unsettled_jobs(folders):
        job_id = str(history.job_id)
        sizes[job.path, job_id] = _size(job.slurm_log(job_id))
    return sizes


def _has_ended(folder: ArrayFolder) -> bool:
    return not may_be_queued(folder) or is_over(folder.task(MERGE).history())


def _size(path: Path) -> int:
    with ignore(OSError):
        return path.stat().st_size
    return 0
