"""Running a task from an sbatch script of version 0.1.0, which starts the worker without a driver."""

import signal
from pathlib import Path

from rankwise import slurm
from rankwise.core import guard
from rankwise.core.exit_status import run_main
from rankwise.core.processes import host_name
from rankwise.errors import JobFailed, ignore
from rankwise.jobs.task import work
from rankwise.slurm import env
from rankwise.store.events import EndState, StartEvent
from rankwise.store.kinds import open_task
from rankwise.store.task import MERGE


def run_old_task(out: str, *, is_merge: bool) -> int:
    """Do this Slurm job's task of the job in `out`, and return the exit status."""
    return run_main(lambda: _run(Path(out), MERGE if is_merge else env.text("ARRAY_TASK_ID")))


def _run(out: Path, key: str) -> None:
    task = open_task(out, key)
    task.path.mkdir(parents=True, exist_ok=True)
    task.record(StartEvent(job_id=env.job_id(), host=host_name()))
    with guard.hold(out):
        end = work(task)
    if end.verdict:
        raise JobFailed(end.verdict.summary)
    if end.state is EndState.FINISHED:
        return
    # Such a script asks for SIGUSR1 before the time limit. A job that saves nothing would be requeued for ever.
    attempt = task.history().last
    if end.signal == signal.SIGUSR1.name and attempt and attempt.checkpoints:
        with ignore(slurm.Refused):
            slurm.requeue(env.job_id() or "")
    raise JobFailed(f"Stopped by {end.signal}. {task.owner.resume_advice}")
