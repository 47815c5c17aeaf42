"""The process that scores a run's checkpoints on its eval.tasks: the newest first, until none lacks a score.

    python -m rankwise.evaluation.scorer RUN

It takes no lock and only reads the run, which may prune a checkpoint or go back past it at any moment.
"""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from rankwise.console import log, show_notices
from rankwise.errors import UserError, first_line
from rankwise.rundir import RunDir

if TYPE_CHECKING:
    from rankwise.evaluation.tasks import Suite

NICENESS = 5


def score_missing(run: RunDir) -> None:
    """Each checkpoint is tried once."""
    tried: set[int] = set()
    while due := [(step, entry) for step, entry in run.unscored() if step not in tried]:
        tried.add(newest := due[0][0])
        for why in _score(run, newest, [entry for step, entry in due if step == newest]):
            if newest in run.checkpoints.steps():  # or it was pruned, perhaps before it could be read
                run.scores.add_failure(newest, why)


def _score(run: RunDir, step: int, entries: list[str]) -> list[str]:
    """Returns what failed. One task's failure does not keep the others from their scores."""
    from rankwise.evaluation.likelihood import Likelihood
    from rankwise.evaluation.request import record
    from rankwise.model.loaded import load_model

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
    with suppress(OSError):
        os.nice(NICENESS)
        Path("/proc/self/oom_score_adj").write_text("1000")


def _die_with_parent(line: int) -> None:
    os.read(line, 1)  # it closes however the parent ends
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _give_way()
    # Tasks get an empty stdin, so that one which asks a question fails and does not wait.
    threading.Thread(target=_die_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    show_notices()
    score_missing(RunDir(Path(sys.argv[1])))
