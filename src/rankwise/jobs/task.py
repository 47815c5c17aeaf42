"""What the code of a task sees, and the process that runs it.

A kind of job names a worker module, whose `run_task(task)` does the work and resumes from what it has saved.
"""

import importlib
import math
import signal
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rankwise.core.exit_status import MACHINE_ERRNOS
from rankwise.core.files import explain
from rankwise.doctor.causes import verdict
from rankwise.doctor.foreseen import diagnose_file_error, diagnose_own_error
from rankwise.doctor.logs.diagnose import diagnose_text
from rankwise.errors import JobFailed, UserError, ignore
from rankwise.jobs.supervisor import StopSignals, catch_stop_signals
from rankwise.store.array_job import ArrayFolder
from rankwise.store.events import CheckpointEvent, EndEvent, EndState
from rankwise.store.task import TaskFolder
from rankwise.verdict import CauseId, Verdict

REPORT_SECONDS = 0.25
MAX_SUMMARY = 400  # characters


class StopNow(KeyboardInterrupt):
    """A stop signal has arrived. As Ctrl-C, it may be raised anywhere."""


class StopAtReport(Exception):
    """A stop signal has arrived. `Task.report` raises this, so the task's state is consistent."""


class Task:
    """A worker's link to its supervisor."""

    def __init__(self, folder: TaskFolder) -> None:
        self.folder = folder
        self.index = folder.index
        self.job_path = folder.owner.path
        self.signals = StopSignals()
        self.done = 0.0  # the last report
        self._defers_stop = False
        self._reported = -math.inf

    def report(self, done: float) -> None:
        """Say how many units of work are done, in fractions. A task that stops reporting is taken for hung."""
        self.done = done
        now = time.monotonic()
        if now - self._reported >= REPORT_SECONDS:
            self._reported = now
            self.publish(done)
        if self.signals:
            raise StopAtReport

    def pause_reports(self) -> None:
        """Say that the next report may take any time. Until then, the task counts as hung only if it is idle."""
        self.folder.progress_file.unlink(missing_ok=True)

    def saved(self, units: int = 0) -> None:
        """Say that work has been saved: `units` in all, if the job counts them.

        A task is restarted as long as each attempt saves something.
        """
        owner = self.folder.owner
        if isinstance(owner, ArrayFolder) and self.index is not None and units:
            owner.record_saved(self.index, units)
        if self.folder.is_job():
            self.folder.record(CheckpointEvent(step=units))

    @contextmanager
    def defer_stop(self) -> Iterator[None]:
        """Make a stop signal wait for the next `report` during the block. Elsewhere it ends the task at once."""
        self._defers_stop = True
        try:
            yield
        finally:
            self._defers_stop = False

    @contextmanager
    def catch_signals(self) -> Iterator[None]:
        with catch_stop_signals(self.on_signal) as self.signals:
            yield

    def on_signal(self, number: int) -> None:
        if not self._defers_stop:
            raise StopNow

    def publish(self, done: float) -> None:
        self.folder.write_progress(done)


def work(folder: TaskFolder) -> EndEvent:
    """Do a task's work in this process, and record how that ended."""
    task = Task(folder)
    try:
        with task.catch_signals():
            importlib.import_module(folder.owner.worker).run_task(task)
        end = EndEvent(state=EndState.FINISHED)
    except (StopNow, StopAtReport):
        end = EndEvent(state=EndState.STOPPED, signal=task.signals.first_name or signal.SIGINT.name)
    except (UserError, JobFailed) as error:
        end = EndEvent(state=EndState.FAILED, verdict=diagnose_error(error), final=True)
    except Exception as error:
        if not (isinstance(error, OSError) and error.errno in MACHINE_ERRNOS):  # no line of code is to blame for those
            traceback.print_exc()
        end = EndEvent(state=EndState.FAILED, verdict=diagnose_error(error))
    with ignore(OSError):
        folder.record(end)
    return end


def diagnose_error(error: Exception) -> Verdict:
    """Return the verdict for an exception that ended a task. Our own messages give the fix themselves."""
    if isinstance(error, JobFailed) and error.verdict:
        return error.verdict
    if isinstance(error, UserError | JobFailed):
        found = diagnose_own_error(error, fix="")
        return replace(found, summary=found.summary[:MAX_SUMMARY])
    found = diagnose_text("".join(traceback.format_exception(error)))
    text = explain(error) if isinstance(error, OSError) else str(error)
    summary = f"{type(error).__name__}: {text}"[:MAX_SUMMARY]
    if found.cause in (CauseId.UNKNOWN, CauseId.USER_EXCEPTION):
        if isinstance(error, OSError):
            return diagnose_file_error(error, "The task")
        return verdict(found.cause, summary=summary, evidence=found.evidence)
    return replace(found, rank=None)
