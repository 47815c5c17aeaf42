"""A run's loss as a few block characters, for a table of many runs. This does not import numpy, which is slow."""

import math
import statistics
from pathlib import Path

from rankwise.core import files

BLOCKS = "▁▂▃▄▅▆▇█"
MAX_WIDTH = 12
SAMPLE_BYTES = 2**14


def sparkline(metrics_file: Path) -> str:
    """Draw the logarithm of the loss, on a scale of its own. Only a sample of the file is read, to be quick."""
    losses = []
    for row in files.sample_jsonl(metrics_file, SAMPLE_BYTES, MAX_WIDTH):
        loss = row.get("loss")
        if isinstance(loss, int | float) and loss > 0:
            losses.append(math.log(loss))
    losses = losses[1:]  # the first loss is so high that it would flatten the rest
    if len(losses) < 2:
        return ""

    width = min(MAX_WIDTH, len(losses))
    means = []
    for column in range(width):
        first = column * len(losses) // width
        end = (column + 1) * len(losses) // width
        means.append(statistics.fmean(losses[first:end]))
    low = min(means)
    span = (max(means) - low) or 1
    return "".join(BLOCKS[round((mean - low) / span * (len(BLOCKS) - 1))] for mean in means)
