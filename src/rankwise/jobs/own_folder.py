"""Ending a job whose folder is no longer its own. core/guard.py refuses the writes."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rankwise.core import guard
from rankwise.errors import ignore
from rankwise.slurm import env
from rankwise.store.array_job import ArrayFolder
from rankwise.store.events import Action, EndEvent, EndState, RecoveryEvent, ReleaseEvent, SubmitEvent
from rankwise.store.folder import JobFolder
from rankwise.store.run import SCORING, RunFolder
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.task import TaskFolder
from rankwise.verdict import CauseId, Verdict

SUBMISSION_FLAG = "--submission"  # the driver's; its value is the same in all scripts that one command has queued


@contextmanager
def hold_job(folder: JobFolder) -> Iterator[None]:
    """Hold the job's folder during the block. If it is moved, record there why the job ended, and say what is safe."""
    top = folder.owner if isinstance(folder, TaskFolder) else folder
    with guard.hold(top.path) as held:
        try:
            yield
        except Exception as error:
            place = held.find_new_place()
            if place is None or not held.is_lost():
                raise
            moved = _open_at(place, folder)
            found = _add_way_to_resume(held.explain_loss(), moved)
            with ignore(OSError):
                _record_end(moved, found)
            raise guard.FolderLost(held.path, found) from error


def check_submission(folder: SingleJobFolder, job_id: str, submission: str | None) -> None:
    """Raise FolderLost unless the folder is the one that this Slurm job was queued for.

    The folder knows the job's id, unless the user gave its script to sbatch. Then it has that same script.
    """
    if submission is None:  # the script is from an earlier version, or from --dry-run
        return
    if isinstance(folder, TaskFolder) and folder.key == SCORING:  # a run uses any scoring job that waits for its path
        return
    if any(_names_job(event, job_id) for event in folder.events()):
        return
    with ignore(FileNotFoundError, NotADirectoryError):
        if f"{SUBMISSION_FLAG}={submission}".encode() in folder.script_file.read_bytes():
            return
    path = folder.owner.path if isinstance(folder, TaskFolder) else folder.path
    summary = f"{path} is no longer the folder that job {job_id} was queued for, so this job leaves it alone."
    fix = "If you have moved the earlier folder, submit it again under its new name."
    raise guard.FolderLost(path.absolute(), Verdict(CauseId.FOLDER_LOST, summary, fix))


def _names_job(event: object, job_id: str) -> bool:
    if isinstance(event, RecoveryEvent):
        return event.successor == job_id
    return isinstance(event, SubmitEvent) and event.job_id == job_id


def _open_at(place: Path, folder: JobFolder) -> JobFolder:
    """Return the same job or task in the place that it was moved to."""
    if isinstance(folder, TaskFolder):
        return type(folder.owner)(place).task(folder.key)
    return type(folder)(place)


def _add_way_to_resume(found: Verdict, moved: JobFolder) -> Verdict:
    if not isinstance(moved, RunFolder) or not moved.saved_steps():
        return found
    out = shlex.quote(str(moved.path))
    fix = f"The checkpoint of step {moved.saved_steps()[-1]} is safe. To resume, run the same command with --out {out}."
    return replace(found, fix=fix)


def _record_end(moved: JobFolder, found: Verdict) -> None:
    if isinstance(moved, ArrayFolder):
        moved.record_end(EndState.FAILED, found)
    if not isinstance(moved, SingleJobFolder):
        return
    moved.record(EndEvent(state=EndState.FAILED, verdict=found, final=True))
    if moved.history().submission:
        moved.record(RecoveryEvent(cause=found.cause, action=Action.STOP, verdict=found))
        moved.record(ReleaseEvent(job_id=env.job_id()))
