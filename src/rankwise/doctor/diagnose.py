"""What kind of thing `doctor` was given."""

import io
import sys
from itertools import chain, islice
from pathlib import Path

from rankwise import slurm
from rankwise.doctor import log_folder, sbatch
from rankwise.doctor.job_folder import diagnose_job_folder
from rankwise.doctor.logs.diagnose import LogFile, diagnose_blocks, diagnose_logs
from rankwise.doctor.logs.read import utf8_blocks
from rankwise.doctor.slurm_job import diagnose_job
from rankwise.errors import UserError
from rankwise.store.kinds import find_job
from rankwise.store.run import RunFolder
from rankwise.verdict import Verdict

RUN_FILES = ("config.toml", "watch.json", "attempts.jsonl")
CHOICES = "Give a log, a folder of logs, a run folder, an sbatch script or a Slurm job id"
SCRIPT_BLOCKS = 8


def diagnose(target: str) -> Verdict:
    path = Path(target).expanduser() if target.startswith("~/") else Path(target)
    if target == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise UserError("Nothing is piped to standard input. Write, for example: cat LOG | rankwise doctor -")
        with open(sys.stdin.fileno(), "rb", closefd=False) as file:
            return _from_stream(file, "Standard input", None)
    if not target or "\0" in target:
        raise UserError(f"{target!r} is not a path or a job id. {CHOICES}.")
    if path.is_dir():
        job = find_job(path)
        if job is None and any((path / name).is_file() for name in RUN_FILES):  # a run that has lost a file
            job = RunFolder(path)
        if job:
            return diagnose_job_folder(job)
        return log_folder.diagnose_folder(path)
    if path.exists():
        with path.open("rb") as file:
            return _from_stream(file, str(path), path)
    if slurm.JOB_ID.fullmatch(target):
        return diagnose_job(target)
    hint = (
        f" If Slurm never wrote it, ask about the job: rankwise doctor {job_id}"
        if (job_id := log_folder.job_of(path))
        else ""
    )
    raise UserError(f"There is no {target}. {CHOICES}.{hint}")


def _from_stream(file: io.BufferedReader, name: str, path: Path | None) -> Verdict:
    """A pipe can be read only once."""
    blocks = utf8_blocks(file, name)
    first = next(blocks, b"")
    if sbatch.is_script(first.decode("utf-8-sig", "replace"), path.name if path else ""):
        text = b"".join([first, *islice(blocks, SCRIPT_BLOCKS)]).decode("utf-8-sig", "replace")
        return sbatch.diagnose_script(text, path.parent if path else None)
    if path and path.is_file():
        return diagnose_logs([LogFile(path)])
    return diagnose_blocks(chain([first], blocks))
