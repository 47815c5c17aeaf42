"""Queueing a run's scoring job as its checkpoints appear. At most one runs and one waits, however fast they come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rankwise import slurm
from rankwise.console import log
from rankwise.rundir import RunDir
from rankwise.train.scoring import following


@contextmanager
def queueing(run: RunDir, is_taken_away: Callable[[], bool]) -> Iterator[None]:
    """Nothing is queued for a job that is being stopped or cancelled. One that is requeued catches up later."""

    def queue(_: object) -> None:
        if not (is_taken_away() or run.hold_file.exists() or run.stop_file.exists()):
            _queue(run)

    if not run.scoring_script.exists():
        yield
        return
    with following(run, queue) as look:
        yield
    look()  # for the last checkpoint


def _queue(run: RunDir) -> None:
    ours = slurm.queued_with(run.scoring_script)
    if any(job.state == "PENDING" for job in ours):  # it takes what is newest when it starts
        return
    # One that is running may have had its last look.
    after = [f"--dependency=afterany:{':'.join(job.id for job in ours)}"] * bool(ours)
    job_id = slurm.submit(run.scoring_script, *after)
    log.info(f"rankwise: job {job_id} is to score the newest checkpoint.")
