"""The ranks' readings as grids of ranks by time.

A week on 256 ranks is gigabytes, so beyond a budget each file is read in evenly spaced pieces, which include its end.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rankwise.core import files
from rankwise.report.series import Floats, columns
from rankwise.store.run import RunFolder

BUDGET = 2**26  # bytes, over all ranks
MOST_COLUMNS = 160
OWN = ("time", "collectives", "batches", "waiting", "loading", "cpu")
MEMORY = ("memory", "worker_memory", "job_memory", "memory_limit")
GPU = ("utilisation", "memory", "memory_total", "power", "temperature", "ecc_uncorrected")


@dataclass(frozen=True)
class Readings:
    rank: int
    host: str  # its last
    values: dict[str, Floats]  # in the order of time; a GPU's keys begin with "gpu_"
    sampled: bool


def read_ranks(run: RunFolder) -> list[Readings]:
    paths = run.telemetry_files()
    share = BUDGET // max(1, len(paths))
    found = []
    for rank, path in sorted(paths.items()):
        rows = [row for row in files.sample_jsonl(path, share, MOST_COLUMNS) if "event" not in row and "time" in row]
        gpus = [row.get("gpu") or {} for row in rows]
        values = columns(rows, OWN + MEMORY) | {f"gpu_{key}": each for key, each in columns(gpus, GPU).items()}
        # Reaching the power cap is usual at full load.
        values["gpu_slowed"] = np.array([_is_slowed(gpu.get("throttled")) for gpu in gpus], float)
        if rows:
            order = values["time"].argsort(kind="stable")
            values = {key: each[order] for key, each in values.items()}
            found.append(Readings(rank, str(rows[-1].get("host", "")), values, path.stat().st_size > share))
    return found


def _is_slowed(reasons: list[str] | None) -> float:
    return np.nan if reasons is None else reasons not in ([], ["power-cap"])


def pace(times: Floats, counts: Floats) -> Floats:
    """At each reading, the seconds that one count took. A counter that has stopped gives the time since it moved."""
    seconds = np.full(len(times), np.nan)
    restarts = np.flatnonzero(np.diff(counts) < 0) + 1
    for first, end in pairwise([0, *restarts, len(times)]):
        moved = first + 1 + np.flatnonzero(np.diff(counts[first:end]) > 0)
        if len(moved) > 1:
            each = np.diff(times[moved]) / np.diff(counts[moved])
            seconds[moved[0] + 1 : moved[-1] + 1] = each.repeat(np.diff(moved))
            seconds[moved[-1] + 1 : end] = np.maximum(each[-1], times[moved[-1] + 1 : end] - times[moved[-1]])
    return seconds


class RunningTime:
    """The attempts laid end to end, since days in the queue would leave no room for the hours of work."""

    def __init__(self, spans: list[tuple[float, float]]) -> None:
        self._starts = np.array([start for start, _ in spans])
        self._lengths = np.array([max(end - start, 1) for start, end in spans])
        self.offsets = self._lengths.cumsum() - self._lengths
        self.length = float(self._lengths.sum())
        self.columns = int(min(MOST_COLUMNS, self.length))
        self._middles = (np.arange(self.columns) + 0.5) * self.length / self.columns

    def cells(self, times: Floats, values: Floats, *, peaks: bool) -> Floats:
        """A row for each row of `values`: in each column the highest reading or the mean, else the next reading."""
        attempt = np.maximum(self._starts.searchsorted(times, "right") - 1, 0)
        at = self.offsets[attempt] + np.clip(times - self._starts[attempt], 0, self._lengths[attempt] - 1e-3)
        column = (at / self.length * self.columns).astype(int)
        following = np.minimum(at.searchsorted(self._middles), len(at) - 1)
        between = (at[following] >= self._middles) & (following > 0) & (attempt[following] == attempt[following - 1])
        grid = np.where(between, values[:, following], np.nan)
        filled, starts = np.unique(column, return_index=True)
        if peaks:
            grid[:, filled] = np.fmax.reduceat(values, starts, axis=1)
        else:
            counts = np.add.reduceat(np.isfinite(values), starts, axis=1, dtype=float)
            grid[:, filled] = np.add.reduceat(np.nan_to_num(values), starts, axis=1) / np.where(counts, counts, np.nan)
        return grid
