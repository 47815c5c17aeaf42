"""The rules for an error that a job can survive, such as a failed `module load`, but that is the cause this time."""

from rankwise.doctor.causes import Effect
from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.cases import find_case
from rankwise.doctor.logs.kinds import SIGNALS, STOPS, SYMPTOMS
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.rules.fault_line import find_fault_line
from rankwise.doctor.logs.rules.finding import Finding, describe_line
from rankwise.doctor.logs.setbacks import shows_work
from rankwise.doctor.logs.signs import Sign
from rankwise.doctor.logs.suspicious import looks_like_error
from rankwise.verdict import CauseId

# These only say that a process has given up, so the error just before them may be the reason.
GIVING_UP = frozenset({Sign.EXIT, Sign.ABORT, Sign.WRAPPER, Sign.NCCL_ERROR})
MAX_SETBACKS = 200
MAX_SHOWN = 3


def lost_options(attempt: LogAttempt) -> Finding | None:
    """Find that the shell ran an option as a command. Even if the program finished, it did the wrong work."""
    lines = [line for line in list_setbacks(attempt) if find_case(line).effect is Effect.LOST_OPTIONS]
    if not lines:
        return None
    finding = describe_line(lines[0], lines[1:MAX_SHOWN])
    fault = find_fault_line(attempt)
    if fault is None:
        has_other_end = attempt.in_end(*STOPS, *(SYMPTOMS - GIVING_UP))
        return None if has_other_end else finding
    if fault.kind in find_case(lines[0]).explains or fault.kind is CauseId.SCRIPT_ERROR or "None" in fault.message:
        finding.evidence.insert(0, fault)
        return finding
    return None


def explaining_setback(attempt: LogAttempt) -> Finding | None:
    """Find an error that the job survived, but that led to its fault. A failed activation makes an import fail."""
    fault = find_fault_line(attempt)
    if fault is None:
        return None
    later_lines = set(attempt.after(fault))
    for line in list_setbacks(attempt):
        if line not in later_lines and fault.kind in find_case(line).explains:
            finding = describe_line(line, [fault])
            finding.summary = f"{finding.summary} That led to the next error. {describe_line(fault, []).summary}"
            return finding
    return None


def last_setback(attempt: LogAttempt) -> Finding | None:
    """Find a setback after the last step, after which the job did no more work."""
    if attempt.in_end(*STOPS, *SIGNALS, *(SYMPTOMS - GIVING_UP)):
        return None
    in_end = set(attempt.end)
    lines = [line for line in list_setbacks(attempt) if line in in_end and not line.handled]
    lines = [line for line in lines if not _job_continued(line, attempt)]
    if not lines:
        return None
    finding = describe_line(lines[0], lines[1:MAX_SHOWN])
    if attempt.progress:
        finding.symptoms = "This happened after the job's last logged step, so the work up to there was done."
    return finding


def list_setbacks(attempt: LogAttempt) -> list[LogLine]:
    """List the attempt's different setbacks, in their order."""
    by_text: dict[str, LogLine] = {}
    for line in attempt.lines:
        if line.kind is Sign.SETBACK and len(by_text) < MAX_SETBACKS:
            by_text.setdefault(line.message, line)
    return list(by_text.values())


def _job_continued(setback: LogLine, attempt: LogAttempt) -> bool:
    """Return whether the job may have worked after the setback, or have failed for a reason that no pattern knows."""
    later_lines = attempt.after(setback)
    other_logs = [line for line in attempt.lines if line.source != setback.source]
    if any(entry.line.source != setback.source for entry in attempt.progress[-1:]):
        return True
    if not attempt.progress and any(line.kind is Sign.FINISHED for line in later_lines + other_logs):
        return not attempt.in_end(*GIVING_UP)
    own_message = []
    for line in later_lines:
        if line.kind in GIVING_UP:  # a launcher's report follows
            break
        own_message.append(line)
    if any(looks_like_error(line) for line in own_message):
        return True
    return shows_work(own_message) or shows_work(other_logs)
