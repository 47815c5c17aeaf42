"""A run's loss, drawn in a terminal."""

import math
import statistics
from pathlib import Path

from rankwise.core import files

HEIGHT, MOST_COLUMNS = 10, 90
SPARKS, SPARK_BYTES = "▁▂▃▄▅▆▇█", 2**14
SPARK_COLUMNS = 12
DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # of a braille cell, by row and column


def sparkline(metrics_file: Path) -> str:
    """From a sample of the file, so that a hundred runs are shown at once. Each has a scale of its own."""
    rows = files.sample_jsonl(metrics_file, SPARK_BYTES, SPARK_COLUMNS)
    losses = [math.log(loss) for row in rows if (loss := _number(row.get("loss"))) > 0][1:]
    if len(losses) < 2:
        return ""
    count = min(SPARK_COLUMNS, len(losses))
    means = [
        statistics.fmean(losses[at * len(losses) // count : (at + 1) * len(losses) // count]) for at in range(count)
    ]
    low, span = min(means), max(means) - min(means) or 1
    return "".join(SPARKS[round((mean - low) / span * (len(SPARKS) - 1))] for mean in means)


def loss_curve(metrics_file: Path, columns: int, *, unicode: bool) -> str:
    """Every logged step is within the drawn line, so a spike shows. Without `unicode`, a star stands for the dots."""
    import numpy as np

    from rankwise.report import axis
    from rankwise.report.series import read_metrics, settled

    metrics = read_metrics(metrics_file, ("step", "loss", "val_loss"))
    steps, loss, val_loss = (values[np.isfinite(metrics["loss"])] for values in metrics.values())
    if len(steps) < 2:
        return ""
    width = max(20, min(columns, MOST_COLUMNS) - 10)
    shown = np.concatenate([settled(steps, loss), settled(steps, val_loss)])
    x, y = axis.Axis(0, steps[-1]), axis.around(shown)

    def across(values: np.ndarray) -> np.ndarray:
        return (x.place(values) / 100 * (2 * width - 1)).round().astype(int)

    def down(values: np.ndarray) -> np.ndarray:
        return ((1 - y.place(values) / 100) * (4 * HEIGHT - 1)).round().astype(int)

    # Each column of dots spans its own values and where the line enters and leaves it.
    at, rows = across(steps), down(loss)
    cells = np.zeros((HEIGHT, width), int)
    for column in range(at[0], at[-1] + 1):
        own = rows[at.searchsorted(column) : at.searchsorted(column, "right")]
        reached = np.append(own, np.interp([column - 0.4, column + 0.4], at, rows).round()).astype(int)
        for row in range(max(0, reached.min()), min(reached.max() + 1, 4 * HEIGHT)):
            cells[row // 4, column // 2] |= DOTS[row % 4][column % 2]
    canvas = [[" " if not cell else chr(0x2800 + cell) if unicode else "*" for cell in row] for row in cells]
    taken = np.isfinite(val_loss)
    every = -(-taken.sum() * 4 // width) or 1  # or they would hide the line
    for column, row in zip(across(steps[taken][::-every]), down(val_loss[taken][::-every]), strict=True):
        if row >= 0:
            canvas[row // 4][column // 2] = "o"
    labels = {round((1 - place / 100) * (4 * HEIGHT - 1)) // 4: label for place, label in y.ticks()}
    lines = [f"{labels.get(number, ''):>7} |{''.join(row)}".rstrip() for number, row in enumerate(canvas)]
    key = "loss" + ", o validation" * bool(taken.any()) + ", logarithmic" * y.log
    last = f"step {steps[-1]:,.0f}"
    return "\n".join([*lines, f"{'':>7} +{'-' * width}", f"{'':>9}0{key:^{max(0, width - 1 - len(last))}}{last}"])


def _number(value: object) -> float:
    return value if isinstance(value, int | float) else math.nan
