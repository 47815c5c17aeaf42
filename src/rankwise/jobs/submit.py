"""Queueing a job on Slurm: every check that a login node can make, then the folder, then sbatch."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rankwise import slurm
from rankwise.core import files, lock
from rankwise.core.console import log
from rankwise.errors import UserError
from rankwise.jobs import queued
from rankwise.jobs.scripts import SubmitOptions
from rankwise.slurm import script
from rankwise.store.array_job import ArrayFolder
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.task import MERGE


@dataclass(frozen=True)
class JobSpec:
    """A job that has passed its checks, and of which nothing is written yet."""

    scripts: list[str]  # one for a single job; for an array, that of its tasks and that of its merge
    set_up: Callable[[], None] | None  # writes the job's folder; None if the job has finished already
    ranks: int = 1
    cpu_only: bool = False


@dataclass(frozen=True)
class SubmitResult:
    scripts: list[str]
    job_ids: list[str] = field(default_factory=list)  # empty for a dry run, and for a job that has finished already


def submit(folder: SingleJobFolder | ArrayFolder, options: SubmitOptions, check: Callable[[], JobSpec]) -> SubmitResult:
    """Queue the job that `check` describes. A refusal, by us or by Slurm, leaves the folder as it was."""
    script.time_limit(options.site, options.seconds)
    if options.dry_run:
        return SubmitResult(check().scripts)
    if isinstance(folder, SingleJobFolder):
        known_job = folder.history().job_id
        queued.ensure_not_queued(folder, slurm.queue())
        claim = lock.claim(folder.path)
    else:
        claim = queued.claim(folder)
    with claim:  # the job's driver waits for this lock too, so it finds the folder complete
        if isinstance(folder, SingleJobFolder) and folder.history().job_id != known_job:
            queued.ensure_not_queued(folder)  # another submission had the lock before us
        spec = check()
        if spec.set_up is None:
            return SubmitResult(spec.scripts)
        estimate = try_scripts(options, folder.path.absolute(), spec.scripts, cpu_only=spec.cpu_only)
        spec.set_up()
        folder.logs.mkdir(exist_ok=True)
        if isinstance(folder, SingleJobFolder):
            job_ids = _queue_single_job(folder, spec)
        else:
            job_ids = _queue_array(folder, spec)
    if estimate:
        log.info(f"Slurm expects it {estimate.partition(' using ')[0]}.")
    return SubmitResult(spec.scripts, job_ids)


def try_scripts(options: SubmitOptions, folder: Path, scripts: Sequence[str], *, cpu_only: bool = False) -> str:
    """Refuse the scripts if Slurm would. Return Slurm's estimate of when the first one starts."""
    _check_partition(options, cpu_only)
    if folder.is_relative_to("/tmp") and "SLURM_CONF" not in os.environ:
        log.warning(f"{folder} is under /tmp, which compute nodes seldom share with this one.")
    trial_file = folder / ".trial.sbatch"
    estimates = []
    try:
        for text in scripts:
            files.write_atomic(trial_file, text)
            estimates.append(slurm.check(trial_file))
    finally:
        trial_file.unlink(missing_ok=True)
    return estimates[0]


def _queue_single_job(folder: SingleJobFolder, spec: JobSpec) -> list[str]:
    files.write_atomic(folder.script_file, spec.scripts[0])
    folder.hold_file.unlink(missing_ok=True)
    job_id = slurm.submit(folder.script_file)
    folder.record_submission(job_id, spec.ranks)
    return [job_id]


def _queue_array(folder: ArrayFolder, spec: JobSpec) -> list[str]:
    """Queue both the array and its merge, or neither."""
    files.write_atomic(folder.array_script, spec.scripts[0])
    files.write_atomic(folder.merge_script, spec.scripts[1])
    job_ids = [slurm.submit(folder.array_script)]
    try:
        folder.record_jobs(job_ids)
        # The merge runs after any ending, so that it can name a failed task and no job is left pending for ever.
        job_ids.append(slurm.submit(folder.merge_script, f"--dependency=afterany:{job_ids[0]}"))
        folder.record_jobs(job_ids)
        for task in folder.children():
            task.path.mkdir(parents=True, exist_ok=True)
            task.record_submission(job_ids[1] if task.key == MERGE else f"{job_ids[0]}_{task.index}", ranks=1)
    except BaseException:
        for job_id in reversed(job_ids):
            slurm.cancel(job_id)
        raise
    return job_ids


def _check_partition(options: SubmitOptions, cpu_only: bool) -> None:
    """Refuse a job that is too long for its partition. Most sites accept one, and leave it pending for ever."""
    site = options.site.for_cpu_jobs() if cpu_only else options.site
    partition = slurm.partitions().get(site.partition or "")
    if partition is None:  # no partition, a list of partitions, or one that sbatch will refuse
        return
    seconds = script.time_limit(site, options.seconds)
    if seconds and partition.max_seconds and seconds > partition.max_seconds and not site.qos:
        raise UserError(
            f"Partition {partition.name} allows {slurm.format_time(partition.max_seconds)}, and the job asks for "
            f"{slurm.format_time(seconds)}. Lower --time or the site's max_time: the job resumes after each limit."
        )
    if not partition.up:
        log.warning(f"Partition {partition.name} is not up, so the job will wait until it is.")
