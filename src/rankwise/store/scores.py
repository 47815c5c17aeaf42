"""What an evaluation finds, and a run's scores.jsonl."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import orjson

from rankwise.core import files


@dataclass(frozen=True, kw_only=True)
class Score:
    """Of one task, or of a group that averages its tasks."""

    task: str
    metrics: dict[str, float]
    stderr: dict[str, float]  # of those metrics that have one
    examples: int


@dataclass(frozen=True, kw_only=True)
class Evaluated:
    """The fields from `loss` to `bytes` are None if only tasks were run."""

    step: int | None  # of a run's checkpoint
    loss: float | None = None  # nats a token
    perplexity: float | None = None
    bits_per_byte: float | None = None  # None also if the tokens do not tell their bytes
    tokens: int | None = None  # that were scored
    bytes: int | None = None
    scores: tuple[Score, ...] = ()


class ScoresFile:
    """An entry is a word of --tasks or eval.tasks, which may stand for several tasks."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, step: int, entry: str, scores: Iterable[Score]) -> None:
        """In one write, so that an entry is there whole or not at all."""
        rows = ({"step": step, "time": time.time(), **asdict(score), "asked": entry} for score in scores)
        files.append_jsonl(self.path, *rows)

    def add_failure(self, step: int, error: str) -> None:
        text = error.encode(errors="replace").decode()  # a path in it may not be UTF-8
        files.append_jsonl(self.path, {"step": step, "time": time.time(), "error": text})

    def rows(self) -> Iterator[dict[str, Any]]:
        return (row for row in files.read_jsonl(self.path) if isinstance(row.get("step"), int))

    def missing(self, steps: Iterable[int], entries: Sequence[str]) -> list[tuple[int, str]]:
        """The newest step's first."""
        done = {(row["step"], str(row.get("asked"))) for row in self.rows() if "metrics" in row}
        return [(step, entry) for step in sorted(steps, reverse=True) for entry in entries if (step, entry) not in done]

    def roll_back(self, step: int) -> None:
        rows = list(self.rows())
        if any(row["step"] > step for row in rows):  # seldom, which matters: a scoring job may be appending
            files.write_atomic(self.path, b"".join(orjson.dumps(row) + b"\n" for row in rows if row["step"] <= step))
