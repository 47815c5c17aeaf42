"""What a rule returns, and how that becomes a verdict."""

import re
from dataclasses import dataclass, field, replace

from rankwise.core.units import format_ranges
from rankwise.doctor.causes import CAUSES, Trait, verdict
from rankwise.doctor.logs.cases import find_case
from rankwise.doctor.logs.exceptions import innermost_own_frame
from rankwise.doctor.logs.parse import DAY, HOUR, LogLine
from rankwise.doctor.logs.topology import Topology
from rankwise.verdict import CauseId, Verdict

# The summaries of these say little without the message, which names the file or the package.
QUOTING_CAUSES = (CauseId.MISSING_FILE, CauseId.ENVIRONMENT, CauseId.SCRIPT_ERROR, CauseId.BAD_ARGUMENTS)
SCRIPT_COPY = re.compile(r"^\S*/slurm_script: ")
MAX_QUOTED_CHARACTERS = 240
MAX_EVIDENCE_CHARACTERS = 400
MAX_LISTED_RANGES = 8


@dataclass
class Finding:
    cause: CauseId
    evidence: list[LogLine]
    summary: str | None = None  # replaces the text in the cause's row
    fix: str | None = None  # also replaces the row's text
    symptoms: str | None = None  # also replaces the row's text
    rank: int | None = None
    host: str | None = None  # by default, the host of `rank`
    suspects: list[CauseId] = field(default_factory=list)


def describe_line(line: LogLine, more_evidence: list[LogLine]) -> Finding:
    """Build a finding for the cause that a line names, with the texts of the line's case."""
    case = find_case(line)
    cause = CauseId(line.setback or line.kind)
    summary = case.summary or CAUSES[cause].summary
    if cause in QUOTING_CAUSES and not case.summary:
        message = SCRIPT_COPY.sub("", line.message.strip())
        summary += f" The error is: {message[:MAX_QUOTED_CHARACTERS].rstrip('.:')}."
    return Finding(cause, [line, *more_evidence], summary, case.fix)


def to_verdict(finding: Finding, topology: Topology) -> Verdict:
    """Complete a finding with its host and the texts of its cause."""
    host = finding.host
    if host is None and finding.rank is not None:
        host = topology.host_of(finding.rank)

    shows_tracebacks = bool(CAUSES[finding.cause].traits & (Trait.GENERAL | Trait.SURVIVABLE))
    evidence: list[str] = []
    for line in dict.fromkeys(finding.evidence):  # each line once, in order
        if shows_tracebacks:
            evidence += _quote_exception(line, evidence)
        else:
            evidence.append(_shorten(line.text.strip()))

    found = verdict(
        finding.cause,
        rank=finding.rank,
        host=host,
        evidence=evidence,
        summary=finding.summary,
        suspects=finding.suspects,
    )
    if finding.fix is not None:
        found = replace(found, fix=finding.fix)
    if finding.symptoms is not None:
        return replace(found, symptoms=finding.symptoms)
    return found


def name_ranks(ranks: list[int]) -> str:
    """Write ranks for the start of a sentence, as in "Rank 3" or "Ranks 0-2, 5"."""
    if len(ranks) == 1:
        return f"Rank {ranks[0]}"
    ranges = format_ranges(ranks).split(",")
    listed = ", ".join(ranges[:MAX_LISTED_RANGES])
    if len(ranges) > MAX_LISTED_RANGES:
        listed += " and others"
    return f"Ranks {listed}"


def format_silence(seconds: float) -> str:
    """Write a long time in minutes, hours or days."""
    if seconds < 2 * HOUR:
        return f"{seconds / 60:.0f} minutes"
    if seconds < 3 * DAY:
        return f"{seconds / HOUR:.0f} hours"
    return f"{seconds / DAY:.0f} days"


def _quote_exception(line: LogLine, already_quoted: list[str]) -> list[str]:
    """Return the frame that matters most and the complete message. A line that is no exception has neither."""
    if _shorten(line.message.strip()) in already_quoted:  # it continues an earlier message
        return []
    texts = [*innermost_own_frame(line), line.text.strip(), *line.details]
    return [_shorten(text) for text in texts]


def _shorten(text: str) -> str:
    if len(text) <= MAX_EVIDENCE_CHARACTERS:
        return text
    return f"{text[: MAX_EVIDENCE_CHARACTERS - 100]} ... {text[-95:]}"
