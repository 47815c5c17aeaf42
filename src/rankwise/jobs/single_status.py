"""The status of a run, of a third-party job or of a task."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankwise import slurm
from rankwise.core import files
from rankwise.core.validation import fits
from rankwise.errors import ignore
from rankwise.jobs.queued import Queue
from rankwise.jobs.states import ACTIVE, Reason, State, Status, plain_status
from rankwise.jobs.step_time import measure_step_seconds
from rankwise.slurm.pending import find_obstacle
from rankwise.slurm.script import SCRIPT_FAILED
from rankwise.store.events import EndState
from rankwise.store.history import Attempt, History
from rankwise.store.run import RunFolder
from rankwise.store.single_job import SingleJobFolder


def status(folder: SingleJobFolder, queue: Queue | None) -> Status:
    """Return the job's status. `queue` is None if Slurm has not answered."""
    history = folder.history()
    state, reason = _state(folder, history, queue)
    attempts = [str(attempt.cause or attempt.state or Reason.KILLED) for attempt in history.attempts]
    if state == "running" and history.last and history.last.state is None and not history.awaits_attempt:
        attempts[-1] = "running"
    found = replace(plain_status(folder.path, "run", state, reason), job_id=history.job_id, attempts=attempts)
    entry = _entry(history, queue)
    if entry and state == "running":
        found = replace(found, job_seconds_left=entry.seconds_left)
    if entry and state == "queued":
        found = replace(found, obstacle=str(find_obstacle(entry) or ""))
    if isinstance(folder, RunFolder) and folder.is_training_run():
        found = _add_training_progress(found, folder, history)
    return found


def is_over(history: History) -> bool:
    """Tell whether the events alone show that no attempt is running or will follow."""
    if history.withdrawn or history.released:
        return True
    last = history.last
    if history.awaits_attempt or last is None:
        return False
    if not history.submission:
        return last.state is not None
    if last.recovery:
        return True
    # The driver may still act on an end, unless our own training has finished.
    return last.state is EndState.FINISHED and last.end is not None and last.end.step is not None


def running_reason(attempt: Attempt | None) -> str:
    """Return the suspected cause of a hang, or "" if the attempt seems well."""
    if attempt and attempt.suspected_hang:
        return f"hangs? {attempt.suspected_hang.cause}"
    return ""


def _entry(history: History, queue: Queue | None) -> slurm.QueueEntry | None:
    if queue is None or history.job_id is None:
        return None
    return queue.get(history.job_id)


def _state(folder: SingleJobFolder, history: History, queue: Queue | None) -> tuple[State, str]:
    if history.withdrawn:
        return "stopped", ""
    if not is_over(history):
        active = _state_in_queue(history, _entry(history, queue)) or _state_outside_queue(folder, history, queue)
        if active:
            return active
    last = history.last
    if last is None:
        return "stopped", Reason.NEVER_STARTED
    if history.awaits_attempt and folder.is_running():
        return "running", Reason.STARTING
    if last.state is EndState.FINISHED:
        return "finished", ""
    if last.state is EndState.STOPPED:
        return "stopped", last.cause or (Reason.PRUNED if last.pruned else "")
    return "failed", last.cause or Reason.KILLED


def _state_in_queue(history: History, entry: slurm.QueueEntry | None) -> tuple[State, str] | None:
    if entry is None or not history.submission:
        return None
    if entry.state == "COMPLETING" and not history.awaits_attempt:
        return None
    if entry.state != "RUNNING":
        return "queued", entry.reason or entry.state.lower()
    if history.waits_for_turn:
        return "queued", Reason.WAITS_FOR_TURN
    if history.awaits_attempt:
        return "running", Reason.STARTING
    if history.last and history.last.end:
        return "running", Reason.BETWEEN_ATTEMPTS
    return "running", running_reason(history.last)


def _state_outside_queue(folder: SingleJobFolder, history: History, queue: Queue | None) -> tuple[State, str] | None:
    has_left = _has_left_queue(folder, history, queue)
    last = history.last
    # A dead node can hold a lock long after Slurm has given the job up.
    if last and not last.end and not has_left and folder.is_running():
        return "running", running_reason(last)
    if not (history.awaits_attempt and history.submission and history.job_id):
        return None
    if not has_left:
        return "queued", Reason.UNCONFIRMED
    if _script_failed(folder.slurm_log(history.job_id)):
        return "failed", Reason.FAILED_TO_START
    return "stopped", Reason.LEFT_QUEUE


def _has_left_queue(folder: SingleJobFolder, history: History, queue: Queue | None) -> bool:
    if queue is None or history.job_id is None or history.job_id in queue:
        return False
    return folder.attempts_file.stat().st_uid == os.getuid()  # the queue lists only the user's own jobs


def _script_failed(log: Path) -> bool:
    """Tell whether a job that recorded no start did run its script.

    A job that was cancelled while it waited has no log, or one that ends with Slurm's line about an earlier attempt.
    """
    _, cancelled, after = files.read_tail(log, 4000).rpartition("CANCELLED AT")
    return SCRIPT_FAILED in after if cancelled else bool(after)


def _add_training_progress(found: Status, run: RunFolder, history: History) -> Status:
    rows = _recent_metrics(run)
    row = rows[-1] if rows else {}
    step = row.get("step") or max(run.saved_steps(), default=0)  # a new branch has a checkpoint, but no row
    if history.last and history.last.end and not history.awaits_attempt:  # a stop may fall between two rows
        step = max(step, history.last.end.step or 0)
    steps = _read_length(run)
    saved_step = max(run.saved_steps(), default=0) if found.reason == Reason.NEVER_STARTED else 0
    if saved_step and rows:  # attempts.jsonl was lost
        found = replace(found, state="finished" if saved_step == steps else "stopped", reason="")
        if run.is_running():
            found = replace(found, state="running")
        step = max(step, saved_step)
    elif found.state not in ACTIVE and steps and _has_reached(steps, run, history.last):
        found = replace(found, state="finished", reason="")  # even if the job died just after its last checkpoint
    step_seconds = measure_step_seconds(rows)
    seconds_left = None
    if steps and step_seconds and found.state != "finished":
        seconds_left = round((steps - step) * step_seconds)
    val_loss = next((each["val_loss"] for each in reversed(rows) if "val_loss" in each), None)
    return replace(found, step=step, steps=steps, loss=row.get("loss"), val_loss=val_loss, seconds_left=seconds_left)


def _has_reached(step: int, run: RunFolder, attempt: Attempt | None) -> bool:
    """Tell whether an attempt has trained up to this step, and has saved it."""
    first_step = attempt.start.step if attempt and attempt.start else None
    return (first_step or 0) < step and run.checkpoints.path(step).exists()


def _read_length(run: RunFolder) -> int | None:
    """Return train.steps, from config.toml or else from run.json."""
    with ignore(OSError, ValueError, KeyError, TypeError):
        return files.read_toml(run.config_file)["train"]["steps"]
    with ignore(OSError, TypeError, KeyError):
        return (run.checkpoints.describe_run() or {})["config"]["train"]["steps"]
    return None


def _recent_metrics(run: RunFolder) -> list[dict[str, Any]]:
    """Read the last rows of metrics, and more of them if those hold no validation."""
    rows = _only_numbers(files.tail_jsonl(run.metrics_file))
    if any("val_loss" in row for row in rows):
        return rows
    return _only_numbers(files.tail_jsonl(run.metrics_file, 2**16))


def _only_numbers(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Leave out the rows of metrics that are damaged."""
    return [row for row in rows if fits(row, dict[str, float | None])]
