"""Recognising a memory leak early, from a series of measurements.

The recent time is cut into segments, and the lowest measurement of each segment is taken. A leak raises that low point
from every segment to the next. A cache stops growing, and a checkpoint is only a spike, so neither of them does.
"""

import math
import statistics
import time
from itertools import pairwise
from typing import NamedTuple

from rankwise.core.console import format_bytes, format_duration
from rankwise.slurm import env

SEGMENTS = 5
SPAN_SHARES = (0.8, 0.8 / 4, 0.8 / 16, 0.8 / 64)  # of the job's age; the short spans find a leak that begins late
MIN_SPAN_SECONDS = 8
MAX_EXTRAPOLATION = 30  # a trend is extended by at most this many times the span in which it was seen
REPEAT_FACTOR = 3  # the warning is repeated when the time left has shrunk by this factor
RESOLUTION = 600  # about so many measurements are kept, and at most twice as many
MAIN_SHARE = 0.6  # an owner is named if it has more than this share of the growth


class MemoryOwner(NamedTuple):
    """A rank's own process, or all its loader workers."""

    rank: int
    is_workers: bool


class _MemorySample(NamedTuple):
    time: float
    total: int
    by_owner: dict[MemoryOwner, int]


class LeakDetector:
    """Warns when the memory of a job grows steadily, and will reach its limit."""

    def __init__(self) -> None:
        self._samples: list[_MemorySample] = []
        self._warn_below_seconds = math.inf  # of time left

    def add(self, now: float, total: int, by_owner: dict[MemoryOwner, int], limit: int) -> str | None:
        """Add a measurement in bytes, and return a warning if one is due."""
        self._store(_MemorySample(now, total, by_owner))
        age = now - self._samples[0].time
        for share in SPAN_SHARES:
            span = age * share
            if span < MIN_SPAN_SECONDS:
                break
            lows = self._find_low_points(now, span)
            if not lows or not _rises_steadily(lows):
                continue
            first = lows[0]
            last = lows[-1]
            bytes_per_second = (last.total - first.total) / (last.time - first.time)
            seconds_left = max(0, limit - total) / bytes_per_second
            if seconds_left <= min(MAX_EXTRAPOLATION * span, self._warn_below_seconds, _seconds_to_time_limit()):
                self._schedule_next_warning(seconds_left)
                growth = f"{format_bytes(bytes_per_second * 3600)}/h{_locate_growth(first, last)}"
                return f"host memory grows {growth}; limit in about {format_duration(seconds_left)}"
        return None

    def _store(self, sample: _MemorySample) -> None:
        """Keep a measurement, unless it is too close to the last one. Thin out the old ones when there are too many."""
        if self._samples:
            age = sample.time - self._samples[0].time
            if sample.time - self._samples[-1].time < age / RESOLUTION:
                return
        self._samples.append(sample)
        if len(self._samples) > 2 * RESOLUTION:
            del self._samples[1:RESOLUTION:2]

    def _find_low_points(self, now: float, span: float) -> list[_MemorySample]:
        """Return the lowest measurement in each segment of the last `span` seconds, or [] if a segment has none."""
        newest_first: list[list[_MemorySample]] = [[] for _ in range(SEGMENTS)]
        for sample in self._samples:
            age = now - sample.time
            if age < span:
                newest_first[int(age / span * SEGMENTS)].append(sample)
        if not all(newest_first):
            return []
        return [min(segment, key=lambda sample: sample.total) for segment in reversed(newest_first)]

    def _schedule_next_warning(self, seconds_left: float) -> None:
        if seconds_left > MIN_SPAN_SECONDS:
            self._warn_below_seconds = seconds_left / REPEAT_FACTOR
        else:
            self._warn_below_seconds = -math.inf  # this was the last warning


def _rises_steadily(lows: list[_MemorySample]) -> bool:
    """Tell whether every low point is above the one before, by more than a third of the mean rise."""
    rises = [after.total - before.total for before, after in pairwise(lows)]
    return min(rises) > max(0, statistics.mean(rises) / 3)


def _locate_growth(first: _MemorySample, last: _MemorySample) -> str:
    """Return a phrase that says where most of the growth is, or "" if it is spread out."""
    growth = {owner: size - first.by_owner.get(owner, 0) for owner, size in last.by_owner.items()}
    threshold = MAIN_SHARE * (last.total - first.total)
    for owner, grown in growth.items():
        if grown > threshold:
            part = "loader workers" if owner.is_workers else "own process"
            return f", in rank {owner.rank}'s {part}"
    if sum(grown for owner, grown in growth.items() if owner.is_workers) > threshold:
        return ", in the ranks' loader workers"
    if sum(grown for owner, grown in growth.items() if not owner.is_workers) > threshold:
        return ", in the ranks' own processes"
    return ""


def _seconds_to_time_limit() -> float:
    end_time = env.number("JOB_END_TIME")
    if not end_time:
        return math.inf
    return end_time - time.time()
