"""Where `rankwise doctor` starts: find out what kind of thing it was given, and pass that on.

It takes a log, a folder of logs, an sbatch script, a Slurm job id, or the --out folder of a run, a sweep, a lens fit
or a tokenizing job.
"""

import io
import sys
from itertools import chain, islice
from pathlib import Path

from rankwise import slurm
from rankwise.doctor import log_folder, sbatch
from rankwise.doctor.job_folder import diagnose_job_folder
from rankwise.doctor.log_file import diagnose_log_file
from rankwise.doctor.logs.diagnose import diagnose_blocks
from rankwise.doctor.logs.read import utf8_blocks
from rankwise.doctor.slurm_job import diagnose_job
from rankwise.errors import UserError
from rankwise.store.kinds import find_job
from rankwise.store.run import RunFolder
from rankwise.verdict import Verdict

RUN_FILES = ("config.toml", "watch.json", "attempts.jsonl")
VALID_TARGETS = (
    "Give a log, a folder of logs, an sbatch script, a Slurm job id, "
    "or the --out folder of a run, a sweep, a lens fit or a tokenizing job."
)
MAX_EXTRA_SCRIPT_BLOCKS = 8  # of a script, only the first block and this many more are read


def diagnose(target: str) -> Verdict:
    """Return the verdict for a path, a Slurm job id, or "-" for standard input."""
    if target == "-":
        return _diagnose_standard_input()
    if not target or "\0" in target:
        raise UserError(f"{target!r} is not a path or a job id. {VALID_TARGETS}")
    path = Path(target)
    if target.startswith("~/"):
        path = path.expanduser()
    if path.is_dir():
        return _diagnose_folder(path)
    if path.exists():
        with path.open("rb") as file:
            return _diagnose_stream(file, path)
    if slurm.JOB_ID.fullmatch(target):
        return diagnose_job(target)

    message = f"There is no {target}. {VALID_TARGETS}"
    job_id = log_folder.job_id_in_name(path)
    if job_id:
        message += f" If Slurm never wrote this log, ask about its job: rankwise doctor {job_id}"
    raise UserError(message)


def _diagnose_standard_input() -> Verdict:
    if sys.stdin is None or sys.stdin.isatty():
        raise UserError("Nothing is piped to standard input. Write, for example: cat LOG | rankwise doctor -")
    with open(sys.stdin.fileno(), "rb", closefd=False) as file:
        return _diagnose_stream(file, None)


def _diagnose_folder(path: Path) -> Verdict:
    job = find_job(path)
    if job is not None:
        return diagnose_job_folder(job)
    if any((path / name).is_file() for name in RUN_FILES):  # a run that has lost one of its files
        return diagnose_job_folder(RunFolder(path))
    return log_folder.diagnose_folder(path)


def _diagnose_stream(file: io.BufferedReader, path: Path | None) -> Verdict:
    """Diagnose a script or a log. `file` may be a pipe, which can be read only once. Standard input has no `path`."""
    if path is None:
        blocks = utf8_blocks(file, "Standard input")
        file_name = ""
    else:
        blocks = utf8_blocks(file, str(path))
        file_name = path.name
    first_block = next(blocks, b"")
    if sbatch.is_script(_decode(first_block), file_name):
        text = _decode(b"".join([first_block, *islice(blocks, MAX_EXTRA_SCRIPT_BLOCKS)]))
        if path is None:
            return sbatch.diagnose_script(text)
        return sbatch.diagnose_script(text, path.parent, in_job_folder=_is_in_job_folder(path))
    if path is not None and path.is_file():
        return diagnose_log_file(path)
    return diagnose_blocks(chain([first_block], blocks))


def _is_in_job_folder(script: Path) -> bool:
    """Tell whether a script is in a job's --out folder. A token folder keeps its scripts one level further down."""
    return any(find_job(folder) is not None for folder in script.absolute().parents[:2])


def _decode(data: bytes) -> str:
    return data.decode("utf-8-sig", "replace")
