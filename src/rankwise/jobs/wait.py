"""Waiting until a job is neither queued nor running."""

import sys
import time
from collections import Counter

from rankwise import slurm
from rankwise.core.console import Progress, log
from rankwise.core.files import LogFollower
from rankwise.errors import UserError
from rankwise.jobs import queued
from rankwise.jobs.states import ACTIVE, Status
from rankwise.jobs.status import statuses_of
from rankwise.store.array_job import ArrayFolder
from rankwise.store.folder import JobFolder
from rankwise.store.single_job import SingleJobFolder

LOG_SECONDS = 0.3
LAST_LINES_SECONDS = 1  # Slurm writes a job's last lines a moment after its end


def wait_for_job(folder: JobFolder) -> Status:
    """Wait for a job, and return its last status."""
    if isinstance(folder, SingleJobFolder):
        return _wait_for_single_job(folder)
    if not isinstance(folder, ArrayFolder):
        raise UserError(f"{folder.path} is a sweep, which has a status for each trial. Use ranking(wait=True).")
    wait_for_array(folder)
    while folder.is_running():  # on another machine, or in another terminal
        time.sleep(LOG_SECONDS)
    return statuses_of([folder])[0]


def _wait_for_single_job(folder: SingleJobFolder) -> Status:
    """Wait for a job through all its attempts, and copy its Slurm log to stderr meanwhile."""
    followers: dict[str, LogFollower] = {}
    last_news = time.monotonic()
    known_size = None
    next_check = 0.0
    announced = None
    while True:
        now = time.monotonic()
        size = folder.attempts_file.stat().st_size
        if size != known_size:  # the job has recorded an event
            known_size = size
            last_news = next_check = now
        if now >= next_check:
            next_check = now + slurm.poll_pause(now - last_news)
            (status,) = statuses_of([folder])
            if status.state == "queued" and announced != (status.job_id, status.reason):
                announced = (status.job_id, status.reason)
                log.info(f"Job {status.job_id} is queued ({status.reason}).")
        is_active = status.state in ACTIVE
        time.sleep(LOG_SECONDS if is_active else LAST_LINES_SECONDS)
        if status.job_id and status.job_id not in followers:
            followers[status.job_id] = LogFollower(folder.slurm_log(status.job_id))
        for follower in followers.values():
            print(follower.read_new(), end="", file=sys.stderr, flush=True)
        if not is_active:
            return status


def wait_for_array(folder: ArrayFolder) -> None:
    """Wait until all tasks and the merge have left Slurm's queue."""
    started = time.monotonic()
    with Progress(1) as progress:
        while True:
            job_ids = folder.job_ids()
            entries = queued.live_entries(job_ids)
            if not entries and folder.job_ids() == job_ids:  # otherwise a successor was queued meanwhile
                return
            running = sum(1 for entry in entries if entry.state == "RUNNING")
            progress.update(0, f"Jobs: {running} running, {len(entries) - running} waiting")
            time.sleep(slurm.poll_pause(time.monotonic() - started))


def wait_for_trials(sweep: JobFolder) -> None:
    """Wait until no trial of a sweep is queued or running, or waits for its turn in a local sweep."""
    started = time.monotonic()
    announced = None
    while True:
        is_running = sweep.is_running()
        counts = Counter(status.state for status in statuses_of(sweep.children()))
        if not is_running and not any(counts[state] for state in ACTIVE):
            return
        if counts != announced:
            announced = counts
            log.info(", ".join(f"{count} {state}" for state, count in sorted(counts.items())))
        time.sleep(slurm.poll_pause(time.monotonic() - started))
