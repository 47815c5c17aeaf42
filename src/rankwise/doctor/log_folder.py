"""Which files of a folder are one job's logs, and whose each of them is."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from rankwise.doctor.logs.diagnose import LogFile, diagnose_logs
from rankwise.errors import UserError
from rankwise.verdict import CauseId, Verdict

LOG_NAME = re.compile(r"(?i)(\.(out|err|log|txt|[oe]\d+)(\.(\d+|old))?|^std(out|err))(\.(gz|bz2|xz))?$")
JOB = re.compile(r"(?:^slurm[-_]|(?<![A-Za-z\d])(?=\d{4}))(?!20\d\d[-_]?[01]\d[-_]?[0-3]\d)(\d+)(_\d+(?!\d|_log))?")
# rank3.log, rank_3/stderr.log, submitit's 1234_3_log.err, and torchrun's attempt_0/3/stderr.log
RANK = re.compile(r"(?i)(?<!local.)rank[-_.]?(\d{1,6})|_(\d{1,6})_log\.|attempt_\d+/(\d{1,6})/")
# Only the usual names of nodes, since gpt2 and exp1 look no different.
HOST = re.compile(r"(?:^|[-_.])((?:gpu\d|node|nid|gcn|cn|dgx|compute)-?\d+)(?=[-_.])")
DEPTH = 4
MOST_LOGS = 4096


def diagnose_folder(folder: Path) -> Verdict:
    """Of several jobs the newest is judged, and of an array its first task that failed."""
    logs = _logs_in(folder)
    if not logs:
        raise UserError(f"{folder} holds no log (*.out, *.err, *.log or *.txt) and is not a run. Give the log's path.")
    jobs: dict[tuple[int, ...], list[Path]] = defaultdict(list)
    for log in logs:
        jobs[tuple(map(int, re.findall(r"\d+", job_of(log) or "")))].append(log)
    shared = jobs.pop((), [])
    newest = max(jobs, default=(0,))[0]
    chosen = [paths for job, paths in sorted(jobs.items()) if job[0] == newest]
    if len(jobs) < 2:  # the files without a job's number belong to the only job there is
        chosen = [[*(path for paths in chosen for path in paths), *shared]]
    judged = []
    for paths in chosen:
        judged.append((diagnose_logs(_source(path, folder) for path in paths), paths))
        if judged[-1][0].cause not in (CauseId.HEALTHY, CauseId.UNKNOWN):
            break
    found, paths = min(judged, key=lambda pair: (pair[0].cause == CauseId.HEALTHY, pair[0].cause == CauseId.UNKNOWN))
    names = ", ".join(str(path.relative_to(folder)) for path in paths[:3]) + ", ..." * (len(paths) > 3)
    note = f"read {names}" + f"; the folder holds {len(jobs)} jobs, so name another's log to judge it" * (len(jobs) > 1)
    return replace(found, evidence=[*found.evidence, note])


def job_of(log: Path) -> str | None:
    found = JOB.search(log.name) if re.search(r"\.(out|err)\b|^slurm", log.name) else None
    return found[1] + (found[2] or "") if found else None


def _logs_in(folder: Path) -> list[Path]:
    logs: list[Path] = []
    for parent, folders, names in os.walk(folder):
        attempts = [name for name in folders if re.fullmatch(r"attempt_\d+", name)]
        earlier = sorted(attempts, key=lambda name: int(name[8:]))[:-1]
        deep = len(Path(parent).relative_to(folder).parts) >= DEPTH
        skipped = {*earlier, "wandb", "site-packages", "node_modules"}
        folders[:] = [] if deep else sorted(name for name in folders if name not in skipped and name[0] != ".")
        found = (Path(parent, name) for name in sorted(names) if LOG_NAME.search(name))
        logs += [path for path in found if path.is_file() and os.access(path, os.R_OK)]
        if len(logs) > MOST_LOGS:
            raise UserError(f"{folder} holds more than {MOST_LOGS} logs. Give one job's log or folder.")
    return [log for log in logs if not log.name.endswith(".txt")] or logs


def _source(path: Path, folder: Path) -> LogFile:
    rank = RANK.search(path.relative_to(folder).as_posix())
    host = HOST.search(path.name)
    return LogFile(path, 0, int(rank[1] or rank[2] or rank[3]) if rank else None, host[1] if host else None)
