"""Running a local job that has only one task in the command's own process, which saves starting another."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from rankwise.core.console import warn_signed
from rankwise.core.exit_status import note_work_began
from rankwise.doctor.job_folder import adapt_advice
from rankwise.doctor.render import render
from rankwise.errors import JobFailed, UserError
from rankwise.jobs.hang_timer import HangTimer
from rankwise.jobs.local import stopped
from rankwise.jobs.task import StopAtReport, StopNow, Task, diagnose_error
from rankwise.store.array_job import ArrayFolder
from rankwise.store.events import EndState
from rankwise.verdict import Verdict

CHECK_SECONDS = 0.5


class InProcessTask(Task):
    def __init__(self, folder: ArrayFolder, show: Callable[[float], None]) -> None:
        super().__init__(folder.task("0"))
        self.reports = 0
        self.hang: Verdict | None = None
        self._show = show

    def report(self, done: float) -> None:
        if not self.signals and self.folder.owner.stop_file.exists():
            self.signals.received.append(signal.SIGTERM)
        super().report(done)

    def publish(self, done: float) -> None:
        self.reports += 1
        self._show(done)

    def on_signal(self, number: int) -> None:
        if self.hang:
            raise StopNow
        super().on_signal(number)


@contextmanager
def run_in_process(
    folder: ArrayFolder, stall_after: float, show: Callable[[float], None] = lambda done: None
) -> Iterator[Task]:
    """Treat the block as the job's only task: it can be stopped, it is watched for a hang, and its end is recorded."""
    task = InProcessTask(folder, show)
    try:
        with task.catch_signals(), _watch_for_hang(folder, task, stall_after):
            yield task
    except (StopNow, StopAtReport) as stop:
        if task.hang:
            raise JobFailed(f"{folder.activity} was ended because it hung.", task.hang) from None
        error = stopped(folder, task.signals)
        if isinstance(stop, StopNow) and signal.SIGINT in task.signals.received:
            raise KeyboardInterrupt from None
        raise error from None
    except Exception as error:
        if not isinstance(error, UserError):  # a broken record refuses the input, wherever in a file it is
            note_work_began()
        folder.record_end(EndState.FAILED, adapt_advice(task.folder, diagnose_error(error)))
        raise


@contextmanager
def _watch_for_hang(folder: ArrayFolder, task: InProcessTask, stall_after: float) -> Iterator[None]:
    worker = threading.current_thread()
    ended = threading.Event()

    def watch() -> None:
        timer = HangTimer(os.getpid(), stall_after)
        while not ended.wait(CHECK_SECONDS):
            hang = timer.check(task.reports or None)
            if hang:
                _report_hang(folder, task, hang, worker)
                return

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _report_hang(folder: ArrayFolder, task: InProcessTask, hang: Verdict, worker: threading.Thread) -> None:
    """Print and record the verdict before ending the task, since a call that is stuck in a driver never returns."""
    frame = traceback.extract_stack(sys._current_frames()[worker.ident or 0])[-1]
    place = f"it was at {frame.filename}:{frame.lineno} in {frame.name}"
    task.hang = adapt_advice(task.folder, replace(hang, evidence=[place]))
    folder.record_end(EndState.FAILED, task.hang)
    warn_signed(render(task.hang))
    if worker is threading.main_thread():  # no other thread can catch a signal
        signal.pthread_kill(worker.ident or 0, signal.SIGUSR1)
