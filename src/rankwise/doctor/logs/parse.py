"""From the text of a log to lines that know who wrote them, when, and what kind of thing they say."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date

from rankwise.doctor.logs.patterns import kind_of
from rankwise.errors import ignore

LONGEST = 2000  # characters of a message that are matched, half from each end
DAY = 86400
LEAP_DAY = 60
MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"
PREFIX = re.compile(
    r"(?:\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,18}Z?\]? )?"  # from whatever collects the output
    r"(?: *(?P<task>\d{1,5}):(?: |$))?"  # srun --label
    r"(?:\(\w+ pid=[^)]*\) |\[\d+,(?P<mpi>\d{1,6})\]<std\w+>: ?)?"  # Ray, mpirun --tag-output
    r"(?:(?P<host>[A-Za-z][\w.-]*\d): (?=\[|Traceback|  |[\w.]+(?:Error|Exception)\b))?"  # pdsh, under DeepSpeed
    r"(?:\[(?:default)?\d+\]:(?=.))?"  # torchrun --tee, which gives only the local rank
    r"(?: *\[rank(?P<rank>\d{1,6})\]: ?)*"
)
RANK = re.compile(
    r"(?i)(?<!local.)(?<!node.)(?<!from )(?<!for )(?<!lora.)(?<![a-z])rank[ =:_[-]{0,2}(\d{1,6})\b"
    r"|(?:\[r|^\[(?:gpu|proc|process)[ :_]?)(\d{1,4})\]"
)
NCCL_HOST = re.compile(r"([A-Za-z][\w.-]*):\d+:\d+ \[\d+\] ")
CLOCK = re.compile(r"(?<![\d:<])(\d\d):(\d\d):(\d\d)(?![\d<])")
DATES = re.compile(
    r"(?:20\d\d[-/](?P<m>\d\d)[-/](?P<d>\d\d)|(?P<m2>\d\d)/(?P<d2>\d\d)(?:/\d{2,4})?"
    r"|\b[IWEF](?P<m3>\d\d?)(?P<d3>\d\d)|(?P<name>[A-Z][a-z]{2}) +(?P<d4>\d\d?))(?:[ T_]|, | \| )$"
)
# A bar ends without a newline, and ranks write into each other's lines.
GLUED = re.compile(r"(?:it/s|s/it)[^\]\r]{0,300}\](?= *\S)|[^\s:](?=\[rank\d+\]:|slurmstepd[:-]|srun: )")
SHOWN_RETURN = re.compile(r"\r(?=['\u2019]?: (?:bad interpreter|command not found|not found|No such file|invalid opt))")


@dataclass(slots=True, eq=False)
class LogLine:
    text: str  # as it stands in the log
    message: str  # without the labels that launchers put before it
    kind: str = ""
    rank: int | None = None
    task: int | None = None  # srun's label
    host: str | None = None
    time: int | None = None  # seconds since New Year, or below DAY if the line gives no date
    # Set by `tracebacks.mark`.
    raised: bool = False  # it is the last line of a traceback
    frames: tuple[str, ...] = ()
    handled: bool = False  # it is a warning, or the program says that it goes on

    @property
    def shape(self) -> str:
        return re.sub(r"[^A-Za-z]+", "", self.message)


def parse(texts: Iterable[str], rank: int | None = None, host: str | None = None) -> Iterator[LogLine]:
    """`rank` and `host` are those of a log that only one of them writes to."""
    for whole in texts:
        if "\r" in whole:
            whole = SHOWN_RETURN.sub("^M", whole)
        if "]" in whole or "srun: " in whole or "slurmstepd" in whole:
            whole = GLUED.sub("\\g<0>\r", whole)
        task = None
        for text in whole.split("\r"):
            if len(text) > LONGEST:
                text = f"{text[: LONGEST // 2]} ... {text[-LONGEST // 2 :]}"
            prefix = PREFIX.match(text)
            assert prefix
            task = int(prefix["task"]) if prefix["task"] else task
            if not (message := text[prefix.end() :].rstrip()):
                continue
            line = LogLine(text.rstrip(), message, kind_of(message.lstrip()), rank, task, prefix["host"] or host)
            if number := prefix["rank"] or prefix["mpi"]:
                line.rank = int(number)
            elif rank is None and (named := RANK.search(message, 0, 120)):
                prose = "Error: " in message[: named.start()] and message[named.start() - 1] != "["  # a tensor's rank
                line.rank = None if prose else int(named[1] or named[2])
            if " NCCL " in message and (named := NCCL_HOST.search(message)):
                line.host = named[1]
            stamped = text if CLOCK.search(text, 0, prefix.end()) else message
            if clock := CLOCK.search(stamped, 0, 160):
                line.time = _time(stamped[max(clock.start() - 14, 0) : clock.start()], clock)
            yield line


def seconds_between(earlier: LogLine, later: LogLine) -> int | None:
    if earlier.time is None or later.time is None:
        return None
    if min(earlier.time, later.time) < DAY:  # the least that it can be, give or take an hour
        return (later.time - earlier.time + 3600) % DAY - 3600
    # Many stamps give no year, so the 29th of February is counted only if one of the two falls on it.
    first, last = sorted((earlier.time // DAY, later.time // DAY))
    seconds = (later.time - earlier.time + 180 * DAY) % (366 * DAY) - 180 * DAY
    return seconds - (DAY if seconds > 0 else -DAY) * (first < LEAP_DAY < last < first + 180)


def _time(before: str, clock: re.Match[str]) -> int | None:
    seconds = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    if found := DATES.search(before):
        month = found["m"] or found["m2"] or found["m3"] or MONTHS.find(found["name"]) // 3 + 1
        with ignore(ValueError):
            day = date(2000, int(month), int(found["d"] or found["d2"] or found["d3"] or found["d4"]))
            return (day - date(1999, 12, 31)).days * DAY + seconds
    # Further into a line, a bare 01:02:03 is a duration.
    return seconds if clock.start() < 2 and seconds < DAY else None
