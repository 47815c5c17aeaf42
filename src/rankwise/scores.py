"""What an evaluation finds, and a run's scores.jsonl."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from rankwise import files


class Scores:
    def __init__(self, path: Path) -> None:
        self.path = path

    def rows(self) -> Iterator[dict[str, Any]]:
        return (row for row in files.read_jsonl(self.path) if isinstance(row.get("step"), int))

    def roll_back(self, step: int) -> None:
        rows = list(self.rows())
        if any(row["step"] > step for row in rows):  # seldom, which matters: a scoring job may be appending
            files.write_atomic(self.path, b"".join(orjson.dumps(row) + b"\n" for row in rows if row["step"] <= step))
