"""Writing checkpoints while training continues. The loop waits only for a copy of this rank's part to host memory."""

import os
import shutil
import threading
import time
from collections.abc import Mapping
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from rankwise.core import files
from rankwise.errors import JobFailed, fault, ignore
from rankwise.model.parent import drop_copy_unless_frozen
from rankwise.model.weights import Rows
from rankwise.store.checkpoints import RankFile
from rankwise.store.events import CheckpointEvent
from rankwise.store.run import RunFolder
from rankwise.train.distributed import Communicator
from rankwise.train.job import DISK_FULL_ERRNOS
from rankwise.train.parallel import Mesh
from rankwise.verdict import CauseId

LAST_SAVE_SECONDS = 300  # after training has failed, the time that a save gets to finish


class Checkpointer:
    """Each rank writes one file, and rank 0 then commits the files as a checkpoint.

    `save` and `wait` are collective. After a failure on any rank, the next of them raises it on every rank.
    """

    def __init__(
        self, run: RunFolder, keep: int, mesh: Mesh, world: Communicator, keep_every: int | None = None
    ) -> None:
        self._run = run
        self._checkpoints = run.checkpoints
        self._keep = keep
        self._keep_every = keep_every
        self._mesh = mesh
        self._world = world.for_thread()
        self._thread: threading.Thread | None = None
        self._start_time = time.monotonic()  # of the last save, or else of this attempt
        self.failure: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """Let a save finish. It holds good weights, even if training has failed since it began."""
        if error is None:
            self.wait()
        elif self._thread:
            self._thread.join(LAST_SAVE_SECONDS)

    @property
    def minutes_since_save(self) -> float:
        """The time since the last save began. It is 0 during a save, so that a slow disk cannot hold up each step."""
        if self._thread and self._thread.is_alive():
            return 0.0
        return (time.monotonic() - self._start_time) / 60

    def save(self, step: int, state: Mapping[str, Rows]) -> None:
        """Copy this rank's part of the state to host memory, and start a thread that writes it."""
        self.wait()
        self._start_time = time.monotonic()
        copies = {}
        for name in self._names_to_write(state):
            rows = state[name]
            copy = rows.local.to("cpu", copy=True, memory_format=torch.contiguous_format)
            copies[name] = rows._replace(local=copy)
        # The thread is a daemon, so that a rank that fails can exit while the thread waits for the other ranks.
        self._thread = threading.Thread(target=self._save_in_background, args=(step, copies), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Wait until the last save has ended, and raise its failure if it had one."""
        if self._thread:
            self._thread.join()
        if self.failure:
            raise self.failure

    def _names_to_write(self, state: Mapping[str, Rows]) -> list[str]:
        """Choose the tensors whose local rows this rank writes."""
        mesh = self._mesh
        names = [name for name, rows in state.items() if len(rows.local) > 0]
        if mesh.shard > 0:  # the first shard writes the tensors that are not split at all
            names = [name for name in names if not state[name].on_every_shard]
        # Replicas hold the same rows, so they take turns, from the largest tensor to the smallest.
        names.sort(key=lambda name: -state[name].local.numel())
        return names[mesh.replica :: mesh.replicas]

    def _save_in_background(self, step: int, tensors: dict[str, Rows]) -> None:
        try:
            results = self._world.gather(self._write_part(step, tensors))
            tensors.clear()  # this frees the host memory
            failure = None
            if self._world.rank == 0:
                failure = self._finish(step, results)
            self.failure = self._world.broadcast(failure)
        except Exception as error:  # most likely another rank has died
            self.failure = error

    def _write_part(self, step: int, tensors: dict[str, Rows]) -> RankFile | JobFailed:
        """Write this rank's file. Return a failure instead of raising it, because all ranks must learn of it."""
        for name, rows in tensors.items():
            if not rows.may_be_infinite and not _is_finite(rows.local):
                summary = f"Step {step} was not saved: {name} is not finite, so the run has diverged."
                return fault(CauseId.LOSS_DIVERGED, summary, "Start a new run with lower learning rates.")
        path = self._checkpoints.partial(step) / f"rank-{self._world.rank:05}.safetensors"
        row_ranges = {name: (rows.start, rows.stop) for name, rows in tensors.items()}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file({name: rows.local for name, rows in tensors.items()}, path)
            path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes the file private, whatever the umask
            files.sync(path)
            return RankFile(path.name, path.stat().st_size, files.sha256(path), row_ranges)
        except (OSError, SafetensorError) as error:
            return self._disk_failure(step, error)

    def _finish(self, step: int, results: list[RankFile | JobFailed]) -> JobFailed | None:
        """Commit the checkpoint and remove old ones. After a failure, remove the new files and return that failure."""
        failure = self._commit(step, results)
        if failure:
            shutil.rmtree(self._checkpoints.partial(step), ignore_errors=True)
            return failure
        with ignore(OSError):  # one checkpoint too many does no harm, and the next save tries again
            self._checkpoints.prune(self._keep, self._keep_every)
            drop_copy_unless_frozen(self._run)
        seconds = round(time.monotonic() - self._start_time, 2)
        with ignore(OSError):
            self._run.record(CheckpointEvent(step=step, seconds=seconds))
        return None

    def _commit(self, step: int, results: list[RankFile | JobFailed]) -> JobFailed | None:
        parts = []
        for result in results:
            if isinstance(result, JobFailed):
                return result
            parts.append(result)
        try:
            self._checkpoints.commit(step, parts)
        except OSError as error:
            return self._disk_failure(step, error)
        return None

    def _disk_failure(self, step: int, error: Exception) -> JobFailed:
        # Any error but a full disk may be a short fault of the file server. An unknown cause allows a restart.
        cause = CauseId.DISK_FULL if _is_disk_full(error) else CauseId.UNKNOWN
        summary = f"Step {step} was not saved: writing to {self._checkpoints.folder} failed ({error})."
        fix = (
            f"If the disk or the quota is full, free some space: saving needs room for {self._keep + 1} checkpoints "
            "(checkpoint.keep, and the new one)."
        )
        if self._keep_every:
            fix += " Those of checkpoint.keep_every come on top of that."
        return fault(cause, summary, fix)


def _is_finite(tensor: Tensor) -> bool:
    """Tell whether all values are finite. Checking only the two extremes needs no second tensor of this size."""
    return all(extreme.isfinite() for extreme in tensor.aminmax())


def _is_disk_full(error: Exception) -> bool:
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in DISK_FULL_ERRNOS
    # safetensors gives only the operating system's text for the error.
    return any(os.strerror(code) in str(error) for code in DISK_FULL_ERRNOS)
