"""The Slurm job in which a driver runs. It lasts through several attempts, and may work on several folders."""

import signal
import time
from pathlib import Path

from rankwise import slurm
from rankwise.core import lock
from rankwise.errors import UserError, ignore
from rankwise.jobs.deadline import Deadline
from rankwise.slurm import env
from rankwise.slurm.parse import expand_node_list
from rankwise.store.single_job import SingleJobFolder

LOCK_SECONDS = 120  # for the submission, or the last attempt's first task, to unlock the folder
POLL_SECONDS = 0.1


class Allocation:
    def __init__(self) -> None:
        self.job_id = str(env.job_id())
        self.nodes = expand_node_list(env.text("JOB_NODELIST"))
        self.signals: set[int] = set()
        self.is_taken_away = False  # Slurm is ending the job, and all that there was to do about that is done
        self.is_leaving = False  # the job has requeued itself, or has submitted a successor
        self._deadline = Deadline(self.job_id)

    def ask_slurm(self) -> slurm.SlurmJob | None:
        """Return the job as Slurm sees it now, or None if Slurm does not answer."""
        with ignore(UserError):
            return slurm.job(self.job_id)
        return None

    def is_time_up(self, folder: SingleJobFolder) -> bool:
        """Tell whether the work in this folder must be saved now, to be done before the time limit."""
        return signal.SIGUSR1 in self.signals or self._deadline.is_near(folder)

    def wait_for_lock(self, folder: Path) -> None:
        """Wait until nobody has locked the folder, but not for long, and not while Slurm is ending the job."""
        deadline = time.monotonic() + LOCK_SECONDS
        while lock.is_claimed(folder) and time.monotonic() < deadline and signal.SIGTERM not in self.signals:
            time.sleep(POLL_SECONDS)
