"""Waiting until a job is neither queued nor running."""

import shlex
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from rankwise.core import guard
from rankwise.core.console import Progress, log, safe_to_show
from rankwise.core.files import LogFollower
from rankwise.doctor.logs.read import ESCAPES
from rankwise.doctor.slurm_job import diagnose_obstacle
from rankwise.errors import JobFailed
from rankwise.jobs.array_status import may_be_queued
from rankwise.jobs.poller import QueuePoller
from rankwise.jobs.states import ACTIVE, Status
from rankwise.jobs.status import needs_slurm
from rankwise.slurm.pending import find_obstacle, first_obstacle
from rankwise.store.array_job import ArrayFolder
from rankwise.store.folder import JobFolder
from rankwise.store.single_job import SingleJobFolder

READ_SECONDS = 0.3
READING_SHARE = 0.05  # of the time; the folders of a large sweep take long to read, on a file system that all share
MAX_READ_SECONDS = 10
LAST_LINES_SECONDS = 1  # Slurm writes a job's last lines a moment after its end
WAITS_FOR_OTHER_JOBS = ("Dependency", "JobArrayTaskLimit")


def wait_for_job(folder: JobFolder) -> Status:
    """Wait for a job, and return its last status. Raise JobFailed if Slurm will never start it."""
    if isinstance(folder, SingleJobFolder):
        return _wait_for_single_job(folder)
    assert isinstance(folder, ArrayFolder)  # a sweep has `wait_for_trials`
    poller = QueuePoller()
    _wait_for_array(folder, poller)
    return poller.statuses([folder])[0]


def wait_for_array(folder: ArrayFolder) -> None:
    """Wait until all tasks and the merge have ended."""
    _wait_for_array(folder, QueuePoller())


def wait_for_trials(sweep: JobFolder) -> None:
    """Wait until no trial of a sweep is queued or running, or waits for its turn in a local sweep."""
    poller = QueuePoller()
    obstacles = _Obstacles(sweep, poller)
    announced = None
    for _ in _readings(sweep):
        is_running = sweep.is_running()
        trials = sweep.children()
        statuses = poller.statuses(trials)
        active = [status for status in statuses if status.state in ACTIVE]
        if not (is_running or active or _may_go_on(trials, poller)):
            return
        counts = Counter(status.state for status in statuses)
        if counts != announced:
            announced = counts
            log.info(", ".join(f"{count} {state}" for state, count in sorted(counts.items())))
        obstacles.check([status.job_id for status in active if status.job_id])


def _wait_for_single_job(folder: SingleJobFolder) -> Status:
    """Wait for a job through all its attempts, and copy its Slurm log to stderr meanwhile."""
    poller = QueuePoller()
    obstacles = _Obstacles(folder, poller)
    followers: dict[str, LogFollower] = {}
    announced = None
    for _ in _readings(folder):
        (status,) = poller.statuses([folder])
        if status.state == "queued" and announced != (status.job_id, status.reason):
            announced = (status.job_id, status.reason)
            log.info(f"Job {status.job_id} is queued ({status.reason}).")
        has_ended = status.state not in ACTIVE and not _may_go_on([folder], poller)
        if has_ended:
            _wait_for_last_lines(folder)
        if status.job_id and status.job_id not in followers:
            followers[status.job_id] = LogFollower(folder.slurm_log(status.job_id))
        for follower in followers.values():
            print(_as_plain_text(follower.read_new()), end="", file=sys.stderr, flush=True)
        if has_ended:
            break
        obstacles.check([status.job_id or ""])
    return status


def _as_plain_text(output: str) -> str:
    """Return a job's output without colours and secrets, and with only the last drawing of each progress bar."""
    lines = ESCAPES.sub("", output).split("\n")
    return safe_to_show("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines))


def _wait_for_last_lines(folder: SingleJobFolder) -> None:
    deadline = time.monotonic() + LAST_LINES_SECONDS
    while folder.history().submission and not folder.history().released and time.monotonic() < deadline:
        time.sleep(LAST_LINES_SECONDS / 10)


def _wait_for_array(folder: ArrayFolder, poller: QueuePoller) -> None:
    obstacles = _Obstacles(folder, poller)
    with Progress(1) as progress:
        for _ in _readings(folder):
            if not _has_jobs(folder, poller):
                break
            job_ids = folder.job_ids()
            entries = poller.entries(job_ids)
            running = sum(1 for entry in entries if entry.state == "RUNNING")
            progress.update(0, f"Jobs: {running} running, {len(entries) - running} waiting")
            obstacles.check(job_ids)
    while folder.is_running():  # in the merge, on another machine, or in another terminal
        time.sleep(READ_SECONDS)


def _has_jobs(folder: ArrayFolder, poller: QueuePoller) -> bool:
    """Tell whether one of the array's Slurm jobs may still work in its folder."""
    if not folder.job_ids():
        return False
    poller.queue([folder])
    if poller.is_absent:  # the folder has been moved off the cluster
        return False
    if poller.is_silent:
        return may_be_queued(folder) or any(task.is_running() for task in folder.children())
    return bool(poller.entries(folder.job_ids())) or poller.has_missed([folder])


def _may_go_on(folders: Sequence[JobFolder], poller: QueuePoller) -> bool:
    """Tell whether a job that looks ended may only be between two attempts, while Slurm does not answer."""
    return poller.is_silent and not poller.is_absent and any(map(needs_slurm, folders))


def _readings(folder: JobFolder) -> Iterator[None]:
    """Yield whenever it is time to read the folder again. Raise if it is moved, since it may then be another job's."""
    with guard.hold(folder.path):
        while True:
            guard.check(folder.path)
            started = time.thread_time()
            yield
            seconds = time.thread_time() - started  # without the wait for Slurm's answer
            time.sleep(min(max(seconds / READING_SHARE, READ_SECONDS), MAX_READ_SECONDS))


class _Obstacles:
    """Tells the user of jobs that will not start, and ends a wait that would last for ever."""

    def __init__(self, folder: JobFolder, poller: QueuePoller) -> None:
        self._folder = folder
        self._poller = poller
        self._announced: set[str] = set()

    def check(self, job_ids: Sequence[str]) -> None:
        entries = self._poller.entries(job_ids)
        blocked = [entry for entry in entries if find_obstacle(entry)]
        obstacle = first_obstacle(blocked)
        if obstacle is None:
            return
        others = [entry for entry in entries if not find_obstacle(entry)]
        if not obstacle.is_hold and all(entry.reason in WAITS_FOR_OTHER_JOBS for entry in others):
            stop = f"It is still in the queue. `rankwise stop {shlex.quote(str(self._folder.path))}` takes it out."
            raise JobFailed(f"{obstacle} {stop}", diagnose_obstacle(obstacle))
        if blocked[0].reason not in self._announced:
            self._announced.add(blocked[0].reason)
            log.warning(str(obstacle))
