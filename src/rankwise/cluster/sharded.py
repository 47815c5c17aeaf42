"""Where work stands that is cut into shards, and has no run folder: a lens fit, or tokenizing."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from rankwise import lock, slurm, tokendir
from rankwise.cluster import arrays
from rankwise.jobsfile import read_jobs
from rankwise.lensdir import LensDir
from rankwise.standing import State, Status

Queue = dict[str, slurm.Queued] | None  # None if Slurm has not answered


def status(path: Path, ask: Callable[[], Queue]) -> Status:
    return _fit_status(LensDir(path), ask) if LensDir(path).is_ours() else _tokens_status(path, ask)


def _fit_status(folder: LensDir, ask: Callable[[], Queue]) -> Status:
    jobs = read_jobs(folder.jobs_file)
    # In this order, since a fit notes its ending before it gives up its lock and its place in the queue.
    under_way, seconds = _in_queue(folder.jobs_file, None if folder.attempt().ending else ask)
    is_alive, attempt = folder.is_alive(), folder.attempt()
    state: State
    if is_alive:
        state, reason = "running", ""
    elif attempt.ending == "finished":
        state, reason = "finished", ""
    elif folder.stop_file.exists():
        state, reason = "stopped", ""
    elif attempt.ending:
        state, reason = attempt.ending, attempt.verdict.cause if attempt.verdict else ""
    else:
        state, reason = under_way or _without_an_ending(folder, bool(jobs))
    step = attempt.prompts - sum(dealt - folder.saved(number) for number, dealt in enumerate(attempt.shards))
    return _status(folder.path, "lens", state, reason, jobs, seconds, step, attempt.prompts)


def _without_an_ending(folder: LensDir, was_queued: bool) -> tuple[State, str]:
    if not was_queued:
        return "failed", "killed"
    merge = folder.log("merge")
    has_run = merge.exists() and merge.stat().st_mtime >= folder.jobs_file.stat().st_mtime
    return ("failed", "in the merge") if has_run else ("stopped", "left the queue")


def _tokens_status(out: Path, ask: Callable[[], Queue]) -> Status:
    jobs = read_jobs(out / tokendir.JOBS)
    under_way, seconds = _in_queue(out / tokendir.JOBS, ask)
    is_alive = lock.is_claimed(out)
    state: State
    if (out / tokendir.MANIFEST).exists():
        state, reason = "finished", ""
    elif is_alive:
        state, reason = "running", ""
    elif (out / tokendir.STOPPED).exists():
        state, reason = "stopped", ""
    elif under_way:
        state, reason = under_way
    elif jobs and (out / tokendir.MERGE_LOG).exists():
        state, reason = "failed", f"see {tokendir.MERGE_LOG}"
    else:
        state, reason = "stopped", "unfinished"
    return _status(out, "tokens", state, reason, jobs, seconds)


def _in_queue(jobs_file: Path, ask: Callable[[], Queue] | None) -> tuple[tuple[State, str] | None, int | None]:
    """How the jobs stand, unless they have left it, and the seconds to the first time limit."""
    if ask is None or not (ours := read_jobs(jobs_file)):
        return None, None
    # The queue lists only the user's own jobs.
    if (queue := ask()) is None or jobs_file.stat().st_uid != os.getuid():
        return ("queued", "not confirmed by Slurm"), None
    jobs = [job for job in arrays.among(ours, queue) if job.state != "COMPLETING"]
    if running := [job for job in jobs if job.state == "RUNNING"]:
        return ("running", ""), min((job.seconds_left for job in running if job.seconds_left is not None), default=None)
    first = min(jobs, key=lambda job: job.id == ours[-1], default=None)  # the merge only waits for the others
    return ("queued", first.reason or first.state.lower()) if first else None, None


def _status(
    path: Path,
    kind: Literal["lens", "tokens"],
    state: State,
    reason: str,
    jobs: list[str],
    job_seconds_left: int | None,
    step: int | None = None,
    steps: int | None = None,
) -> Status:
    return Status(
        path=path,
        kind=kind,
        state=state,
        job_id=jobs[0] if jobs else None,
        reason=reason,
        step=step,
        steps=steps,
        loss=None,
        val_loss=None,
        seconds_left=None,
        job_seconds_left=job_seconds_left,
        attempts=[],
    )
