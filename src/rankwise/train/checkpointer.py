"""Writing checkpoints while training goes on. The loop waits only for a copy of this rank's part to host memory."""

import errno
import os
import shutil
import threading
import time
from collections.abc import Mapping
from typing import Self

from safetensors import SafetensorError
from safetensors.torch import save_file

from rankwise.core import files
from rankwise.errors import JobFailed, fault, ignore
from rankwise.model.weights import Rows
from rankwise.store.checkpoints import Part
from rankwise.store.events import CheckpointEvent
from rankwise.store.run import RunFolder
from rankwise.train.distributed import Communicator
from rankwise.train.parallel import Mesh
from rankwise.verdict import CauseId

LAST_SAVE_SECONDS = 300


class Checkpointer:
    """`save` and `wait` are collective. A failure on any rank is raised by the next of them, on every rank."""

    def __init__(self, run: RunFolder, keep: int, grid: Mesh, world: Communicator) -> None:
        self._run, self._checkpoints, self._keep, self._grid = run, run.checkpoints, keep, grid
        self._world = world.for_thread()
        self._thread: threading.Thread | None = None
        self._began = 0.0
        self.failure: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """A save that is under way holds good weights, so it may finish even if training has failed since."""
        if error is None:
            self.wait()
        elif self._thread:
            self._thread.join(LAST_SAVE_SECONDS)

    def save(self, step: int, state: Mapping[str, Rows]) -> None:
        self.wait()
        self._began = time.monotonic()
        copy = {name: Rows(state[name].local.to("cpu", copy=True), state[name].start) for name in self._share(state)}
        # A daemon, so that a rank that fails can exit while this waits for the others.
        self._thread = threading.Thread(target=self._save, args=(step, copy), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        if self.failure:
            raise self.failure

    def _share(self, state: Mapping[str, Rows]) -> list[str]:
        """Replicas hold the same rows, so they take turns. What is not cut at all is written by the first shard."""
        grid = self._grid
        names = [name for name, rows in state.items() if len(rows.local)]
        if grid.shard > 0:
            names = [name for name in names if not state[name].on_every_shard]
        return sorted(names, key=lambda name: -state[name].local.numel())[grid.replica :: grid.replicas]

    def _save(self, step: int, tensors: dict[str, Rows]) -> None:
        try:
            parts = self._world.gather(self._write(step, tensors))
            tensors.clear()
            if problem := self._world.broadcast(self._commit(step, parts) if parts else None):
                self.failure = problem
        except Exception as error:  # most likely another rank has died
            self.failure = error

    def _write(self, step: int, tensors: dict[str, Rows]) -> Part | JobFailed:
        """This rank's part, or what went wrong."""
        for name, rows in tensors.items():
            if not all(extreme.isfinite() for extreme in rows.local.aminmax()):
                summary = f"Step {step} was not saved: {name} is not finite, so the run has diverged."
                return fault(CauseId.LOSS_DIVERGED, summary, "Start a new run with lower learning rates.")
        path = self._checkpoints.partial(step) / f"rank-{self._world.rank:05}.safetensors"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file({name: rows.local for name, rows in tensors.items()}, path)
            path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask
            files.sync(path)
            rows_held = {name: (rows.start, rows.stop) for name, rows in tensors.items()}
            return Part(path.name, path.stat().st_size, files.sha256(path), rows_held)
        except (OSError, SafetensorError) as error:
            return self._disk_problem(step, error)

    def _commit(self, step: int, results: list[Part | JobFailed]) -> JobFailed | None:
        problem = next((result for result in results if isinstance(result, JobFailed)), None)
        if problem is None:
            try:
                self._checkpoints.commit(step, [result for result in results if isinstance(result, Part)])
            except OSError as error:
                problem = self._disk_problem(step, error)
        if problem:
            shutil.rmtree(self._checkpoints.partial(step), ignore_errors=True)
        else:
            with ignore(OSError):  # one checkpoint too many does no harm, and the next save tries again
                self._checkpoints.prune(self._keep)
            with ignore(OSError):
                self._run.record(CheckpointEvent(step=step, seconds=round(time.monotonic() - self._began, 2)))
        return problem

    def _disk_problem(self, step: int, error: Exception) -> JobFailed:
        """safetensors gives only the text of the error. Others than a full disk may be a file server's bad minute."""
        full = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        return fault(
            CauseId.DISK_FULL if full else CauseId.UNKNOWN,
            f"Step {step} was not saved: writing to {self._checkpoints.folder} failed ({error}).",
            f"If the disk or the quota is full, free some space: saving needs room for {self._keep + 1} checkpoints "
            "(checkpoint.keep, and the new one).",
        )
