"""Reading the ranks' telemetry, and putting it on a grid of time.

A week on 256 ranks gives gigabytes of telemetry. Beyond a budget, each file is therefore read in evenly spaced pieces,
which include its end.
"""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from rankwise.core import files
from rankwise.report.series import Columns, Floats, to_columns
from rankwise.report.timeline import Span
from rankwise.store.run import RunFolder

MAX_BYTES = 2**26  # over all ranks
MAX_COLUMNS = 160
RANK_KEYS = ("time", "collectives", "batches", "waiting", "loading", "cpu")
MEMORY_KEYS = ("memory", "worker_memory", "job_memory", "memory_limit")
GPU_KEYS = ("utilisation", "memory", "memory_total", "power", "temperature", "ecc_uncorrected")
EPSILON_SECONDS = 1e-3


@dataclass(frozen=True)
class RankReadings:
    rank: int
    host: str  # the last one that the rank ran on
    values: Columns  # in the order of time; the keys of the GPU's values begin with "gpu_"
    is_sampled: bool  # only a part of the file was read


def read_ranks(run: RunFolder) -> list[RankReadings]:
    """Read the telemetry of every rank that has some."""
    paths = run.telemetry_files()
    bytes_per_rank = MAX_BYTES // max(1, len(paths))
    ranks = []
    for rank, path in sorted(paths.items()):
        readings = _read_rank(rank, path, bytes_per_rank)
        if readings:
            ranks.append(readings)
    return ranks


def _read_rank(rank: int, path: Path, max_bytes: int) -> RankReadings | None:
    rows = [row for row in files.sample_jsonl(path, max_bytes, MAX_COLUMNS) if "event" not in row and "time" in row]
    if not rows:
        return None
    values = to_columns(rows, RANK_KEYS + MEMORY_KEYS)
    gpu_rows = [row.get("gpu") or {} for row in rows]
    for key, column in to_columns(gpu_rows, GPU_KEYS).items():
        values[f"gpu_{key}"] = column
    values["gpu_throttled"] = np.array([_to_throttled_flag(row.get("throttled")) for row in gpu_rows])

    order = values["time"].argsort(kind="stable")
    return RankReadings(
        rank=rank,
        host=str(rows[-1].get("host", "")),
        values={key: column[order] for key, column in values.items()},
        is_sampled=path.stat().st_size > max_bytes,
    )


def _to_throttled_flag(reasons: list[str] | None) -> float:
    """Return 1 if the GPU was throttled, 0 if not, and NaN if unknown. The power cap is normal at full load."""
    if reasons is None:
        return np.nan
    if reasons in ([], ["power-cap"]):
        return 0.0
    return 1.0


def seconds_per_count(times: Floats, counts: Floats) -> Floats:
    """Return, for each reading of a counter, how long one count took at that time.

    After the counter has stopped, that is at least the time since it last rose. A counter that falls was restarted.
    """
    seconds = np.full(len(times), np.nan)
    restarts = np.flatnonzero(np.diff(counts) < 0) + 1
    for first, end in pairwise([0, *restarts, len(times)]):
        rises = first + 1 + np.flatnonzero(np.diff(counts[first:end]) > 0)
        if len(rises) < 2:
            continue
        between_rises = np.diff(times[rises]) / np.diff(counts[rises])
        last_rise = rises[-1]
        seconds[rises[0] + 1 : last_rise + 1] = between_rises.repeat(np.diff(rises))
        since_last_rise = times[last_rise + 1 : end] - times[last_rise]
        seconds[last_rise + 1 : end] = np.maximum(between_rises[-1], since_last_rise)
    return seconds


class TimeGrid:
    """Columns of equal duration over all attempts, laid end to end.

    The time between attempts is left out, because days in the queue would leave no room for the hours of work.
    """

    def __init__(self, spans: list[Span]) -> None:
        self._starts = np.array([span.start for span in spans])
        self._lengths = np.array([max(span.end - span.start, 1) for span in spans])
        self.offsets = self._lengths.cumsum() - self._lengths  # where each attempt begins, in seconds
        self.length = float(self._lengths.sum())
        self._columns = int(min(MAX_COLUMNS, self.length))
        self._middles = (np.arange(self._columns) + 0.5) * self.length / self._columns

    def resample(self, times: Floats, values: Floats, *, use_peaks: bool) -> Floats:
        """Turn `values` [measures, readings] into [measures, columns], by the peak or the mean of each column.

        A column without a reading gets the next reading, if it lies between two readings of the same attempt.
        """
        attempts = np.maximum(self._starts.searchsorted(times, "right") - 1, 0)
        into_attempt = np.clip(times - self._starts[attempts], 0, self._lengths[attempts] - EPSILON_SECONDS)
        offsets = self.offsets[attempts] + into_attempt

        following = np.minimum(offsets.searchsorted(self._middles), len(offsets) - 1)
        has_reading_after = offsets[following] >= self._middles
        has_reading_before = (following > 0) & (attempts[following] == attempts[following - 1])
        grid = np.where(has_reading_after & has_reading_before, values[:, following], np.nan)

        columns = (offsets / self.length * self._columns).astype(int)
        filled_columns, first_readings = np.unique(columns, return_index=True)
        if use_peaks:
            grid[:, filled_columns] = np.fmax.reduceat(values, first_readings, axis=1)
        else:
            counts = np.add.reduceat(np.isfinite(values), first_readings, axis=1, dtype=float)
            sums = np.add.reduceat(np.nan_to_num(values), first_readings, axis=1)
            grid[:, filled_columns] = sums / np.where(counts, counts, np.nan)
        return grid
