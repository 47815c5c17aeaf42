"""Parsing the lines of a log: who wrote each line, when, and what kind of line it is."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date

from rankwise.doctor.logs.patterns import classify
from rankwise.doctor.logs.signs import Kind, Sign

MAX_LINE_CHARACTERS = 2000  # of a longer line, half of this is kept from each end
MAX_RANK_COLUMN = 120  # a rank or a time further to the right is part of the message
MAX_CLOCK_COLUMN = 160
MAX_DATE_CHARACTERS = 14

HOUR = 3600
DAY = 24 * HOUR
YEAR = 365 * DAY
MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"

# The labels that launchers put before a message.
PREFIX = re.compile(
    r"(?:\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,18}Z?\]? )?"  # a timestamp from the program that collects the output
    r"(?: *(?P<task>\d{1,5}):(?: |$))?"  # srun --label
    r"(?:\(\w+ pid=[^)]*\) |\[\d+,(?P<mpi>\d{1,6})\]<std\w+>: ?)?"  # Ray, mpirun --tag-output
    r"(?:(?P<host>[A-Za-z][\w.-]*\d): (?=\[|Traceback|  |[\w.]+(?:Error|Exception)\b))?"  # pdsh, under DeepSpeed
    r"(?:\[(?:default)?\d+\]:(?=.))?"  # torchrun --tee, which gives only the local rank
    r"(?: *\[rank(?P<rank>\d{1,6})\]: ?)*"
)
RANK = re.compile(
    r"(?i)(?<!local.)(?<!node.)(?<!from )(?<!for )(?<!lora.)(?<![a-z])rank[ =:_[-]{0,2}(\d{1,6})\b"  # rank 3
    r"|(?:\[r|^\[(?:gpu|proc|process)[ :_]?)(\d{1,4})\]"  # [r3], [GPU 3]
)
NCCL_HOST = re.compile(r"([A-Za-z][\w.-]*):\d+:\d+ \[\d+\] ")
CLOCK = re.compile(r"(?<![\d:<])(\d\d):(\d\d):(\d\d)(?![\d<])")
# The forms of a date that stands just before a clock time.
DATES = [
    re.compile(form + r"(?:[ T_]|, | \| )$")
    for form in (
        r"20\d\d[-/](?P<month>\d\d)[-/](?P<day>\d\d)",  # 2025-03-01
        r"(?P<month>\d\d)/(?P<day>\d\d)(?:/\d{2,4})?",  # 03/01/2025
        r"\b[IWEF](?P<month>\d\d?)(?P<day>\d\d)",  # I0301, as in PyTorch's own messages
        r"(?P<month>[A-Z][a-z]{2}) +(?P<day>\d\d?)",  # Mar  1
    )
]
# Where two messages share a line: a progress bar ends without a newline, and ranks write into each other's lines.
GLUED = re.compile(r"(?:it/s|s/it)[^\]\r]{0,300}\](?= *\S)|[^\s:](?=\[rank\d+\]:|slurmstepd[:-]|srun: )")
# A carriage return in a shell's error about a script with Windows line endings. It does not end the line.
QUOTED_RETURN = re.compile(
    r"\r(?=['\u2019]?: (?:bad interpreter|command not found|not found|No such file|invalid opt))"
)
NOT_LETTERS = re.compile(r"[^A-Za-z]+")


@dataclass(slots=True, eq=False)
class LogLine:
    """One message in a log. Two lines with the same text are still different lines."""

    text: str  # as it stands in the log
    message: str  # without the launchers' labels
    kind: Kind = Sign.PLAIN  # from the patterns; tracebacks.py and restarts.py correct it from the lines around it
    rank: int | None = None  # topology.py fills in some that the line itself does not give
    task: int | None = None  # srun's label
    host: str | None = None
    time: int | None = None  # see `seconds_between`
    source: int = 0  # which of the job's logs holds it; the order of lines from different logs is not known

    # tracebacks.py sets these.
    raised: bool = False  # it is the last line of a traceback
    frames: tuple[str, ...] = ()  # the lines of that traceback
    details: tuple[str, ...] = ()  # the further lines of the exception's message
    handled: bool = False  # it is only a warning, or the program says that it continues
    program: str | None = None  # the file that Python was running, if the exception reached its top level

    setback: Kind | None = None  # the kind that the line had before setbacks.py made it a SETBACK

    @property
    def template(self) -> str:
        """The letters of the message, which are the same in lines that differ only in their numbers."""
        return NOT_LETTERS.sub("", self.message)


def parse_line(full_line: str, rank: int | None = None, host: str | None = None) -> Iterator[LogLine]:
    """Yield the messages in one line of a log. Give `rank` or `host` if only that one writes to the log."""
    task = None  # srun labels only the first message of a line
    for text in _split_messages(full_line):
        prefix = PREFIX.match(text)
        assert prefix  # all its parts are optional
        if prefix["task"]:
            task = int(prefix["task"])
        message = text[prefix.end() :].rstrip()
        if not message:
            continue
        yield LogLine(
            text=text.rstrip(),
            message=message,
            kind=classify(message.lstrip()),
            rank=_find_rank(prefix, message, rank),
            task=task,
            host=_find_host(prefix, message, host),
            time=_find_time(prefix, message),
        )


def seconds_between(earlier: LogLine, later: LogLine) -> int | None:
    """Return the seconds from one line to another, or None if one of them has no time.

    Many timestamps have no year, so a line's time counts from the 31st of December. If the line has no date either,
    its time counts from midnight, and is less than one day.
    """
    if earlier.time is None or later.time is None:
        return None
    seconds = later.time - earlier.time
    if min(earlier.time, later.time) < DAY:
        return _wrap(seconds, period=DAY, lowest=-HOUR)
    return _wrap(seconds, period=YEAR, lowest=-180 * DAY)


def _wrap(seconds: int, *, period: int, lowest: int) -> int:
    """Add or subtract complete periods, to get the smallest result that is at least `lowest`."""
    return (seconds - lowest) % period + lowest


def _split_messages(line: str) -> Iterator[str]:
    """Yield the separate messages in one line of a log, each cut to a length that is quick to match."""
    if "\r" in line:
        line = QUOTED_RETURN.sub("^M", line)
    if "]" in line or "srun: " in line or "slurmstepd" in line:
        line = GLUED.sub("\\g<0>\r", line)
    for text in line.split("\r"):
        if len(text) > MAX_LINE_CHARACTERS:
            half = MAX_LINE_CHARACTERS // 2
            yield f"{text[:half]} ... {text[-half:]}"
        else:
            yield text


def _find_rank(prefix: re.Match[str], message: str, rank_of_log: int | None) -> int | None:
    label = prefix["rank"] or prefix["mpi"]
    if label:
        return int(label)
    if rank_of_log is not None:
        return rank_of_log
    match = RANK.search(message, 0, MAX_RANK_COLUMN)
    if match is None:
        return None
    text_before = message[: match.start()]
    if "Error: " in text_before and not text_before.endswith("["):
        return None  # inside an error message, it may be the rank of a tensor
    return int(match[1] or match[2])


def _find_host(prefix: re.Match[str], message: str, host_of_log: str | None) -> str | None:
    if " NCCL " in message:
        match = NCCL_HOST.search(message)
        if match:
            return match[1]
    return prefix["host"] or host_of_log


def _find_time(prefix: re.Match[str], message: str) -> int | None:
    text = prefix.string if CLOCK.search(prefix[0]) else message
    clock = CLOCK.search(text, 0, MAX_CLOCK_COLUMN)
    if clock is None:
        return None
    seconds = int(clock[1]) * HOUR + int(clock[2]) * 60 + int(clock[3])
    day = _find_day_of_year(text[: clock.start()][-MAX_DATE_CHARACTERS:])
    if day is not None:
        return day * DAY + seconds
    if clock.start() < 2 and seconds < DAY:
        return seconds
    return None  # further to the right, a time without a date is a duration


def _find_day_of_year(text: str) -> int | None:
    """Return the day of the year for a date at the end of the text. The 29th of February counts as the 1st of March."""
    for form in DATES:
        match = form.search(text)
        if match is None:
            continue
        if match["month"].isdecimal():
            month = int(match["month"])
        else:
            month = MONTHS.find(match["month"]) // 3 + 1
        day = int(match["day"])
        if 1 <= month <= 12 and 1 <= day <= 31:
            days_before_month = (date(2001, month, 1) - date(2001, 1, 1)).days
            return days_before_month + day
    return None
