"""Supervising one task: its work runs in a child process, under a watcher."""

import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace

from rankwise.core import guard, lock, processes
from rankwise.core.console import log
from rankwise.doctor.causes import verdict
from rankwise.doctor.job_folder import adapt_advice
from rankwise.errors import ignore
from rankwise.jobs import roles
from rankwise.jobs.hang_timer import HangTimer
from rankwise.jobs.supervisor import StopSignals, catch_stop_signals, failure, supervise
from rankwise.slurm import env
from rankwise.store.events import EndEvent, EndState, StartEvent
from rankwise.store.task import TaskFolder
from rankwise.verdict import CauseId, Verdict
from rankwise.watch import stacks
from rankwise.watch.options import WatchOptions
from rankwise.watch.watcher import POLL_SECONDS, Watcher

EXIT_SECONDS = 0.1  # between two checks for the worker's exit
SAVE_SECONDS = 300  # from a request to stop until the worker is killed
LOG_SECONDS = 60  # between two lines of progress in a Slurm log


def supervise_task(folder: TaskFolder, options: WatchOptions) -> None:
    """Run a task until it has finished or was stopped. Raise JobFailed if it fails for good."""
    with catch_stop_signals() as signals, guard.hold(folder.owner.path), lock.claim(folder.path):
        folder.stop_file.unlink(missing_ok=True)
        if not processes.has_slurm_driver():
            supervise(folder, lambda _: _attempt(folder, options, signals), signals)
            return
        result = _attempt(folder, options, signals)  # the Slurm driver decides about another one
        if isinstance(result, Verdict):
            raise failure(folder, result)


def _attempt(folder: TaskFolder, options: WatchOptions, signals: StopSignals) -> EndState | Verdict:
    shutil.rmtree(folder.live, ignore_errors=True)
    folder.progress_file.unlink(missing_ok=True)
    folder.record(StartEvent(job_id=env.job_id(), host=processes.host_name()))
    has_gpus = shutil.which("nvidia-smi") is not None and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    with Watcher(folder, options, gpus=has_gpus) as watcher:
        variables = watcher.environment | guard.child_variables()
        worker = processes.start(roles.command(roles.WORK, folder), variables, end_with_parent=True)
        watcher.process_tree.adopt(worker.pid)
        decided = _follow(worker, folder, watcher, options, signals)
        watcher.end_job(at_once=True)
        last = folder.history().last
        end = last.end if last else None
        if end is None and signals and not decided:  # it was stopped before it could handle signals
            end = EndEvent(state=EndState.STOPPED)
        if end is None:
            end = EndEvent(state=EndState.FAILED, verdict=_explain_death(worker, watcher, decided))
        else:
            watcher.conclude(failed=False)

    if end.verdict:
        end = replace(end, verdict=adapt_advice(folder, end.verdict))
    if end.state is EndState.STOPPED:
        end = replace(end, signal=signals.first_name or end.signal, requested=folder.stop_file.exists())
        log.info(f"rankwise: the task was stopped by {'`rankwise stop`' if end.requested else end.signal}.")
    with ignore(OSError):
        folder.record(end)
        if end.verdict:
            folder.owner.on_task_failed(end.verdict)
    return end.verdict or end.state


def _follow(
    worker: subprocess.Popen[bytes], folder: TaskFolder, watcher: Watcher, options: WatchOptions, signals: StopSignals
) -> Verdict | None:
    """Wait for the worker to exit. Return a verdict if it must be killed."""
    timer = HangTimer(worker.pid, options.stall_after)
    kill_at = None
    next_poll = 0.0
    next_line = time.monotonic() + LOG_SECONDS
    while worker.poll() is None:
        time.sleep(EXIT_SECONDS)
        now = time.monotonic()
        if kill_at is None and signals:
            kill_at = now + SAVE_SECONDS
            worker.terminate()
        if kill_at is not None and now > kill_at:
            return None
        if now < next_poll:
            continue
        next_poll = now + POLL_SECONDS
        guard.check(folder.path)
        if not signals and folder.stop_file.exists():
            signals.received.append(signal.SIGTERM)
        if now > next_line and processes.has_slurm_driver() and folder.progress_file.exists():
            next_line = now + LOG_SECONDS
            log.info(f"Progress: {folder.read_progress():,.1f} {folder.owner.unit}.")
        decided = watcher.poll() or _check_hang(folder, timer, watcher)
        if decided:
            return decided
    return None


def _check_hang(folder: TaskFolder, timer: HangTimer, watcher: Watcher) -> Verdict | None:
    reported = None
    with ignore(FileNotFoundError):
        reported = folder.progress_file.stat().st_mtime_ns
    hang = timer.check(reported)
    if hang is None:
        return None
    evidence = [f"it was at {stacks.describe(rank.stack)}" for rank in watcher.ranks if rank.stack]
    return replace(hang, host=processes.host_name(), evidence=evidence)


def _explain_death(worker: subprocess.Popen[bytes], watcher: Watcher, decided: Verdict | None) -> Verdict:
    """Find out why a worker ended without recording it."""
    if decided:
        return watcher.conclude(failed=True, decided=decided) or decided
    status = worker.wait()
    suspects = [CauseId.HOST_OOM] if status == -signal.SIGKILL else []
    summary = processes.describe_death("The task", status)
    death = verdict(CauseId.UNKNOWN, summary=summary, host=processes.host_name(), suspects=suspects)
    explained = watcher.conclude(failed=True, found=death)
    if explained is None or explained.cause is CauseId.UNKNOWN:
        return death
    return explained
