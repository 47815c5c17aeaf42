"""The result of ranking a sweep, or any runs. These classes are public."""

from dataclasses import dataclass, field
from typing import Any

from rankwise.jobs.states import State, Status


@dataclass(frozen=True, kw_only=True)
class Trial(Status):
    name: str
    values: dict[str, Any]  # of the swept keys, and of any other setting in which the runs differ
    # Only `compare` fills in the rest, since it takes a reading of all metrics.
    tokens: int | None = None  # so far; for a branch, with those before the fork
    gpu_hours: float | None = None  # in the run's own steps
    parent_gpu_hours: float | None = None  # in the steps before a branch forked

    @property
    def final_loss(self) -> float | None:
        """The loss that is ranked: a finished run's validation loss, or its training loss if it has none."""
        if self.state != "finished":
            return None
        return self.loss if self.val_loss is None else self.val_loss


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """The trials that differ only in their seed."""

    name: str = ""  # its settings, or the name of its only trial
    values: dict[str, Any]
    trials: list[str]  # the best first
    finished: int  # the number of seeds
    mean: float | None  # of the finished ones' last validation loss
    spread: float | None  # its standard deviation
    is_set_apart: bool = False  # it was made longer than the rest of its sweep, so it cannot win
    pairs: int = 0  # the finished seeds that it shares with the best candidate
    difference: float | None = None  # the mean over those seeds of its loss minus that of the best
    interval: tuple[float, float] | None = None  # the 95% confidence interval of that mean


@dataclass(frozen=True, kw_only=True)
class LadderPoint:
    """A size, and its measured or predicted loss."""

    size: int
    tokens: int
    compute: float  # in FLOPs
    loss: float
    interval: tuple[float, float] | None = None  # for a prediction, where one run will end with a chance of 95%


@dataclass(frozen=True, kw_only=True)
class Ladder:
    """Runs of several values of model.size. The law is loss = floor + scale * compute ** -exponent."""

    measured: list[LadderPoint]  # the best candidate of each size, the smallest size first
    predicted: list[LadderPoint] = field(default_factory=list)
    floor: float | None = None  # None if no law could be fitted
    scale: float | None = None
    exponent: float | None = None


@dataclass(frozen=True, kw_only=True)
class Ranking:
    state: State
    trials: list[Trial]  # the best first
    candidates: list[Candidate]  # the best first
    best: str | None  # the best trial of the best candidate; None if there is no such candidate
    warnings: list[str]
    unlike: list[str] = field(default_factory=list)  # what makes the comparison unfair, such as "length"
    ladder: Ladder | None = None
