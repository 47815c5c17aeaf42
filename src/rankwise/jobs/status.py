"""The state of jobs, from their folders and one look at Slurm's queue."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rankwise import slurm
from rankwise.core.console import log
from rankwise.core.files import explain
from rankwise.errors import UserError, ignore
from rankwise.jobs import array_status, single_status
from rankwise.jobs.queued import Queue
from rankwise.jobs.states import Status
from rankwise.store.array_job import ArrayFolder
from rankwise.store.folder import JobFolder
from rankwise.store.kinds import find_job
from rankwise.store.run import RunFolder
from rankwise.store.single_job import SingleJobFolder

DEPTH = 3
MAX_FOLDERS = 20_000
SLURM_SECONDS = 10


def statuses(top: Path) -> list[Status]:
    """Return the status of the job in this folder, or of each job below it."""
    return statuses_of(jobs_in(top))


def jobs_in(top: Path) -> list[JobFolder]:
    """Return the job in this folder, or each job below it."""
    if not top.is_dir():
        raise UserError(f"There is no folder {top}. Give a run, or a folder with runs in it.")
    folders = list(_find_jobs(top))
    if not folders:  # a job that is not listed among others is still shown to somebody who asks for it
        folders = list(filter(None, [find_job(top)]))
    return folders


def statuses_of(folders: Sequence[JobFolder]) -> list[Status]:
    """Return the status of each job. Slurm is asked once at most."""
    queue = _ask_slurm() if any(map(needs_slurm, folders)) else {}
    return statuses_in(queue, folders)


def statuses_in(queue: Queue | None, folders: Sequence[JobFolder]) -> list[Status]:
    """Return the status of each job, given Slurm's answer. A folder that cannot be read is left out."""
    found = []
    # The folders are read after Slurm's answer: a job records its end before it leaves the queue.
    for folder in folders:
        try:
            if isinstance(folder, SingleJobFolder):
                found.append(single_status.status(folder, queue))
            elif isinstance(folder, ArrayFolder):
                found.append(array_status.status(folder, queue))
        except OSError as error:
            log.warning(f"Leaving out {explain(error)}.")
        except UserError as error:
            log.warning(f"Leaving out {folder.path}: {error}")
    return found


def needs_slurm(folder: JobFolder) -> bool:
    """Tell whether only Slurm knows if the job has ended."""
    with ignore(OSError, UserError):
        if isinstance(folder, SingleJobFolder):
            history = folder.history()
            return history.job_id is not None and not single_status.is_over(history)
        if isinstance(folder, ArrayFolder):
            return array_status.may_be_queued(folder)
    return False


def _ask_slurm() -> Queue | None:
    try:
        return slurm.queue(timeout=SLURM_SECONDS)
    except UserError as error:
        log.warning(f"Slurm did not answer, so this shows only what the folders say. {error}")
        return None


def _find_jobs(top: Path) -> Iterator[JobFolder]:
    waiting = [(top, 0)]
    for _ in range(MAX_FOLDERS):
        if not waiting:
            return
        path, depth = waiting.pop()
        if depth and path == RunFolder(path.parent).parent_copy:  # of a run that was killed before its first attempt
            continue
        with ignore(OSError):
            folder = find_job(path)
            if isinstance(folder, SingleJobFolder):
                yield folder
                continue
            if isinstance(folder, ArrayFolder) and folder.is_listed():  # there may still be runs inside it
                yield folder
            is_virtual_environment = (path / "pyvenv.cfg").exists()
            if depth < DEPTH and not is_virtual_environment:
                names = [entry.name for entry in os.scandir(path) if entry.is_dir() and not entry.name.startswith(".")]
                waiting += [(path / name, depth + 1) for name in sorted(names, reverse=True)]
    log.warning(f"The search stopped after {MAX_FOLDERS:,} folders. Give a folder that is closer to the runs.")
