"""Copies of the metrics for W&B and TensorBoard. Each has a thread of its own, so it can fail or hang harmlessly."""

import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from rankwise.core.console import log
from rankwise.errors import ignore
from rankwise.store import sweep as sweepdir
from rankwise.train.job import TrainPlan

Row = dict[str, Any]
MAX_WAITING_ROWS = 10_000
CLOSING_SECONDS = 20


class Tracker:
    def __init__(self, name: str, copy: Callable[[TrainPlan, Iterator[Row]], None], job: TrainPlan) -> None:
        self._name = name
        self._rows: queue.Queue[Row | None] = queue.Queue(MAX_WAITING_ROWS)
        self._thread = threading.Thread(target=self._run, args=(copy, job), daemon=True)
        self._thread.start()

    def send(self, row: Row | None) -> None:
        with ignore(queue.Full):
            self._rows.put_nowait(row)

    def close(self) -> None:
        self.send(None)
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            log.warning(f"{self._name} did not finish in {CLOSING_SECONDS} s. metrics.jsonl has the whole record.")

    def _run(self, copy: Callable[[TrainPlan, Iterator[Row]], None], job: TrainPlan) -> None:
        try:
            copy(job, iter(self._rows.get, None))
        except ModuleNotFoundError as error:
            log.warning(f"Training goes on without {self._name}: {error}. To have it, `pip install {self._name}`.")
        except Exception as error:
            log.warning(f"Training goes on without {self._name}, which failed: {error}")


def start_mirrors(job: TrainPlan) -> list[Tracker]:
    wanted = [("wandb", _to_wandb, job.config.log.wandb), ("tensorboard", _to_tensorboard, job.config.log.tensorboard)]
    return [Tracker(name, copy, job) for name, copy, is_on in wanted if is_on]


def _numbers(row: Row) -> dict[str, float]:
    return {key: float(value) for key, value in row.items() if key != "step"}


def _to_wandb(job: TrainPlan, rows: Iterator[Row]) -> None:
    import wandb

    entity, _, project = str(job.config.log.wandb).rpartition("/")
    folder = job.run.path.resolve()
    run = wandb.init(
        entity=entity or None,
        project=project,
        id=job.run_id,
        resume="allow",
        name=folder.name,
        group=folder.parent.name if (folder.parent / sweepdir.FILE).is_file() else None,
        dir=job.run.path,
        config=job.config.model_dump(),
        allow_val_change=True,
        settings=wandb.Settings(console="off", silent=True),
    )
    for row in rows:
        if row["step"] >= run.step:  # after a rollback, the server already has the first few
            run.log(_numbers(row), step=row["step"], commit=True)
    run.finish()


def _to_tensorboard(job: TrainPlan, rows: Iterator[Row]) -> None:
    import tensorboard  # noqa: F401  (torch hides its absence behind another error)
    from torch.utils.tensorboard import SummaryWriter

    first = job.resume.step + 1 if job.resume else 1
    with SummaryWriter(job.run.path / "tensorboard", purge_step=first, flush_secs=10) as writer:
        for row in rows:
            for key, value in _numbers(row).items():
                writer.add_scalar(key, value, row["step"])
