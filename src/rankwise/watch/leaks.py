"""Recognising a memory leak early, from a series of measurements.

The recent time is cut into segments, and the lowest measurement of each segment is taken. A leak raises that low point
from every segment to the next. A cache stops growing, and a checkpoint is only a spike, so neither of them does.
The job must also get further from each segment to the next. Otherwise it is loading something, and that will end.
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
SHORT_SPAN_SECONDS = 60
MAX_SHORT_EXTRAPOLATION = 10  # for a shorter span, since many healthy jobs grow for some seconds
REPEAT_FACTOR = 3  # the warning is repeated when the time left has shrunk by this factor
RESOLUTION = 600  # about so many measurements are kept, and at most twice as many
MAIN_SHARE = 0.6  # an owner is named if it has more than this share of the growth

WORKERS_ADVICE = (
    "Look in the Dataset and its collate function for a cache or a list that grows. Workers also slowly copy a data "
    "set that is held in Python lists or dicts, so keep it in a NumPy array or a memory map."
)
LOOP_ADVICE = (
    "Look in the training loop for a list or a cache that grows at each step, such as outputs that are kept, or a "
    "loss that is kept without .item()."
)


class MemoryOwner(NamedTuple):
    """A rank's own process, or all its loader workers."""

    rank: int
    is_workers: bool


class Leak(NamedTuple):
    """Memory that was seen to grow steadily."""

    growth: str  # how fast and where, as in "2 GiB/h, in rank 1's loader workers"
    advice: str  # where to look
    rank: int | None


class _MemorySample(NamedTuple):
    time: float
    progress: int
    total: int
    by_owner: dict[MemoryOwner, int]


class LeakDetector:
    """Warns when the memory of a job grows steadily, and will reach its limit."""

    def __init__(self) -> None:
        self.leak: Leak | None = None  # set while the growth that was warned of goes on
        self._samples: list[_MemorySample] = []
        self._leak_expires_at = 0.0
        self._warn_below_seconds = math.inf  # of time left

    def add(self, now: float, progress: int, total: int, by_owner: dict[MemoryOwner, int], limit: int) -> str | None:
        """Add a measurement in bytes, and return a warning if one is due. `progress` grows with the job's steps."""
        self._store(_MemorySample(now, progress, total, by_owner))
        age = now - self._samples[0].time
        if self.leak and now > self._leak_expires_at:
            self.leak = None
        for share in SPAN_SHARES:
            span = age * share
            if span < MIN_SPAN_SECONDS:
                break
            lows = self._find_low_points(now, span)
            if not lows or not _rises_steadily(lows):
                continue
            bytes_per_second = max(_slope(lows), _slope(lows[SEGMENTS // 2 :]))  # a leak may speed up
            seconds_left = max(0, limit - total) / bytes_per_second
            extrapolation = MAX_EXTRAPOLATION if span >= SHORT_SPAN_SECONDS else MAX_SHORT_EXTRAPOLATION
            if seconds_left > min(extrapolation * span, _seconds_to_time_limit()):
                continue
            self.leak = _describe_leak(lows[0], lows[-1], bytes_per_second)
            self._leak_expires_at = now + span
            if seconds_left <= self._warn_below_seconds:
                is_first = self._warn_below_seconds == math.inf
                self._schedule_next_warning(seconds_left)
                forecast = f"host memory grows {self.leak.growth}; limit in about {format_duration(seconds_left)}"
                if is_first:
                    return f"{forecast}. This looks like a leak. {self.leak.advice}"
                return f"{forecast}. The leak goes on."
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
    if any(after.progress == before.progress for before, after in pairwise(lows)):
        return False
    rises = [after.total - before.total for before, after in pairwise(lows)]
    return min(rises) > max(0, statistics.mean(rises) / 3)


def _slope(lows: list[_MemorySample]) -> float:
    return (lows[-1].total - lows[0].total) / (lows[-1].time - lows[0].time)


def _describe_leak(first: _MemorySample, last: _MemorySample, bytes_per_second: float) -> Leak:
    """Say where most of the growth is, unless it is spread out."""
    rate = f"{format_bytes(bytes_per_second * 3600)}/h"
    growth = {owner: size - first.by_owner.get(owner, 0) for owner, size in last.by_owner.items()}
    threshold = MAIN_SHARE * (last.total - first.total)
    for owner, grown in growth.items():
        if grown > threshold and owner.is_workers:
            return Leak(f"{rate}, in rank {owner.rank}'s loader workers", WORKERS_ADVICE, owner.rank)
        if grown > threshold:
            return Leak(f"{rate}, in rank {owner.rank}'s own process", LOOP_ADVICE, owner.rank)
    if sum(grown for owner, grown in growth.items() if owner.is_workers) > threshold:
        return Leak(f"{rate}, in the ranks' loader workers", WORKERS_ADVICE, None)
    if sum(grown for owner, grown in growth.items() if not owner.is_workers) > threshold:
        return Leak(f"{rate}, in the ranks' own processes", LOOP_ADVICE, None)
    return Leak(rate, f"{LOOP_ADVICE} {WORKERS_ADVICE}", None)


def _seconds_to_time_limit() -> float:
    end_time = env.number("JOB_END_TIME")
    if not end_time:
        return math.inf
    return end_time - time.time()
