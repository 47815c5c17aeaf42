"""Finding a job in Slurm's queue. While Slurm holds a job, nobody else may start work in its folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from rankwise import slurm
from rankwise.core import lock
from rankwise.errors import UserError, ignore
from rankwise.jobs.own_folder import hold_job
from rankwise.slurm import env
from rankwise.store.array_job import ArrayFolder
from rankwise.store.single_job import SingleJobFolder

SLURM_SECONDS = 20

Queue = Mapping[str, slurm.QueueEntry]


def entries_of(job_ids: Sequence[str], queue: Queue) -> list[slurm.QueueEntry]:
    """Return the entries of these jobs. The id of an array stands for all its tasks."""
    wanted = set(job_ids)
    return [entry for entry in queue.values() if entry.id in wanted or entry.id.partition("_")[0] in wanted]


def live_entries(job_ids: Sequence[str]) -> list[slurm.QueueEntry]:
    """Ask Slurm which of these jobs have not ended."""
    if not job_ids:
        return []
    try:
        return entries_of(job_ids, slurm.queue())
    except slurm.Absent:  # the folder has been moved off the cluster
        return []


def ensure_not_queued(folder: SingleJobFolder | ArrayFolder, queue: Queue | None = None) -> None:
    """Refuse a folder whose Slurm job is queued or running. Without `queue`, this asks Slurm if it needs to."""
    if isinstance(folder, ArrayFolder):
        job_ids = folder.job_ids()
        entries = live_entries(job_ids) if queue is None else entries_of(job_ids, queue)
    else:
        entries = _entries_of_single_job(folder, queue)
    if entries:
        is_running = any(entry.state == "RUNNING" for entry in entries)
        first = min(entries, key=lambda entry: int(entry.id.partition("_")[0]))  # an array, and not its merge
        raise UserError(
            f"{folder.path} is already {'running' if is_running else 'queued'}, as job {first.id}. "
            "Follow it with `rankwise status`, or end it with `rankwise stop`."
        )


@contextmanager
def claim(folder: ArrayFolder) -> Iterator[None]:
    """Lock the job's folder during the block, and refuse a job that is queued."""
    ensure_not_queued(folder)  # first, since the message about a lock would not name the job
    known = folder.submitted_jobs()
    with lock.claim(folder.path), hold_job(folder):
        if folder.submitted_jobs() != known:  # another submission had the lock before us
            ensure_not_queued(folder)
        folder.set_aside_damaged()
        was_stopped = folder.stop_file.exists()
        earlier_start = _start_time(folder)
        folder.stop_file.unlink(missing_ok=True)
        try:
            yield
        except UserError:
            if was_stopped and _start_time(folder) == earlier_start:  # the command was refused, and changed nothing
                with ignore(FileNotFoundError):
                    folder.stop_file.touch()
            raise


def _start_time(folder: ArrayFolder) -> int | None:
    with ignore(FileNotFoundError):
        return folder.attempt_file.stat().st_mtime_ns
    return None


def _entries_of_single_job(folder: SingleJobFolder, queue: Queue | None) -> list[slurm.QueueEntry]:
    history = folder.history()
    if not history.submission or history.job_id == env.job_id():
        return []
    if history.released or (history.shares_job and history.withdrawn):  # the job may go on, with other folders
        return []
    if queue is None:
        try:
            queue = slurm.queue(timeout=SLURM_SECONDS)
        except UserError:  # the folder may have been moved to a laptop
            return []
    entry = queue.get(history.job_id or "")
    if entry is None:
        return []
    has_ended = entry.state == "COMPLETING" and not history.expects_attempt  # a requeued job completes too
    return [] if has_ended else [entry]
