"""Drawing a run's loss curve in a terminal. Each braille character is a grid of 4 by 2 dots."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rankwise.report import axis
from rankwise.report.series import Floats, after_start, read_metrics

HEIGHT = 10  # in characters
MIN_WIDTH = 20
MAX_TERMINAL_COLUMNS = 90
LABEL_WIDTH = 7
MARGIN_COLUMNS = 10  # for the labels and the axis
COLUMNS_PER_VALIDATION_MARK = 4  # more marks would hide the line

EMPTY_BRAILLE = 0x2800
BRAILLE_BITS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # by the dot's row and column
DOT_ROWS = 4
DOT_COLUMNS = 2

Ints = NDArray[np.int64]


class _Canvas:
    """A grid of characters, on which values are placed by two axes."""

    def __init__(self, width: int, x: axis.Axis, y: axis.Axis) -> None:
        self.width = width
        self._x = x
        self._y = y
        self._characters = [[" "] * width for _ in range(HEIGHT)]

    def draw_line(self, steps: Floats, values: Floats, *, unicode: bool) -> None:
        """Draw a line that covers every value. Without `unicode`, a star replaces each braille character."""
        columns = self._dot_columns(steps)
        rows = self._dot_rows(values)
        bits = np.zeros((HEIGHT, self.width), int)
        for column in range(columns[0], columns[-1] + 1):
            # A column of dots spans its own values, and the rows where the line enters and leaves it.
            own_rows = rows[columns.searchsorted(column) : columns.searchsorted(column, "right")]
            edge_rows = np.interp([column - 0.4, column + 0.4], columns, rows).round()
            reached = np.append(own_rows, edge_rows).astype(int)
            for row in range(max(0, reached.min()), min(reached.max() + 1, DOT_ROWS * HEIGHT)):
                bits[row // DOT_ROWS, column // DOT_COLUMNS] |= BRAILLE_BITS[row % DOT_ROWS][column % DOT_COLUMNS]
        for line, place in np.argwhere(bits):
            self._characters[line][place] = chr(EMPTY_BRAILLE + bits[line, place]) if unicode else "*"

    def draw_marks(self, steps: Floats, values: Floats) -> None:
        """Put an "o" at each value that is not above the chart."""
        for column, row in zip(self._dot_columns(steps), self._dot_rows(values), strict=True):
            if row >= 0:
                self._characters[row // DOT_ROWS][column // DOT_COLUMNS] = "o"

    def lines(self) -> list[str]:
        """Return the lines of text, with the labels of the y axis."""
        labels = {}
        for tick in self._y.ticks():
            dot_row = round((1 - tick.position / 100) * (DOT_ROWS * HEIGHT - 1))
            labels[dot_row // DOT_ROWS] = tick.label
        lines = []
        for number, characters in enumerate(self._characters):
            label = labels.get(number, "")
            lines.append(f"{label:>{LABEL_WIDTH}} |{''.join(characters)}".rstrip())
        return lines

    def _dot_columns(self, steps: Floats) -> Ints:
        share = self._x.positions(steps) / 100
        return (share * (DOT_COLUMNS * self.width - 1)).round().astype(int)

    def _dot_rows(self, values: Floats) -> Ints:
        share_from_top = 1 - self._y.positions(values) / 100
        return (share_from_top * (DOT_ROWS * HEIGHT - 1)).round().astype(int)


def loss_curve(metrics_file: Path, terminal_columns: int, *, unicode: bool) -> str:
    """Draw the training and validation loss. The line covers every logged step, so a short spike is visible."""
    metrics = read_metrics(metrics_file, ("step", "loss", "val_loss"))
    has_loss = np.isfinite(metrics["loss"])
    steps = metrics["step"][has_loss]
    loss = metrics["loss"][has_loss]
    val_loss = metrics["val_loss"][has_loss]
    if len(steps) < 2:
        return ""

    width = max(MIN_WIDTH, min(terminal_columns, MAX_TERMINAL_COLUMNS) - MARGIN_COLUMNS)
    y = axis.for_values(np.concatenate([after_start(steps, loss), after_start(steps, val_loss)]))
    canvas = _Canvas(width, axis.Axis(0, steps[-1]), y)
    canvas.draw_line(steps, loss, unicode=unicode)

    legend = "loss"
    validated = np.flatnonzero(np.isfinite(val_loss))
    if len(validated):
        stride = math.ceil(len(validated) * COLUMNS_PER_VALIDATION_MARK / width)
        marked = validated[::-stride]  # backwards, so that the last validation is always marked
        canvas.draw_marks(steps[marked], val_loss[marked])
        legend += ", o validation"
    if y.log:
        legend += ", logarithmic"

    indent = " " * LABEL_WIDTH
    last_label = f"step {steps[-1]:,.0f}"
    legend_width = max(0, width - 1 - len(last_label))
    x_axis = f"{indent} +{'-' * width}"
    x_labels = f"{indent}  0{legend:^{legend_width}}{last_label}"
    return "\n".join([*canvas.lines(), x_axis, x_labels])
