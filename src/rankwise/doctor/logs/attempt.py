"""The lines of one attempt of a job, which is what the rules look at."""

from dataclasses import dataclass, field
from functools import cached_property

from rankwise.doctor.logs.kinds import DEATHS, ERRORS, STOPS
from rankwise.doctor.logs.parse import LogLine, seconds_between
from rankwise.doctor.logs.progress import ProgressLine
from rankwise.doctor.logs.signs import Kind, Sign
from rankwise.doctor.logs.topology import Topology

TEARDOWN_SECONDS = 150  # how long the processes of a job may take to exit after it was stopped
EARLIER_ATTEMPT_SECONDS = 4 * TEARDOWN_SECONDS  # a line this long before the last step is not about how the job ended
TEARDOWN = DEATHS | {Sign.SIGTERM, Sign.CLEANUP}


@dataclass
class LogAttempt:
    """An attempt in two parts. The job survived the errors in `past`, so the cause of a failure is usually in `end`."""

    past: list[LogLine] = field(default_factory=list)  # up to the last new training step
    end: list[LogLine] = field(default_factory=list)  # after that step
    progress: list[ProgressLine] = field(default_factory=list)  # the steps in both parts
    idle_seconds: float = 0  # since the log was last written to
    cut_short: bool = False  # its last line has no newline

    @cached_property
    def lines(self) -> list[LogLine]:
        return self.past + self.end

    @cached_property
    def topology(self) -> Topology:
        return Topology(self.lines)

    def in_end(self, *kinds: Kind) -> list[LogLine]:
        """Return the lines of these kinds in the end."""
        wanted = set(kinds)
        return [line for line in self.end if line.kind in wanted]

    def before(self, line: LogLine) -> list[LogLine]:
        """Return the part of the end that comes before this line."""
        if line not in self.end:
            return []
        return self.end[: self.end.index(line)]

    def after(self, line: LogLine) -> list[LogLine]:
        """Return the lines that follow this one in its own log."""
        later_lines = self.lines[self.lines.index(line) + 1 :]
        return [later for later in later_lines if later.source == line.source]

    def last_step_line(self) -> list[LogLine]:
        """Return the line of the last step as a list, which is empty if the job took no step."""
        return [entry.line for entry in self.progress[-1:]]


def merge_attempts(attempts: list[LogAttempt]) -> LogAttempt:
    """Combine logs that were written at the same time. The log whose errors began first comes first."""
    if len(attempts) == 1:
        return attempts[0]
    merged = LogAttempt()
    for source, attempt in enumerate(attempts):
        for line in attempt.lines:
            line.source = source
        merged.past += attempt.past
        if len(attempt.progress) > len(merged.progress):
            merged.progress = attempt.progress
    for attempt in sorted(attempts, key=_time_of_first_error):
        outdated = _count_outdated_lines(attempt.end, merged.progress)
        merged.past += attempt.end[:outdated]
        merged.end += attempt.end[outdated:]
    return merged


def _time_of_first_error(attempt: LogAttempt) -> int:
    for line in attempt.in_end(*ERRORS, *STOPS):
        if line.time is not None:
            return line.time
    return 0


def _count_outdated_lines(end: list[LogLine], progress: list[ProgressLine]) -> int:
    """Count the lines at the start of one log's end that were written long before the job's last step.

    Standard error has no steps to show that the job resumed after a requeue, but its timestamps show it.
    """
    if not progress:
        return 0
    count = 0
    for index, line in enumerate(end):
        age = seconds_between(line, progress[-1].line) or 0
        if age > EARLIER_ATTEMPT_SECONDS:
            count = index + 1
    while 0 < count < len(end) and end[count].kind in TEARDOWN:  # these lines often have no timestamp
        count += 1
    return count
