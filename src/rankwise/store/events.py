"""The events in attempts.jsonl. Their names and their fields' names are a stored format: see docs/formats.md."""

from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, ClassVar

from rankwise.core import redact
from rankwise.core.validation import has_declared_types
from rankwise.verdict import CauseId, Verdict, parse_verdict


class EndState(StrEnum):
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"


class Action(StrEnum):
    """What a supervisor did after a failed attempt."""

    RESTART = "restart"
    REQUEUE = "requeue"
    STOP = "stop"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True, kw_only=True)
class Event:
    NAME: ClassVar[str]
    time: str = field(default_factory=_now)

    @property
    def timestamp(self) -> float:
        """The time in seconds since 1970."""
        return datetime.fromisoformat(self.time).timestamp()

    def to_json(self) -> dict[str, Any]:
        """Return the event's row in attempts.jsonl, without the fields that do not apply."""
        row: dict[str, Any] = {"event": self.NAME}
        for each in fields(self):
            value = getattr(self, each.name)
            if value is not None or each.name == "job_id":
                row[each.name] = value
        if "message" in row:
            row["message"] = redact.without(row["message"]).encode(errors="backslashreplace").decode()
        return row


@dataclass(frozen=True, kw_only=True)
class SubmitEvent(Event):
    NAME = "submitted"
    job_id: str
    ranks: int = 1
    folder: str | None = None  # where the folder was then; a copy elsewhere does not own the job
    shared: bool | None = None  # the Slurm job has several folders, and works on one after another


@dataclass(frozen=True, kw_only=True)
class WithdrawEvent(Event):
    """`rankwise stop` took the job out of the queue."""

    NAME = "withdrawn"
    job_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class ReleaseEvent(Event):
    """The Slurm job is done with this folder, even if it is still in the queue."""

    NAME = "released"
    job_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class StartEvent(Event):
    NAME = "start"
    job_id: str | None = None
    host: str | None = None
    versions: dict[str, str] | None = None
    log: str | None = None  # the attempt's output, relative to the folder
    # Only training has the following fields.
    step: int | None = None
    layout: dict[str, Any] | None = None
    asked: dict[str, Any] | None = None  # the settings that the layout was chosen for
    pass_size: int | None = None  # the sequences in one micro-step
    git_commit: str | None = None

    @property
    def ranks(self) -> int | None:
        """The number of ranks in the layout, unless that is absent or damaged."""
        ranks = (self.layout or {}).get("ranks")
        return ranks if isinstance(ranks, int) else None


@dataclass(frozen=True, kw_only=True)
class ReadyEvent(Event):
    """All ranks have built the model, and the first step begins."""

    NAME = "ready"
    hosts: list[str] = field(default_factory=list)
    device: str | None = None
    dtype: str | None = None
    compiled: bool | None = None


@dataclass(frozen=True, kw_only=True)
class CheckpointEvent(Event):
    """The job saved its work."""

    NAME = "checkpoint"
    step: int
    seconds: float | None = None  # how long the save took


@dataclass(frozen=True, kw_only=True)
class PruneEvent(Event):
    NAME = "pruned"
    step: int | None = None


@dataclass(frozen=True, kw_only=True)
class WarningEvent(Event):
    NAME = "warning"
    message: str
    host: str | None = None
    verdict: Verdict | None = None  # only for a suspected hang


@dataclass(frozen=True, kw_only=True)
class MovingEvent(Event):
    """A job that seemed to hang is making progress again."""

    NAME = "moving"


@dataclass(frozen=True, kw_only=True)
class EndEvent(Event):
    NAME = "end"
    state: EndState
    step: int | None = None
    status: int | None = None  # a third-party program's exit status
    verdict: Verdict | None = None
    signal: str | None = None
    requested: bool | None = None  # by `rankwise stop`
    final: bool | None = None  # the job knows that another attempt would fail in the same way


@dataclass(frozen=True, kw_only=True)
class RecoveryEvent(Event):
    NAME = "recovery"
    cause: CauseId
    action: Action
    message: str = ""
    verdict: Verdict | None = None
    successor: str | None = None  # the Slurm job that takes over, where a job may not be requeued
    corrects: bool | None = None  # it replaces the last such event, whose action Slurm refused


EVENT_TYPES = {
    kind.NAME: kind
    for kind in (
        SubmitEvent,
        WithdrawEvent,
        ReleaseEvent,
        StartEvent,
        ReadyEvent,
        CheckpointEvent,
        PruneEvent,
        WarningEvent,
        MovingEvent,
        EndEvent,
        RecoveryEvent,
    )
}
FIELD_NAMES = {kind: {each.name for each in fields(kind)} for kind in EVENT_TYPES.values()}
FIELD_PARSERS: dict[str, Any] = {"state": EndState, "action": Action, "cause": CauseId.parse, "verdict": parse_verdict}


def parse_event(row: dict[str, Any]) -> Event | None:
    """Build an event from its row. Return None for a row that is damaged, or that only a later version knows."""
    try:
        kind = EVENT_TYPES[row["event"]]
        values = {name: row[name] for name in FIELD_NAMES[kind] & row.keys()}
        for name in FIELD_PARSERS.keys() & values.keys():
            values[name] = FIELD_PARSERS[name](values[name])
        event = kind(**values)
        datetime.fromisoformat(event.time)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return event if has_declared_types(event) else None
