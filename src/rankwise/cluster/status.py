"""Where runs stand, from their folders and one look at Slurm's queue."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from rankwise import files, slurm, tokendir
from rankwise.cluster import sharded
from rankwise.cluster.sharded import Queue
from rankwise.console import log
from rankwise.errors import UserError
from rankwise.history import History
from rankwise.lensdir import LensDir
from rankwise.rundir import RunDir
from rankwise.standing import State, Status

DEPTH = 3
MOST_FOLDERS = 20_000
SLURM_SECONDS = 10


def statuses(folder: Path) -> list[Status]:
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}. Give a run, or a folder with runs in it.")
    paths, ask = list(_find_runs(folder)), cache(_ask_slurm)
    if not paths and tokendir.is_ours(folder):  # a finished one is listed only for somebody who asks about it
        paths = [folder]
    runs = {path: run for path in paths if (run := RunDir(path)).is_ours()}
    found = {status.path: status for status in statuses_of(list(runs.values()), ask)}
    for path in (path for path in paths if path not in runs):
        try:
            found[path] = sharded.status(path, ask)
        except (OSError, UserError) as error:
            log.warning(f"Leaving out {path}: {error}")
    return [found[path] for path in paths if path in found]


def statuses_of(folders: list[RunDir], ask: Callable[[], Queue] | None = None) -> list[Status]:
    runs = []
    for run in folders:
        try:
            runs.append((run, run.history()))
        except OSError as error:
            log.warning(f"Leaving out {files.explain(error)}.")
    queue: Queue = {}
    if any(history.job_id and not _is_over(history) for _, history in runs):
        queue = (ask or _ask_slurm)()
        # A job that ended while Slurm was being asked has noted its end, or its successor, by now.
        runs = [(run, old if _is_over(old) else run.history()) for run, old in runs]
    return [_status(run, history, queue) for run, history in runs]


def _ask_slurm() -> Queue:
    try:
        return slurm.queue(timeout=SLURM_SECONDS)
    except UserError as error:
        log.warning(f"Going by the folders alone: {error}")
        return None


def _find_runs(top: Path) -> Iterator[Path]:
    waiting = [(top, 0)]
    for _ in range(MOST_FOLDERS):
        if not waiting:
            return
        folder, depth = waiting.pop()
        with suppress(OSError):
            if RunDir(folder).is_ours():
                yield folder
                continue
            if LensDir(folder).is_ours() or tokendir.is_begun(folder):  # which may have runs inside it
                yield folder
            if depth < DEPTH and not (folder / "pyvenv.cfg").exists():
                inner = [entry.name for entry in os.scandir(folder) if entry.is_dir() and entry.name[0] != "."]
                waiting += [(folder / name, depth + 1) for name in sorted(inner, reverse=True)]
    log.warning(f"Stopped looking after {MOST_FOLDERS:,} folders. Give one that is closer to the runs.")


def _is_over(history: History) -> bool:
    last = history.last
    if history.withdrawn or history.awaits_attempt or last is None:
        return history.withdrawn
    if history.submitted:  # a driver may yet act on an end, unless our own training has finished
        return bool(last.recovery) or (last.state == "finished" and "step" in last.end)
    return last.state is not None


def _state(run: RunDir, history: History, queue: Queue) -> tuple[State, str]:
    last, job = history.last, (queue or {}).get(history.job_id or "")
    if history.withdrawn:
        return "stopped", ""
    if not _is_over(history):
        if history.submitted and job and (job.state != "COMPLETING" or history.awaits_attempt):
            if job.state != "RUNNING":
                return "queued", job.reason or job.state.lower()
            if history.awaits_attempt or (last and last.end):
                return "running", "starting" if history.awaits_attempt else "between attempts"
            return "running", f"hangs? {last.suspicion.cause}" if last and last.suspicion else ""
        # The queue lists only the user's own jobs. A dead node can hold a lock long after Slurm has given it up.
        has_left = queue is not None and history.job_id and not job and run.attempts_file.stat().st_uid == os.getuid()
        if last and not last.end and not has_left and run.is_alive():
            return "running", f"hangs? {last.suspicion.cause}" if last.suspicion else ""
        if history.awaits_attempt and history.submitted:
            return ("stopped", "left the queue") if has_left else ("queued", "not confirmed by Slurm")
    if last is None:
        return "stopped", "never started"
    if history.awaits_attempt and run.is_alive():
        return "running", "starting"
    if last.state in ("finished", "stopped"):
        return "finished" if last.state == "finished" else "stopped", last.cause or "pruned" * last.pruned
    return "failed", last.cause or "killed"


def _status(run: RunDir, history: History, queue: Queue) -> Status:
    state, reason = _state(run, history, queue)
    if reason == "left the queue" and history.job_id and _failed_to_begin(run.slurm_log(history.job_id)):
        state, reason = "failed", "ended before it began"
    rows = _recent_metrics(run) if run.exists() else []
    row, steps = rows[-1] if rows else {}, None
    with suppress(OSError, ValueError, KeyError):
        steps = files.read_toml(run.config_file)["train"]["steps"] if run.exists() else None
    step = row.get("step", 0) if run.exists() else None
    if step is not None and history.last and not history.awaits_attempt:  # a stop may fall between two rows
        step = max(step, history.last.end.get("step", 0))
    speed = row.get("tokens_per_s", 0) * row.get("step", 0) / row.get("tokens", 1)
    attempts = [each.cause or each.state or "killed" for each in history.attempts]
    if state == "running" and attempts[-1:] == ["killed"] and not history.awaits_attempt:
        attempts[-1] = "running"
    job = (queue or {}).get(history.job_id or "")
    return Status(
        path=run.path,
        state=state,
        job_id=history.job_id,
        reason=reason,
        step=step,
        steps=steps,
        loss=row.get("loss"),
        val_loss=next((each["val_loss"] for each in rows[::-1] if "val_loss" in each), None),
        seconds_left=round((steps - (step or 0)) / speed) if steps and speed and state != "finished" else None,
        job_seconds_left=job.seconds_left if job and state == "running" else None,
        attempts=attempts,
    )


def _recent_metrics(run: RunDir) -> list[dict[str, Any]]:
    rows = files.tail_jsonl(run.metrics_file)
    return rows if any("val_loss" in row for row in rows) else files.tail_jsonl(run.metrics_file, 2**16)


def _failed_to_begin(output: Path) -> bool:
    """A job that was cancelled while it waited has no log, or one that ends with Slurm's word on an earlier attempt."""
    with suppress(OSError), output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - 4000))
        _, cancelled, since = file.read().rpartition(b"CANCELLED AT")
        return b"the job script failed at" in since if cancelled else bool(since)
    return False
