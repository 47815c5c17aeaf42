"""Having a run's checkpoints scored on eval.tasks. Whatever becomes of that, the run goes on and ends as it would have.

python -m rankwise.train.scoring RUN    is a scoring job
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from rankwise import children
from rankwise.console import gib, log, printable
from rankwise.errors import UserError
from rankwise.exits import reporting
from rankwise.rundir import RunDir
from rankwise.signals import handling
from rankwise.train.hardware import cpu_threads
from rankwise.train.job import STOP_SIGNALS, Job
from rankwise.watch.limits import find_limit

LOOK_SECONDS = 1
SCORER_BYTES, BYTES_A_PARAMETER = 2**30, 8  # the libraries and a batch; the weights in fp32, and their copy in loading
SHARE_OF_CORES = 4  # while the ranks run, one in so many


@contextmanager
def following(run: RunDir, score: Callable[[threading.Event], None]) -> Iterator[Callable[[], None]]:
    """A thread calls `score` when a new checkpoint lacks a score, with an event that is set when the block ends.

    Yields the thread's one look, for a last one after the block.
    """
    over, seen = threading.Event(), 0

    def look() -> None:
        nonlocal seen
        newest = seen
        try:
            if (newest := max(run.checkpoints.steps(), default=0)) != seen:
                seen = newest
                if any(step == newest for step, _ in run.unscored()):
                    score(over)
        except (UserError, OSError) as error:
            _note_failure(run, newest, f"Scoring could not start: {error}")

    def follow() -> None:
        while not over.wait(LOOK_SECONDS):
            look()

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield look
    finally:
        over.set()
        thread.join()


@contextmanager
def beside(job: Job) -> Iterator[None]:
    """During an attempt on this machine. The GPUs are the ranks', which fill them, so the scorer is shown none."""

    def score(over: threading.Event) -> None:
        needed, limit = SCORER_BYTES + BYTES_A_PARAMETER * job.shape.parameters, find_limit(None)
        if needed > (free := min(psutil.virtual_memory().available, limit.size - limit.charged())):
            raise UserError(
                f"it needs {gib(needed)} of host memory, and the ranks leave {gib(free)}. It is tried again at the "
                "next checkpoint, and when the run has finished."
            )
        _run_scorer(job.run, over, {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(cpu_threads(SHARE_OF_CORES))})

    if job.config.eval.tasks:
        with following(job.run, score):
            yield
    else:
        yield


def score_rest(run: RunDir) -> bool:
    """With this machine's GPU, if any, which no rank needs. Returns whether the newest checkpoint has its scores."""
    newest, interrupted = max(run.checkpoints.steps(), default=0), threading.Event()
    try:
        if not run.unscored():
            return True
        if "SLURM_JOB_ID" not in os.environ:
            log.info(f"Scoring the checkpoints on eval.tasks; see {run.scoring_log}. Ctrl-C leaves that for later.")
        earlier = len(list(run.scores.rows()))
        with handling(STOP_SIGNALS, lambda _: interrupted.set()):
            _run_scorer(run, interrupted, {})
        for row in list(run.scores.rows())[earlier:]:
            log.info(printable(f"Step {row['step']}: {_describe(row)}"))
        if interrupted.is_set() and (due := run.unscored()):
            _note_failure(run, due[0][0], "Scoring was ended from outside. Start it again for the rest.")
        return all(step < newest for step, _ in run.unscored())
    except (UserError, OSError) as error:
        _note_failure(run, newest, f"Scoring could not start: {error}")
        return False


def _run_scorer(run: RunDir, over: threading.Event, variables: dict[str, str]) -> None:
    """Until it has ended, or `over` is set."""
    words = children.python("rankwise.evaluation.scorer", run.path.absolute())
    with run.scoring_log.open("ab") as output:
        scorer = children.start(words, os.environ | variables, stdin=subprocess.PIPE, stdout=output, stderr=output)
    try:
        while scorer.poll() is None and not over.wait(0.1):
            pass
        status = scorer.poll()
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(scorer.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # not even SIGKILL ends one that is stuck in a driver
            scorer.communicate(timeout=10)
    if status and not over.is_set() and (due := run.unscored()):
        _note_failure(run, due[0][0], f"{children.death('The scorer', status)} Its output is in {run.scoring_log}.")


def _describe(row: dict[str, Any]) -> str:
    values = (f"{name} {value:.4g}" for name, value in row.get("metrics", {}).items() if value is not None)
    return row.get("error") or f"{row.get('task')} {', '.join(values)}"


def _note_failure(run: RunDir, step: int, why: str) -> None:
    log.warning(f"Warning: step {step} is not scored. {why}")
    with suppress(OSError):
        run.scores.add_failure(step, why)


if __name__ == "__main__":
    sys.exit(reporting(lambda: 0 if score_rest(RunDir(Path(sys.argv[1]))) else 1))
