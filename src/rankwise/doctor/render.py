"""Writing a verdict as text, and reading it back.

A supervisor leaves its verdict at the end of a job's log, where `doctor` finds it later. So this is a stored format.
"""

import re
import textwrap
from collections.abc import Sequence

from rankwise.core.console import printable
from rankwise.doctor.causes import CAUSES, verdict
from rankwise.verdict import CauseId, Verdict

WIDTH = 100
HEADLINE = re.compile(r"Cause: (?P<cause>[a-z-]+)(?:, rank (?P<rank>\d{1,9}))?(?:, host (?P<host>\S+))?$")
SECTION_START = re.compile(r"(?P<title>Evidence|Symptoms|Fix|Next|Suspects): ?(?P<text>.*)")
ONE_LINE_VERDICT = re.compile(r"(?P<cause>[a-z-]+): (?P<summary>\S.*)")
SUMMARY = "Summary"  # the section that follows the headline; it is the only one whose title is not written


def render(found: Verdict) -> str:
    """Write a verdict as the text that `doctor` prints."""
    headline = f"Cause: {found.cause}"
    if found.rank is not None:
        headline += f", rank {found.rank}"
    if found.host:
        headline += f", host {found.host}"
    lines = [headline, *_wrap(found.summary)]
    if found.evidence:
        lines.append("Evidence:")
        for entry in found.evidence:
            lines += [f"  {line}" for line in entry.split("\n")]
    if found.symptoms:
        lines += _wrap(f"Symptoms: {found.symptoms}")
    if found.cause == CauseId.UNKNOWN:
        lines += _wrap(f"Next: {found.fix}")
    else:
        lines += _wrap(f"Fix: {found.fix}")
    if found.suspects:
        lines.append(f"Suspects: {', '.join(found.suspects)}")
    return "\n".join(printable(line) for line in lines)


def parse(lines: Sequence[str]) -> Verdict | None:
    """Return the verdict that begins at the first line, if one does.

    That is either what `render` wrote, or the single line that a supervisor writes before it recovers.
    """
    one_line = ONE_LINE_VERDICT.match(lines[0])
    if one_line and one_line["cause"] in CAUSES:
        return verdict(CauseId(one_line["cause"]), summary=one_line["summary"], evidence=[f"rankwise: {lines[0]}"])

    headline = HEADLINE.match(lines[0])
    if headline is None or headline["cause"] not in CAUSES:
        return None
    cause = CauseId(headline["cause"])
    sections = _split_sections(lines[1:])
    texts = {title: " ".join(section) for title, section in sections.items()}
    suspects = texts.get("Suspects", "").split(", ")
    return Verdict(
        cause=cause,
        summary=texts.get(SUMMARY) or CAUSES[cause].summary,
        fix=texts.get("Fix") or texts.get("Next") or CAUSES[cause].fix,
        rank=int(headline["rank"]) if headline["rank"] else None,
        host=headline["host"],
        evidence=sections.get("Evidence", []),
        symptoms=texts.get("Symptoms", ""),
        suspects=[CauseId(name) for name in suspects if name in CAUSES],
    )


def _split_sections(lines: Sequence[str]) -> dict[str, list[str]]:
    """Return the lines of each section by its title. Stop at the first line that is not part of the verdict."""
    sections: dict[str, list[str]] = {}
    title = SUMMARY
    for line in lines:
        start = SECTION_START.match(line)
        if start:
            title = start["title"]
            sections[title] = []
            if start["text"]:
                sections[title].append(start["text"])
        elif not sections:
            sections[SUMMARY] = [line]
        elif line.startswith(" "):
            sections[title].append(line.strip())
        else:
            break
    return sections


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
