"""Finding which of a cause's cases a line shows, and the texts of that case."""

import re
from dataclasses import replace

from rankwise.doctor.causes import CAUSES, Case
from rankwise.doctor.logs.parse import LogLine
from rankwise.verdict import CauseId

NO_CASE = Case(patterns=())


def find_case(line: LogLine) -> Case:
    """Return the first case that the line matches, with its texts filled in. Without one, return an empty case."""
    cause = line.setback or line.kind
    if not isinstance(cause, CauseId):
        return NO_CASE
    for case in CAUSES[cause].cases:
        match = _search(case.patterns, line)
        if match:
            return replace(case, summary=_fill_in(case.summary, match), fix=_fill_in(case.fix, match))
    return NO_CASE


def _search(patterns: tuple[str, ...], line: LogLine) -> re.Match[str] | None:
    for text in (line.message.lstrip(), *line.details):
        for pattern in patterns:
            match = re.search(pattern, text)
            if match:
                return match
    return None


def _fill_in(text: str | None, match: re.Match[str]) -> str | None:
    if text is None:
        return None
    filled = text.format(**match.groupdict())
    return re.sub(r"(?<=[^.][.?])\.$", "", filled)  # a quoted reason may bring its own full stop
