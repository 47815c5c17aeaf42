"""Scoring a local run's checkpoints on eval.tasks: beside the ranks, and after them."""

import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from rankwise.core import guard, processes
from rankwise.core.console import format_bytes, log, printable
from rankwise.errors import UserError, ignore
from rankwise.jobs.local import Slot, local_task
from rankwise.jobs.scoring import CheckpointFollower, record_failure
from rankwise.slurm import env
from rankwise.store.run import RunFolder
from rankwise.train.job import TrainPlan
from rankwise.watch.limits import find_limit
from rankwise.watch.options import WatchOptions

SCORER_BYTES = 2**30  # the libraries and a batch
BYTES_PER_PARAMETER = 8  # the weights in fp32, and their copy while they are loaded
SHARE_OF_CORES = 4  # while the ranks run, the scorer gets one core in so many
STOP_SECONDS = 10


@contextmanager
def score_during(plan: TrainPlan) -> Iterator[None]:
    """Score new checkpoints during the block. The ranks fill the GPUs, so the scorer is shown none."""
    if not plan.config.eval.tasks:
        yield
        return

    def score() -> None:
        _check_memory(plan.shape.parameters)
        slot = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(processes.cpu_threads(SHARE_OF_CORES))}
        _run_task(plan.run, slot, follower.ended)

    follower = CheckpointFollower(plan.run, score)
    with follower.in_background():
        yield


def score_rest(run: RunFolder) -> bool:
    """Score what is left, with this machine's GPU if it has one. Return whether the newest checkpoint is scored."""
    with guard.hold(run.path):
        return _score_rest(run)


def _score_rest(run: RunFolder) -> bool:
    newest = max(run.checkpoints.steps(), default=0)
    interrupted = threading.Event()
    try:
        if not run.unscored():
            return True
        if env.job_id() is None:
            log.info(f"Scoring the checkpoints on eval.tasks; see {run.scoring.log}. Ctrl-C leaves that for later.")
        earlier_rows = len(list(run.scores.rows()))
        with processes.handle_signals(processes.STOP_SIGNALS, lambda _: interrupted.set()):
            _run_task(run, {}, interrupted)
        for row in list(run.scores.rows())[earlier_rows:]:
            log.info(printable(f"Step {row['step']}: {_describe(row)}"))
        unscored_steps = [step for step, _ in run.unscored()]
        if unscored_steps and (interrupted.is_set() or run.scoring.stop_file.exists()):
            record_failure(run, unscored_steps[0], "Scoring was stopped. Run the same command again for the rest.")
        return newest not in unscored_steps
    except (UserError, OSError) as error:
        record_failure(run, newest, f"Scoring could not start: {error}")
        return False


def _check_memory(parameters: int) -> None:
    needed = SCORER_BYTES + BYTES_PER_PARAMETER * parameters
    limit = find_limit(None)
    free = min(psutil.virtual_memory().available, limit.size - limit.charged())
    if needed > free:
        raise UserError(
            f"it needs {format_bytes(needed)} of host memory, and the ranks leave {format_bytes(free)}. "
            "It is tried again at the next checkpoint, and when the run has finished."
        )


def _run_task(run: RunFolder, slot: Slot, cancelled: threading.Event) -> None:
    """Run the scoring task until it has ended, or until `cancelled` is set."""
    supervisor = local_task(run.scoring, WatchOptions()).start(slot)
    try:
        while supervisor.poll() is None and not cancelled.wait(0.1):
            pass
    finally:
        supervisor.terminate()
        with ignore(subprocess.TimeoutExpired):
            supervisor.wait(STOP_SECONDS)
        supervisor.kill()


def _describe(row: dict[str, Any]) -> str:
    if row.get("error"):
        return row["error"]
    values = [f"{name} {value:.4g}" for name, value in row.get("metrics", {}).items() if value is not None]
    return f"{row.get('task')} {', '.join(values)}"
