"""Copies of the metrics for W&B and TensorBoard. Each has a thread, so training continues if it fails or hangs."""

import os
import queue
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rankwise.core import redact
from rankwise.core.console import log
from rankwise.errors import first_line, ignore
from rankwise.store import sweep
from rankwise.train.job import TrainPlan

MAX_WAITING_ROWS = 10_000
CLOSING_SECONDS = 20
WANDB_CONNECT_SECONDS = 30  # then the run is recorded offline
# W&B shows a run's state by its exit code. It uses 255 itself after Ctrl-C.
WANDB_FINISHED = 0
WANDB_FAILED = 1
WANDB_INTERRUPTED = 255

MetricsRow = dict[str, Any]  # one line of metrics.jsonl


@dataclass
class Ending:
    """How training ended. This is known once the last row has been read."""

    has_failed: bool = False


RowWriter = Callable[[TrainPlan, Iterator[MetricsRow], Ending], None]


class Tracker:
    """A thread that passes rows of metrics to `write_rows`. `name` is the package that it needs."""

    def __init__(self, name: str, write_rows: RowWriter, plan: TrainPlan) -> None:
        self._name = name
        self._ending = Ending()
        self._rows: queue.Queue[MetricsRow | None] = queue.Queue(MAX_WAITING_ROWS)  # None marks the end
        self._thread = threading.Thread(target=self._run, args=(write_rows, plan), daemon=True)
        self._thread.start()

    def send(self, row: MetricsRow) -> None:
        """Queue a row without waiting. It is dropped if the thread is too far behind."""
        with ignore(queue.Full):
            self._rows.put_nowait(row)

    def close(self, *, has_failed: bool = False) -> None:
        """Give the thread a limited time to write the remaining rows."""
        self._ending.has_failed = has_failed
        with ignore(queue.Full):
            self._rows.put_nowait(None)
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            log.warning(f"{self._name} did not finish in {CLOSING_SECONDS} s. metrics.jsonl has all the metrics.")

    def _run(self, write_rows: RowWriter, plan: TrainPlan) -> None:
        name = self._name
        try:
            write_rows(plan, iter(self._rows.get, None), self._ending)
        except ModuleNotFoundError as error:
            log.warning(f"Training continues without {name}: {error}. To use it, run `pip install {name}`.")
        except Exception as error:
            log.warning(f"Training continues without {name}, which failed: {error}")


def start_trackers(plan: TrainPlan) -> list[Tracker]:
    """Start the trackers that the settings ask for."""
    trackers = []
    if plan.config.log.wandb:
        trackers.append(Tracker("wandb", _write_to_wandb, plan))
    if plan.config.log.tensorboard:
        trackers.append(Tracker("tensorboard", _write_to_tensorboard, plan))
    return trackers


def _write_to_wandb(plan: TrainPlan, rows: Iterator[MetricsRow], ending: Ending) -> None:
    run = _start_wandb_or_go_offline(plan)
    step = plan.start_step
    for row in rows:
        step = row["step"]
        if step >= run.step:  # after a rollback, the server already has the first few
            run.log(_scalars(row), step=step, commit=True)
    if ending.has_failed:
        run.finish(WANDB_FAILED)
    elif step < plan.config.steps:
        run.finish(WANDB_INTERRUPTED)
    else:
        run.finish(WANDB_FINISHED)


def _start_wandb_or_go_offline(plan: TrainPlan) -> Any:
    """Start the W&B run. Record it on the disk if the server cannot be reached, or the user is not logged in."""
    import wandb

    try:
        return _start_wandb(plan)
    except (wandb.errors.CommError, wandb.errors.UsageError) as error:
        wandb.teardown()  # or its service would say that the run's id is in use
        run = _start_wandb(plan, mode="offline")  # a mistake in the settings is raised again here
        folder = shlex.quote(str(plan.run.path))
        log.warning(
            f"W&B records this run offline, because it could not connect: {first_line(error).rstrip('.')}. "
            f"To upload the run, use `wandb sync {folder}/wandb/offline-run-*` on a machine with internet."
        )
        return run


def _start_wandb(plan: TrainPlan, **options: Any) -> Any:
    import wandb

    entity, _, project = str(plan.config.log.wandb).rpartition("/")
    folder = plan.run.path.resolve()
    is_trial = (folder.parent / sweep.FILE).is_file()
    config = plan.run.manifest().config  # with the user's paths, and not those of the run's copies
    has_secret = bool(redact.find(repr(sys.argv)))  # W&B's metadata include the command line
    settings = wandb.Settings(console="off", silent=True, x_disable_meta=has_secret)
    if "WANDB_INIT_TIMEOUT" not in os.environ:
        settings.init_timeout = WANDB_CONNECT_SECONDS
    return wandb.init(
        entity=entity or None,
        project=project,
        id=plan.run_id,
        resume="allow",
        name=folder.name,
        group=folder.parent.name if is_trial else None,
        dir=plan.run.path,
        config=redact.without_in(config.model_dump()),
        allow_val_change=True,
        settings=settings,
        **options,
    )


def _write_to_tensorboard(plan: TrainPlan, rows: Iterator[MetricsRow], _ending: Ending) -> None:
    import tensorboard  # noqa: F401  (torch hides its absence behind another error)
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(plan.run.path / "tensorboard", purge_step=plan.start_step + 1, flush_secs=10) as writer:
        for row in rows:
            for key, value in _scalars(row).items():
                writer.add_scalar(key, value, row["step"])


def _scalars(row: MetricsRow) -> dict[str, float]:
    return {key: float(value) for key, value in row.items() if key != "step"}
