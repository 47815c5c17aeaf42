"""Several folders that share one Slurm job, where a site allows only a few jobs in the queue.

Such a job trains one trial of a sweep after another, or runs an array's only task and then its merge. Its script names
only the first folder. The others are those whose events name the same job, so there is no list to keep up to date.
"""

from collections.abc import Sequence

from rankwise.jobs.single_status import is_over
from rankwise.store.events import RecoveryEvent, SubmitEvent
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.sweep import SweepFolder
from rankwise.store.task import TaskFolder


def is_shared(folder: SingleJobFolder, job_id: str) -> bool:
    """Tell whether this job was submitted for the folder together with others. The folder may have a newer job."""
    shared = False
    for event in folder.events():
        if isinstance(event, SubmitEvent):
            shared = bool(event.shared)
            if event.job_id == job_id:
                return shared
        elif isinstance(event, RecoveryEvent) and event.successor == job_id:
            return shared
    return False


def needs_job(folder: SingleJobFolder, job_id: str) -> bool:
    """Tell whether the job still has work to do in the folder."""
    history = folder.history()
    return history.job_id == job_id and history.shares_job and not is_over(history)


def folders_of(job_id: str, one_of_them: SingleJobFolder) -> list[SingleJobFolder]:
    """Return the folders in which a shared job still has work to do, in their order."""
    family: Sequence[object]
    if isinstance(one_of_them, TaskFolder):
        family = one_of_them.owner.children()
    else:
        family = SweepFolder(one_of_them.path.resolve().parent).children()
    return [folder for folder in family if isinstance(folder, SingleJobFolder) and needs_job(folder, job_id)]


def others_of(job_id: str, folder: SingleJobFolder) -> list[SingleJobFolder]:
    """Return the other folders that wait for this folder's job. There are none unless the job is shared."""
    if not is_shared(folder, job_id):
        return []
    return [other for other in folders_of(job_id, folder) if other.path.resolve() != folder.path.resolve()]


def pass_on(folders: Sequence[SingleJobFolder], successor: str) -> None:
    """Record that these folders, which have not had their turn, now wait for another job."""
    for folder in folders:
        folder.record_submission(successor, folder.submitted_ranks() or 1, shared=True)


def adapt_command(command: Sequence[str], folder: SingleJobFolder) -> list[str]:
    """Return the command of the job's first folder, changed to work on this one."""
    flag, value = "--out", str(folder.path)
    if isinstance(folder, TaskFolder):
        flag, value = "--task", folder.key
    words = list(command)
    position = max(index for index, word in enumerate(words) if word == flag)  # the site's words come before ours
    words[position + 1] = value
    return words
