"""A run's metrics, with the GPU hours that its steps have taken."""

from collections.abc import Iterator
from typing import Any

from rankwise.core import files
from rankwise.store.run import RunFolder

GPU_HOURS = "gpu_hours"


def read_progress(run: RunFolder) -> Iterator[dict[str, Any]]:
    """Yield the rows of metrics from step 1, each with the GPU hours up to it. A branch's begin with its parent's.

    Only the time in steps that were kept counts. A rank on a CPU counts as a GPU.
    """
    hours = 0.0
    tokens = 0
    for row in files.read_jsonl(run.parent_metrics_file):
        hours = row.get(GPU_HOURS, hours)
        tokens = row.get("tokens", tokens)
        yield row

    attempts = _list_ranks(run)
    ranks = 1
    for row in files.read_jsonl(run.metrics_file):
        if _has_speed(row):
            while attempts and attempts[0][0] < row["step"]:
                _, ranks = attempts.pop(0)
            hours += ranks * (row["tokens"] - tokens) / row["tokens_per_s"] / 3600
            tokens = row["tokens"]
            row[GPU_HOURS] = hours
        yield row


def _list_ranks(run: RunFolder) -> list[tuple[int, int]]:
    """List the step at which each attempt began, and its ranks. A later attempt may have taken the same steps again."""
    attempts: list[tuple[int, int]] = []
    for attempt in run.history().attempts:
        start = attempt.start
        if start and start.step is not None and start.ranks:
            attempts = [earlier for earlier in attempts if earlier[0] < start.step]
            attempts.append((start.step, start.ranks))
    return attempts


def _has_speed(row: dict[str, Any]) -> bool:
    try:
        return row["step"] > 0 and row["tokens"] > 0 and row["tokens_per_s"] > 0
    except (KeyError, TypeError):  # a value is missing, or was not finite
        return False
