"""When to warn a job of its time limit: as late as a save allows."""

import math
import time

from rankwise import slurm
from rankwise.core import files
from rankwise.errors import UserError, ignore
from rankwise.jobs.step_time import measure_step_seconds
from rankwise.store.events import CheckpointEvent
from rankwise.store.run import RunFolder
from rankwise.store.single_job import SingleJobFolder

SLACK_SECONDS = 60  # for ending the tasks, and for Slurm's replies
UNMEASURED_SECONDS = 300
ASK_SECONDS = 300  # an admin may move the limit, so Slurm is asked again and again
MIN_ASK_SECONDS = 60
SLURM_SECONDS = 20
MARGIN_SECONDS = 5  # between two readings of the folder's saves


class Deadline:
    def __init__(self, job_id: str) -> None:
        self._job_id = job_id
        self._started = time.time()
        self._end_time: float | None = None  # None until Slurm has answered
        self._asked_at = -math.inf
        self._margin = 0.0
        self._measured_at = -math.inf

    def is_near(self, folder: SingleJobFolder) -> bool:
        """Tell whether it is time to warn the work in this folder."""
        self._measure_margin(folder)
        pause = ASK_SECONDS
        if self._end_time is None or self._has_come():
            pause = MIN_ASK_SECONDS
        if time.time() - self._asked_at >= pause:
            self._ask_slurm()
        return self._has_come()

    def _has_come(self) -> bool:
        if self._end_time is None or self._end_time == math.inf:
            return False
        half_of_job = (self._end_time - self._started) / 2
        return time.time() >= self._end_time - min(self._margin, half_of_job)

    def _measure_margin(self, folder: SingleJobFolder) -> None:
        if time.time() - self._measured_at < MARGIN_SECONDS:
            return
        self._measured_at = time.time()
        with ignore(OSError):
            self._margin = margin(folder)

    def _ask_slurm(self) -> None:
        with ignore(UserError):
            job = slurm.job(self._job_id, timeout=SLURM_SECONDS)
            if job and job.state == "RUNNING":
                self._end_time = job.end_time or math.inf
        self._asked_at = time.time()


def margin(folder: SingleJobFolder) -> float:
    """Return the seconds for a save that has begun, the current step and the last save, with room to spare."""
    saves = [event.seconds for event in folder.events() if isinstance(event, CheckpointEvent) and event.seconds]
    for_saving = SLACK_SECONDS + 3 * max(saves[-5:]) if saves else UNMEASURED_SECONDS
    return for_saving + 2 * _step_seconds(folder)


def _step_seconds(folder: SingleJobFolder) -> float:
    if not isinstance(folder, RunFolder):
        return 0
    return measure_step_seconds(files.tail_jsonl(folder.metrics_file))
