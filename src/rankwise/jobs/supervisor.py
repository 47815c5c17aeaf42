"""The loop that restarts a local job after a failure. In a Slurm job, `slurm_driver.py` takes its place."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from rankwise.core.console import warn_signed
from rankwise.core.files import explain
from rankwise.core.processes import STOP_SIGNALS, handle_signals
from rankwise.errors import JobFailed, UserError
from rankwise.jobs import recovery
from rankwise.jobs.own_folder import hold_job
from rankwise.store.events import Action
from rankwise.store.single_job import SingleJobFolder
from rankwise.verdict import Verdict

Result = TypeVar("Result")


@dataclass
class StopSignals:
    """The signals that have asked a job to save and stop."""

    received: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.received)

    @property
    def first_name(self) -> str | None:
        return signal.Signals(self.received[0]).name if self.received else None


@contextmanager
def catch_stop_signals(on_first: Callable[[int], None] | None = None) -> Iterator[StopSignals]:
    """Collect the stop signals during the block. Call `on_first` for the first, and let a second Ctrl-C raise."""
    signals = StopSignals()

    def receive(number: int) -> None:
        if number == signal.SIGINT and number in signals.received:
            raise KeyboardInterrupt
        signals.received.append(number)
        if on_first and len(signals.received) == 1:
            on_first(number)

    with handle_signals(STOP_SIGNALS, receive):
        yield signals


def supervise(
    folder: SingleJobFolder,
    attempt: Callable[[recovery.Overrides | None], Result | Verdict],
    signals: StopSignals,
) -> Result:
    """Make attempts until one gives a result. Raise JobFailed when another attempt would not help.

    `attempt` returns a verdict if it failed. It gets None the first time, and then the settings to change.
    """
    # Training has recorded its first start already, so one earlier event is kept.
    earlier = max(0, len(folder.events()) - 1)
    with hold_job(folder):
        result = attempt(None)
        while isinstance(result, Verdict):
            found = result
            if signals or folder.stop_file.exists():
                raise failure(folder, found)
            decision = recovery.for_own_job(found, folder.events()[earlier:], can_requeue=False)
            if decision.action is not Action.RESTART:
                raise failure(folder, found, decision.reason if decision.action is Action.STOP else "")
            try:
                folder.record(recovery.to_event(found, decision))
                warn_signed(f"{found.cause}: {found.summary} {decision.reason}")
                result = attempt(decision.overrides)
            except UserError as error:  # the job has done work, so this is a failure and not a refusal
                raise failure(folder, found, f"The job cannot restart. {error}") from None
            except OSError as error:
                raise failure(folder, found, f"The job cannot restart ({explain(error)}).") from None
        return result


def failure(folder: SingleJobFolder, verdict: Verdict, reason: str = "") -> JobFailed:
    """Build the exception with which a job gives up."""
    return JobFailed(recovery.failure_message(verdict, reason, folder.saved_steps()), verdict)
