"""Stopping a job of any kind, from any machine that sees its folder."""

import time
from collections.abc import Sequence

from rankwise import slurm
from rankwise.core import lock
from rankwise.core.console import log
from rankwise.errors import UserError, ignore
from rankwise.jobs import queued, turns
from rankwise.jobs.array_status import may_be_queued
from rankwise.jobs.single_status import is_over
from rankwise.jobs.states import ACTIVE
from rankwise.jobs.status import statuses_of
from rankwise.jobs.wait import wait_for_array, wait_for_trials
from rankwise.store.array_job import ArrayFolder
from rankwise.store.events import WithdrawEvent
from rankwise.store.folder import JobFolder
from rankwise.store.history import History
from rankwise.store.run import RunFolder
from rankwise.store.single_job import SingleJobFolder

POLL_SECONDS = 0.2


def stop(folder: JobFolder, *, wait: bool) -> bool:
    """Make a job save and end, or take it out of the queue. Return False if it was neither running nor queued."""
    if isinstance(folder, SingleJobFolder):
        was_active = _stop_single_job(folder, wait)
        if isinstance(folder, RunFolder):
            was_active |= _stop_scoring([folder], wait)
        return was_active
    if isinstance(folder, ArrayFolder):
        return _stop_array(folder, wait)
    return _stop_trials(folder, wait)


def _stop_single_job(folder: SingleJobFolder, wait: bool) -> bool:
    is_running = folder.is_running() and statuses_of([folder])[0].state == "running"
    has_had_turn = bool(folder.events()) or folder.hold_file.exists()
    waits_in_sweep = not has_had_turn and lock.is_claimed(folder.path.resolve().parent)
    if folder.history().submission or waits_in_sweep:
        folder.hold_file.touch()  # from now on, its driver or its sweep starts nothing more
    if is_running:
        _ask_to_stop(folder)
        if not wait:
            return True
        _wait_until_idle(folder)
    was_queued = _withdraw([folder])
    return was_queued or is_running or waits_in_sweep


def _withdraw(folders: Sequence[SingleJobFolder]) -> bool:
    """Take jobs out of the queue, unless they are about to end by themselves. Tell whether there was any."""
    histories = {folder: folder.history() for folder in folders}
    submitted = {folder: history for folder, history in histories.items() if history.submission}
    if not submitted:
        return False
    queue = slurm.queue()
    withdrawn = {}
    for folder, history in submitted.items():
        entry = queue.get(history.job_id or "")
        if entry and _needs_withdrawal(history, entry):
            withdrawn[folder] = entry.id
    leaving = {folder.path.resolve() for folder in withdrawn}
    one_folder_of_job = {job_id: folder for folder, job_id in withdrawn.items()}
    unneeded = []
    for job_id, folder in one_folder_of_job.items():
        if all(other.path.resolve() in leaving for other in turns.others_of(job_id, folder)):
            unneeded.append(job_id)
    slurm.cancel(*unneeded)
    for folder, job_id in withdrawn.items():
        folder.record(WithdrawEvent(job_id=job_id))
    return bool(withdrawn)


def _needs_withdrawal(history: History, entry: slurm.QueueEntry) -> bool:
    if history.released or (history.shares_job and is_over(history)):
        return False
    has_ended = history.last is not None and history.last.end is not None and not history.awaits_attempt
    is_exiting = has_ended and entry.state in ("RUNNING", "COMPLETING")  # its driver will see the hold file
    return not is_exiting


def _stop_scoring(runs: Sequence[RunFolder], wait: bool) -> bool:
    tasks = [run.scoring for run in runs]
    job_ids: list[str] = []
    with ignore(slurm.Absent):
        job_ids += slurm.queued_with(*(task.script_file for task in tasks if task.script_file.exists()))
    slurm.cancel(*job_ids)
    running = [task for task in tasks if task.is_running()]
    for task in running:
        task.stop_file.touch()
    if wait:
        for task in running:
            _wait_until_idle(task)
    return bool(running or job_ids)


def _stop_array(folder: ArrayFolder, wait: bool) -> bool:
    is_running = folder.is_running()
    job_ids = [] if folder.is_finished() else folder.job_ids()
    try:
        entries = queued.entries_of(job_ids, slurm.queue()) if job_ids else []
    except UserError:  # Slurm cannot be asked, but the tasks still see the files
        if may_be_queued(folder):
            _ask_to_stop(folder)
            _withdraw_tasks(folder, [])
        raise
    if not (is_running or entries):
        return False
    _ask_to_stop(folder)
    _withdraw_tasks(folder, entries)
    if wait:
        _wait_until_idle(folder)
        _withdraw_tasks(folder, queued.live_entries(folder.job_ids()))  # a submission may have had the lock
        wait_for_array(folder)
    return True


def _withdraw_tasks(folder: ArrayFolder, entries: list[slurm.QueueEntry]) -> None:
    """Ask the tasks that are running to save, and cancel the other jobs."""
    saving = set()
    for task in folder.children():
        if not task.is_job():
            continue
        task.hold_file.touch()
        if task.is_running():
            task.stop_file.touch()
            saving.add(task.history().job_id)
    job_ids = [entry.id for entry in entries if entry.id not in saving]
    merge_ids = [job_id for job_id in job_ids if "_" not in job_id]
    slurm.cancel(*merge_ids)  # first, or the merge would start when the array ends
    slurm.cancel(*(job_id for job_id in job_ids if job_id not in merge_ids))


def _stop_trials(sweep: JobFolder, wait: bool) -> bool:
    is_running = sweep.is_running()
    if is_running:
        sweep.stop_file.touch()
    trials = [trial for trial in sweep.children() if isinstance(trial, RunFolder)]
    states = {status.path: status.state for status in statuses_of(trials)}
    active = [trial for trial in trials if states.get(trial.path) in ACTIVE]
    for trial in active:  # first, or the waiting trials would take the places of the others
        if trial.history().submission:
            trial.hold_file.touch()
    saving = [trial for trial in active if states[trial.path] == "running" and trial.is_running()]
    for trial in saving:
        _ask_to_stop(trial)
    _withdraw([trial for trial in active if trial not in saving])
    was_scored = _stop_scoring(trials, wait)
    if wait:
        wait_for_trials(sweep)
    return is_running or bool(active) or was_scored


def _ask_to_stop(folder: JobFolder) -> None:
    with ignore(FileNotFoundError):  # it has just finished, and removed its work folder
        folder.stop_file.touch()
    log.info(f"Asked {folder.path} to save its work and stop.")


def _wait_until_idle(folder: JobFolder) -> None:
    while folder.is_running():
        time.sleep(POLL_SECONDS)
