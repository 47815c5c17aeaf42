"""Loading lm-eval's tasks, and running them."""

import io
import logging
import math
import os
import random
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from rankwise.core.console import log
from rankwise.errors import UserError, first_line
from rankwise.evaluation import task_names
from rankwise.evaluation.harness import SEED, Harness
from rankwise.evaluation.likelihood import Likelihood
from rankwise.store.scores import Score

BOOTSTRAP_DRAWS = 1000  # for the few metrics whose standard error has no formula


class Suite:
    """The tasks that one entry stands for, with their data."""

    def __init__(self, entry: str, limit: int | None = None, fewshot: int | None = None) -> None:
        self.entry, self._limit, self._fewshot, self._label = entry, limit, fewshot, Path(entry).name
        log.info(f"Loading {self._label}.")
        with _hushed(), _seeded():
            self._loaded = _load(entry)
        for name, task in self._loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
                why = (
                    "needs images or sound" if getattr(task, "MULTIMODAL", False) else "runs code that the model writes"
                )
                raise UserError(f"The task {name} {why}, which rankwise does not do. Export the model for lm-eval.")
            own = task.get_config("num_fewshot")
            if own == 0 and fewshot:  # as lm-eval has it
                log.info(f"{name} is defined to have no examples in its prompt, so --fewshot does not apply to it.")
            task.set_config("num_fewshot", (own or 0) if own == 0 or fewshot is None else fewshot)

    def score(self, likelihood: Likelihood) -> list[Score]:
        harness = Harness(likelihood, self._label)
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(SEED)
        try:
            with _hushed(), _seeded(), redirect_stderr(io.StringIO()):
                found = evaluate(
                    lm=harness,
                    task_dict=self._loaded,
                    limit=self._limit,
                    bootstrap_iters=BOOTSTRAP_DRAWS,
                    log_samples=False,
                )
        except (UserError, MemoryError):
            raise
        except Exception as error:  # a task is templates and Python, and may raise anything
            hint = "Check its definition" + (", and that it has that many examples" if self._fewshot else "")
            raise UserError(f"The task {self.entry} failed ({_quoted(error)}). {hint}.") from None

        groups = [group for group in self._loaded["groups"].values() if group.has_aggregation]
        averaged = {task.task_name for group in groups for task in group.get_all_tasks()}
        averaged |= {inner.name for group in groups for inner in group.get_all_groups()}
        scores = [_score(name, row) for name, row in found["results"].items() if name not in averaged]
        if not (scores := [score for score in scores if score.metrics]):
            raise UserError(f"The task {self.entry} gave no number. Check its metric_list.")
        return scores


def _score(name: str, row: dict[str, Any]) -> Score:
    """lm-eval's keys are METRIC,FILTER and METRIC_stderr,FILTER."""
    metrics: dict[str, float] = {}
    stderr: dict[str, float] = {}
    for key, value in row.items():
        if "," in key and isinstance(value, Real) and not math.isnan(value):
            into = stderr if "_stderr," in key else metrics
            into[key.replace("_stderr,", ",").removesuffix(",none")] = float(value)
    return Score(task=name, metrics=metrics, stderr=stderr, examples=int(row.get("sample_len", 0)))


def _load(entry: str) -> dict[str, Any]:
    try:
        return _load_local(Path(entry)) if task_names.is_local(entry) else _packaged().load([entry])
    except UserError:
        raise
    except Exception as error:  # from datasets, the hub's client, or the task's own Python
        if task_names.is_local(entry) and not _is_about_the_hub(error):
            raise UserError(f"The task {entry} did not load ({_quoted(error)}). Check its definition.") from None
        if isinstance(error, ImportError):
            raise UserError(f"The task {entry} needs another package ({_quoted(error)}). Install it.") from None
        raise UserError(
            f"The data of the task {entry} could not be fetched ({_quoted(error)}). If this node is offline, run this "
            f"on the login node, with the same HF_HOME: {task_names.fetch_command([entry])}"
        ) from None


def _load_local(path: Path) -> dict[str, Any]:
    """A group may list the tasks beside it, and lm-eval's own."""
    found = task_names.definitions(path)
    folder = path if path.is_dir() else path.parent
    members = [member for keys in found.values() if "group" in keys for member in _members(keys)]
    manager = TaskManager(include_path=folder if members else None, include_defaults=False)
    if not set(members) <= set(manager.all_tasks):
        manager = TaskManager(include_path=folder)
    tops = [str(file) for file, keys in found.items() if keys.get("group", keys.get("task")) not in members]
    # A name, because lm-eval takes a group's list of tasks for its name if it is given the file.
    specs = [found[Path(top)].get("group", top) for top in tops]
    try:
        return manager.load(specs)
    except FileNotFoundError:  # lm-eval looks for data files in the working directory alone
        with chdir(folder):
            return manager.load(specs)


def _members(group: dict[str, Any]) -> Iterator[str]:
    listed = group.get("task")
    for member in listed if isinstance(listed, list) else ():
        if isinstance(member, dict) and "group" in member:
            yield from _members(member)
        yield str(member.get("group", member.get("task")) if isinstance(member, dict) else member)


@cache
def _packaged() -> Any:
    return TaskManager()


def _is_about_the_hub(error: Exception) -> bool:
    return isinstance(error, ConnectionError | datasets.exceptions.DatasetNotFoundError) or "Hub" in str(error)


def _quoted(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error).rstrip('.'):.300}"


@contextmanager
def _hushed() -> Iterator[None]:
    """stdout is for results, and lm-eval warns of each default that it takes."""
    logger = logging.getLogger("lm_eval")
    level = logger.level
    logger.setLevel(logging.ERROR)
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # or it forks this process once for each core of the node
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def _seeded() -> Iterator[None]:
    """Tasks draw from the global generators. They get lm-eval's seeds, and the caller gets its own state back."""
    plain, arrays = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(SEED)
    try:
        yield
    finally:
        random.setstate(plain)
        np.random.set_state(arrays)
