"""Writing the measurements of each rank to `ranks/rank-N.jsonl`. docs/formats.md describes the rows.

A row is written every second at first, and every 15 seconds later on.
"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rankwise.core import files
from rankwise.watch.gpu import GpuMonitor
from rankwise.watch.host import HostMonitor
from rankwise.watch.ranks import RankState

FORMAT = 1
MIN_INTERVAL_SECONDS = 1
MAX_INTERVAL_SECONDS = 15
INTERVAL_SHARE = 1 / 30  # of the job's age
SINGLE_PROCESS_SAMPLES = 80  # a process that has joined no group after these 20 seconds is taken to work alone


class _PreviousRow(NamedTuple):
    time: float
    rank: RankState


class Telemetry:
    """Writes the files of the ranks on this node."""

    def __init__(self, folder: Path, host: HostMonitor, gpus: GpuMonitor | None) -> None:
        self._folder = folder
        self._host = host
        self._gpus = gpus
        self._started_at = time.monotonic()
        self._next_row_at = self._started_at
        self._previous: dict[int, _PreviousRow] = {}  # by pid

    def add(self, ranks: list[RankState], *, last: bool = False) -> None:
        """Write a row for each rank, if that is due. The `last` rows of an attempt are always due."""
        now = time.monotonic()
        if now < self._next_row_at and not last:
            return
        interval = INTERVAL_SHARE * (now - self._started_at)
        self._next_row_at = now + min(max(interval, MIN_INTERVAL_SECONDS), MAX_INTERVAL_SECONDS)

        for rank in ranks:
            if not last and not _is_confirmed_rank(rank):
                continue
            if rank.pid not in self._previous:
                self._append(rank, {"event": "start", "format": FORMAT, "pid": rank.pid})
            if last or not rank.gone:
                self._append(rank, self._build_row(rank, now))

    def add_stacks(self, ranks: list[RankState]) -> None:
        """Write where each rank was when the job failed."""
        for rank in ranks:
            stack = [list(frame) for frame in rank.stack]
            self._append(rank, {"event": "stack", "stack": stack, "pending": rank.pending, "error": rank.error})

    def _build_row(self, rank: RankState, now: float) -> dict[str, Any]:
        previous_time, previous = self._previous.get(rank.pid, _PreviousRow(now, rank))
        self._previous[rank.pid] = _PreviousRow(now, replace(rank))

        batches = sum(loader.batches for loader in rank.loaders)
        row: dict[str, Any] = {"host": rank.host, "collectives": rank.enqueued, "batches": batches}
        new_samples = rank.samples - previous.samples
        if new_samples:
            row["waiting"] = round((rank.waiting - previous.waiting) / new_samples, 2)
            row["loading"] = round((rank.loading - previous.loading) / new_samples, 2)
        if now > previous_time:
            row["cpu"] = round((rank.cpu_seconds - previous.cpu_seconds) / (now - previous_time), 2)
        if rank.memory:
            row["memory"] = rank.memory
            row["worker_memory"] = rank.worker_memory
            row["workers"] = rank.workers
            row["files"] = rank.files
            row["job_memory"] = self._host.job_memory
            row["memory_limit"] = self._host.limit.size
            row["shm"] = self._host.shm_bytes
        if self._gpus:
            metrics = self._gpus.sample(rank)
            if metrics:
                row["gpu"] = metrics
        return row

    def _append(self, rank: RankState, row: dict[str, Any]) -> None:
        files.append_jsonl(self._folder / f"rank-{rank.rank}.jsonl", {"time": round(time.time(), 1), **row})


def _is_confirmed_rank(rank: RankState) -> bool:
    """Tell whether a process has joined or begun to work. Before that, it may be another rank than it seems."""
    if rank.joined or rank.loaders or rank.gpu:
        return True
    return rank.samples > SINGLE_PROCESS_SAMPLES and not rank.joining
