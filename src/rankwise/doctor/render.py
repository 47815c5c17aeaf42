"""A verdict as text, and back: a supervisor leaves one at the end of a job's log."""

import re
import textwrap
from collections.abc import Sequence

from rankwise.core.console import printable
from rankwise.doctor.causes import CAUSES, verdict
from rankwise.verdict import CauseId, Verdict

WIDTH = 100
HEADLINE = re.compile(r"Cause: ([a-z-]+)(?:, rank (\d{1,9}))?(?:, host (\S+))?$")
BRIEF = re.compile(r"([a-z-]+): (\S.*)")


def render(found: Verdict) -> str:
    rank = "" if found.rank is None else f", rank {found.rank}"
    host = f", host {found.host}" if found.host else ""
    lines = [f"Cause: {found.cause}{rank}{host}", *_wrapped(found.summary)]
    if found.evidence:
        lines += ["Evidence:", *(f"  {line}" for entry in found.evidence for line in entry.split("\n"))]
    if found.symptoms:
        lines += _wrapped(f"Symptoms: {found.symptoms}")
    lines += _wrapped(f"{'Next' if found.cause == 'unknown' else 'Fix'}: {found.fix}")
    if found.suspects:
        lines.append(f"Suspects: {', '.join(found.suspects)}")
    return "\n".join(map(printable, lines))


def parse(lines: Sequence[str]) -> Verdict | None:
    """The verdict that begins at the first line: what `render` wrote, or a supervisor's one line before it recovers."""
    if (brief := BRIEF.match(lines[0])) and brief[1] in CAUSES:
        return verdict(CauseId(brief[1]), summary=brief[2], evidence=[f"rankwise: {lines[0]}"])
    if not (head := HEADLINE.match(lines[0])) or head[1] not in CAUSES:
        return None
    parts: dict[str, list[str]] = {}
    part: list[str] = []
    for number, line in enumerate(lines[1:]):
        if title := re.match(r"(Evidence|Symptoms|Fix|Next|Suspects): ?(.*)", line):
            part = parts[title[1]] = [title[2]] if title[2] else []
        elif number == 0:
            part = parts["Summary"] = [line]
        elif line.startswith(" "):
            part.append(line.strip())
        else:
            break
    text = {title: " ".join(part) for title, part in parts.items()}
    return Verdict(
        cause=CauseId(head[1]),
        summary=text.get("Summary") or CAUSES[CauseId(head[1])].summary,
        fix=text.get("Fix") or text.get("Next") or CAUSES[CauseId(head[1])].fix,
        rank=int(head[2]) if head[2] else None,
        host=head[3],
        evidence=parts.get("Evidence", []),
        symptoms=text.get("Symptoms", ""),
        suspects=[CauseId(name) for name in text.get("Suspects", "").split(", ") if name in CAUSES],
    )


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
