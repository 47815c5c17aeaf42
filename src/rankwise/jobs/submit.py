"""Queueing a job on Slurm: every check that a login node can make, then the folder, then sbatch."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rankwise import slurm
from rankwise.core import files, lock
from rankwise.core.console import log
from rankwise.errors import UserError, ignore
from rankwise.jobs import queued
from rankwise.jobs.scripts import SubmitOptions
from rankwise.slurm import env, script
from rankwise.slurm.pending import foresee_obstacle
from rankwise.slurm.trial import try_script
from rankwise.store.array_job import ArrayFolder
from rankwise.store.folder import JobFolder
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.task import MERGE
from rankwise.verdict import CauseId

# sbatch also takes the start of a long option.
CLUSTERS_OPTION = re.compile(r"""^#SBATCH(?: .*)? (?:--clusters?[= ]|-M)\s*["']?([^\s"']+)""", re.MULTILINE)


@dataclass(frozen=True)
class JobSpec:
    """A job that has passed its checks, and of which nothing is written yet."""

    scripts: list[str]  # one for a single job; for an array, that of its tasks and that of its merge
    set_up: Callable[[], None] | None  # writes the job's folder; None if the job has finished already
    ranks: int = 1
    cpu_only: bool = False
    merge_in_task: bool = False  # the site allows only one more job, so an array's only task also runs the merge


@dataclass(frozen=True)
class SubmitResult:
    scripts: list[str]
    job_ids: list[str] = field(default_factory=list)  # empty for a dry run, and for a job that has finished already


def submit(folder: SingleJobFolder | ArrayFolder, options: SubmitOptions, check: Callable[[], JobSpec]) -> SubmitResult:
    """Queue the job that `check` describes. A refusal, by us or by Slurm, leaves no new job behind."""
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
        scripts = spec.scripts[:1] if spec.merge_in_task else spec.scripts
        estimate = try_scripts(options, folder.path.absolute(), scripts, cpu_only=spec.cpu_only)
        with undo_if_refused(folder):
            spec.set_up()
            folder.logs.mkdir(exist_ok=True)
            if isinstance(folder, SingleJobFolder):
                job_ids = _queue_single_job(folder, spec)
            else:
                job_ids = _queue_array(folder, spec)
    if estimate:
        log.info(f"Slurm expects it {estimate}.")
    return SubmitResult(spec.scripts, job_ids)


@contextmanager
def undo_if_refused(folder: JobFolder) -> Iterator[None]:
    """Remove what the block has added to the folder of a new job, if Slurm refuses the job after all.

    A trial does not show every refusal, as when the nodes are drained. The caller holds the lock.
    """
    was_job = folder.is_job()
    before = set(folder.path.iterdir())
    try:
        yield
    except UserError:
        after = set(folder.path.iterdir())
        if not was_job and before <= after:  # otherwise earlier work may have been moved into a new subfolder
            for path in after - before:
                _remove(path)
        raise


def _remove(path: Path) -> None:
    with ignore(OSError):  # the refusal is the error to report
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def try_scripts(options: SubmitOptions, folder: Path, scripts: Sequence[str], *, cpu_only: bool = False) -> str:
    """Refuse the scripts if Slurm would. Return Slurm's estimate of when the first one starts."""
    _check_cluster(scripts)
    _check_partition(options, cpu_only)
    if folder.is_relative_to("/tmp") and "SLURM_CONF" not in os.environ:
        log.warning(f"{folder} is under /tmp, which compute nodes seldom share with this one.")
    trial_file = folder / ".trial.sbatch"
    answers = []
    try:
        for text in scripts:
            files.write_atomic(trial_file, text)
            answers.append(try_script(trial_file))
    finally:
        trial_file.unlink(missing_ok=True)
    if any(answer.lacks_nodes for answer in answers):
        log.warning("The nodes that this job needs are out of service now, so it will wait. `sinfo -R` says why.")
    return answers[0].estimate


def submit_script(path: Path, *options: str) -> str:
    """Queue a script, and return its job id. If Slurm shows that it will never start the job, refuse it instead."""
    job_id = slurm.submit(path, *options)
    obstacle = None
    with ignore(UserError):  # the job is queued, so its id must be recorded in any case
        job = slurm.job(job_id, timeout=queued.SLURM_SECONDS)
        obstacle = foresee_obstacle(job) if job else None
    if obstacle is None:
        return job_id
    if not obstacle.is_limit:
        log.warning(str(obstacle))
        return job_id
    slurm.cancel(job_id)
    raise UserError(f"{obstacle} rankwise has taken the job out of the queue.", cause=CauseId.SLURM_REFUSED)


def _queue_single_job(folder: SingleJobFolder, spec: JobSpec) -> list[str]:
    files.write_atomic(folder.script_file, spec.scripts[0])
    folder.hold_file.unlink(missing_ok=True)
    job_id = submit_script(folder.script_file)
    folder.record_submission(job_id, spec.ranks)
    return [job_id]


def _queue_array(folder: ArrayFolder, spec: JobSpec) -> list[str]:
    """Queue both the array and its merge, or neither."""
    files.write_atomic(folder.array_script, spec.scripts[0])
    files.write_atomic(folder.merge_script, spec.scripts[1])
    array_id = submit_script(folder.array_script)
    job_ids = [array_id]
    try:
        folder.record_jobs(job_ids)
        if spec.merge_in_task:
            job_ids.append(f"{array_id}_0")
        else:
            # The merge runs after any ending, so that it can name a failed task and no job is left pending for ever.
            job_ids.append(submit_script(folder.merge_script, f"--dependency=afterany:{array_id}"))
        folder.record_jobs(job_ids)
        if folder.task(MERGE).log.is_symlink():  # it leads to the log of an earlier job that was shared
            folder.task(MERGE).log.unlink()
        for task in folder.children():
            task.path.mkdir(parents=True, exist_ok=True)
            job_id = job_ids[1] if task.key == MERGE else f"{array_id}_{task.index}"
            task.record_submission(job_id, ranks=1, shared=spec.merge_in_task)
    except BaseException:
        for job_id in reversed(job_ids):
            slurm.cancel(job_id)
        raise
    return job_ids


def _check_cluster(scripts: Sequence[str]) -> None:
    """Refuse to queue a job on another cluster than the one that squeue and scancel will ask."""
    asked = env.text("CLUSTERS")
    named = [name for text in scripts for name in CLUSTERS_OPTION.findall(text)]
    for name in filter(None, [asked, *named, os.environ.get("SBATCH_CLUSTERS")]):
        if "," in name or name == "all":
            raise UserError(
                f"The job may go to any of the clusters {name}, and rankwise can follow it on only one. Choose one "
                "with `export SLURM_CLUSTERS=NAME`, and name no other in the site file or in SBATCH_CLUSTERS."
            )
        if name != (asked or slurm.settings().get("ClusterName")):
            raise UserError(
                f"--clusters or SBATCH_CLUSTERS sends the job to the cluster {name}, where `status`, `stop` and "
                f"--wait would not find it. Run `export SLURM_CLUSTERS={name}` in each shell in which you use rankwise."
            )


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
