"""Diagnosing a folder of logs: which files belong to one job, and which rank and host wrote each of them."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from rankwise.doctor.logs.diagnose import LogFile, diagnose_logs
from rankwise.errors import UserError
from rankwise.verdict import CauseId, Verdict

LOG_NAME = re.compile(
    r"(?i)(\.((std)?(out|err)|output|error|log|txt|[oe]\d+)(\.(\d+|old))?|^std(out|err))(\.(gz|bz2|xz|zst))?$"
)
SLURM_LOG_NAME = re.compile(r"\.(out|err)\b|^slurm")
JOB_ID_IN_NAME = re.compile(
    r"(?:^slurm[-_]|(?<![A-Za-z\d])(?=\d{4}))"  # a number after "slurm-", or any number of four or more digits
    r"(?!20\d\d[-_]?[01]\d[-_]?[0-3]\d)"  # but not a date
    r"(?P<job_id>\d+(?:_\d+(?!\d|_log))?)"  # with an array task's index, but without submitit's rank
)
RANK_IN_PATH = re.compile(
    r"(?<!local.)rank[-_.]?(\d{1,6})"  # rank3.log or rank_3/stderr.log
    r"|_(\d{1,6})_log\."  # submitit's 1234_3_log.err
    r"|attempt_\d+/(\d{1,6})/",  # torchrun's attempt_0/3/stderr.log
    re.IGNORECASE,
)
# Only the usual names of nodes count, because names such as gpt2 and exp1 have the same form.
HOST_IN_NAME = re.compile(r"(?:^|[-_.])((?:gpu\d|node|nid|gcn|cn|dgx|compute)-?\d+)(?=[-_.])")
SKIPPED_FOLDERS = ("wandb", "site-packages", "node_modules")
MAX_DEPTH = 4
MAX_LOGS = 4096
MAX_NAMES_SHOWN = 3

JobKey = tuple[int, ...]  # a job's number, and then its index if it is a task of an array


def diagnose_folder(folder: Path) -> Verdict:
    """Diagnose the newest job that has logs in this folder. For an array, diagnose its first task that failed."""
    logs = _find_logs(folder)
    if not logs:
        raise UserError(
            f"{folder} holds no log (*.out, *.err, *.log or *.txt), and is not the --out folder of a job. "
            "Give the log's path."
        )
    logs_by_job = _group_by_job(logs)
    logs_without_job = logs_by_job.pop((), [])
    if len(logs_by_job) > 1:
        newest = max(logs_by_job)[0]
        tasks = [logs_by_job[key] for key in sorted(logs_by_job) if key[0] == newest]
    else:
        # The files without a job id in their name belong to the only job there is.
        logs_with_job = [log for job_logs in logs_by_job.values() for log in job_logs]
        tasks = [logs_with_job + logs_without_job]

    found, logs_read = _diagnose_tasks(tasks, folder)
    note = f"read {_format_names(logs_read, folder)}"
    if len(logs_by_job) > 1:
        note += f"; the folder holds {len(logs_by_job)} jobs, so give another job's log to diagnose that one"
    return replace(found, evidence=[*found.evidence, note])


def job_id_in_name(log: Path) -> str | None:
    """Return the Slurm job id in a log's file name, if it has one."""
    if not SLURM_LOG_NAME.search(log.name):
        return None
    match = JOB_ID_IN_NAME.search(log.name)
    if match is None:
        return None
    return match["job_id"]


def _group_by_job(logs: list[Path]) -> dict[JobKey, list[Path]]:
    """Group logs by the job id in their names. Those without an id have the key ()."""
    groups: dict[JobKey, list[Path]] = defaultdict(list)
    for log in logs:
        numbers = re.findall(r"\d+", job_id_in_name(log) or "")
        groups[tuple(map(int, numbers))].append(log)
    return groups


def _diagnose_tasks(tasks: list[list[Path]], folder: Path) -> tuple[Verdict, list[Path]]:
    """Return the verdict and the logs of the first task that failed.

    If none is known to have failed, prefer a task whose end is unknown to a healthy one.
    """
    first_by_cause: dict[CauseId, tuple[Verdict, list[Path]]] = {}
    for logs in tasks:
        found = diagnose_logs(_identify_writer(log, folder) for log in logs)
        if found.cause not in (CauseId.HEALTHY, CauseId.UNKNOWN):
            return found, logs
        first_by_cause.setdefault(found.cause, (found, logs))
    if CauseId.UNKNOWN in first_by_cause:
        return first_by_cause[CauseId.UNKNOWN]
    return first_by_cause[CauseId.HEALTHY]


def _find_logs(folder: Path) -> list[Path]:
    """Return the readable logs in a folder and its subfolders. *.txt files count only if there is no other log."""
    logs = []
    for parent, subfolders, names in os.walk(folder):
        depth = len(Path(parent).relative_to(folder).parts)
        # os.walk enters only the subfolders that are left in this list.
        if depth >= MAX_DEPTH:
            subfolders.clear()
        else:
            subfolders[:] = _subfolders_to_search(subfolders)
        for name in sorted(names):
            path = Path(parent, name)
            if LOG_NAME.search(name) and path.is_file() and os.access(path, os.R_OK):
                logs.append(path)
        if len(logs) > MAX_LOGS:
            raise UserError(f"{folder} holds more than {MAX_LOGS} logs. Give the log or the folder of one job.")
    certain_logs = [log for log in logs if not log.name.endswith(".txt")]
    return certain_logs or logs


def _subfolders_to_search(names: list[str]) -> list[str]:
    """Leave out hidden folders, other tools' folders, and all of torchrun's attempts but the last."""
    attempts = [name for name in names if re.fullmatch(r"attempt_\d+", name)]
    attempts.sort(key=lambda name: int(name.removeprefix("attempt_")))
    skipped = {*SKIPPED_FOLDERS, *attempts[:-1]}
    return sorted(name for name in names if name not in skipped and not name.startswith("."))


def _identify_writer(path: Path, folder: Path) -> LogFile:
    """Describe a log with the rank and the host that its path names."""
    rank = None
    rank_match = RANK_IN_PATH.search(path.relative_to(folder).as_posix())
    if rank_match:
        rank = int(rank_match[1] or rank_match[2] or rank_match[3])
    host = None
    host_match = HOST_IN_NAME.search(path.name)
    if host_match:
        host = host_match[1]
    return LogFile(path, rank=rank, host=host)


def _format_names(logs: list[Path], folder: Path) -> str:
    names = [str(log.relative_to(folder)) for log in logs[:MAX_NAMES_SHOWN]]
    if len(logs) > MAX_NAMES_SHOWN:
        names.append("...")
    return ", ".join(names)
