"""The task that scores a run's checkpoints on its eval.tasks: the newest first, until none lacks a score.

It takes no lock and only reads the run, which may prune a checkpoint or go back past it at any moment.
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


def run_task(task: Task) -> None:
    """Score the checkpoints that lack a score. Each is tried once."""
    _give_way()
    run = RunFolder(task.job_path)
    tried: set[int] = set()
    while True:
        due = [(step, entry) for step, entry in run.unscored() if step not in tried]
        if not due:
            return
        newest, _ = due[0]
        tried.add(newest)
        failures = _score(run, newest, [entry for step, entry in due if step == newest])
        if not failures:
            task.saved(len(tried))
        elif newest in run.checkpoints.steps():  # otherwise it was pruned, perhaps before it could be read
            for why in failures:
                run.scores.add_failure(newest, why)


def _score(run: RunFolder, step: int, entries: list[str]) -> list[str]:
    """Returns what failed. One task's failure does not keep the others from their scores."""
    from rankwise.evaluation.evaluate import record
    from rankwise.evaluation.likelihood import Likelihood
    from rankwise.model.load import load_model

    failures: list[str] = []
    with _caught(failures):
        device = "cpu" if run.manifest().config.train.device == "cpu" else "auto"
        likelihood = Likelihood(load_model(str(run.path), step=step, device=device))
        for entry in entries:
            log.info(f"Scoring step {step} on {entry}.")
            with _caught(failures):
                record(run, likelihood.loaded, entry, _suite(entry).score(likelihood))
    return failures


@cache
def _suite(entry: str) -> "Suite":
    from rankwise.evaluation.tasks import Suite

    return Suite(entry)


@contextmanager
def _caught(failures: list[str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        log.warning(str(error))
        failures.append(str(error))
    except Exception as error:
        log.warning(traceback.format_exc())
        failures.append(f"{type(error).__name__}: {first_line(error)}")


def _give_way() -> None:
    """To the ranks, when cores are short and when the kernel must kill something."""
    with ignore(OSError):
        os.nice(NICENESS)
        Path("/proc/self/oom_score_adj").write_text("1000")
