"""The rules for a log that shows neither a failure nor an end. The job is still running, or it died silently."""

import re

from rankwise.doctor.causes import CAUSES
from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.kinds import DEATHS
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.progress import max_normal_silence
from rankwise.doctor.logs.rules.finding import Finding, format_silence
from rankwise.doctor.logs.rules.finish import describe_false_alarms, find_unknown_errors
from rankwise.doctor.logs.setbacks import has_several_processes
from rankwise.doctor.logs.signs import Sign
from rankwise.doctor.logs.suspicious import is_warning, list_suspicious
from rankwise.verdict import CauseId

SAVING = re.compile(r"(?i)\b(saving|writing)\b")
MIN_OLD_LOG_SECONDS = 3600
RECENT_LINES = 50
SHOWN_LINES = 3


def unknown_error(attempt: LogAttempt) -> Finding | None:
    """Quote the lines after the last step that look like errors."""
    if not find_unknown_errors(attempt):
        return None
    summary = "These lines look like errors, but doctor does not know them, or whether they ended the job."
    fix = f"Read these lines and those around them. {CAUSES[CauseId.UNKNOWN].fix}"
    return Finding(CauseId.UNKNOWN, list_suspicious(attempt.end), summary, fix)


def no_steps(attempt: LogAttempt) -> Finding | None:
    """Describe a log without any training step. The rules after this one can rely on a step."""
    if not attempt.lines:
        fix = f"Python keeps its output in a buffer unless you start it with -u. {CAUSES[CauseId.UNKNOWN].fix}"
        return Finding(CauseId.UNKNOWN, [], "The log is empty.", fix, suspects=[CauseId.DISK_FULL])
    if attempt.progress:
        return None
    suspicious = list_suspicious(attempt.lines)
    if suspicious:
        summary = "The log shows no step and no end. These are its most suspicious lines, and its last one."
        return Finding(CauseId.UNKNOWN, suspicious + _last_lines(attempt)[-1:], summary)
    return Finding(CauseId.UNKNOWN, _last_lines(attempt), "No error found, but the log shows no step and no end.")


def old_log(attempt: LogAttempt) -> Finding | None:
    """Find that nothing has been written to the log for too long."""
    if attempt.idle_seconds <= max(MIN_OLD_LOG_SECONDS, max_normal_silence(attempt.progress)):
        return None
    summary = f"The log stops without a known error or an end, and is {format_silence(attempt.idle_seconds)} old."
    suspects = [CauseId.NODE_FAILURE, CauseId.DISK_FULL]
    if has_several_processes(attempt.lines):
        suspects.append(CauseId.RANK_STALLED)
    deaths = [line for line in attempt.past if line.kind in DEATHS]
    evidence = deaths[-1:] + attempt.last_step_line() + list_suspicious(attempt.end) + _last_lines(attempt)
    return Finding(CauseId.UNKNOWN, evidence, summary, suspects=suspects)


def cut_off_line(attempt: LogAttempt) -> Finding | None:
    """Find that the log stops in the middle of a step's line."""
    last = attempt.lines[-1]
    if not attempt.cut_short or "%|" in last.message:  # a progress bar never ends its line
        return None
    # The last step may be the cut line itself, so compare with the step before it.
    complete_template = attempt.progress[-2:][0].line.template
    if complete_template == last.template or not complete_template.startswith(last.template):
        return None
    summary = "The log stops in the middle of a line."
    return Finding(CauseId.UNKNOWN, _last_lines(attempt), summary, suspects=[CauseId.DISK_FULL, CauseId.NODE_FAILURE])


def unfinished_save(attempt: LogAttempt) -> Finding | None:
    """Find that the log's last line announces a save."""
    lines = _last_lines(attempt)
    if not lines or lines[-1] is attempt.progress[-1].line or not SAVING.search(lines[-1].message):
        return None
    summary = "The log stops during a save. If the job is still running, check again in a few minutes."
    suspects = [CauseId.DISK_FULL, CauseId.HOST_OOM]
    if has_several_processes(attempt.lines):
        suspects.append(CauseId.COLLECTIVE_MISMATCH)
    return Finding(CauseId.UNKNOWN, lines, summary, suspects=suspects)


def still_training(attempt: LogAttempt) -> Finding:
    """Call the job healthy, since no other rule found a problem."""
    summary = "The job was making progress at its last step, and nothing failed after that."
    return Finding(CauseId.HEALTHY, attempt.last_step_line(), summary, symptoms=describe_false_alarms(attempt))


def _last_lines(attempt: LogAttempt) -> list[LogLine]:
    lines = [line for line in attempt.lines[-RECENT_LINES:] if line.kind is not Sign.HARMLESS]
    without_warnings = [line for line in lines if not is_warning(line)]
    return (without_warnings or lines)[-SHOWN_LINES:]
