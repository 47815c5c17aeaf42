"""Where a run's wall time went, attempt by attempt."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

import numpy as np

from rankwise.report.series import Floats
from rankwise.store.events import Action, EndState, Event
from rankwise.store.history import Attempt, History

Kind = Literal["training", "running", "starting", "lost", "queued", "idle"]
MEANINGS: dict[str, str] = {
    "training": "training",
    "pauses": "validating and saving",
    "running": "running",
    "starting": "starting",
    "lost": "lost with a failure",
    "queued": "in the queue",
    "idle": "stopped",
}


@dataclass(frozen=True)
class Stretch:
    kind: Kind
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    spans: list[tuple[float, float]]  # of each attempt, in seconds since 1970
    stretches: list[Stretch]  # without gaps

    @property
    def start(self) -> float:
        return self.stretches[0].start

    @property
    def length(self) -> float:
        return self.stretches[-1].end - self.start

    def seconds(self, in_steps: float) -> dict[str, float]:
        """By kind. Of the stretches of training, only `in_steps` seconds count as that."""
        spent = {kind: sum(each.end - each.start for each in self.stretches if each.kind == kind) for kind in MEANINGS}
        spent["pauses"] = max(0, spent["training"] - in_steps)
        spent["training"] -= spent["pauses"]
        return spent


def when(event: Event | None) -> float:
    return event.timestamp if event else 0


def timeline(history: History, state: str, signs_of_life: Floats, now: float, *, trained: bool) -> Timeline:
    """`signs_of_life` are the times of other records, by which the end of a killed attempt is known."""
    stretches: list[Stretch] = []
    spans = []

    def until(end: float, kind: Kind) -> float:
        """The nodes' clocks differ a little, and time must not run backwards."""
        start = stretches[-1].end if stretches else end
        stretches.append(Stretch(kind, start, max(start, end)))
        return stretches[-1].end

    for attempt, following in zip_longest(history.attempts, history.attempts[1:]):
        if attempt.trigger:
            until(when(attempt.trigger), "idle")
        is_queued = (
            attempt.job_id and attempt.trigger and getattr(attempt.trigger, "action", None) is not Action.RESTART
        )
        start = until(_begun(attempt), "queued" if is_queued else "starting" if attempt.trigger else "idle")
        is_running = state == "running" and not following and not attempt.end and not attempt.recovery
        end = now if is_running else _ended(attempt, following, signs_of_life)
        if trained:
            until(when(attempt.ready) if attempt.ready else end, "starting")
            until(end if is_running else _kept_until(attempt, following, end), "training")
        spans.append((start, until(end, "lost" if trained else "running")))
    if history.expects_attempt and state in ("queued", "running"):
        until(when(history.trigger), "idle")
        until(now, "queued" if state == "queued" else "starting")
    return Timeline(spans, [each for each in stretches if each.end > each.start])


def _begun(attempt: Attempt) -> float:
    return when(attempt.start or attempt.recovery)


def _ended(attempt: Attempt, following: Attempt | None, signs_of_life: Floats) -> float:
    if attempt.end:
        return when(attempt.end)
    # A recovery is noted by the job that comes next, which may be days later.
    signs = signs_of_life[signs_of_life < (_begun(following) if following else np.inf)]
    events = [when(event) for event in (attempt.ready, *attempt.checkpoints) if event]
    return max(_begun(attempt), *events, signs.max(initial=0))


def _kept_until(attempt: Attempt, following: Attempt | None, end: float) -> float:
    """Up to the checkpoint that the run went on from, or would."""
    resumed = following.start.step if following and following.start and following.start.step is not None else np.inf
    if attempt.end and attempt.end.state is not EndState.FAILED and (attempt.end.step or 0) <= resumed:
        return end
    kept = [event for event in attempt.checkpoints if event.step <= resumed]
    return when(kept[-1]) if kept else 0
