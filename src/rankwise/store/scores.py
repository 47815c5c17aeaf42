"""The results of an evaluation, and the scores.jsonl in which a run keeps them."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import orjson

from rankwise.core import files, redact
from rankwise.core.validation import fits


@dataclass(frozen=True, kw_only=True)
class Score:
    """The result of one task, or of a group that averages its tasks."""

    task: str
    metrics: dict[str, float]
    stderr: dict[str, float]  # the standard error, for the metrics that have one
    examples: int


@dataclass(frozen=True, kw_only=True)
class Evaluated:
    """The result of an evaluation. The fields from `loss` to `bytes` are None if only tasks were run."""

    step: int | None  # of the checkpoint, if the model is from a run
    loss: float | None = None  # in nats per token
    perplexity: float | None = None
    bits_per_byte: float | None = None  # also None if the number of bytes of each token is not known
    tokens: int | None = None  # the number that was scored
    bytes: int | None = None
    scores: tuple[Score, ...] = ()


def _is_score(row: dict[str, Any]) -> bool:
    """Tell whether a row has the values of a score. A number that is not finite was stored as null."""
    numbers = dict[str, float | None]
    return fits(row.get("task"), str) and fits(row["metrics"], dict) and fits(row.get("stderr", {}), numbers)


class ScoresFile:
    """A run's scores.jsonl. An "entry" is one item of --tasks or eval.tasks, and may stand for several tasks."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, step: int, entry: str, scores: Iterable[Score]) -> None:
        """Append an entry's scores in one write, so that the file has either all of them or none."""
        rows = [{"step": step, "time": time.time(), **asdict(score), "asked": entry} for score in scores]
        files.append_jsonl(self.path, *rows)

    def add_failure(self, step: int, error: str) -> None:
        """Record that the checkpoint of this step could not be scored."""
        text = redact.without(error).encode(errors="replace").decode()  # a path in the message may not be UTF-8
        files.append_jsonl(self.path, {"step": step, "time": time.time(), "error": text})

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield the scores and the failures, in the order in which they were written."""
        for row in files.read_jsonl(self.path):
            if isinstance(row.get("step"), int) and ("metrics" not in row or _is_score(row)):
                yield row

    def missing(self, steps: Iterable[int], entries: Sequence[str]) -> list[tuple[int, str]]:
        """List the pairs of step and entry that have no score yet, the newest step first."""
        scored = {(row["step"], str(row.get("asked"))) for row in self.rows() if "metrics" in row}
        missing = []
        for step in sorted(steps, reverse=True):
            for entry in entries:
                if (step, entry) not in scored:
                    missing.append((step, entry))
        return missing

    def roll_back(self, step: int) -> None:
        """Remove the rows of all later steps."""
        rows = list(self.rows())
        kept = [row for row in rows if row["step"] <= step]
        if len(kept) < len(rows):  # rewrite the file only if necessary, because a scoring job may be appending to it
            files.write_atomic(self.path, b"".join(orjson.dumps(row) + b"\n" for row in kept))
