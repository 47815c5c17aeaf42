"""Working out how a run spent its wall time, attempt by attempt. All times are in seconds since 1970."""

import math
from dataclasses import dataclass
from enum import StrEnum
from itertools import zip_longest
from typing import NamedTuple

from rankwise.jobs.states import ACTIVE, State
from rankwise.report.series import Floats
from rankwise.store.events import Action, EndState, Event, RecoveryEvent
from rankwise.store.history import Attempt, History


class Activity(StrEnum):
    """What a run was doing. style.css has a class `is-VALUE` for each activity that is drawn."""

    TRAINING = "training"
    PAUSES = "pauses"  # only in the totals; on the timeline, pauses are part of TRAINING
    RUNNING = "running"  # a third-party job, about whose steps nothing is known
    STARTING = "starting"
    LOST = "lost"
    QUEUED = "queued"
    IDLE = "idle"

    @property
    def label(self) -> str:
        return ACTIVITY_LABELS[self]


ACTIVITY_LABELS = {
    Activity.TRAINING: "training",
    Activity.PAUSES: "validating and saving",
    Activity.RUNNING: "running",
    Activity.STARTING: "starting",
    Activity.LOST: "lost in a failure",
    Activity.QUEUED: "in the queue",
    Activity.IDLE: "stopped",
}


class Span(NamedTuple):
    start: float
    end: float


@dataclass(frozen=True)
class Period:
    activity: Activity
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class Timeline:
    attempt_spans: list[Span]
    periods: list[Period]  # in order, without gaps

    @property
    def start(self) -> float:
        return self.periods[0].start

    @property
    def length(self) -> float:
        return self.periods[-1].end - self.start

    def seconds_by_activity(self, step_seconds: float) -> dict[Activity, float]:
        """Add up the periods. Only `step_seconds` of the training periods count as training; the rest are pauses."""
        totals = dict.fromkeys(Activity, 0.0)
        for period in self.periods:
            totals[period.activity] += period.seconds
        totals[Activity.PAUSES] = max(0, totals[Activity.TRAINING] - step_seconds)
        totals[Activity.TRAINING] -= totals[Activity.PAUSES]
        return totals


def build_timeline(history: History, state: State, record_times: Floats, now: float, *, is_training: bool) -> Timeline:
    """Divide the time since a run's first event into periods.

    `record_times` are the times of the run's metrics and telemetry. They show when a killed attempt ended.
    """
    periods: list[Period] = []
    spans = []

    def add_period(activity: Activity, until: float) -> float:
        """Add a period after the last one, and return its end."""
        start = periods[-1].end if periods else until
        end = max(start, until)  # the nodes' clocks differ a little, and time must not run backwards
        periods.append(Period(activity, start, end))
        return end

    for attempt, following in zip_longest(history.attempts, history.attempts[1:]):
        if attempt.trigger:
            add_period(Activity.IDLE, attempt.trigger.timestamp)
        start = add_period(_activity_before(attempt), _start_time(attempt))

        has_ended = following or attempt.end or attempt.recovery
        if state == "running" and not has_ended:
            end = now
            kept_until = now
        else:
            end = _end_time(attempt, following, record_times)
            kept_until = _end_of_kept_work(attempt, following, end)

        if is_training:
            add_period(Activity.STARTING, attempt.ready.timestamp if attempt.ready else end)
            add_period(Activity.TRAINING, kept_until)
            end = add_period(Activity.LOST, end)
        else:
            end = add_period(Activity.RUNNING, end)
        spans.append(Span(start, end))

    if history.expects_attempt and state in ACTIVE:
        add_period(Activity.IDLE, _time_of(history.trigger))
        add_period(Activity.QUEUED if state == "queued" else Activity.STARTING, now)
    return Timeline(spans, [period for period in periods if period.seconds > 0])


def _time_of(event: Event | None) -> float:
    """Return an event's time, or 0 if there is no event. A period that ends at 0 is empty."""
    if event is None:
        return 0
    return event.timestamp


def _activity_before(attempt: Attempt) -> Activity:
    """Return what the run was doing just before this attempt began."""
    trigger = attempt.trigger
    if trigger is None:
        return Activity.IDLE
    is_restart = isinstance(trigger, RecoveryEvent) and trigger.action is Action.RESTART
    if attempt.job_id and not is_restart:
        return Activity.QUEUED
    return Activity.STARTING


def _start_time(attempt: Attempt) -> float:
    return _time_of(attempt.start or attempt.recovery)


def _end_time(attempt: Attempt, following: Attempt | None, record_times: Floats) -> float:
    """Return when an attempt ended. For one that was killed, that is the time of the last thing that it recorded.

    The time of its recovery event would be wrong: the next job writes that event, perhaps days later.
    """
    if attempt.end:
        return attempt.end.timestamp
    if following:
        record_times = record_times[record_times < _start_time(following)]
    checkpoint_times = [checkpoint.timestamp for checkpoint in attempt.checkpoints]
    return max(_start_time(attempt), _time_of(attempt.ready), *checkpoint_times, record_times.max(initial=0))


def _end_of_kept_work(attempt: Attempt, following: Attempt | None, end: float) -> float:
    """Return the time of the checkpoint that the run resumed from, or would resume from. Later work was lost."""
    resumed_step = math.inf
    if following and following.start and following.start.step is not None:
        resumed_step = following.start.step
    if attempt.end and attempt.end.state is not EndState.FAILED:
        last_step = attempt.end.step or 0
        if last_step <= resumed_step:
            return end
    kept = [checkpoint for checkpoint in attempt.checkpoints if checkpoint.step <= resumed_step]
    if not kept:
        return 0
    return kept[-1].timestamp
