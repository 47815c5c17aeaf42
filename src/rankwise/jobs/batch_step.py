"""What every batch script runs: a driver for the job's folder, or for each folder that shares the job."""

import signal
from dataclasses import replace
from pathlib import Path

from rankwise import slurm
from rankwise.core.console import log, signed, warn_signed
from rankwise.core.guard import FolderLost
from rankwise.core.processes import handle_signals
from rankwise.doctor.render import render
from rankwise.errors import UserError
from rankwise.jobs import turns
from rankwise.jobs.allocation import Allocation
from rankwise.jobs.own_folder import hold_job
from rankwise.jobs.slurm_driver import Driver, DriverOptions
from rankwise.jobs.successor import submit_successor
from rankwise.slurm import env
from rankwise.store.array_job import ArrayFolder
from rankwise.store.kinds import find_job
from rankwise.store.run import RunFolder
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.task import TaskFolder, TaskOwner
from rankwise.verdict import CauseId, Verdict


def drive(out: Path, task_key: str | None, options: DriverOptions) -> int:
    """Run the job in `out`, or one of its tasks. Return the batch script's exit status."""
    folder: SingleJobFolder = RunFolder(out)
    if task_key is not None:
        owner = find_job(out)
        if isinstance(owner, ArrayFolder) and owner.is_finished():
            return 0
        if isinstance(owner, TaskOwner):
            folder = owner.task(task_key)
    if not folder.script_file.is_file():
        fix = "Submit with rankwise, and give an --out that the compute nodes can see."
        log.error(signed(render(Verdict(CauseId.MISSING_LOG_DIR, f"{out} is not a submitted job.", fix))))
        return 2
    allocation = Allocation()
    with handle_signals((signal.SIGTERM, signal.SIGUSR1), allocation.signals.add):
        _wait_for_submission(folder, allocation)
        if turns.is_shared(folder, allocation.job_id):
            return _take_turns(folder, options, allocation)
        return _run_driver(folder, options, allocation)


def _run_driver(folder: SingleJobFolder, options: DriverOptions, allocation: Allocation) -> int:
    try:
        with hold_job(folder):
            return Driver(folder, options, allocation).run()
    except FolderLost as error:
        assert error.verdict
        log.error(signed(render(error.verdict)))
        return 1


def _wait_for_submission(folder: SingleJobFolder, allocation: Allocation) -> None:
    """Wait for the command that queued this job: it holds a lock until it has recorded the job's id."""
    if isinstance(folder, TaskFolder):
        if isinstance(folder.owner, ArrayFolder):
            allocation.wait_for_lock(folder.owner.path)
    elif env.in_array():  # a sweep's trial
        allocation.wait_for_lock(folder.path.parent)
    else:
        allocation.wait_for_lock(folder.path)


def _take_turns(first: SingleJobFolder, options: DriverOptions, allocation: Allocation) -> int:
    """Work on each folder that shares the job. A folder that fails does not keep the others from their turn."""
    job_id = allocation.job_id
    status = 0
    has_worked = False
    for folder in turns.folders_of(job_id, first):
        if not turns.needs_job(folder, job_id):  # it was stopped while it waited
            continue
        if has_worked and allocation.is_time_up(folder):
            return max(status, _return_to_queue(folder, allocation))
        log.info(f"rankwise: this job now works on {folder.path.name}.")
        folder.link_slurm_log(job_id, first.slurm_log(job_id))
        own_options = replace(options, command=turns.adapt_command(options.command, folder))
        status = max(status, _run_driver(folder, own_options, allocation))
        has_worked = True
        if allocation.is_taken_away or allocation.is_leaving:
            break
    return status


def _return_to_queue(next_folder: SingleJobFolder, allocation: Allocation) -> int:
    """Leave the nodes between two turns, and return the exit status."""
    log.info(f"rankwise: the time limit is near, so {next_folder.path.name} goes back to the queue.")
    job = allocation.ask_slurm()
    if job is None or job.requeue:
        try:
            slurm.requeue(allocation.job_id)
            return 0
        except UserError as error:
            warn_signed(str(error))
    waiting = turns.folders_of(allocation.job_id, next_folder)
    try:
        turns.pass_on(waiting, submit_successor(next_folder, allocation.job_id, job))
    except (UserError, OSError) as error:
        log.error(signed(f"No successor could be queued: {error} Run the same command to resume."))
        return 1
    return 0
