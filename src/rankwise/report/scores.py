"""Downstream scores over a run's steps."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from rankwise.report.charts import Curve
from rankwise.store.run import RunFolder

MOST_CHARTS = 24


@dataclass(frozen=True)
class Score:
    step: int
    value: float
    stderr: float | None
    examples: int | None


@dataclass
class Scores:
    by_measure: dict[tuple[str, str], list[Score]] = field(default_factory=dict)  # by task and metric, in step order
    failure: str = ""  # of the scorer, unless it has worked since

    def curve(self, measure: tuple[str, str], name: str, colour: int = 0) -> Curve:
        scores = self.by_measure.get(measure, [])
        steps, values = (np.array([getattr(each, key) for each in scores], float) for key in ("step", "value"))
        return Curve(name, steps, values, colour)


def read_scores(run: RunFolder) -> Scores:
    newest, failure = {}, ""
    for row in run.scores.rows():
        failure = f"Scoring step {row.get('step')} failed: {row['error']}" if "error" in row else ""
        if "metrics" in row:
            newest[row["task"], row["step"]] = row
    by_measure = defaultdict(list)
    for (task, step), row in sorted(newest.items()):
        for metric, value in row["metrics"].items():
            if isinstance(value, int | float):
                stderr = row.get("stderr", {}).get(metric)
                by_measure[task, metric].append(Score(step, value, stderr, row.get("examples")))
    return Scores(dict(by_measure), failure)
