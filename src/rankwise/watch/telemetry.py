"""Writing `ranks/rank-N.jsonl`: a row every second at first and every 15 in the long run, so a week is about 20 MB."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankwise.core import files
from rankwise.watch.gpu import Gpus
from rankwise.watch.host import Host
from rankwise.watch.ranks import RankState

FORMAT = 1
SHORTEST_SECONDS, LONGEST_SECONDS = 1, 15


class Telemetry:
    def __init__(self, folder: Path, host: Host, gpus: Gpus | None) -> None:
        self._folder, self._host, self._gpus = folder, host, gpus
        self._started = self._due = time.monotonic()
        self._before: dict[int, tuple[float, RankState]] = {}  # by pid

    def add(self, ranks: list[RankState], *, last: bool = False) -> None:
        now = time.monotonic()
        if now < self._due and not last:
            return
        self._due = now + min(max((now - self._started) / 30, SHORTEST_SECONDS), LONGEST_SECONDS)
        # Until it has joined or begun to work, a process may not be the rank that it seems, or may be none.
        for rank in [rank for rank in ranks if rank.joined or rank.loaders or rank.gpu or last or _is_alone(rank)]:
            if rank.pid not in self._before:
                self._append(rank, {"event": "start", "format": FORMAT, "pid": rank.pid})
            if not rank.gone or last:
                self._append(rank, self._row(rank, now))

    def add_stacks(self, ranks: list[RankState]) -> None:
        for rank in ranks:
            stack = [list(frame) for frame in rank.stack]
            self._append(rank, {"event": "stack", "stack": stack, "pending": rank.pending, "error": rank.error})

    def _row(self, rank: RankState, now: float) -> dict[str, Any]:
        then, before = self._before.get(rank.pid, (now, rank))
        self._before[rank.pid] = (now, replace(rank))
        batches = sum(each.batches for each in rank.loaders)
        row: dict[str, Any] = {"host": rank.host, "collectives": rank.enqueued, "batches": batches}
        if samples := rank.samples - before.samples:
            row["waiting"] = round((rank.waiting - before.waiting) / samples, 2)
            row["loading"] = round((rank.loading - before.loading) / samples, 2)
        if now > then:
            row["cpu"] = round((rank.cpu_seconds - before.cpu_seconds) / (now - then), 2)
        if rank.memory:
            row |= {name: getattr(rank, name) for name in ("memory", "worker_memory", "workers", "files")}
            row |= {"job_memory": self._host.total, "memory_limit": self._host.limit.size, "shm": self._host.shm}
        if self._gpus and (gpu := self._gpus.sample(rank)):
            row["gpu"] = gpu
        return row

    def _append(self, rank: RankState, row: dict[str, Any]) -> None:
        files.append_jsonl(self._folder / f"rank-{rank.rank}.jsonl", {"time": round(time.time(), 1), **row})


def _is_alone(rank: RankState) -> bool:
    """Twenty seconds without joining anybody."""
    return rank.samples > 80 and not rank.joining
