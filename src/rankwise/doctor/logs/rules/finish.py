"""The rule for a job that reached its end. Many such jobs print errors while their processes exit."""

import re

from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.kinds import DEATHS, FAULTS, SIGNALS, STOPS, SYMPTOMS
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.patterns import HARMLESS
from rankwise.doctor.logs.progress import ProgressLine, is_at_last_step
from rankwise.doctor.logs.rules.finding import Finding
from rankwise.doctor.logs.rules.uneven import find_uneven_batches
from rankwise.doctor.logs.setbacks import shows_work
from rankwise.doctor.logs.signs import Sign
from rankwise.doctor.logs.suspicious import looks_like_error
from rankwise.verdict import CauseId

TRAINING_FRAME = re.compile(r"\bbackward\b|training_step")
TROUBLE = SYMPTOMS | STOPS | SIGNALS
# These are failures even after the last step.
SERIOUS = frozenset({Sign.KILLED, Sign.CRASHED, Sign.TIMEOUT, Sign.WRITE_ERROR, Sign.CUDA_ERROR})
# A rank prints these if the rank with torch's store has exited before it.
STORE_ERRORS = (Sign.LOST_PEER, CauseId.RENDEZVOUS_FAILED)
MIN_FINISHED_SHARE = 0.9  # of the steps


def reached_end(attempt: LogAttempt) -> Finding | None:
    """Call a job healthy if it reached its end."""
    finish = find_finish_line(attempt)
    if finish is None or find_unknown_errors(attempt):
        return None
    evidence = [*attempt.last_step_line(), finish]
    return Finding(CauseId.HEALTHY, evidence, "The job reached its end.", symptoms=describe_false_alarms(attempt))


def find_finish_line(attempt: LogAttempt) -> LogLine | None:
    """Return the line that shows that the job finished, unless a real failure came before or after it."""
    finish = _find_claim(attempt)
    if finish is None or _failed_before(finish, attempt):
        return None
    before_finish = set(attempt.before(finish))
    later_trouble = [line for line in attempt.in_end(*TROUBLE) if line not in before_finish]

    is_about_training = bool(attempt.progress) or "train" in finish.message.lower()
    if not is_about_training and (later_trouble or attempt.in_end(*FAULTS)):
        return None  # only an earlier stage, such as a download, has finished
    if _failed_after(later_trouble, attempt):
        return None

    if attempt.in_end(*STOPS):  # a program that is stopped may also say that it has finished
        is_certain = finish.kind is Sign.FINISHED and is_at_last_step(attempt.progress)
        return finish if is_certain else None
    has_died = any(line.kind in DEATHS for line in later_trouble)
    if has_died and not attempt.in_end(*STORE_ERRORS):
        return None
    return finish


def find_unknown_errors(attempt: LogAttempt) -> list[LogLine]:
    """Return the lines that look like errors, come after the last step, and have no more work after them."""
    by_source = {line.source: line for line in attempt.end if looks_like_error(line)}  # the last of each log
    return [line for line in by_source.values() if not shows_work(attempt.after(line))]


def describe_false_alarms(attempt: LogAttempt) -> str:
    """Write a sentence that lists the warnings and errors in the log of a healthy job."""
    harmless = [line for line in attempt.lines if line.kind is Sign.HARMLESS]
    names = []
    for name, pattern in HARMLESS.items():
        if any(re.search(pattern, line.message) for line in harmless):
            names.append(name)
    if attempt.in_end(*STORE_ERRORS):
        names.append("store errors after the end")
    for kind in dict.fromkeys(line.kind for line in attempt.lines):
        if kind in FAULTS and kind not in STORE_ERRORS:
            names.append(f"an error that the job survived ({kind})")
    if not names:
        return ""
    return f"You can ignore these: {'; '.join(names)}."


def _find_claim(attempt: LogAttempt) -> LogLine | None:
    """Return the line that says that the job has finished, or else the line of its very last step."""
    claims = attempt.in_end(Sign.FINISHED)
    # Lightning draws its progress bar once more after this message.
    claims += [line for line in attempt.past[-4:] if "`Trainer.fit` stopped" in line.message]
    if claims:
        return claims[0]
    if is_at_last_step(attempt.progress) and not _is_bare_bar(attempt.progress[-1]):
        return attempt.progress[-1].line
    return None


def _is_bare_bar(entry: ProgressLine) -> bool:
    """Return whether this is a progress bar without a loss. Being full, it shows only that some loop has ended."""
    return entry.loss is None and entry.elapsed is not None


def _failed_before(finish: LogLine, attempt: LogAttempt) -> bool:
    """Return whether the program had already failed, so that only the job script continued to its end."""
    kinds = {line.kind for line in attempt.before(finish) if not line.handled}
    if is_at_last_step(attempt.progress):
        kinds.discard(Sign.LOST_PEER)
    return bool(kinds & (TROUBLE | FAULTS))


def _failed_after(later_trouble: list[LogLine], attempt: LogAttempt) -> bool:
    """Return whether the errors after the finish are more than connections that closed."""
    if not later_trouble:
        return False
    if not is_at_last_step(attempt.progress) and find_uneven_batches(attempt):
        return True
    for line in later_trouble:
        if line.kind in SERIOUS and not line.handled:
            return True
        if TRAINING_FRAME.search(" ".join(line.frames)):
            return True  # one rank has finished, but another one was still training
    if not attempt.progress:
        return False
    last = attempt.progress[-1]
    return (last.step or 0) < MIN_FINISHED_SHARE * (last.total or 0)
