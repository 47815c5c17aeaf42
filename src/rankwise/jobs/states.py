"""The state of a job, as `status` reports it."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Literal

State = Literal["queued", "running", "finished", "stopped", "failed"]
ACTIVE: tuple[State, ...] = ("queued", "running")


class Reason(StrEnum):
    """Our own values of `Status.reason`. It may also be the id of a cause, or Slurm's reason for a wait."""

    STARTING = "starting"
    WAITS_FOR_TURN = "waits for its turn"
    BETWEEN_ATTEMPTS = "between attempts"
    UNCONFIRMED = "not confirmed by Slurm"
    NEVER_STARTED = "never started"
    LEFT_QUEUE = "left the queue"
    FAILED_TO_START = "ended before it began"
    PRUNED = "pruned"
    KILLED = "killed"
    MERGE_FAILED = "in the merge"
    UNFINISHED = "unfinished"

    def __repr__(self) -> str:
        return repr(self.value)  # users' programs know a reason as a plain string


@dataclass(frozen=True, kw_only=True)
class Status:
    path: Path
    kind: str = "run"  # or "lens", "tokens" or "sweep"
    state: State
    job_id: str | None
    reason: str  # why a job waits, the cause of its failure, or the suspected cause of a hang
    step: int | None  # for a lens, the prompts saved; None for tokens, and for a third-party job
    steps: int | None
    loss: float | None
    val_loss: float | None
    seconds_left: float | None  # of training, at its last speed
    job_seconds_left: int | None  # until Slurm's time limit
    attempts: list[str]  # how each ended: a cause, or finished, stopped, killed; or running
    obstacle: str = ""  # why a queued job will not start until somebody acts, and what to do


def plain_status(path: Path, kind: str, state: State, reason: str) -> Status:
    """Build a status that has no figures yet."""
    return Status(
        path=path,
        kind=kind,
        state=state,
        job_id=None,
        reason=reason,
        step=None,
        steps=None,
        loss=None,
        val_loss=None,
        seconds_left=None,
        job_seconds_left=None,
        attempts=[],
    )
