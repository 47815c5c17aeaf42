"""A job array with a merge that runs when all its tasks have ended."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from rankwise import files, slurm
from rankwise.console import Progress
from rankwise.errors import UserError

FORMAT = 1


def submit(array: Path, merge: Path, scripts: Sequence[str], jobs_file: Path) -> list[str]:
    """Save the two scripts under these names, and queue both or neither. Their ids go into `jobs_file`."""
    for path, text in zip((array, merge), scripts, strict=True):
        files.write_atomic(path, text)
    job_ids = [slurm.submit(array)]
    try:
        files.write_json(jobs_file, {"format": FORMAT, "jobs": job_ids})
        # After any ending, so that a failed task gets named and no job is left pending for ever.
        job_ids.append(slurm.submit(merge, f"--dependency=afterany:{job_ids[0]}"))
        files.write_json(jobs_file, {"format": FORMAT, "jobs": job_ids})
    except BaseException:
        for job_id in job_ids:
            slurm.cancel(job_id)
        raise
    return job_ids


def wait(jobs_file: Path) -> None:
    started, ours = time.monotonic(), _job_ids(jobs_file)
    with Progress(1) as progress:
        while jobs := _live(ours):
            running = sum(job.state == "RUNNING" for job in jobs)
            progress.update(0, f"Jobs: {running} running, {len(jobs) - running} waiting")
            time.sleep(slurm.poll_pause(time.monotonic() - started))


def refuse_if_queued(jobs_file: Path, what: str) -> None:
    if jobs := sorted({job.id.partition("_")[0] for job in _live(_job_ids(jobs_file))}):
        raise UserError(
            f"{what} is queued or running on Slurm. Wait for it, or end it with `scancel {' '.join(jobs)}`."
        )


def _job_ids(jobs_file: Path) -> list[str]:
    try:
        return files.read_manifest(jobs_file, FORMAT).get("jobs", [])
    except (FileNotFoundError, NotADirectoryError):
        return []


def _live(ours: Sequence[str]) -> list[slurm.Queued]:
    if not ours or not shutil.which("squeue"):  # the folder may have been copied off the cluster
        return []
    return [job for job in slurm.queue().values() if job.id.partition("_")[0] in ours]
