"""Finding a job's last attempt in its log.

A requeued or restarted job appends to the same log. Slurm does not mark the place, so it is inferred from what the
job prints.
"""

import re
from collections import Counter, deque

from rankwise.doctor import render
from rankwise.doctor.causes import Trait, causes_with
from rankwise.doctor.logs.attempt import TEARDOWN_SECONDS, LogAttempt
from rankwise.doctor.logs.kinds import DEATHS, ERRORS, GENERAL_FAULTS, STOPS
from rankwise.doctor.logs.parse import LogLine, seconds_between
from rankwise.doctor.logs.progress import MIN_SILENCE_SECONDS, ProgressLine, is_at_last_step, read_progress, went_back
from rankwise.doctor.logs.reruns import find_last_run
from rankwise.doctor.logs.setbacks import mark_setbacks
from rankwise.doctor.logs.signs import Sign
from rankwise.doctor.logs.tracebacks import mark_tracebacks
from rankwise.verdict import CauseId

SIGNATURE = "rankwise:"  # starts each line of rankwise's supervisor
# Released versions have written these lines into logs, so their wording is a stored format.
NEW_ATTEMPT = re.compile(r"attempt \d+, job |[a-z-]+: .* Restarting ")
FATAL_MESSAGE = re.compile(
    r"^srun: error|failed \(exitcode|ChildFailedError|exits with return code|Process\w+Exception|Watchdog caught"
)
SETUP_FRAME = re.compile(r"(?m), in \w*(load|restore|resume|setup)\w*$")

ATTEMPT_ENDS = causes_with(Trait.ENDS_ATTEMPT) | {Sign.REQUEUE}
STARTUP_FAULTS = causes_with(Trait.STARTUP_ONLY)
# These show that an attempt has really begun.
ACTIVITY = ERRORS | (STOPS - {Sign.REQUEUE}) | {Sign.START, Sign.RESUME, Sign.FINISHED, Sign.VERDICT}

MAX_LATE_STEPS = 500  # that an output buffer can hold, or that a job can take before it is killed
MAX_BANNER_LINES = 500  # that are searched for a repeat of the first line
REMEMBERED_STEPS = 64


def last_attempt(lines: list[LogLine]) -> LogAttempt:
    """Return the last attempt in the lines of one log."""
    _mark_own_messages(lines)
    mark_tracebacks(lines)
    mark_setbacks(lines)
    progress = {}
    for line in lines:
        entry = read_progress(line)
        if entry:
            progress[line] = entry
    start = _find_last_start(lines, progress)
    start += find_last_run(lines[start:])
    return _split_at_last_step(lines[start:], progress)


def unsigned(line: LogLine) -> str:
    """Return a message of rankwise's supervisor without the signature and the space after it."""
    return line.message.removeprefix(SIGNATURE)[1:]


def _mark_own_messages(lines: list[LogLine]) -> None:
    """Give the supervisor's lines their own kinds. They quote errors, which must not count as a second failure."""
    for line in lines:
        if not line.message.startswith(SIGNATURE):
            continue
        line.rank = None
        if NEW_ATTEMPT.match(unsigned(line)):
            line.kind = Sign.NEW_ATTEMPT
        elif render.parse([unsigned(line)]):
            line.kind = Sign.VERDICT
        else:
            line.kind = Sign.OWN_MESSAGE


def _split_at_last_step(lines: list[LogLine], progress: dict[LogLine, ProgressLine]) -> LogAttempt:
    """Build an attempt from its lines. Its end starts after the last new step."""
    uncertain_templates = Counter(line.template for line, entry in progress.items() if not entry.is_certain)
    # A step can be printed again: a progress bar is redrawn when it closes, and ranks repeat each other.
    recent_steps: deque[object] = deque(maxlen=REMEMBERED_STEPS)
    has_died = False
    has_error = False
    steps = []
    end_start = 0
    for index, line in enumerate(lines):
        if line.kind in ATTEMPT_ENDS or _is_fatal(line):
            has_died = True
        if line.kind in ERRORS:
            has_error = True
        entry = progress.get(line)
        if entry is None:
            continue
        if has_error and not entry.is_certain and uncertain_templates[line.template] == 1:
            continue  # a single "last loss 3.2" after an error does not show that training continued
        steps.append(entry)
        step = line.message if entry.step is None else (entry.epoch, entry.step)
        # A step that appears after a process has died was waiting in an output buffer.
        if not has_died and step not in recent_steps:
            recent_steps.append(step)
            end_start = index + 1
    return LogAttempt(lines[:end_start], lines[end_start:], steps)


def _is_fatal(line: LogLine) -> bool:
    """Return whether the line comes from a launcher or from NCCL's watchdog as it ends the job."""
    if line.kind not in DEATHS and line.kind is not Sign.TIMEOUT:
        return False
    return bool(FATAL_MESSAGE.search(line.message))


def _find_last_start(lines: list[LogLine], progress: dict[LogLine, ProgressLine]) -> int:
    """Return the index of the line at which the last attempt starts."""
    finder = _StartFinder(_find_banner(lines, progress))
    for index, line in enumerate(lines):
        finder.read(index, line, progress.get(line))

    last_start = finder.starts[-1]
    has_begun = any(line.kind in ACTIVITY or line in progress for line in lines[last_start:])
    if not has_begun and len(finder.starts) > 1:
        return finder.starts[-2]  # an attempt that was only announced says less than the one that failed
    return last_start


def _find_banner(lines: list[LogLine], progress: dict[LogLine, ProgressLine]) -> str | None:
    """Return the template of the log's first line, if the job prints that line only when it starts."""
    if not lines:
        return None
    first = lines[0]
    if first.kind is not Sign.PLAIN or first in progress or "%|" in first.message:
        return None
    banner = first.template
    is_training = False
    for line in lines[:MAX_BANNER_LINES]:
        if line.kind in ATTEMPT_ENDS or line.kind in DEATHS:
            break
        if is_training and line.template == banner:
            return None
        if line in progress:
            is_training = True
    return banner


class _StartFinder:
    """Follows a log line by line, and collects the indices at which attempts start."""

    def __init__(self, banner: str | None) -> None:
        self.starts = [0]
        self._banner = banner
        self._stop: LogLine | None = None  # the line with which Slurm ended the current attempt
        self._has_failed = False
        self._possible_start: int | None = None  # where the next attempt began, if there turns out to be one
        self._last_step: ProgressLine | None = None
        self._late_steps = 0  # since the attempt ended

    def read(self, index: int, line: LogLine, step: ProgressLine | None) -> None:
        """Take the next line. `step` is its progress, if it shows any."""
        if line.kind is Sign.NEW_ATTEMPT:
            self._start_attempt(index)
        elif self._stop or self._has_failed:
            self._check_for_start(index, line, step)
        self._check_for_end(line)
        if step:
            self._last_step = step

    def _start_attempt(self, index: int) -> None:
        self.starts.append(index)
        self._stop = None
        self._has_failed = False
        self._possible_start = None
        self._last_step = None

    def _check_for_start(self, index: int, line: LogLine, step: ProgressLine | None) -> None:
        looks_like_start = line.kind in (Sign.START, Sign.RESUME) or self._repeats_banner(line)
        if self._stop:
            is_new = _belongs_to_next_attempt(line, self._stop, looks_like_start or self._trains_again(step))
            may_be_new = step is not None and line.time is None  # it may also have waited in a buffer
        else:
            is_new = self._starts_after_failure(line, step)
            may_be_new = looks_like_start

        if step:
            self._late_steps += 1
        if is_new or self._late_steps > MAX_LATE_STEPS:
            self._late_steps = 0
            self._start_attempt(index if self._possible_start is None else self._possible_start)
        elif may_be_new and self._possible_start is None:
            self._possible_start = index

    def _starts_after_failure(self, line: LogLine, step: ProgressLine | None) -> bool:
        """Return whether the line shows a new attempt after one that failed by itself.

        A start-up message is not enough. It may come from a slower rank, or from the script's next command.
        """
        if line.kind is Sign.RESTART:
            return True
        if self._last_step and (line.kind is Sign.RESUME or self._repeats_banner(line)):
            return True
        if step and self._possible_start is not None:
            return True
        return self._trains_again(step)

    def _check_for_end(self, line: LogLine) -> None:
        # The job script continues after only one of its steps was cancelled.
        cancels_only_step = line.kind is CauseId.CANCELLED and "*** STEP" in line.message
        is_stop = line.kind in ATTEMPT_ENDS and not cancels_only_step
        is_death = _is_fatal(line) or (line.kind in DEATHS and not line.handled)
        if is_stop and (self._stop is None or "*** JOB" in line.message):
            self._stop = line
            self._possible_start = None
        elif cancels_only_step or is_death or line.kind is Sign.VERDICT:
            self._has_failed = True
            if self._stop is None:
                self._possible_start = None

    def _repeats_banner(self, line: LogLine) -> bool:
        if not self._banner or line.kind is not Sign.PLAIN or line.rank is not None:
            return False
        return line.template == self._banner

    def _trains_again(self, step: ProgressLine | None) -> bool:
        """Return whether this step cannot be a late line of the attempt that has ended."""
        last = self._last_step
        if last is None or step is None:
            return False
        gap = seconds_between(last.line, step.line) or 0
        if gap > MIN_SILENCE_SECONDS or went_back(last, step):
            return True
        return is_at_last_step([step]) and step.step != last.step


def _belongs_to_next_attempt(line: LogLine, stop: LogLine, looks_new: bool) -> bool:
    """Return whether the line belongs to the attempt after the one that Slurm ended with `stop`."""
    seconds = seconds_between(stop, line) or 0
    if seconds < 0:  # it was waiting in a buffer
        return False
    if line.kind in GENERAL_FAULTS:
        frames = "\n".join(line.frames)
        if SETUP_FRAME.search(frames):  # a data loader has such frames too, and it fails when the job is stopped
            return "DataLoader" not in frames and "dataloader" not in frames
    if looks_new or line.kind is Sign.RESTART or line.kind in STARTUP_FAULTS:
        return True
    is_second_stop = line.kind in ATTEMPT_ENDS and "*** JOB" in stop.message and "*** " in line.message
    return seconds > TEARDOWN_SECONDS and (is_second_stop or line.kind is Sign.PLAIN)
