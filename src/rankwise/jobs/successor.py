"""Submitting a successor: a new Slurm job that resumes the work of a job that may not be requeued."""

import re
from collections.abc import Sequence

from rankwise import slurm
from rankwise.jobs import queued
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.sweep import SweepFolder
from rankwise.store.task import TaskFolder

SLOT_NAME = re.compile(r".*\.slot[0-9]+")


def submit_successor(
    folder: SingleJobFolder, job_id: str, job: slurm.SlurmJob | None, excluded_nodes: Sequence[str] = ()
) -> str:
    """Queue the folder's script to run after the job `job_id`, and return the new id. `job` is Slurm's record of it."""
    options = _order_options(folder, job_id, job)
    excluded = [*(job.excluded if job else []), *excluded_nodes]
    if excluded:
        options.append(f"--exclude={','.join(excluded)}")
    if isinstance(folder, TaskFolder) and folder.index is not None:  # the script is that of the whole array
        array_id = slurm.submit(folder.script_file, *options, f"--array={folder.index}")
        return f"{array_id}_{folder.index}"
    return slurm.submit(folder.script_file, *options)


def _order_options(folder: SingleJobFolder, job_id: str, job: slurm.SlurmJob | None) -> list[str]:
    """Return the options that say when the successor may start.

    Slurm keeps to a sweep's --max-parallel only within an array, and a successor is not part of it. So successors
    wait for the sweep's arrays, and share that many names. With `singleton`, one job of each name runs at a time.
    """
    if job and job.max_parallel:
        slot = int(job_id.partition("_")[2]) % job.max_parallel
        earlier = ":".join(_live_arrays(folder) or [job_id])
        return [f"--job-name={job.name}.slot{slot}", f"--dependency=afterany:{earlier},singleton"]
    if job and SLOT_NAME.fullmatch(job.name):
        return [f"--job-name={job.name}", f"--dependency=afterany:{job_id},singleton"]
    return [f"--dependency=afterany:{job_id}"]


def _live_arrays(trial: SingleJobFolder) -> list[str]:
    """Return the ids of the job arrays of the trial's sweep that have not ended."""
    job_ids = [other.history().job_id or "" for other in SweepFolder(trial.path.parent).children()]
    entries = queued.live_entries([job_id for job_id in job_ids if "_" in job_id])
    return sorted({entry.id.partition("_")[0] for entry in entries})
