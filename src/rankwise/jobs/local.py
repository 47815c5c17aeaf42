"""Running the tasks of an array, or the trials of a sweep, as processes on this machine."""

import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwise.core import guard, processes
from rankwise.core.console import log
from rankwise.core.exit_status import REFUSED, note_work_began
from rankwise.core.files import LogFollower, read_tail
from rankwise.errors import JobStopped, ignore
from rankwise.jobs import roles
from rankwise.jobs.supervisor import StopSignals
from rankwise.store.array_job import ArrayFolder
from rankwise.store.events import EndEvent, EndState, StartEvent
from rankwise.store.folder import JobFolder
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.task import TaskFolder
from rankwise.verdict import CauseId, Verdict
from rankwise.watch.options import WatchOptions

POLL_SECONDS = 0.1
MAX_QUOTE = 600  # bytes of a log

Slot = Mapping[str, str]  # the variables that give a process its share of the machine


@dataclass(frozen=True)
class LocalJob:
    """A job with a supervisor of its own, which restarts it after a failure."""

    folder: SingleJobFolder
    command: Sequence[str]
    log: Path

    def start(self, slot: Slot) -> subprocess.Popen[bytes]:
        self.log.parent.mkdir(parents=True, exist_ok=True)
        is_task = isinstance(self.folder, TaskFolder)  # a sweep's trial is worth finishing without its sweep
        with self.log.open("ab") as output:
            variables = {**os.environ, **slot, **guard.child_variables(outlives_us=not is_task)}
            return processes.start(self.command, variables, end_with_parent=is_task, stdout=output, stderr=output)


def thread_limit(sharers: int) -> Slot:
    """Return the slot of one of so many processes that share the cores. The user's own setting wins."""
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(processes.cpu_threads(sharers)))}


def local_task(task: TaskFolder, options: WatchOptions) -> LocalJob:
    return LocalJob(task, [*roles.command(roles.TASK, task), *options.flags()], task.log)


def run_jobs(
    parent: JobFolder,
    jobs: Sequence[LocalJob],
    slots: Sequence[Slot],
    *,
    on_poll: Callable[[], None] = lambda: None,
    on_exit: Callable[[LocalJob, int], None] = lambda job, status: None,
) -> StopSignals:
    """Run each job in a free slot. A job that fails does not stop the others.

    After a stop signal, or `rankwise stop`, the running jobs save and no more are started. Returns the signals.
    If the caller holds the parent's folder and loses it, this raises once the running jobs have ended.
    """
    note_work_began()
    waiting = deque(jobs)
    free_slots = deque(slots)
    running: dict[subprocess.Popen[bytes], tuple[LocalJob, Slot]] = {}
    earlier_events = {job.folder.path: job.folder.events() for job in jobs}
    signals = StopSignals()

    def stop(number: int) -> None:
        signals.received.append(number)
        for process in list(running):
            process.send_signal(number)

    with processes.handle_signals(processes.STOP_SIGNALS, stop):
        while running or (waiting and not signals):
            if not signals and (guard.is_lost(parent.path) or parent.stop_file.exists()):
                stop(signal.SIGTERM)
            while waiting and free_slots and not signals:
                job = waiting.popleft()
                if not job.folder.hold_file.exists():
                    slot = free_slots.popleft()
                    running[job.start(slot)] = (job, slot)
            time.sleep(POLL_SECONDS)
            ended = [process for process in running if process.poll() is not None]
            is_lost = guard.is_lost(parent.path)  # then the folder tells nothing about our jobs
            if not is_lost:
                on_poll()
            for process in ended:
                job, slot = running.pop(process)
                free_slots.append(slot)
                if is_lost:
                    continue
                if process.returncode != 0 and not signals and job.folder.events() == earlier_events[job.folder.path]:
                    _record_failed_start(job, process.returncode)
                on_exit(job, process.returncode)
    guard.check(parent.path)
    return signals


def _record_failed_start(job: LocalJob, status: int) -> None:
    """Record the failure of a job that ended before it could record anything, as when its data has gone."""
    last_line = read_tail(job.log, MAX_QUOTE).strip().rpartition("\n")[2]
    cause = CauseId.BAD_INPUT if status == REFUSED else CauseId.UNKNOWN
    summary = f"It {processes.describe_exit(status)} before it started. Its log ends: {last_line}"
    found = Verdict(cause, summary, "Fix the error, then run the same command again.")
    with ignore(OSError):
        if isinstance(job.folder, TaskFolder):  # a trial's folder is missing only if the user has taken it away
            job.folder.path.mkdir(parents=True, exist_ok=True)
        job.folder.record(StartEvent(host=processes.host_name()))
        job.folder.record(EndEvent(state=EndState.FAILED, verdict=found))


def run_array(folder: ArrayFolder, options: WatchOptions, show: Callable[[float], None]) -> None:
    """Run all numbered tasks at once, and repeat their output. `show` gets the units of work that are done."""
    tasks = folder.numbered_tasks()
    followers = [LogFollower(task.log, from_end=True) for task in tasks]
    shown: set[str] = set()  # all tasks tend to give the same warnings

    def show_news() -> None:
        for task, follower in zip(tasks, followers, strict=True):
            for line in follower.read_new().splitlines():
                if line not in shown:
                    shown.add(line)
                    log.info(f"{task.name}: {line}")
        show(sum(task.read_progress() for task in tasks))

    jobs = [local_task(task, options) for task in tasks]
    signals = run_jobs(folder, jobs, [thread_limit(len(jobs))] * len(jobs), on_poll=show_news)
    if signals or folder.stop_file.exists():
        raise stopped(folder, signals)


def stopped(folder: ArrayFolder, signals: StopSignals) -> JobStopped:
    """Record that a local job was stopped, and build the exception that says so."""
    folder.record_end(EndState.STOPPED)
    requested = folder.stop_file.exists()
    by = "`rankwise stop`" if requested else signals.first_name
    return JobStopped(f"Stopped by {by}. The finished work is saved. {folder.resume_advice}", requested=requested)
