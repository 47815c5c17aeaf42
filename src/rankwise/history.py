"""A run's attempts, put together from the events in attempts.jsonl."""

from dataclasses import dataclass, field, fields
from typing import Any

from rankwise.verdict import Verdict

Event = dict[str, Any]


@dataclass
class Attempt:
    """Any part may be missing: a job can fail before it notes its start, and be killed before it notes its end."""

    job_id: str | None
    start: Event = field(default_factory=dict)
    asked: Event = field(default_factory=dict)  # the submission or the recovery that led to it
    ready: Event = field(default_factory=dict)
    checkpoints: list[Event] = field(default_factory=list)
    end: Event = field(default_factory=dict)
    recovery: Event = field(default_factory=dict)  # what was done about that end
    warnings: list[str] = field(default_factory=list)
    pruned: bool = False
    suspicion: Verdict | None = None  # that it hangs, unless it has moved since

    @property
    def verdict(self) -> Verdict | None:
        return stored_verdict(self.recovery.get("verdict") or self.end.get("verdict"))

    @property
    def cause(self) -> str | None:
        return self.recovery.get("cause") or (self.verdict.cause if self.verdict else None)

    @property
    def state(self) -> str | None:
        """None if nobody saw it end."""
        if self.cause == "cancelled" or (self.cause == "time-limit" and self.end.get("status") == 0):
            return "stopped"
        return "failed" if self.cause else self.end.get("state")


class History:
    def __init__(self, events: list[Event]) -> None:
        self.attempts: list[Attempt] = []
        self.submitted: Event = {}  # the last submission, unless the run has been started by hand since
        self.recent: list[Event] = []  # the events after it
        self.job_id: str | None = None  # the Slurm job that has the run, or had it last
        self.awaits_attempt = False  # one has been asked for, and has not begun
        self.asked: Event = {}  # by this event
        self.withdrawn = False  # and `stop` has taken it out of the queue
        for event in events:
            self._add(event)

    @property
    def last(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def is_expected(self) -> bool:
        """Whether a further attempt is on its way."""
        return self.awaits_attempt and not self.withdrawn

    def _add(self, event: Event) -> None:
        kind = event["event"]
        self.recent.append(event)
        if kind == "submitted":
            self.submitted, self.recent, self.job_id = event, [], event["job_id"]
            self.awaits_attempt, self.asked, self.withdrawn = True, event, False
        elif kind == "withdrawn":
            self.withdrawn = True
        elif kind == "start":
            if event.get("job_id") != self.job_id:
                self.submitted, self.job_id = {}, event.get("job_id")
            self.attempts.append(Attempt(self.job_id, event, self.asked if self.is_expected else {}))
            self.awaits_attempt = self.withdrawn = False
        elif kind == "recovery":
            if self.awaits_attempt or not self.attempts:
                self.attempts.append(Attempt(self.job_id, asked=self.asked))
            self.attempts[-1].recovery = self.asked = event
            self.job_id, self.awaits_attempt = event.get("successor") or self.job_id, event["action"] != "stop"
        elif self.last and kind == "ready":
            self.last.ready = event
        elif self.last and kind == "checkpoint":
            self.last.checkpoints.append(event)
        elif self.last and kind == "end":
            self.last.end = event
        elif self.last and kind == "warning":
            self.last.warnings.append(event["message"])
            self.last.suspicion = stored_verdict(event.get("verdict")) or self.last.suspicion
        elif self.last and kind == "pruned":
            self.last.pruned = True
        elif self.last and kind == "moving":
            self.last.suspicion = None


def stored_verdict(facts: dict[str, Any] | None) -> Verdict | None:
    return Verdict(**{key.name: facts[key.name] for key in fields(Verdict) if key.name in facts}) if facts else None
