"""Series of numbers: reading them from JSON Lines into columns, and downsampling them for a chart."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.core import files

Floats = NDArray[np.float64]
Columns = dict[str, Floats]  # arrays of equal length, by their key in the rows

METRICS = ("step", "loss", "val_loss", "lr", "grad_norm", "tokens", "tokens_per_s", "mfu", "time", "skipped")
MAX_VALUE = 1e30  # a larger value is treated as infinite, because it would overflow an axis
MAX_FIGURES = 24
CHUNK_ROWS = 4096
START_FRACTION = 50  # the start of a run is its first fiftieth
MIN_POINTS_TO_SKIP_START = 11


class Downsampled(NamedTuple):
    """The mean and the extremes in each interval of x. The extremes keep a spike of a single step visible."""

    x: Floats
    mean: Floats
    low: Floats
    high: Floats


def to_columns(rows: Iterable[dict[str, Any]], keys: Sequence[str]) -> Columns:
    """Collect the rows' values for each key. A value that is missing or is not a finite number becomes NaN."""
    rows = iter(rows)
    parts = [np.empty((len(keys), 0))]
    while chunk := list(islice(rows, CHUNK_ROWS)):
        parts.append(np.stack([_read_column(chunk, key) for key in keys]))
    table = np.concatenate(parts, axis=1)
    table[np.abs(table) > MAX_VALUE] = np.nan
    return dict(zip(keys, table, strict=True))


def read_metrics(path: Path, keys: Sequence[str] = METRICS) -> Columns:
    """Read a metrics.jsonl, with one row for each step, in the order of the steps."""
    return to_ordered_columns(files.read_jsonl(path), keys)


def to_ordered_columns(rows: Iterable[dict[str, Any]], keys: Sequence[str]) -> Columns:
    """Collect rows of metrics, with one row for each step, in the order of the steps."""
    columns = to_columns(rows, keys)
    steps, order = np.unique(columns["step"], return_index=True)
    order = order[np.isfinite(steps)]
    return {key: values[order] for key, values in columns.items()}


def list_figures(path: Path) -> list[str]:
    """List the further numbers that a user's loss logs. Every row of a metrics.jsonl has the same ones."""
    first_row = next(files.read_jsonl(path), {})
    return [key for key in first_row if key not in METRICS][:MAX_FIGURES]


def finite(values: Floats) -> Floats:
    """Return the values that are neither NaN nor infinite."""
    return values[np.isfinite(values)]


def downsample(x: Floats, y: Floats, max_points: int) -> Downsampled:
    """Summarise a curve in equal intervals of x, which must ascend. Values that are not finite are left out."""
    x = x[np.isfinite(y)]
    y = finite(y)
    if len(x) <= max_points:
        return Downsampled(x, y, y, y)
    left_edges = np.linspace(x[0], x[-1], max_points, endpoint=False)
    starts = np.unique(x.searchsorted(left_edges))
    counts = np.diff(starts, append=len(x))
    return Downsampled(
        x=np.add.reduceat(x, starts) / counts,
        mean=np.add.reduceat(y, starts) / counts,
        low=np.minimum.reduceat(y, starts),
        high=np.maximum.reduceat(y, starts),
    )


def after_start(steps: Floats, values: Floats) -> Floats:
    """Return the finite values after the start of a run. A loss begins so high that it would flatten the chart."""
    steps = steps[np.isfinite(values)]
    values = finite(values)
    if len(steps) < MIN_POINTS_TO_SKIP_START:
        return values
    return values[steps > steps[-1] / START_FRACTION]


def _read_column(rows: list[dict[str, Any]], key: str) -> Floats:
    values = [row.get(key, np.nan) for row in rows]
    try:
        return np.fromiter(values, float, len(values))
    except (TypeError, ValueError):  # some value is not a number, so check each of them, which is slower
        return np.array([value if isinstance(value, int | float) else np.nan for value in values], float)
