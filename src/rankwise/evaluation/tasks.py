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
from rankwise.evaluation.task_names import Definition, defined_name
from rankwise.store.scores import Score

BOOTSTRAP_DRAWS = 1000  # for the few metrics whose standard error has no formula


class Suite:
    """The tasks that one entry of --tasks stands for, with their data."""

    def __init__(self, entry: str, limit: int | None = None, fewshot: int | None = None) -> None:
        self.entry = entry
        self._limit = limit
        self._fewshot = fewshot
        self._label = Path(entry).name
        log.info(f"Loading {self._label}.")
        with _silence_lm_eval(), _seed_generators():
            self._loaded = _load(entry)
        for name, task in self._loaded["tasks"].items():
            _refuse_unsupported(name, task)
            _set_fewshot(name, task, fewshot)

    def score(self, likelihood: Likelihood) -> list[Score]:
        """Run the tasks. For a group that averages its tasks, return only the average."""
        results = self._run(Harness(likelihood, self._label))
        averaged = self._averaged_names()
        scores = []
        for name, row in results.items():
            score = _to_score(name, row)
            if score.metrics and name not in averaged:
                scores.append(score)
        if not scores:
            raise UserError(f"The task {self.entry} gave no number. Check its metric_list.")
        return scores

    def _run(self, harness: Harness) -> dict[str, dict[str, Any]]:
        """Return lm-eval's results, by the name of the task or group."""
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(SEED)
        try:
            with _silence_lm_eval(), _seed_generators(), redirect_stderr(io.StringIO()):
                output = evaluate(
                    lm=harness,
                    task_dict=self._loaded,
                    limit=self._limit,
                    bootstrap_iters=BOOTSTRAP_DRAWS,
                    log_samples=False,
                )
        except (UserError, MemoryError):
            raise
        except Exception as error:  # a task is made of templates and Python, so it may raise anything
            hint = "Check its definition"
            if self._fewshot:
                hint += f", and that it has {self._fewshot} examples for --fewshot"
            raise UserError(f"The task {self.entry} failed ({_quote(error)}). {hint}.") from error
        return output["results"]

    def _averaged_names(self) -> set[str]:
        """Return the tasks and groups whose scores are averaged by a group above them."""
        names: set[str] = set()
        for group in self._loaded["groups"].values():
            if group.has_aggregation:
                names.update(task.task_name for task in group.get_all_tasks())
                names.update(subgroup.name for subgroup in group.get_all_groups())
        return names


def _refuse_unsupported(name: str, task: Any) -> None:
    if getattr(task, "MULTIMODAL", False):
        problem = "needs images or sound"
    elif getattr(task, "UNSAFE_CODE", False):
        problem = "runs code that the model writes"
    else:
        return
    raise UserError(f"The task {name} {problem}, which rankwise does not support. Export the model, and use lm-eval.")


def _set_fewshot(name: str, task: Any, fewshot: int | None) -> None:
    """Set the number of solved examples in a prompt. As in lm-eval, a task that is defined to have none keeps none."""
    defined = task.get_config("num_fewshot")
    if defined == 0:
        if fewshot:
            log.info(f"{name} is defined to have no examples in its prompt, so --fewshot does not apply to it.")
        count = 0
    elif fewshot is None:
        count = defined or 0
    else:
        count = fewshot
    task.set_config("num_fewshot", count)


def _to_score(name: str, row: dict[str, Any]) -> Score:
    """Convert one row of lm-eval's results, whose keys are METRIC,FILTER and METRIC_stderr,FILTER."""
    metrics = {}
    stderr = {}
    for key, value in row.items():
        if "," not in key or not isinstance(value, Real) or math.isnan(value):
            continue
        metric = key.replace("_stderr,", ",").removesuffix(",none")
        if "_stderr," in key:
            stderr[metric] = float(value)
        else:
            metrics[metric] = float(value)
    return Score(task=name, metrics=metrics, stderr=stderr, examples=int(row.get("sample_len", 0)))


def _load(entry: str) -> dict[str, Any]:
    """Load an entry's tasks and groups, with their data."""
    is_local = task_names.is_local(entry)
    try:
        if is_local:
            return _load_local(Path(entry))
        return _builtin_manager().load([entry])
    except UserError:
        raise
    except Exception as error:  # from datasets, the hub's client, or the task's own Python
        if is_local and not _is_hub_error(error):
            raise UserError(f"The task {entry} did not load ({_quote(error)}). Check its definition.") from error
        if isinstance(error, ImportError):
            raise UserError(f"The task {entry} needs another package ({_quote(error)}). Install it.") from error
        raise UserError(
            f"The data of the task {entry} could not be downloaded ({_quote(error)}). If this node is offline, run "
            f"this on the login node, with the same HF_HOME: {task_names.download_command([entry])}"
        ) from error


def _load_local(path: Path) -> dict[str, Any]:
    """Load the user's own YAML files. A group among them may list the tasks in its folder, and lm-eval's own."""
    definitions = task_names.read_definitions(path)
    folder = path if path.is_dir() else path.parent
    members: set[str] = set()
    for definition in definitions.values():
        if "group" in definition:
            members.update(_list_members(definition))

    to_load = []
    for file, definition in definitions.items():
        if defined_name(definition) not in members:
            # A group is given by name. Given its file, lm-eval would mistake its list of tasks for its name.
            to_load.append(definition.get("group", str(file)))

    manager = _make_manager(folder, members)
    try:
        return manager.load(to_load)
    except FileNotFoundError as error:  # lm-eval looks for data files only in the working directory
        log.debug("Looking for the task's data in %s, after this error: %s", folder, error)
        with chdir(folder):
            return manager.load(to_load)


def _make_manager(folder: Path, members: set[str]) -> Any:
    """Build a TaskManager that knows these members of groups. Indexing is slow, so it indexes as little as it can."""
    if not members:
        return TaskManager(include_defaults=False)
    manager = TaskManager(include_path=folder, include_defaults=False)
    if members <= set(manager.all_tasks):
        return manager
    return TaskManager(include_path=folder)


def _list_members(group: Definition) -> Iterator[str]:
    """Yield the names of a group's tasks and subgroups, at any depth."""
    members = group.get("task")
    if not isinstance(members, list):
        return
    for member in members:
        if not isinstance(member, dict):
            yield str(member)
            continue
        if "group" in member:
            yield from _list_members(member)
        yield str(defined_name(member))


@cache
def _builtin_manager() -> Any:
    return TaskManager()


def _is_hub_error(error: Exception) -> bool:
    return isinstance(error, ConnectionError | datasets.exceptions.DatasetNotFoundError) or "Hub" in str(error)


def _quote(error: Exception) -> str:
    """Return the type and the start of a library's error, for a message of ours."""
    return f"{type(error).__name__}: {first_line(error).rstrip('.'):.300}"


@contextmanager
def _silence_lm_eval() -> Iterator[None]:
    """Hide lm-eval's output. stdout is for our results, and lm-eval warns about every default that it uses."""
    logger = logging.getLogger("lm_eval")
    level = logger.level
    logger.setLevel(logging.ERROR)
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # otherwise lm-eval forks this process once per core of the node
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def _seed_generators() -> Iterator[None]:
    """Give the global random generators, which tasks use, lm-eval's seeds. Restore their state afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(0)
    np.random.seed(SEED)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
