"""Numbers over time: read from JSON Lines into columns, and thinned for drawing."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.core import files

Floats = NDArray[np.float64]
METRICS = ("step", "loss", "val_loss", "lr", "grad_norm", "tokens", "tokens_per_s", "mfu", "time", "skipped")
LARGEST = 1e30  # beyond it a value is as good as infinite, and would overflow an axis
ROWS_AT_ONCE = 4096


class Thinned(NamedTuple):
    """For each stretch of x, the mean and the extremes. The extremes are what keeps a spike of one step in sight."""

    x: Floats
    mean: Floats
    low: Floats
    high: Floats


def columns(rows: Iterable[dict[str, Any]], keys: Sequence[str]) -> dict[str, Floats]:
    """NaN stands for what is absent, or is not a finite number."""
    rows, parts = iter(rows), [np.empty((len(keys), 0))]
    while some := list(islice(rows, ROWS_AT_ONCE)):
        parts.append(np.stack([_numbers([row.get(key, np.nan) for row in some]) for key in keys]))
    table = np.concatenate(parts, axis=1)
    table[np.abs(table) > LARGEST] = np.nan
    return dict(zip(keys, table, strict=True))


def read_metrics(path: Path, keys: Sequence[str] = METRICS) -> dict[str, Floats]:
    found = columns(files.read_jsonl(path), keys)
    _, order = np.unique(found["step"], return_index=True)
    order = order[np.isfinite(found["step"][order])]
    return {key: values[order] for key, values in found.items()}


def thin(x: Floats, y: Floats, most: int) -> Thinned:
    """At most `most` points, over equal stretches of an x that ascends. Values that are not finite are left out."""
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    if len(x) <= most:
        return Thinned(x, y, y, y)
    starts = np.unique(x.searchsorted(np.linspace(x[0], x[-1], most, endpoint=False)))
    counts = np.diff(starts, append=len(x))
    middle, mean = (np.add.reduceat(values, starts) / counts for values in (x, y))
    return Thinned(middle, mean, np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts))


def settled(x: Floats, y: Floats) -> Floats:
    """The values after the first fiftieth of a run. A loss begins so high that it would flatten all the rest."""
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    return y[x > x[-1] / 50] if len(x) > 10 else y


def _numbers(values: list[Any]) -> Floats:
    try:
        return np.fromiter(values, float, len(values))
    except (TypeError, ValueError):
        return np.array([value if isinstance(value, int | float) else np.nan for value in values], float)
