"""Starting a run's scoring task as its checkpoints appear. Whatever happens to that task, the run is not affected."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rankwise import slurm
from rankwise.core.console import log
from rankwise.errors import UserError, ignore
from rankwise.store.run import RunFolder

POLL_SECONDS = 1
SUBMIT_SECONDS = 60  # at least this long between two submissions
TRUST_SECONDS = 600  # for so long, a scoring job that has not started is taken to be still in the queue


class CheckpointFollower:
    """Calls `score` whenever the newest checkpoint is a new one, and lacks a score."""

    def __init__(self, run: RunFolder, score: Callable[[], None], is_due: Callable[[], bool] = lambda: True) -> None:
        self._is_due = is_due
        self._run = run
        self._score = score
        self._seen_step = 0
        self.ended = threading.Event()

    def check(self) -> None:
        newest = self._seen_step
        try:
            newest = max(self._run.checkpoints.steps(), default=0)
            if newest == self._seen_step:
                return
            self._seen_step = newest
            if any(step == newest for step, _ in self._run.unscored()):
                self._score()
        except (UserError, OSError) as error:
            record_failure(self._run, newest, f"Scoring could not start: {error}")

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Check during the block, every second in which `is_due` agrees. `ended` is set at its end."""

        def follow() -> None:
            while not self.ended.wait(POLL_SECONDS):
                if self._is_due():
                    self.check()

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.ended.set()
            thread.join()


@contextmanager
def queue_scoring_jobs(run: RunFolder, is_ending: Callable[[], bool]) -> Iterator[None]:
    """Queue the scoring job for each new checkpoint during the block. At most one runs and one waits.

    Nothing is queued for a run that is being stopped or cancelled. One that is requeued catches up later.
    """
    if not run.scoring.script_file.exists():
        yield
        return

    submitter = _Submitter(run)

    def queue() -> None:
        if not (is_ending() or run.hold_file.exists() or run.stop_file.exists()):
            submitter.submit()

    follower = CheckpointFollower(run, queue, submitter.is_due)
    with follower.in_background():
        yield
    follower.check()  # for the last checkpoint


def record_failure(run: RunFolder, step: int, why: str) -> None:
    log.warning(f"Step {step} is not scored. {why}")
    with ignore(OSError):
        run.scores.add_failure(step, why)


class _Submitter:
    """Queues a run's scoring job, and spares Slurm's controller however often the run saves."""

    def __init__(self, run: RunFolder) -> None:
        self._task = run.scoring
        self._asked_at = -math.inf
        self._waiting_job: str | None = None  # it takes the newest checkpoint when it starts

    def is_due(self) -> bool:
        """Tell whether Slurm may be asked again."""
        waited = time.monotonic() - self._asked_at
        if waited < SUBMIT_SECONDS:
            return False
        with ignore(OSError):
            if self._waiting_job and self._task.history().job_id == self._waiting_job:  # it has started
                self._waiting_job = None
        return self._waiting_job is None or waited >= TRUST_SECONDS

    def submit(self) -> None:
        """Queue a scoring job, unless one is waiting already."""
        self._asked_at = time.monotonic()
        states = slurm.queued_with(self._task.script_file)
        self._waiting_job = next((job_id for job_id, state in states.items() if state == "PENDING"), None)
        if self._waiting_job:
            return
        options = []
        if states:  # the running job may have looked for new checkpoints for the last time
            options.append(f"--dependency=afterany:{':'.join(states)}")
        self._waiting_job = slurm.submit(self._task.script_file, *options)
        log.info(f"rankwise: submitted job {self._waiting_job} to score the latest checkpoint.")
