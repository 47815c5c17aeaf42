"""Reading and writing times, sizes and node lists in Slurm's formats."""

import math
import re

from rankwise.core.units import parse_size

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR
SECONDS_PER_UNIT = {"days": DAY, "hours": HOUR, "minutes": MINUTE, "seconds": 1}
TIME_FORMATS = (
    r"(?P<minutes>\d+)(?::(?P<seconds>\d+))?",  # 90 or 90:30
    r"(?P<hours>\d+):(?P<minutes>\d+):(?P<seconds>\d+)",  # 12:00:00
    r"(?P<days>\d+)-(?P<hours>\d+)(?::(?P<minutes>\d+))?(?::(?P<seconds>\d+))?",  # 2-3, 2-3:04 or 2-03:04:05
    r"(?=.)(?:(?P<days>\d+)d)?(?:(?P<hours>\d+)h)?(?:(?P<minutes>\d+)m)?(?:(?P<seconds>\d+)s)?",  # 48h or 1d12h
)
NODE_LIST_ENTRY = re.compile(r"(?:[^,\s\[]|\[[^]]*\])+")  # a comma inside brackets does not end an entry
BRACKETS = re.compile(r"\[([0-9,-]+)\]")


def expand_node_list(node_list: str) -> list[str]:
    """Return the names in a node list, in Slurm's order. For example, `gcn[08-09],a` gives gcn08, gcn09 and a."""
    names = []
    for entry in NODE_LIST_ENTRY.findall(node_list):
        brackets = BRACKETS.search(entry)
        if brackets is None:
            names.append(entry)
            continue
        prefix = entry[: brackets.start()]
        suffix = entry[brackets.end() :]  # it may have more brackets
        for number in _expand_numbers(brackets[1]):
            names += expand_node_list(prefix + number + suffix)
    return names


def _expand_numbers(ranges: str) -> list[str]:
    """Return the numbers in a list such as `08-10,12`. Leading zeros are part of a node's name, so they are kept."""
    numbers = []
    for part in ranges.split(","):
        first, _, last = part.partition("-")
        for number in range(int(first), int(last or first) + 1):
            numbers.append(str(number).zfill(len(first)))
    return numbers


def parse_time(text: str) -> int:
    """Return the seconds in a time. It may have any of sbatch's six formats, or units, as in 1d12h.

    As in sbatch, a bare number is minutes. Raises ValueError.
    """
    text = text.strip().lower()
    for pattern in TIME_FORMATS:
        match = re.fullmatch(pattern, text, re.ASCII)
        if match:
            counts = match.groupdict(default="0")
            return sum(int(count) * SECONDS_PER_UNIT[unit] for unit, count in counts.items())
    raise ValueError("should be a time such as 90 (minutes), 12:00:00, 2-00:00:00 or 48h")


def format_time(seconds: int) -> str:
    """Write a time as 12:00:00 or 2-00:00:00."""
    days, seconds = divmod(seconds, DAY)
    hours, seconds = divmod(seconds, HOUR)
    minutes, seconds = divmod(seconds, MINUTE)
    clock = f"{hours:02}:{minutes:02}:{seconds:02}"
    if days:
        return f"{days}-{clock}"
    return clock


def parse_memory(text: str) -> int:
    """Return the MiB in a size, rounded up. As in Slurm, a bare number is MiB. Raises ValueError."""
    try:
        size = parse_size(text, default_unit="M")
    except ValueError:
        raise ValueError("should be a size such as 120G or 4000M") from None
    return math.ceil(size / 2**20)


def format_memory(mib: int) -> str:
    """Write a size as 120G or 4000M."""
    if mib % 1024 == 0:
        return f"{mib // 1024}G"
    return f"{mib}M"
