"""What the steps measured: metrics.jsonl, its mirrors and the progress line. Only rank 0 writes.

Reading a result makes the host wait for the device, so results are collected and read several steps at a time.
"""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from rankwise.core import files
from rankwise.core.console import Progress, format_clock, format_count, log
from rankwise.errors import JobFailed, fault
from rankwise.train.job import TrainPlan
from rankwise.train.optim import schedule
from rankwise.train.trackers import Tracker, start_mirrors
from rankwise.verdict import CauseId

MAX_UNREAD_STEPS = 10
UNREAD_SECONDS = 0.5  # of work at the peak rate: after this much, waiting once costs next to nothing


class MetricsLog:
    def __init__(self, job: TrainPlan, start: int, peak_flops: float, writes: bool) -> None:
        self._job, self._writes, self._start = job, writes, start
        self._flops_share = job.shape.flops_per_token(job.config.data.seq_len) / peak_flops
        step_seconds = job.config.tokens_per_step * self._flops_share
        self._read_every = min(MAX_UNREAD_STEPS, math.ceil(UNREAD_SECONDS / step_seconds))  # the same on all ranks
        self._unread: dict[int, Tensor] = {}
        self._timed = (start, time.perf_counter())  # the step and the time at the last reading
        self._since_row = (0, 0.0)  # steps and seconds
        self._row: dict[str, Any] = {}
        self._val_loss: float | None = None
        self._mirrors: list[Tracker] = []
        self._closing = ExitStack()
        self.skipped_in_a_row = self._wild_in_a_row = 0

    def __enter__(self) -> Self:
        if self._writes:
            self._mirrors = start_mirrors(self._job)
            for mirror in self._mirrors:
                self._closing.callback(mirror.close)
            self._progress = self._closing.enter_context(Progress(self._job.config.steps, self._start))
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def add(self, step: int, result: Tensor) -> None:
        """Keep a step's [loss, gradient norm] for the next reading."""
        self._unread[step] = result

    @property
    def is_reading_due(self) -> bool:
        return len(self._unread) >= self._read_every

    def read(self) -> None:
        """Wait for the device once, and read the results so far.

        Raises, on all ranks alike, once too many steps were skipped.
        """
        results = dict(zip(self._unread, torch.stack(list(self._unread.values())).tolist(), strict=True))
        step = max(self._unread)
        self._unread.clear()
        steps, seconds = step - self._timed[0], time.perf_counter() - self._timed[1]
        self._timed = (step, self._timed[1] + seconds)
        self._since_row = (self._since_row[0] + steps, self._since_row[1] + seconds)
        speed = self._since_row[0] * self._job.config.tokens_per_step / self._since_row[1]
        for read_step, (loss, norm) in results.items():
            self._row = self._make_row(read_step, loss, norm, speed)
            self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
            if self.skipped_in_a_row:
                self._note_skip(read_step, is_newest=read_step == step)
            else:
                self._note_loss(read_step, loss)

    def show(self) -> None:
        """Put the step that was read last on the progress line, without logging it."""
        if self._writes:
            self._progress.update(self._row["step"], self._line())

    def write(self, val_loss: float | None = None) -> None:
        """Log the step that was read last."""
        if val_loss is not None:
            self._row["val_loss"] = self._val_loss = val_loss
        self._since_row = (0, 0.0)
        if self._writes:
            files.append_jsonl(self._job.run.metrics_file, self._row)
            for mirror in self._mirrors:
                mirror.send(self._row)
            keep = val_loss is not None or self._row["step"] in (1, self._job.config.steps)
            self._progress.update(self._row["step"], self._line(), keep=keep)

    def sync(self) -> None:
        """Before a checkpoint: no step that it covers may go missing from the record."""
        if self._writes:
            files.sync(self._job.run.metrics_file)

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Leave this out of tokens/s."""
        start = time.perf_counter()
        yield
        self._timed = (self._timed[0], self._timed[1] + time.perf_counter() - start)

    def _make_row(self, step: int, loss: float, norm: float, speed: float) -> dict[str, Any]:
        config = self._job.config
        return {
            "step": step,
            "loss": loss,
            "lr": config.optim.lr * schedule(config.optim, step, config.steps),
            "grad_norm": norm,
            "tokens": step * config.tokens_per_step,
            "tokens_per_s": round(speed, 1),
            "mfu": round(speed * self._flops_share, 4),
            "time": round(time.time(), 3),
        } | ({} if math.isfinite(norm) else {"skipped": True})

    def _note_skip(self, step: int, *, is_newest: bool) -> None:
        config, count = self._job.config, self.skipped_in_a_row
        diverged = count >= config.train.max_skips or (step == config.steps and count > 1)
        if count == 1:
            log.warning(f"Step {step} was skipped: its loss or gradient is not finite.")
        if diverged or not is_newest:  # the loop writes the newest step's row itself
            self.write()
        if diverged:
            what = f"the loss or gradient was not finite in {count} steps in a row, up to step {step}"
            raise self._divergence(f"{what}. None of them was applied")

    def _note_loss(self, step: int, loss: float) -> None:
        """Norms can keep a ruined model finite. A spike that recovers stays near the loss of guessing, or below."""
        guessing = math.log(self._job.shape.vocab)
        self._wild_in_a_row = self._wild_in_a_row + 1 if loss > guessing + max(guessing, 3) else 0
        if self._wild_in_a_row >= 2 * self._job.config.train.max_skips:
            self.write()
            what = f"for {self._wild_in_a_row} steps, up to step {step}, the loss was over twice that of guessing"
            raise self._divergence(what)

    def _divergence(self, what: str) -> JobFailed:
        rates = "optim.muon_lr and optim.lr" if self._job.config.optim.name == "muon" else "optim.lr"
        fix = f"Start a new run with lower {rates}, or a longer optim.warmup."
        return fault(CauseId.LOSS_DIVERGED, f"The run has diverged: {what}.", fix)

    def _line(self) -> str:
        row, config = self._row, self._job.config
        left = (config.steps - row["step"]) * config.tokens_per_step / max(row["tokens_per_s"], 1e-9)
        val = "" if self._val_loss is None else f"  val {self._val_loss:.3f}"
        return (
            f"step {row['step']}/{config.steps}  loss {row['loss']:.3f}{val}  "
            f"{format_count(row['tokens_per_s'])} tok/s  MFU {row['mfu']:.0%}  {format_clock(left)} left"
        )
