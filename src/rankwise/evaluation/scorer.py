"""The task that scores a run's checkpoints on its eval.tasks. It takes the newest first, until all have a score.

It takes no lock on the run. The run may delete a checkpoint, or roll back past it, at any moment.
"""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from rankwise.core.console import log
from rankwise.errors import UserError, first_line, ignore
from rankwise.jobs.task import Task
from rankwise.store.run import RunFolder

if TYPE_CHECKING:
    from rankwise.evaluation.tasks import Suite

NICENESS = 5
MAX_OOM_SCORE = 1000


def run_task(task: Task) -> None:
    """Score the checkpoints that lack a score. Each is tried once."""
    _lower_priority()
    run = RunFolder(task.job_path)
    tried_steps: set[int] = set()
    while True:
        pending = [(step, entry) for step, entry in run.unscored() if step not in tried_steps]
        if not pending:
            return
        newest_step, _ = pending[0]
        tried_steps.add(newest_step)
        entries = [entry for step, entry in pending if step == newest_step]
        failures = _score_checkpoint(task, newest_step, entries, done=len(tried_steps) - 1)
        if not failures:
            task.saved(len(tried_steps))
        elif newest_step in run.checkpoints.steps():  # otherwise it was deleted, perhaps before it could be read
            for message in failures:
                run.scores.add_failure(newest_step, message)


def _score_checkpoint(task: Task, step: int, entries: list[str], *, done: int) -> list[str]:
    """Score one checkpoint, and return a message for each failure. If one entry fails, the others are still scored."""
    from rankwise.evaluation.evaluate import record_scores
    from rankwise.evaluation.likelihood import Likelihood
    from rankwise.model.load import load_model

    run = RunFolder(task.job_path)
    failures: list[str] = []
    with _collect_failure(failures):
        device = "cpu" if run.manifest().config.train.device == "cpu" else "auto"
        # Only `train` starts this task, and it has checked that the user trusts the run's code.
        loaded = load_model(str(run.path), step=step, device=device, trust_code=True)
        likelihood = Likelihood(loaded)
        # Each forward pass shows that the GPU does not hang.
        loaded.first_module.register_forward_hook(lambda *_: task.report(done))
        for entry in entries:
            task.pause_reports()  # lm-eval may take long to prepare a task
            log.info(f"Scoring step {step} on {entry}.")
            with _collect_failure(failures):
                scores = _load_suite(entry).score(likelihood)
                record_scores(run, loaded, entry, scores)
    task.pause_reports()
    return failures


@cache
def _load_suite(entry: str) -> "Suite":
    from rankwise.evaluation.tasks import Suite

    return Suite(entry)


@contextmanager
def _collect_failure(failures: list[str]) -> Iterator[None]:
    """Catch any error of the block, log it, and add a short message about it to `failures`."""
    try:
        yield
    except UserError as error:
        log.warning(str(error))
        failures.append(str(error))
    except Exception as error:
        log.warning(traceback.format_exc())
        failures.append(f"{type(error).__name__}: {first_line(error)}")


def _lower_priority() -> None:
    """Let the training ranks have the cores first, and make the kernel kill this process first if memory runs out."""
    with ignore(OSError):
        os.nice(NICENESS)
        Path("/proc/self/oom_score_adj").write_text(str(MAX_OOM_SCORE))
