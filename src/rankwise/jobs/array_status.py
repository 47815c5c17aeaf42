"""The status of a job that is an array of tasks, such as a lens fit or tokenizing."""

import os
from dataclasses import replace

from rankwise import slurm
from rankwise.jobs.queued import Queue, entries_of
from rankwise.jobs.single_status import running_reason
from rankwise.jobs.states import ACTIVE, Reason, State, Status, plain_status
from rankwise.slurm.pending import first_obstacle
from rankwise.store.array_job import ArrayAttempt, ArrayFolder
from rankwise.store.events import EndState
from rankwise.store.task import MERGE
from rankwise.verdict import CauseId


def status(folder: ArrayFolder, queue: Queue | None) -> Status:
    """Return the job's status. `queue` is None if Slurm has not answered."""
    jobs = folder.submitted_jobs()
    entries = [entry for entry in entries_of(folder.job_ids(), queue or {}) if entry.state != "COMPLETING"]
    is_running = folder.is_running()  # before the attempt is read: a job records its end, and then unlocks
    attempt = folder.attempt()
    if is_running and not folder.is_finished():
        state: State = "running"
        reason = _suspected_hang(folder)
    else:
        state, reason = _recorded_state(folder, attempt) or _state_without_end(folder, attempt, queue, entries)

    found = replace(plain_status(folder.path, folder.kind, state, reason), job_id=jobs[0] if jobs else None)
    limits = [entry.seconds_left for entry in entries if entry.state == "RUNNING" and entry.seconds_left is not None]
    if limits and state == "running":
        found = replace(found, job_seconds_left=min(limits))
    obstacle = first_obstacle(entries)
    if obstacle and state in ACTIVE:
        found = replace(found, obstacle=str(obstacle))
    if attempt and attempt.total:
        found = replace(found, step=attempt.total - sum(folder.units_left(attempt)), steps=attempt.total)
    return found


def may_be_queued(folder: ArrayFolder) -> bool:
    """Tell whether the job was submitted, and has recorded no end."""
    return bool(folder.submitted_jobs()) and _recorded_state(folder, folder.attempt()) is None


def _recorded_state(folder: ArrayFolder, attempt: ArrayAttempt | None) -> tuple[State, str] | None:
    if folder.is_finished():
        return "finished", ""
    ending = attempt.ending if attempt else None
    if folder.stop_file.exists() or ending is EndState.STOPPED:
        return "stopped", ""
    if attempt and ending is EndState.FAILED:
        return "failed", attempt.verdict.cause if attempt.verdict else ""
    return None


def _state_without_end(
    folder: ArrayFolder, attempt: ArrayAttempt | None, queue: Queue | None, entries: list[slurm.QueueEntry]
) -> tuple[State, str]:
    jobs = folder.submitted_jobs()
    if not jobs:
        return ("failed", Reason.KILLED) if attempt else ("stopped", Reason.UNFINISHED)
    if queue is None or folder.jobs_file.stat().st_uid != os.getuid():  # the queue lists only the user's own jobs
        return "queued", Reason.UNCONFIRMED
    if any(entry.state == "RUNNING" for entry in entries):
        return "running", _suspected_hang(folder)
    if entries:
        merge_id = folder.task(MERGE).history().job_id or jobs[-1]
        first = min(entries, key=lambda entry: entry.id == merge_id)  # the merge only waits for the others
        return "queued", first.reason or first.state.lower()
    return _state_after_queue(folder)


def _state_after_queue(folder: ArrayFolder) -> tuple[State, str]:
    """Return the state of a job whose Slurm jobs have all ended. The merge was the last of them."""
    merge = folder.task(MERGE)
    last = merge.history().last
    if last and last.state is EndState.STOPPED:
        return "stopped", last.cause or ""
    if last and last.cause:
        return "failed", last.cause
    merge_has_run = merge.log.exists() and merge.log.stat().st_mtime >= folder.jobs_file.stat().st_mtime
    return ("failed", Reason.MERGE_FAILED) if merge_has_run else ("stopped", Reason.LEFT_QUEUE)


def _suspected_hang(folder: ArrayFolder) -> str:
    attempt = folder.attempt()
    if attempt and attempt.verdict and attempt.verdict.cause is CauseId.RANK_STALLED:  # it could not be ended
        return f"hangs? {attempt.verdict.cause}"
    reasons = (running_reason(task.history().last) for task in folder.children())
    return next(filter(None, reasons), "")
