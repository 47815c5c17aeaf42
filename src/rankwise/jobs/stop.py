"""Stopping a job of any kind, from any machine that sees its folder."""

import time

from rankwise import slurm
from rankwise.core import lock
from rankwise.core.console import log
from rankwise.errors import UserError, ignore
from rankwise.jobs import queued
from rankwise.jobs.array_status import may_be_queued
from rankwise.jobs.status import statuses_of
from rankwise.jobs.wait import wait_for_array, wait_for_trials
from rankwise.store.array_job import ArrayFolder
from rankwise.store.events import WithdrawEvent
from rankwise.store.folder import JobFolder
from rankwise.store.run import RunFolder
from rankwise.store.single_job import SingleJobFolder

POLL_SECONDS = 0.2


def stop(folder: JobFolder, *, wait: bool) -> bool:
    """Make a job save and end, or take it out of the queue. Return False if it was neither running nor queued."""
    if isinstance(folder, SingleJobFolder):
        was_active = _stop_single_job(folder, wait)
        if isinstance(folder, RunFolder):
            was_active |= _stop_scoring(folder, wait)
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
    was_queued = _withdraw(folder)
    return was_queued or is_running or waits_in_sweep


def _withdraw(folder: SingleJobFolder) -> bool:
    """Take a job out of the queue, unless it is about to end by itself."""
    history = folder.history()
    if not history.submission:
        return False
    entry = slurm.queue().get(history.job_id or "")
    if entry is None:
        return False
    has_ended = history.last is not None and history.last.end is not None and not history.awaits_attempt
    if has_ended and entry.state in ("RUNNING", "COMPLETING"):  # its driver will see the hold file, and exit
        return False
    slurm.cancel(entry.id)
    folder.record(WithdrawEvent(job_id=entry.id))
    return True


def _stop_scoring(run: RunFolder, wait: bool) -> bool:
    task = run.scoring
    entries = []
    if task.script_file.exists():
        with ignore(slurm.Absent):
            entries = slurm.queued_with(task.script_file)
    for entry in entries:
        slurm.cancel(entry.id)
    is_running = task.is_running()
    if is_running:
        task.stop_file.touch()
        if wait:
            _wait_until_idle(task)
    return is_running or bool(entries)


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
    # The merge has the highest id. It goes first, or it would start when the array ends.
    for entry in sorted(entries, key=lambda entry: int(entry.id.partition("_")[0]), reverse=True):
        if entry.id not in saving:
            slurm.cancel(entry.id)


def _stop_trials(sweep: JobFolder, wait: bool) -> bool:
    is_running = sweep.is_running()
    if is_running:
        sweep.stop_file.touch()
    states = {status.path: status.state for status in statuses_of(sweep.children())}
    was_active = is_running
    for state in ("queued", "running"):  # the waiting trials first, or they would take the places of the others
        for trial in sweep.children():
            if states.get(trial.path) == state:
                stop(trial, wait=False)
                was_active = True
    for trial in sweep.children():
        if isinstance(trial, RunFolder):
            was_active |= _stop_scoring(trial, wait)
    if wait:
        wait_for_trials(sweep)
    return was_active


def _ask_to_stop(folder: JobFolder) -> None:
    with ignore(FileNotFoundError):  # it has just finished, and removed its work folder
        folder.stop_file.touch()
    log.info(f"Asked {folder.path} to save its work and stop.")


def _wait_until_idle(folder: JobFolder) -> None:
    while folder.is_running():
        time.sleep(POLL_SECONDS)
