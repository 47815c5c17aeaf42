"""Diagnosing a job from its logs. These functions are the way into this package."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rankwise.doctor import render, sbatch
from rankwise.doctor.causes import CAUSES, Trait, verdict
from rankwise.doctor.logs.attempt import LogAttempt, merge_attempts
from rankwise.doctor.logs.kinds import SIGNALS, SYMPTOMS
from rankwise.doctor.logs.parse import LogLine, parse_line
from rankwise.doctor.logs.read import BUDGET, clean, read_lines, utf8_blocks
from rankwise.doctor.logs.restarts import SIGNATURE, last_attempt, unsigned
from rankwise.doctor.logs.rules import apply_rules
from rankwise.doctor.logs.signs import Kind, Sign
from rankwise.verdict import CauseId, Verdict

MIN_BUDGET = 2**15  # for each log, however many there are
MAX_SCRIPT_LINES = 300  # at the top of a log, where a job may print its own script


@dataclass(frozen=True)
class LogFile:
    """A log, from byte `start` on. Give `rank` or `host` if only that one writes to the log."""

    path: Path
    start: int = 0
    rank: int | None = None
    host: str | None = None


def diagnose_logs(sources: Iterable[LogFile], slurm_says: Verdict | None = None) -> Verdict:
    """Diagnose one job from its logs. `slurm_says` is how the job ended according to Slurm."""
    logs = list(sources)
    attempts = []
    last_written = 0.0
    for log in logs:
        budget = max(BUDGET // len(logs), MIN_BUDGET)
        attempts.append(_read_log(log, budget))
        last_written = max(last_written, log.path.stat().st_mtime)
    attempt = merge_attempts(attempts)
    attempt.idle_seconds = time.time() - last_written
    if slurm_says:
        attempt.end += _as_log_lines(slurm_says)
    return _diagnose_attempt(attempt)


def diagnose_blocks(blocks: Iterator[bytes]) -> Verdict:
    """Diagnose a log that is not a file, such as standard input. The blocks are in UTF-8."""
    return _diagnose_attempt(_parse_attempt(read_lines(blocks)))


def diagnose_text(text: str, rank: int | None = None) -> Verdict:
    """Diagnose one exception, with or without its traceback, that is known to have ended a rank."""
    lines = _parse_attempt(clean(text).split("\n"), rank).lines
    for line in lines:
        line.handled = False
    attempt = LogAttempt(end=lines)
    found = apply_rules(attempt)

    found_no_fault = Trait.NOT_A_FAULT in CAUSES[found.cause].traits
    if found_no_fault and not attempt.in_end(*SYMPTOMS, *SIGNALS):
        return verdict(CauseId.USER_EXCEPTION, rank=rank, evidence=[line.text for line in lines[-1:]])
    another_rank_may_be_at_fault = found.cause in (CauseId.UNKNOWN, CauseId.DUPLICATE_GPU)
    if rank is None or another_rank_may_be_at_fault:
        return found
    return replace(found, rank=rank)


def _read_log(log: LogFile, budget: int) -> LogAttempt:
    with log.path.open("rb") as file:
        if log.start:
            file.seek(log.start)
        texts = read_lines(utf8_blocks(file, str(log.path)), budget)
        return _parse_attempt(texts, log.rank, log.host)


def _parse_attempt(texts: Iterable[str], rank: int | None = None, host: str | None = None) -> LogAttempt:
    lines: list[LogLine] = []
    after_last_newline = ""
    for text in texts:
        lines += parse_line(text, rank, host)
        after_last_newline = text
    attempt = last_attempt(lines)
    attempt.cut_short = bool(after_last_newline.strip())
    return attempt


def _as_log_lines(slurm_says: Verdict) -> list[LogLine]:
    """Turn Slurm's account of how the job ended into lines, which the rules read as the last of the log."""
    kind: Kind
    if slurm_says.cause == CauseId.HEALTHY:
        kind = Sign.FINISHED
    elif slurm_says.cause != CauseId.UNKNOWN:
        kind = CauseId(slurm_says.cause)
    elif slurm_says.suspects:  # Slurm's verdict has suspects only if the job was killed
        kind = Sign.KILLED
    else:
        kind = Sign.EXIT
    return [LogLine(text, text, kind, host=slurm_says.host) for text in slurm_says.evidence]


def _diagnose_attempt(attempt: LogAttempt) -> Verdict:
    """Apply the rules, unless the log holds a better answer: the supervisor's verdict, or a faulty job script."""
    found = apply_rules(attempt)

    # The supervisor saw the ranks themselves. But it cannot know what Slurm reports after it has exited.
    printed = _find_printed_verdict(attempt)
    if printed:
        slurm_knows_more = printed.cause == CauseId.UNKNOWN and Trait.REPORTED_LATE in CAUSES[found.cause].traits
        if not slurm_knows_more:
            return printed

    if Trait.FROM_DEFAULTS in CAUSES[found.cause].traits:
        script_fault = sbatch.check_script_in_log([line.message for line in attempt.lines[:MAX_SCRIPT_LINES]])
        if script_fault:
            return replace(script_fault, evidence=script_fault.evidence + found.evidence[-1:])
    return found


def _find_printed_verdict(attempt: LogAttempt) -> Verdict | None:
    """Return the last verdict that rankwise's supervisor printed at the end of the attempt."""
    headlines = attempt.in_end(Sign.VERDICT)
    if not headlines:
        return None
    headline = headlines[-1]
    texts = []
    for line in attempt.end[attempt.end.index(headline) :]:
        if line.task == headline.task and line.message.startswith(SIGNATURE):
            texts.append(unsigned(line))
    return render.parse(texts)
