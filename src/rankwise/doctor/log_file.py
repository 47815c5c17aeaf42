"""Diagnosing one log, together with the log of the job's other stream and with the job's script."""

import os
import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

from rankwise.doctor.log_folder import LOG_NAME, job_id_in_name
from rankwise.doctor.log_script import JobScript, add_script, find_script
from rankwise.doctor.logs.diagnose import LogFile, diagnose_logs
from rankwise.doctor.own_job import fit_advice_to_log
from rankwise.errors import UserError, ignore
from rankwise.verdict import Verdict

# The words that tell standard output from standard error in a path.
OUTPUT_WORD = re.compile(r"(?i)(?<![a-z])((std)?out(put)?s?|logs?|o(?=\d*$))(?![a-z])")
ERROR_WORD = re.compile(r"(?i)(?<![a-z])((std)?err(or)?s?|e(?=\d*$))(?![a-z])")
SLURM_SUFFIX = re.compile(r"(?i)\.((std)?(out|err)|output|error|[oe]\d*)$")
OUTPUT_FOLDERS = ("out", "outs", "output", "outputs", "stdout")
ERROR_FOLDERS = ("err", "errs", "error", "errors", "stderr")
MIN_JOINED_ID_DIGITS = 5
MAX_FILES = 50_000  # that are searched in a folder


def diagnose_log_file(log: Path) -> Verdict:
    """Diagnose the job that wrote this log."""
    log = log.absolute()
    script = find_script(log)
    found = fit_advice_to_log(_diagnose_streams(log, _find_other_stream(log, script)), log)
    if script is None:
        return found
    return add_script(found, script)


def _diagnose_streams(log: Path, other: Path | None) -> Verdict:
    if other is not None:
        with ignore(UserError):  # the other file may not be a log
            output_first = sorted([log, other], key=_is_error_log)
            found = diagnose_logs(LogFile(path) for path in output_first)
            return replace(found, evidence=[*found.evidence, f"also read {os.path.relpath(other, log.parent)}"])
    return diagnose_logs([LogFile(log)])


def _find_other_stream(log: Path, script: JobScript | None) -> Path | None:
    """Return the log of the same job's standard error, or of its standard output, if they are separate."""
    others = _list_other_streams(log)
    name = _name_without_stream(log)
    matches = [other for other in others if _name_without_stream(other) == name]
    job_id = _guess_job_id(log)
    if not matches and script is not None:
        matches = [other for other in others if script.writes(other) and _guess_job_id(other) == job_id]
    if not matches and job_id is not None and SLURM_SUFFIX.search(log.name):
        matches = [other for other in others if _numbers_in(other) == _numbers_in(log)]
    matches.sort(key=lambda other: not SLURM_SUFFIX.search(other.name))  # train.out is likelier than train.log
    for other in matches:
        if os.access(other, os.R_OK) and other.is_file() and other.stat().st_size > 0:
            return other
    return None


def _guess_job_id(log: Path) -> str | None:
    """Return the job id in a log's name. A long number may be one too if it follows a word, as in train4711123.out."""
    long_numbers = [number for number in _numbers_in(log) if len(number) >= MIN_JOINED_ID_DIGITS]
    return job_id_in_name(log) or next(reversed(long_numbers), None)


def _list_other_streams(log: Path) -> list[Path]:
    """List the logs of the other stream, in the log's folder or in a folder such as err/ beside out/."""
    folders = [log.parent]
    if log.parent.name in OUTPUT_FOLDERS:
        folders += [log.parent.with_name(name) for name in ERROR_FOLDERS]
    if log.parent.name in ERROR_FOLDERS:
        folders += [log.parent.with_name(name) for name in OUTPUT_FOLDERS]
    is_error_log = _is_error_log(log)
    others = []
    for folder in folders:
        with ignore(OSError):
            paths = sorted(islice(folder.iterdir(), MAX_FILES))
            others += [path for path in paths if _is_stream(path) and _is_error_log(path) != is_error_log]
    return others


def _is_stream(path: Path) -> bool:
    return bool(LOG_NAME.search(path.name) or SLURM_SUFFIX.search(path.name))


def _is_error_log(path: Path) -> bool:
    """Tell whether a log holds standard error. Its suffix decides, or else its name, or else its folder."""
    if SLURM_SUFFIX.search(path.name) and path.suffix:
        return bool(ERROR_WORD.search(path.suffix))
    return bool(ERROR_WORD.search(path.name)) or path.parent.name in ERROR_FOLDERS


def _name_without_stream(path: Path) -> str:
    """Return what the names of a job's two logs have in common."""
    name = path.name.removesuffix(".txt")
    name = ERROR_WORD.sub("", OUTPUT_WORD.sub("", name))
    return "-".join(re.findall(r"[^\W_]+", name))


def _numbers_in(path: Path) -> list[str]:
    """Return the numbers in a log's name: the job's id, and perhaps a rank or the index of a task."""
    return re.findall(r"\d+", path.name)
