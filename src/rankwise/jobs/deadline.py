"""When to warn a job of its time limit: as late as a save allows."""

import math
import time

from rankwise import slurm
from rankwise.core import files
from rankwise.errors import UserError, ignore
from rankwise.store.events import CheckpointEvent
from rankwise.store.run import RunFolder
from rankwise.store.single_job import SingleJobFolder

SLACK_SECONDS = 60  # for ending the tasks, and for Slurm's replies
UNMEASURED_SECONDS = 300
# An admin may move the limit, so Slurm is asked again and again, less often as the job gets older.
MIN_ASK_SECONDS = 5
MAX_ASK_SECONDS = 300


class Deadline:
    def __init__(self, folder: SingleJobFolder, job_id: str) -> None:
        self._folder = folder
        self._job_id = job_id
        self._started = time.time()
        self._ask_at = 0.0
        self._warn_at = math.inf

    def is_near(self) -> bool:
        now = time.time()
        if now >= min(self._ask_at, self._warn_at):
            self._ask_at = now + slurm.poll_pause(now - self._started, MIN_ASK_SECONDS, MAX_ASK_SECONDS)
            with ignore(UserError, OSError):
                self._ask_slurm()
        return now >= self._warn_at

    def _ask_slurm(self) -> None:
        job = slurm.job(self._job_id)
        if job is None or job.state != "RUNNING":
            return
        if not job.end_time:
            self._warn_at = math.inf
            return
        half_of_job = (job.end_time - self._started) / 2
        self._warn_at = job.end_time - min(margin(self._folder), half_of_job)


def margin(folder: SingleJobFolder) -> float:
    """Return the seconds for a save that has begun, the current step and the last save, with room to spare."""
    saves = [event.seconds for event in folder.events() if isinstance(event, CheckpointEvent) and event.seconds]
    for_saving = SLACK_SECONDS + 3 * max(saves[-5:]) if saves else UNMEASURED_SECONDS
    return for_saving + 2 * _step_seconds(folder)


def _step_seconds(folder: SingleJobFolder) -> float:
    if not isinstance(folder, RunFolder):
        return 0
    rows = [row for row in files.tail_jsonl(folder.metrics_file) if row.get("tokens_per_s")]
    if not rows:
        return 0
    last = rows[-1]
    return last["tokens"] / last["step"] / last["tokens_per_s"]
