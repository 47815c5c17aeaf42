"""Diagnosing one log, together with the log of the job's other stream and with the job's script."""

import os
import re
from dataclasses import replace
from pathlib import Path

from rankwise.doctor.log_folder import job_id_in_name
from rankwise.doctor.log_script import add_script, find_script
from rankwise.doctor.logs.diagnose import LogFile, diagnose_logs
from rankwise.errors import UserError, ignore
from rankwise.verdict import Verdict

# The words that tell standard output from standard error in a path. Each pair is also tried the other way round.
STREAM_WORDS = (
    ("out", "err"),
    ("stdout", "stderr"),
    ("output", "error"),
    ("outputs", "errors"),
    ("outs", "errs"),
    ("out", "error"),
    ("output", "err"),
    ("log", "err"),
    ("log", "error"),
    ("o", "e"),
)


def diagnose_log_file(log: Path) -> Verdict:
    """Diagnose the job that wrote this log."""
    found = _diagnose_streams(log)
    script = find_script(log, found)
    if script is None:
        return found
    return add_script(found, script)


def find_other_stream(log: Path) -> Path | None:
    """Return the log of the same job's standard error, or of its standard output, if they are separate."""
    log = log.absolute()
    for first, second in STREAM_WORDS:
        for word, other_word in ((first, second), (second, first)):
            other_name = _swap(log.name, word, other_word)
            other_folder = log.parent.parent / _swap(log.parent.name, word, other_word)
            for other in (log.parent / other_name, other_folder / other_name):
                if _is_same_job(log, other):
                    return other
    return None


def _diagnose_streams(log: Path) -> Verdict:
    other = find_other_stream(log)
    if other is not None:
        with ignore(UserError):  # the other file may not be a log
            found = diagnose_logs(LogFile(path) for path in sorted([log.absolute(), other], reverse=True))
            return replace(found, evidence=[*found.evidence, f"also read {os.path.relpath(other, log.parent)}"])
    return diagnose_logs([LogFile(log)])


def _swap(name: str, word: str, other_word: str) -> str:
    """Replace a word in the name of a file, where no other letter touches it."""
    swapped = re.sub(rf"(?<![A-Za-z]){word}(?![A-Za-z])", other_word, name)
    return re.sub(rf"(?<![A-Za-z]){word.upper()}(?![A-Za-z])", other_word.upper(), swapped)


def _is_same_job(log: Path, other: Path) -> bool:
    """Tell whether `other` is a second log with text in it. In another folder, only a job id can show that."""
    if other == log or not os.access(other, os.R_OK) or not other.is_file() or other.stat().st_size == 0:
        return False
    return other.parent == log.parent or other.name != log.name or job_id_in_name(log) is not None
