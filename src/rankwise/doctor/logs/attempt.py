"""A job's last attempt, in two parts: what it lived through, and how it ended."""

import re
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import cached_property

from rankwise.doctor import render
from rankwise.doctor.logs import progress, tracebacks
from rankwise.doctor.logs.parse import LogLine, seconds_between
from rankwise.doctor.logs.patterns import DEATHS, ENDINGS, FAULTS, SYMPTOMS
from rankwise.doctor.logs.progress import ProgressLine
from rankwise.verdict import CauseId

SIGNED = "rankwise:"
NEW_ATTEMPT = re.compile(r"attempt \d+, job |[a-z-]+: .* Restarting ")
CLOSINGS = ENDINGS | {CauseId.NODE_FAILURE}
# These happen only while a job starts, so after Slurm has ended one attempt they belong to the next.
AT_START = {
    CauseId.CORRUPT_CHECKPOINT,
    CauseId.PORT_IN_USE,
    CauseId.NO_INTERNET,
    CauseId.DUPLICATE_GPU,
    CauseId.TASK_COUNT_MISMATCH,
}
TEARDOWN_SECONDS = 150
MOST_LATE_STEPS = 500  # that a buffer can hold, or a job can take before it is killed
LAST_WORDS = re.compile(
    r"^srun: error|failed \(exitcode|ChildFailedError|exits with return code|Process\w+Exception|Watchdog caught"
)


@dataclass
class LogAttempt:
    past: list[LogLine] = field(default_factory=list)  # up to the last new step
    end: list[LogLine] = field(default_factory=list)
    marks: list[ProgressLine] = field(default_factory=list)
    idle_seconds: float | None = None  # since the log was last written to
    cut_short: bool = False  # its last line has no newline

    @cached_property
    def lines(self) -> list[LogLine]:
        return self.past + self.end

    def ending(self, *kinds: str) -> list[LogLine]:
        wanted = set(kinds)
        return [line for line in self.end if line.kind in wanted]

    def before(self, line: LogLine) -> list[LogLine]:
        """The part of the end that comes before `line`."""
        return self.end[: self.end.index(line)] if line in self.end else []


def last_attempt(lines: list[LogLine]) -> LogAttempt:
    _set_verdicts_apart(lines)
    tracebacks.mark(lines)
    marks = {line: mark for line in lines if (mark := progress.read(line))}
    lines = lines[_last_start(lines, marks) :]
    # A step that is printed after a process has died was waiting in a buffer.
    cut, kept = 0, []
    recent: deque[object] = deque(maxlen=64)  # a bar is drawn once more as it closes, and ranks repeat each other
    dead = troubled = False
    shapes = Counter(line.shape for line, mark in marks.items() if not mark.complete)
    for at, line in enumerate(lines):
        dead = dead or line.kind in CLOSINGS or _is_fatal(line)
        troubled = troubled or line.kind in FAULTS or line.kind in SYMPTOMS
        # One stray "last loss 3.2" after an error does not show that training went on.
        if (mark := marks.get(line)) and (not troubled or mark.complete or shapes[line.shape] > 1):
            kept.append(mark)
            state = (mark.epoch, mark.step) if mark.step is not None else line.message
            if not dead and state not in recent:
                recent.append(state)
                cut = at + 1
    return LogAttempt(lines[:cut], lines[cut:], kept)


def merge(stories: list[LogAttempt]) -> LogAttempt:
    """Of logs that were written side by side. The one whose trouble began first comes first."""
    if len(stories) == 1:
        return stories[0]

    def began(story: LogAttempt) -> int:
        trouble = (line.time for line in story.end if line.kind in FAULTS | SYMPTOMS | ENDINGS)
        return next((time for time in trouble if time is not None), 0)

    marks = max((story.marks for story in stories), key=len)
    whole = LogAttempt([line for story in stories for line in story.past], [], marks)
    for story in sorted(stories, key=began):
        # Standard error has no steps to show that the job came back after a requeue, but its times do.
        stale = 0
        for at, line in enumerate(story.end):
            if line.time is not None and marks and (seconds_between(line, marks[-1].line) or 0) > 4 * TEARDOWN_SECONDS:
                stale = at + 1
        while 0 < stale < len(story.end) and story.end[stale].kind in DEATHS | {"term", "cleanup"}:
            stale += 1
        whole.past += story.end[:stale]
        whole.end += story.end[stale:]
    return whole


def _is_fatal(line: LogLine) -> bool:
    return line.kind in (*DEATHS, "timeout") and bool(LAST_WORDS.search(line.message))


def _set_verdicts_apart(lines: list[LogLine]) -> None:
    """What rankwise printed about a failure quotes its errors, and is not a second failure."""
    for line in lines:
        if line.message.startswith(SIGNED):
            text = line.message.removeprefix(SIGNED)[1:]
            line.kind = "attempt" if NEW_ATTEMPT.match(text) else "verdict" if render.parse([text]) else "signed"
            line.rank = None


def _last_start(lines: list[LogLine], marks: dict[LogLine, ProgressLine]) -> int:
    """A requeued or restarted job appends to its log, and nothing but its own words marks the place."""
    opening = _banner(lines, marks)
    starts = [0]
    closed: LogLine | None = None  # Slurm has ended the attempt
    failed = False
    maybe: int | None = None  # where the next attempt began, if there turns out to be one
    last: ProgressLine | None = None
    late = 0  # steps since the attempt ended
    for at, line in enumerate(lines):
        if line.kind == "attempt":
            starts.append(at)
            closed, failed, maybe, last = None, False, None, None
        elif closed or failed:
            mark = marks.get(line)
            again = bool(opening) and not line.kind and line.rank is None and line.shape == opening
            starting = again or line.kind in ("start", "resume")
            if closed:
                new = _follows(closed, line, starting or _runs_again(last, mark))
            else:  # after a failure, a start without steps may be a slower rank's, or the script's next command
                new = line.kind == "restart" or (last is not None and (line.kind == "resume" or again))
                new = new or (mark is not None and (maybe is not None or _runs_again(last, mark)))
            late += mark is not None
            if new or late > MOST_LATE_STEPS:
                late = 0
                starts.append(at if maybe is None else maybe)
                closed, failed, maybe, last = None, False, None, None
            elif maybe is None and (mark and line.time is None if closed else starting):
                maybe = at
        only_step = line.kind == CauseId.CANCELLED and "*** STEP" in line.message  # the script goes on after that
        if line.kind in CLOSINGS and not only_step and (not closed or "*** JOB" in line.message):
            closed, maybe = line, None
        elif only_step or line.kind == "verdict" or _is_fatal(line) or (line.kind in DEATHS and not line.handled):
            failed, maybe = True, maybe if closed else None
        last = marks.get(line, last)
    # An attempt that has only been announced says less than the one that failed.
    news = FAULTS | SYMPTOMS | {"start", "resume", "finished", "verdict"} | (ENDINGS - {"requeue"})
    if len(starts) > 1 and not any(line.kind in news or line in marks for line in lines[starts[-1] :]):
        starts.pop()
    return starts[-1]


def _banner(lines: list[LogLine], marks: dict[LogLine, ProgressLine]) -> str | None:
    """The shape of the log's first line, if the job prints it only as it starts."""
    if not lines or lines[0].kind or lines[0] in marks or "%|" in lines[0].message:
        return None
    shape, training = lines[0].shape, False
    for line in lines[:500]:
        if line.kind in CLOSINGS | DEATHS:
            break
        if training and line.shape == shape:
            return None
        training = training or line in marks
    return shape


def _follows(closed: LogLine, line: LogLine, starting: bool) -> bool:
    """Whether `line` belongs to the attempt after the one that Slurm has ended."""
    wait = seconds_between(closed, line) or 0
    if wait < 0:  # it was waiting in a buffer
        return False
    ended_again = line.kind in CLOSINGS and "*** JOB" in closed.message and "*** " in line.message
    if line.kind == CauseId.USER_EXCEPTION and re.search(
        r"(?m), in \w*(load|restore|resume|setup)\w*$", "\n".join(line.frames)
    ):
        return not any("DataLoader" in frame or "dataloader" in frame for frame in line.frames)
    return (
        starting or line.kind in {"restart", *AT_START} or (wait > TEARDOWN_SECONDS and (ended_again or not line.kind))
    )


def _runs_again(last: ProgressLine | None, mark: ProgressLine | None) -> bool:
    if not (last and mark):
        return False
    if (seconds_between(last.line, mark.line) or 0) > progress.LEAST_SILENCE:
        return True
    return progress.went_back(last, mark) or (progress.at_last_step([mark]) and last.step != mark.step)
