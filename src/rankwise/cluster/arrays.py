"""A job array with a merge that runs when all its tasks have ended."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from rankwise import files, slurm
from rankwise.console import Progress
from rankwise.errors import UserError
from rankwise.jobsfile import read_jobs, write_jobs


def submit(array: Path, merge: Path, scripts: Sequence[str], jobs_file: Path) -> list[str]:
    """Save the two scripts under these names, and queue both or neither. Their ids go into `jobs_file`."""
    for path, text in zip((array, merge), scripts, strict=True):
        files.write_atomic(path, text)
    job_ids = [slurm.submit(array)]
    try:
        write_jobs(jobs_file, job_ids)
        # After any ending, so that a failed task gets named and no job is left pending for ever.
        job_ids.append(slurm.submit(merge, f"--dependency=afterany:{job_ids[0]}"))
        write_jobs(jobs_file, job_ids)
    except BaseException:
        for job_id in job_ids:
            slurm.cancel(job_id)
        raise
    return job_ids


def wait(jobs_file: Path) -> None:
    started, ours = time.monotonic(), read_jobs(jobs_file)
    with Progress(1) as progress:
        while jobs := _live(ours):
            running = sum(job.state == "RUNNING" for job in jobs)
            progress.update(0, f"Jobs: {running} running, {len(jobs) - running} waiting")
            time.sleep(slurm.poll_pause(time.monotonic() - started))


def cancel(jobs_file: Path) -> bool:
    """False if none was in the queue. The merge goes first, or it would start when the array ends."""
    ours = read_jobs(jobs_file)
    jobs = _ids(ours, among(ours, slurm.queue())) if ours else []  # without Slurm this raises: they may be running
    for job_id in reversed(jobs):
        slurm.cancel(job_id)
    return bool(jobs)


def refuse_if_queued(jobs_file: Path, what: str) -> None:
    ours = read_jobs(jobs_file)
    if jobs := _ids(ours, _live(ours)):
        raise UserError(
            f"{what} is queued or running on Slurm. "
            f"Wait for it, or end it with `rankwise stop` or `scancel {' '.join(jobs)}`."
        )


def among(ours: Sequence[str], queue: Mapping[str, slurm.Queued]) -> list[slurm.Queued]:
    return [job for job in queue.values() if job.id.partition("_")[0] in ours]


def _ids(ours: Sequence[str], jobs: Sequence[slurm.Queued]) -> list[str]:
    live = {job.id.partition("_")[0] for job in jobs}
    return [job_id for job_id in ours if job_id in live]


def _live(ours: Sequence[str]) -> list[slurm.Queued]:
    try:
        return among(ours, slurm.queue()) if ours else []
    except slurm.Absent:  # the folder has been moved off the cluster
        return []
