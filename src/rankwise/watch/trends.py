"""What shows only over time: memory that keeps growing, and a rank that is always the last."""

import math
import os
import statistics
import time
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from rankwise.core.console import format_bytes, format_duration
from rankwise.watch.ranks import RankState

Part = tuple[int, bool]  # a rank, and whether it is its workers rather than its own process

SHORTEST_SECONDS = 8
SEGMENTS = 5
FORESIGHT = 30  # a trend is carried no further than this many times as long as it was seen
KEPT = 600
STRAGGLER_GAP = 0.25  # of all time


class _Reading(NamedTuple):
    time: float
    total: int
    parts: dict[Part, int]


class MemoryTrend:
    """A leak raises the low-water mark in every stretch of time. A cache levels off, and a checkpoint is a spike."""

    def __init__(self) -> None:
        self._readings: list[_Reading] = []
        self._promised = math.inf

    def add(self, now: float, total: int, parts: dict[Part, int], limit: int) -> str | None:
        """A warning when the limit comes in sight, and again each time that the wait has shrunk to a third."""
        if not self._readings or now - self._readings[-1].time >= (now - self._readings[0].time) / KEPT:
            self._readings.append(_Reading(now, total, parts))
        if len(self._readings) > 2 * KEPT:
            del self._readings[1:KEPT:2]
        age = now - self._readings[0].time
        spans = (age * 0.8 / 4**power for power in range(4))  # a leak may begin late
        for span in (span for span in spans if span >= SHORTEST_SECONDS):
            if lows := self._steady_rise(now, span):
                rate = (lows[-1].total - lows[0].total) / (lows[-1].time - lows[0].time)
                left = max(0, limit - total) / rate
                if left <= min(FORESIGHT * span, self._promised / 3, _seconds_to_time_limit()):
                    self._promised = left if left > SHORTEST_SECONDS else -1
                    where = _where(lows[0], lows[-1])
                    growth = format_bytes(rate * 3600)
                    return f"host memory grows {growth}/h{where}; limit in about {format_duration(left)}"
        return None

    def _steady_rise(self, now: float, span: float) -> list[_Reading] | None:
        segments: list[list[_Reading]] = [[] for _ in range(SEGMENTS)]
        for reading in self._readings:
            if now - reading.time < span:
                segments[-1 - int((now - reading.time) / span * SEGMENTS)].append(reading)
        if not all(segments):
            return None
        lows = [min(segment, key=lambda reading: reading.total) for segment in segments]
        rises = [after.total - before.total for before, after in pairwise(lows)]
        return lows if min(rises) > max(0, statistics.mean(rises) / 3) else None


def _where(first: _Reading, last: _Reading) -> str:
    growth = {part: size - first.parts.get(part, 0) for part, size in last.parts.items()}
    most = 0.6 * (last.total - first.total)
    for (rank, workers), grown in growth.items():
        if grown > most:
            return f", in rank {rank}'s {'loader workers' if workers else 'own process'}"
    for kind, name in ((True, "loader workers"), (False, "own processes")):
        if sum(grown for (_, workers), grown in growth.items() if workers == kind) > most:
            return f", in the ranks' {name}"
    return ""


def _seconds_to_time_limit() -> float:
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    return int(end) - time.time() if end.isdecimal() else math.inf


class _Counters(NamedTuple):
    samples: int
    waiting: int
    loading: int
    enqueued: int


class Stragglers:
    """The slowest rank is the one that never has to wait."""

    def __init__(self) -> None:
        self._history: deque[dict[int, _Counters]] = deque(maxlen=64)
        self._pids: list[int] = []

    def add(self, ranks: list[RankState]) -> tuple[int, str] | None:
        if len(ranks) < 2 or any(rank.gone or not rank.enqueued for rank in ranks):
            return None
        if self._pids != (pids := [rank.pid for rank in ranks]):
            self._pids = pids
            self._history.clear()
        self._history.append({r.rank: _Counters(r.samples, r.waiting, r.loading, r.enqueued) for r in ranks})
        first, middle, last = (self._history[index] for index in (0, len(self._history) // 2, -1))
        found = [_slowest(*pair) for pair in ((first, middle), (middle, last), (first, last))]
        if not found[-1] or any(not half or half[0] != found[-1][0] for half in found):
            return None
        number, gap, samples, loading = found[-1]
        if gap < 5 * math.sqrt(0.5 / samples):  # five standard errors, since this is asked all week
            return None
        host = next(rank.host for rank in ranks if rank.rank == number)
        why = f"; it spends {loading:.0%} waiting for its DataLoader" if loading > gap / 2 else ""
        return number, f"rank {number} on {host} is a straggler: the others wait for it {gap:.0%} of the time{why}"


def _slowest(before: dict[int, _Counters], after: dict[int, _Counters]) -> tuple[int, float, int, float] | None:
    spent = {
        rank: _Counters(*(new - old for new, old in zip(after[rank], before[rank], strict=True))) for rank in after
    }
    if any(counts.samples < 1 or counts.enqueued < 10 for counts in spent.values()):  # one long wait is no habit
        return None
    shares = {rank: counts.waiting / counts.samples for rank, counts in spent.items()}
    rank = min(shares, key=shares.__getitem__)
    gap = statistics.median(share for other, share in shares.items() if other != rank) - shares[rank]
    counts = spent[rank]
    return (rank, gap, counts.samples, counts.loading / counts.samples) if gap >= STRAGGLER_GAP else None
