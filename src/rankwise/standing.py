"""Where a run stands: what `status` prints."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

State = Literal["queued", "running", "finished", "stopped", "failed"]


@dataclass(frozen=True, kw_only=True)
class Status:
    path: Path
    kind: Literal["run", "lens", "tokens"] = "run"
    state: State
    job_id: str | None
    reason: str  # the queue's for a queued run, the cause for a failed one, a suspicion for a running one
    step: int | None  # for a lens, the prompts saved; None for tokens, and for somebody else's program
    steps: int | None
    loss: float | None
    val_loss: float | None
    seconds_left: float | None  # of training, at its last speed
    job_seconds_left: int | None  # until Slurm's time limit
    attempts: list[str]  # how each ended: a cause, or finished, stopped, killed; or running


@dataclass(frozen=True, kw_only=True)
class Trial(Status):
    name: str
    values: dict[str, Any]  # of the swept keys


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """The trials that differ only in their seed."""

    values: dict[str, Any]
    trials: list[str]  # the best first
    finished: int
    mean: float | None  # of the finished ones' last validation loss
    spread: float | None  # its standard deviation


@dataclass(frozen=True, kw_only=True)
class Ranking:
    state: State
    trials: list[Trial]  # the best first
    candidates: list[Candidate]  # likewise
    best: str | None  # the best trial of the best candidate, once one has finished
    warnings: list[str]
