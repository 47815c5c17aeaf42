"""Starting a run's scoring task as its checkpoints appear. Whatever happens to that task, the run is not affected."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rankwise import slurm
from rankwise.core.console import log
from rankwise.errors import UserError, ignore
from rankwise.store.run import RunFolder

POLL_SECONDS = 1


class CheckpointFollower:
    """Calls `score` whenever the newest checkpoint is a new one, and lacks a score."""

    def __init__(self, run: RunFolder, score: Callable[[], None]) -> None:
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
        """Check every second during the block. `ended` is set at its end."""

        def follow() -> None:
            while not self.ended.wait(POLL_SECONDS):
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

    def queue() -> None:
        if not (is_ending() or run.hold_file.exists() or run.stop_file.exists()):
            _queue(run)

    follower = CheckpointFollower(run, queue)
    with follower.in_background():
        yield
    follower.check()  # for the last checkpoint


def record_failure(run: RunFolder, step: int, why: str) -> None:
    log.warning(f"Step {step} is not scored. {why}")
    with ignore(OSError):
        run.scores.add_failure(step, why)


def _queue(run: RunFolder) -> None:
    entries = slurm.queued_with(run.scoring.script_file)
    if any(entry.state == "PENDING" for entry in entries):  # it takes the newest checkpoint when it starts
        return
    options = []
    if entries:  # the running job may have looked for new checkpoints for the last time
        options.append(f"--dependency=afterany:{':'.join(entry.id for entry in entries)}")
    job_id = slurm.submit(run.scoring.script_file, *options)
    log.info(f"rankwise: submitted job {job_id} to score the latest checkpoint.")
