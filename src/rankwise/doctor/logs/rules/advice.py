"""Fitting a verdict's texts to its log, so that they speak only of what the log has."""

import re
from dataclasses import replace

from rankwise.doctor.causes import CAUSES, IfLogHas
from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.cases import find_case
from rankwise.doctor.logs.kinds import FAULTS
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.rules.finding import Finding
from rankwise.doctor.logs.rules.setbacks import list_setbacks
from rankwise.verdict import Verdict

FIRST_LINES = 300  # which say what the job runs on
MAX_NOTES = 2
MAX_QUOTED_CHARACTERS = 160


def fit_to_log(found: Verdict, finding: Finding, attempt: LogAttempt) -> Verdict:
    """Add the cause's hints and remarks that apply to this log, and a note on the job's other errors."""
    row = CAUSES[found.cause]
    end = _join([*attempt.end, *finding.evidence])
    start_and_end = f"{_join(attempt.past[:FIRST_LINES])}\n{end}"
    fix = [found.fix, *_choose(row.hints, start_and_end)]
    symptoms = [found.symptoms, *_choose(row.remarks, end), *_note_setbacks(finding, attempt)]
    return replace(found, fix=" ".join(fix), symptoms=" ".join(symptoms).strip())


def _join(lines: list[LogLine]) -> str:
    return "\n".join(line.text for line in lines)


def _choose(sentences: tuple[IfLogHas, ...], log: str) -> list[str]:
    texts = []
    for sentence in sentences:
        match = re.search(sentence.pattern, log)
        if match:
            texts.append(sentence.text.format(**match.groupdict()))
    return texts


def _note_setbacks(finding: Finding, attempt: LogAttempt) -> list[str]:
    """Describe the errors that did not end the job. They may still have changed what it did."""
    quoted = {line.message for line in finding.evidence}
    notes = []
    for line in list_setbacks(attempt):
        case = find_case(line)
        is_minor = line.handled and not case.explains
        if is_minor or line.message in quoted or line.setback not in FAULTS:
            continue
        if case.summary and case.summary == finding.summary:  # the same error again
            continue
        notes.append(case.summary or f"{line.message.strip()[:MAX_QUOTED_CHARACTERS].rstrip('.')}.")
    if not notes:
        return []
    return ["The log has other errors too.", *list(dict.fromkeys(notes))[:MAX_NOTES]]
