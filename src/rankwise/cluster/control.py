"""Stopping work, and waiting for a run, wherever it is: on this machine, in the queue or on other nodes."""

import sys
import time
from contextlib import suppress
from pathlib import Path

from rankwise import lock, slurm, tokendir
from rankwise.cluster import arrays
from rankwise.cluster.status import statuses
from rankwise.console import log
from rankwise.errors import UserError
from rankwise.lensdir import LensDir
from rankwise.rundir import RunDir
from rankwise.standing import Status


def stop_folder(path: Path, *, wait: bool) -> bool:
    """False if it was neither running nor queued."""
    if RunDir(path).is_ours():
        return stop(RunDir(path), wait=wait)
    if LensDir(path).is_ours():
        return _stop_fit(LensDir(path), wait)
    if tokendir.is_ours(path):
        return _stop_tokenizing(path, wait)
    raise UserError(f"{path} is not a run, a sweep, a lens fit or a token folder. Give the --out folder of one.")


def stop(run: RunDir, *, wait: bool) -> bool:
    was_alive = run.is_alive() and statuses(run.path)[0].state == "running"
    awaits_turn = not run.events() and not run.hold_file.exists() and lock.is_claimed(run.path.resolve().parent)
    if run.history().submitted or awaits_turn:
        run.hold_file.touch()  # from here on, its driver or its sweep starts nothing more
    if was_alive:
        run.stop_file.touch()
        log.info(f"Asked {run.path} to {'save after this step and stop' if run.exists() else 'end in five minutes'}.")
        if not wait:
            return True
        while run.is_alive():
            time.sleep(0.2)
    return _withdraw(run) or was_alive or awaits_turn


def wait_for(run: RunDir) -> Status:
    """Until its job has left the queue for good. Its log goes to stderr meanwhile."""
    if not run.is_ours():
        raise UserError(f"{run.path} is not a run. Give the --out folder of `rankwise train`, `watch` or `submit`.")
    started, ask_at, noted, said = time.monotonic(), 0.0, 0, ""
    copied: dict[str, int] = {}
    while True:
        now, size = time.monotonic(), run.attempts_file.stat().st_size
        if now >= ask_at or size != noted:  # the run has noted something
            started = now if size != noted else started
            ask_at, noted = now + slurm.poll_pause(now - started), size
            (status,) = statuses(run.path)
            if status.state == "queued" and said != (said := f"Job {status.job_id} is queued ({status.reason})."):
                log.info(said)
        is_over = status.state not in ("queued", "running")
        time.sleep(1 if is_over else 0.3)  # for its last lines, too
        copied.setdefault(status.job_id or "", 0)
        for job_id, start in copied.items():
            with suppress(OSError), run.slurm_log(job_id).open("rb") as file:
                file.seek(start)
                lines = b"".join(file.read().rpartition(b"\n")[:2])
                copied[job_id] += len(lines)
                print(lines.decode(errors="replace"), end="", file=sys.stderr, flush=True)
        if is_over:
            return status


def _stop_fit(folder: LensDir, wait: bool) -> bool:
    """A launcher looks for the stop file, and a shard on Slurm saves when it is cancelled."""
    was_alive = folder.is_alive()
    was_queued = not folder.attempt().ending and arrays.cancel(folder.jobs_file)
    if not (was_queued or was_alive):
        return False
    folder.stop_file.touch()
    log.info(f"Asked {folder.path} to save its finished prompts and stop.")
    if wait:
        while folder.is_alive():
            time.sleep(0.2)
        arrays.cancel(folder.jobs_file)  # which a submission that held the lock has queued meanwhile
        arrays.wait(folder.jobs_file)
    return True


def _stop_tokenizing(out: Path, wait: bool) -> bool:
    if not arrays.cancel(out / tokendir.JOBS):
        if lock.is_claimed(out):
            raise UserError(f"{out} is being tokenized outside Slurm. End that with Ctrl-C: whole shards are kept.")
        return False
    with suppress(FileNotFoundError):  # the merge has finished after all
        (out / tokendir.STOPPED).touch()
    if wait:
        arrays.wait(out / tokendir.JOBS)
    return True


def _withdraw(run: RunDir) -> bool:
    history = run.history()
    job = slurm.queue().get(history.job_id or "") if history.submitted else None
    ending = job and job.state in ("RUNNING", "COMPLETING") and not history.awaits_attempt
    if job is None or (ending and history.last and history.last.end):  # its driver will see the hold, and exit
        return False
    slurm.cancel(job.id)
    run.note_attempt("withdrawn", job_id=job.id)
    return True
