"""What the steps measured: metrics.jsonl, the trackers and the progress line. Only rank 0 writes.

Reading a result makes the host wait for the device, so results are collected and read several steps at a time.
"""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

import torch
from torch import Tensor

from rankwise.core import files
from rankwise.core.console import Progress, format_clock, format_count, log
from rankwise.data.chat_data import ChatData
from rankwise.errors import JobFailed, fault
from rankwise.model.measured import MeasuredModel
from rankwise.store.run_manifest import count_tokens
from rankwise.train.job import TrainPlan
from rankwise.train.optim import find_optimizer
from rankwise.train.schedule import schedule
from rankwise.train.trackers import MetricsRow, Tracker, start_trackers
from rankwise.verdict import CauseId

# The keys of metrics.jsonl. The figures of a user's loss need other names.
ROW_KEYS: tuple[str, ...] = (
    "step",
    "loss",
    "val_loss",
    "lr",
    "grad_norm",
    "tokens",
    "tokens_per_s",
    "mfu",
    "time",
    "skipped",
)
ROW_KEYS += ("trained_tokens",)  # only with chats
MAX_UNREAD_STEPS = 10
UNREAD_SECONDS = 0.5  # of work at the peak rate: after this much, waiting once costs next to nothing
MIN_LOSS_MARGIN = 3  # above the loss of guessing, for tiny vocabularies, in which twice that loss is still small


class _StepTimer:
    """Measures the speed of the steps since the last logged row."""

    def __init__(self) -> None:
        self._lap_start = time.perf_counter()
        self._steps = 0
        self._seconds = 0.0

    def lap(self, steps: int) -> float:
        """Add the time since the last call, in which `steps` steps were taken. Return the steps per second."""
        now = time.perf_counter()
        self._steps += steps
        self._seconds += now - self._lap_start
        self._lap_start = now
        return self._steps / self._seconds

    def leave_out(self, seconds: float) -> None:
        self._lap_start += seconds

    def reset(self) -> None:
        self._steps = 0
        self._seconds = 0.0


class MetricsLog:
    """Collects the results of the steps, logs them, and notices when the run has diverged."""

    def __init__(self, plan: TrainPlan, peak_flops: float, *, is_writer: bool) -> None:
        self._plan = plan
        self._config = plan.config
        self._is_writer = is_writer
        self._trackers: list[Tracker] = []
        self._exit_stack = ExitStack()

        # The interval between readings must be the same on all ranks, so it comes from the peak rate, not from a clock.
        self._peak_seconds_per_token = plan.shape.flops_per_token(plan.config.data.seq_len) / peak_flops
        peak_seconds_per_step = plan.config.tokens_per_step * self._peak_seconds_per_token
        self._read_every = min(MAX_UNREAD_STEPS, math.ceil(UNREAD_SECONDS / peak_seconds_per_step))
        self._unread: dict[int, Tensor] = {}
        self._timer = _StepTimer()

        self._row: MetricsRow = {}  # of the step that was read last
        self._figure_names = plan.shape.figures if isinstance(plan.shape, MeasuredModel) else ()
        self._val_loss: float | None = None
        self._loss_limit: float | None = None
        self._consecutive_skips = 0
        self._consecutive_high_losses = 0

    def __enter__(self) -> Self:
        if self._is_writer:
            self._trackers = start_trackers(self._plan)
            self._progress = self._exit_stack.enter_context(Progress(self._config.steps, self._plan.start_step))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._exit_stack.close()
        for tracker in self._trackers:
            tracker.close(has_failed=kind is not None and kind is not KeyboardInterrupt)

    @property
    def is_reading_due(self) -> bool:
        return len(self._unread) >= self._read_every

    @property
    def was_skipped(self) -> bool:
        """Whether the step that was read last was skipped."""
        return self._consecutive_skips > 0

    def add(self, step: int, result: Tensor) -> None:
        """Keep a step's [loss, gradient norm, *figures], which for chats ends with its trained tokens."""
        self._unread[step] = result

    def read(self) -> None:
        """Wait for the device once, and read the results so far. Raise JobFailed on all ranks if the run diverged."""
        steps = list(self._unread)
        results = torch.stack(list(self._unread.values())).tolist()
        self._unread.clear()
        tokens_per_second = self._timer.lap(len(steps)) * self._config.tokens_per_step
        for step, (loss, norm, *figures) in zip(steps, results, strict=True):
            self._row = self._make_row(step, loss, norm, tokens_per_second)
            if isinstance(self._plan.train, ChatData):
                self._row["trained_tokens"] = round(figures.pop())
            self._row.update(zip(self._figure_names, figures, strict=True))
            if math.isfinite(norm):
                self._consecutive_skips = 0
                self._check_loss(step, loss)
            else:
                self._consecutive_skips += 1
                self._handle_skip(step, is_newest=step == steps[-1])

    def show(self) -> None:
        """Put the step that was read last on the progress line, without logging it."""
        if self._is_writer:
            self._progress.update(self._row["step"], self._format_progress())

    def write(self, val_loss: float | None = None) -> None:
        """Log the step that was read last."""
        if val_loss is not None:
            self._row["val_loss"] = val_loss
            self._val_loss = val_loss
        self._timer.reset()
        if not self._is_writer:
            return
        files.append_jsonl(self._plan.run.metrics_file, self._row)
        for tracker in self._trackers:
            tracker.send(self._row)
        step = self._row["step"]
        stays_on_screen = val_loss is not None or step in (1, self._config.steps)
        self._progress.update(step, self._format_progress(), keep=stays_on_screen)

    def sync(self) -> None:
        """Write metrics.jsonl through to the disk, so that it has every step that the next checkpoint covers."""
        if self._is_writer:
            files.sync(self._plan.run.metrics_file)

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Leave the time of this block out of tokens/s."""
        start = time.perf_counter()
        yield
        self._timer.leave_out(time.perf_counter() - start)

    def _make_row(self, step: int, loss: float, norm: float, tokens_per_second: float) -> MetricsRow:
        config = self._config
        row = {
            "step": step,
            "loss": loss,
            "lr": config.optim.lr * schedule(config.optim, step, config.steps),
            "grad_norm": norm,
            "tokens": count_tokens(config, self._plan.fork, step),
            "tokens_per_s": round(tokens_per_second, 1),
            "mfu": round(tokens_per_second * self._peak_seconds_per_token, 4),
            "time": round(time.time(), 3),
        }
        if not math.isfinite(norm):
            row["skipped"] = True
        return row

    def _handle_skip(self, step: int, *, is_newest: bool) -> None:
        """Log a skipped step. End the run after too many in a row, or if its last two steps were skipped."""
        count = self._consecutive_skips
        if count == 1:
            log.warning(f"Step {step} was skipped: its loss or gradient is not finite.")
        ends_with_skips = step == self._config.steps and count > 1
        if count >= self._config.train.max_skips or ends_with_skips:
            self.write()
            raise self._divergence_error(
                f"the loss or gradient was not finite in {count} steps in a row, up to step {step}. "
                "None of them was applied"
            )
        if not is_newest:  # the loop writes the newest step's row itself
            self.write()

    def _check_loss(self, step: int, loss: float) -> None:
        """End the run if its loss stays far above that of guessing.

        Norm layers can keep a ruined model's loss finite. A spike that recovers stays near that of guessing, or below.
        """
        if self._loss_limit is None:
            self._loss_limit = self._choose_loss_limit(first_loss=loss)
        if loss > self._loss_limit:
            self._consecutive_high_losses += 1
        else:
            self._consecutive_high_losses = 0
        count = self._consecutive_high_losses
        if count >= 2 * self._config.train.max_skips:
            self.write()
            raise self._divergence_error(
                f"for {count} steps, up to step {step}, the loss was over twice that of guessing"
            )

    def _choose_loss_limit(self, first_loss: float) -> float:
        guessing_loss = math.log(self._plan.shape.vocab)
        limit = guessing_loss + max(guessing_loss, MIN_LOSS_MARGIN)
        if self._config.model.is_builtin and not self._config.train.loss:
            return limit
        return max(limit, 2 * first_loss)  # a user's model or loss may start anywhere

    def _divergence_error(self, reason: str) -> JobFailed:
        lr_keys = find_optimizer(self._config.optim).lr_keys
        fix = f"Start a new run with lower {' and '.join(lr_keys)}, or a longer optim.warmup."
        return fault(CauseId.LOSS_DIVERGED, f"The run has diverged: {reason}.", fix)

    def _format_progress(self) -> str:
        row = self._row
        tokens_left = (self._config.steps - row["step"]) * self._config.tokens_per_step
        seconds_left = tokens_left / max(row["tokens_per_s"], 1e-9)
        parts = [f"step {row['step']}/{self._config.steps}", f"loss {row['loss']:.3f}"]
        if self._val_loss is not None:
            parts.append(f"val {self._val_loss:.3f}")
        parts.append(f"{format_count(row['tokens_per_s'])} tok/s")
        parts.append(f"MFU {row['mfu']:.0%}")
        parts.append(f"{format_clock(seconds_left)} left")
        return "  ".join(parts)
