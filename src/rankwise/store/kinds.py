"""The kinds of job, and how to tell which kind a folder holds."""

from pathlib import Path

from rankwise.errors import UserError
from rankwise.store.folder import JobFolder
from rankwise.store.lens import LensFolder
from rankwise.store.run import RunFolder
from rankwise.store.sweep import SweepFolder
from rankwise.store.task import TaskFolder, TaskOwner
from rankwise.store.tokens import TokenFolder

KINDS: dict[str, type[JobFolder]] = {
    "a run": RunFolder,
    "a sweep": SweepFolder,
    "a lens fit": LensFolder,
    "a token folder": TokenFolder,
}


def find_job(path: Path) -> JobFolder | None:
    """Return the job in this folder, if it holds one."""
    for kind in KINDS.values():
        folder = kind(path)
        if folder.is_job():
            return folder
    return None


def open_job(path: Path) -> JobFolder:
    """Return the job in this folder, or refuse the folder."""
    folder = find_job(path)
    if folder is None:
        *names, last = KINDS
        raise UserError(f"{path} is not {', '.join(names)} or {last}. Give the --out folder of one.")
    return folder


def open_task(path: Path, key: str) -> TaskFolder:
    """Return a task of the job in this folder."""
    owner = open_job(path)
    if not isinstance(owner, TaskOwner):
        raise UserError(f"The job in {path} has no task {key}. Submit the job again with rankwise.")
    return owner.task(key)
