"""Reading and writing sizes and lists of numbers, as users type them."""

import math
import re
from collections.abc import Iterable
from itertools import groupby

SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?)\s*(?:([KMGT])(?:I?B)?)?")
RANGE = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")


def parse_size(text: str, *, default_unit: str | None = None) -> int:
    """Return the bytes in a size such as 64G. As in Slurm, G, GB and GiB are the same.

    A bare number needs a `default_unit`. Raises ValueError.
    """
    match = SIZE.fullmatch(text.strip().upper())
    if match is None:
        raise ValueError(text)
    unit = match[2] or default_unit
    if unit is None:
        raise ValueError(text)
    return math.ceil(float(match[1]) * 1024 ** (1 + "KMGT".index(unit)))


def parse_ranges(text: str) -> list[range]:
    """Return the ranges in a list such as "0,2,5-7", where both ends count. Raises ValueError with the bad part."""
    ranges = []
    for part in text.split(","):
        part = part.strip()
        if not part:
            continue
        match = RANGE.fullmatch(part)
        if match is None:
            raise ValueError(part)
        first = int(match[1])
        last = int(match[2] or first)
        if last < first:
            raise ValueError(part)
        ranges.append(range(first, last + 1))
    return ranges


def format_ranges(numbers: Iterable[int], separator: str = ",") -> str:
    """Write numbers as a list such as "0,2,5-7"."""
    parts = []
    # Within a run of consecutive numbers, the difference between a number and its index stays the same.
    for _, pairs in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        parts.append(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}")
    return separator.join(parts)
