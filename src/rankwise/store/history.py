"""A job's attempts, put together from its events."""

from dataclasses import dataclass, field

from rankwise.store.events import (
    Action,
    CheckpointEvent,
    EndEvent,
    EndState,
    Event,
    MovingEvent,
    PruneEvent,
    ReadyEvent,
    RecoveryEvent,
    ReleaseEvent,
    StartEvent,
    SubmitEvent,
    WarningEvent,
    WithdrawEvent,
)
from rankwise.verdict import CauseId, Verdict


@dataclass
class Attempt:
    """Any part may be missing: a job can fail before it records its start, and be killed before it records its end."""

    job_id: str | None
    start: StartEvent | None = None
    trigger: SubmitEvent | RecoveryEvent | None = None  # the event that asked for this attempt
    ready: ReadyEvent | None = None
    checkpoints: list[CheckpointEvent] = field(default_factory=list)
    end: EndEvent | None = None
    recovery: RecoveryEvent | None = None  # what the supervisor did after that end
    warnings: list[str] = field(default_factory=list)
    pruned: bool = False
    suspected_hang: Verdict | None = None  # None again once the job makes progress

    @property
    def verdict(self) -> Verdict | None:
        if self.recovery and self.recovery.verdict:
            return self.recovery.verdict
        return self.end.verdict if self.end else None

    @property
    def cause(self) -> CauseId | None:
        if self.recovery:
            return self.recovery.cause
        return self.verdict.cause if self.verdict else None

    @property
    def state(self) -> EndState | None:
        """How the attempt ended, or None if it is running or was killed."""
        if self.cause is None:
            return self.end.state if self.end else None
        saved_in_time = self.cause is CauseId.TIME_LIMIT and self.end is not None and self.end.status == 0
        if self.cause is CauseId.CANCELLED or saved_in_time:
            return EndState.STOPPED
        return EndState.FAILED


class History:
    def __init__(self, events: list[Event]) -> None:
        self.attempts: list[Attempt] = []
        self.submission: SubmitEvent | None = None  # the last one, unless the job was started by hand after it
        self.recent: list[Event] = []  # the events after the last submission
        self.job_id: str | None = None  # the Slurm job that has the folder, or had it last
        self.awaits_attempt = False  # an attempt has been asked for, and has not begun
        self.trigger: SubmitEvent | RecoveryEvent | None = None  # the event that asked for it
        self.withdrawn = False  # `rankwise stop` has taken that attempt out of the queue
        self.released = False  # the Slurm job is done with the folder
        for event in events:
            self._add(event)

    @property
    def last(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def expects_attempt(self) -> bool:
        """Whether a further attempt is on its way."""
        return self.awaits_attempt and not self.withdrawn

    @property
    def shares_job(self) -> bool:
        """Whether the Slurm job also has other folders, and works on one after another."""
        return self.submission is not None and bool(self.submission.shared)

    @property
    def waits_for_turn(self) -> bool:
        """Whether a shared job has not begun with this folder yet."""
        return self.shares_job and self.expects_attempt and self.trigger is self.submission

    def forget_slurm_job(self) -> None:
        """Drop the link to Slurm, for a copy of a folder: the job belongs to the original."""
        self.submission = None
        self.job_id = None
        self.awaits_attempt = False

    def _add(self, event: Event) -> None:
        if isinstance(event, RecoveryEvent) and event.corrects:
            self._take_back_recovery()
        self.recent.append(event)
        if isinstance(event, SubmitEvent):
            self._add_submission(event)
        elif isinstance(event, WithdrawEvent):
            self.withdrawn = True
        elif isinstance(event, ReleaseEvent):
            self.released |= event.job_id == self.job_id
        elif isinstance(event, StartEvent):
            self._add_start(event)
        elif isinstance(event, RecoveryEvent):
            self._add_recovery(event)
        elif self.last:
            _add_to_attempt(self.last, event)

    def _add_submission(self, event: SubmitEvent) -> None:
        self.submission = self.trigger = event
        self.recent = []
        self.job_id = event.job_id
        self.awaits_attempt = True
        self.withdrawn = False
        self.released = False

    def _add_start(self, event: StartEvent) -> None:
        if event.job_id != self.job_id:  # somebody started it by hand
            self.submission = None
            self.job_id = event.job_id
        trigger = self.trigger if self.expects_attempt else None
        self.attempts.append(Attempt(self.job_id, event, trigger))
        self.awaits_attempt = False
        self.withdrawn = False
        self.released = False

    def _take_back_recovery(self) -> None:
        if self.last and self.last.recovery:
            self.recent = [event for event in self.recent if event is not self.last.recovery]
            self.awaits_attempt = False

    def _add_recovery(self, event: RecoveryEvent) -> None:
        if self.awaits_attempt or not self.attempts:  # the attempt failed before it recorded its start
            self.attempts.append(Attempt(self.job_id, trigger=self.trigger))
        self.attempts[-1].recovery = event
        self.trigger = event
        self.job_id = event.successor or self.job_id
        self.awaits_attempt = event.action is not Action.STOP


def _add_to_attempt(attempt: Attempt, event: Event) -> None:
    if isinstance(event, ReadyEvent):
        attempt.ready = event
    elif isinstance(event, CheckpointEvent):
        attempt.checkpoints.append(event)
    elif isinstance(event, EndEvent):
        attempt.end = event
    elif isinstance(event, WarningEvent):
        attempt.warnings.append(event.message)
        attempt.suspected_hang = event.verdict or attempt.suspected_hang
    elif isinstance(event, PruneEvent):
        attempt.pruned = True
    elif isinstance(event, MovingEvent):
        attempt.suspected_hang = None
