"""The "Attempts" section of a run's page: the timeline as a bar, and a table with a row for each attempt."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from rankwise.core.console import format_clock
from rankwise.report import axis
from rankwise.report.tables import Row
from rankwise.report.timeline import Activity, Span, Timeline
from rankwise.store.history import Attempt, History
from rankwise.verdict import CauseId

MAX_ATTEMPTS = 200
MAX_HOSTS = 4
MAX_CHECKPOINT_MARKS_PER_PERCENT = 4
EXPLANATION_HEADING = "Cause and recovery"


class BarSegment(NamedTuple):
    left: float
    width: float
    activity: Activity
    seconds: float


class CheckpointMark(NamedTuple):
    left: float
    step: int


class EndingMark(NamedTuple):
    left: float
    number: int  # of the attempt
    cause: CauseId


@dataclass(frozen=True)
class TimelineBar:
    """Positions are in percent of the bar's length."""

    x: axis.Axis
    segments: list[BarSegment]
    checkpoints: list[CheckpointMark]
    endings: list[EndingMark]


def draw_timeline(timeline: Timeline, history: History) -> TimelineBar | None:
    """Place the periods, checkpoints and failures on a bar. Return None if no time has passed."""
    if not timeline.periods:
        return None
    x = axis.for_seconds(timeline.length)

    def position(timestamp: float) -> float:
        return min(100.0, x.position(timestamp - timeline.start))

    segments = []
    for period in timeline.periods:
        left = position(period.start)
        segments.append(BarSegment(left, round(position(period.end) - left, 2), period.activity, period.seconds))

    checkpoints = {}  # of several that would be drawn in the same place, only the last is kept
    endings = []
    for number, (attempt, span) in enumerate(zip(history.attempts, timeline.attempt_spans, strict=True), 1):
        for checkpoint in attempt.checkpoints:
            left = position(checkpoint.timestamp)
            checkpoints[round(MAX_CHECKPOINT_MARKS_PER_PERCENT * left)] = CheckpointMark(left, checkpoint.step)
        if attempt.cause:
            endings.append(EndingMark(position(span.end), number, attempt.cause))
    return TimelineBar(x, segments, list(checkpoints.values()), endings)


def list_attempts(history: History, timeline: Timeline, endings: list[str]) -> list[Row]:
    """Return the table's rows for the last MAX_ATTEMPTS attempts. `endings` is `Status.attempts`."""
    rows: list[Row] = []
    # The lists can differ in length, if an attempt began after the status was read.
    for attempt, span, ending in zip(history.attempts, timeline.attempt_spans, endings, strict=False):
        rows.append(_attempt_row(len(rows) + 1, attempt, span, ending))
    return rows[-MAX_ATTEMPTS:]


def _attempt_row(number: int, attempt: Attempt, span: Span, ending: str) -> Row:
    return {
        "#": str(number),
        "Began (UTC)": time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(span.start)),
        "Lasted": format_clock(span.end - span.start),
        "Job": attempt.job_id or "",
        "Ranks": _describe_ranks(attempt),
        "Hosts": _describe_hosts(attempt),
        "Steps saved": _describe_saved_steps(attempt),
        "Ending": ending,
        EXPLANATION_HEADING: _explain_ending(attempt),
    }


def _describe_ranks(attempt: Attempt) -> str:
    start = attempt.start
    if not start or not start.layout or not start.ranks:
        return ""
    if start.ranks > 1 and "parallel" in start.layout:
        return f"{start.ranks}, {start.layout['parallel']}"
    return str(start.ranks)


def list_hosts(attempt: Attempt) -> list[str]:
    """Return the hosts that an attempt ran on, as far as it recorded them."""
    if attempt.ready and attempt.ready.hosts:
        return attempt.ready.hosts
    if attempt.start and attempt.start.host:
        return [attempt.start.host]
    return []


def _describe_hosts(attempt: Attempt) -> str:
    hosts = list_hosts(attempt)
    if len(hosts) > MAX_HOSTS:
        return f"{hosts[0]} and {len(hosts) - 1} more"
    return ", ".join(hosts)


def _describe_saved_steps(attempt: Attempt) -> str:
    if not attempt.start or attempt.start.step is None:
        return ""
    resumed_step = attempt.start.step
    last_step = resumed_step
    if attempt.end and attempt.end.step is not None:
        last_step = attempt.end.step
    elif attempt.checkpoints:
        last_step = attempt.checkpoints[-1].step
    if last_step == resumed_step:
        return ""
    return f"{resumed_step + 1:,} to {last_step:,}"


def _explain_ending(attempt: Attempt) -> str:
    sentences = []
    if attempt.verdict:
        sentences.append(attempt.verdict.summary)
    if attempt.recovery:
        sentences.append(attempt.recovery.message)
    return " ".join(sentences).strip()
