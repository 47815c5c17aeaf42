"""When to warn a job of its time limit: as late as a save allows."""

import math
import time
from contextlib import suppress

from rankwise import files, slurm
from rankwise.errors import UserError
from rankwise.rundir import RunDir

SLACK_SECONDS = 60  # for ending the tasks and for Slurm's replies
UNMEASURED_SECONDS = 300
ASK_SECONDS = 5, 300  # an admin may move the limit, so it is asked again at these intervals, from least to most


class Deadline:
    def __init__(self, run: RunDir, job_id: str) -> None:
        self._run, self._job_id, self._started = run, job_id, time.time()
        self._ask_at, self._warn_at = 0.0, math.inf

    def is_near(self) -> bool:
        if (now := time.time()) >= min(self._ask_at, self._warn_at):
            self._ask_at = now + slurm.poll_pause(now - self._started, *ASK_SECONDS)
            with suppress(UserError, OSError):
                if (job := slurm.job(self._job_id)) and job.state == "RUNNING":
                    end = job.end_time or math.inf
                    self._warn_at = end - min(margin(self._run), (end - self._started) / 2) if job.end_time else end
        return now >= self._warn_at


def margin(run: RunDir) -> float:
    """Time for a save that is under way, the step in hand and the last save, at half their measured speed or so."""
    saves = [event["seconds"] for event in run.events() if event["event"] == "checkpoint" and "seconds" in event]
    rows = [row for row in files.tail_jsonl(run.metrics_file) if row.get("tokens_per_s")]
    step = rows[-1]["tokens"] / rows[-1]["step"] / rows[-1]["tokens_per_s"] if rows else 0
    return (SLACK_SECONDS + 3 * max(saves[-5:]) if saves else UNMEASURED_SECONDS) + 2 * step
