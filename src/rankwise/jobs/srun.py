"""One call of srun by the Slurm driver, and the two ways in which it can hold the job's nodes without doing work."""

import math
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence

from rankwise.core.files import read_tail
from rankwise.core.processes import DRIVEN
from rankwise.doctor.logs.diagnose import LogFile
from rankwise.store.single_job import SingleJobFolder
from rankwise.verdict import CauseId, Verdict

LINGER_SECONDS = 180  # for srun to exit after its tasks' verdict; a task on a dead node never reports back
STEP_SECONDS = 300  # for Slurm to create a step, while srun says that it is waiting for that
START_SECONDS = 1800  # for the first task to show up; a container's image may have to be fetched first
CHECK_SECONDS = 5
LOG_TAIL_BYTES = 2**16
ABOUT_STEP = re.compile(r".*(?:step creation (?:temporarily|still) disabled|(?P<created>Step created for)).*")
NOT_STARTED_FIX = (
    "Check that no line of the site's `setup` leaves an srun running, and that the nodes can read the Python "
    "environment. Otherwise report the nodes to the cluster's support. Run the same command to resume."
)


class Srun:
    """`log` begins where this call's output does."""

    def __init__(
        self, command: Sequence[str], variables: Mapping[str, str], folder: SingleJobFolder, log: LogFile
    ) -> None:
        self._folder = folder
        self._log = log
        self._earlier_attempts = len(folder.history().attempts)
        self._started_at = self._checked_at = time.monotonic()
        self._failed_at = math.inf
        self._has_tasks = False
        self.start_failure: Verdict | None = None  # set if srun was ended because it started no task
        self.process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL)

    def has_tasks(self) -> bool:
        """Tell whether a task has recorded its start."""
        self._has_tasks = self._has_tasks or len(self._folder.history().attempts) > self._earlier_attempts
        return self._has_tasks

    def warn_of_time_limit(self) -> None:
        self.process.send_signal(signal.SIGUSR1)

    def end_if_idle(self) -> None:
        """End srun if it never starts its tasks, or stays long after they have failed."""
        now = time.monotonic()
        if now - self._checked_at < CHECK_SECONDS:
            return
        self._checked_at = now
        if not (self.start_failure or self.has_tasks() or self._folder.is_running()):
            self.start_failure = self._diagnose_start(now - self._started_at)
            if self.start_failure:
                self._failed_at = now - LINGER_SECONDS  # there is nothing to wait for
        if self._folder.declared_verdict():
            self._failed_at = min(self._failed_at, now)
        if now - self._failed_at >= 2 * LINGER_SECONDS:
            self.process.kill()
        elif now - self._failed_at >= LINGER_SECONDS or self.start_failure:
            self.process.terminate()

    def _diagnose_start(self, waited: float) -> Verdict | None:
        """Return a verdict if the tasks are overdue."""
        if waited < STEP_SECONDS:
            return None
        lines = list(ABOUT_STEP.finditer(read_tail(self._log.path, LOG_TAIL_BYTES, start=self._log.start)))
        evidence = []
        if lines and not lines[-1]["created"]:
            evidence.append(lines[-1][0])
        elif waited < START_SECONDS:
            return None
        summary = f"srun did not start the job's tasks in {waited / 60:.0f} minutes."
        return Verdict(CauseId.NODE_FAILURE, summary, NOT_STARTED_FIX, evidence=evidence)


def task_variables(rendezvous_host: str | None, nodes: Sequence[str], hub_cache: str | None) -> dict[str, str]:
    """Return the environment of srun, which its tasks inherit."""
    host = rendezvous_host
    if host is None:
        host = socket.gethostname() if len(nodes) > 1 else "127.0.0.1"
    variables = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    variables |= {"MASTER_ADDR": host, "MASTER_PORT": str(_free_port(host)), DRIVEN: "1"}
    if hub_cache:
        variables |= {"HF_HUB_CACHE": hub_cache, "HF_HUB_OFFLINE": "1"}
    return variables


def _free_port(host: str) -> int:
    with socket.socket() as probe:  # it is bound, and never listens
        probe.bind(("127.0.0.1" if host == "127.0.0.1" else "", 0))
        return probe.getsockname()[1]
