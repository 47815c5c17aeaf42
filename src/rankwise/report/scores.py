"""Reading a run's scores on lm-eval's tasks, to show them against the step."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankwise.report.charts import Curve
from rankwise.store.run import RunFolder

MAX_SCORE_CHARTS = 24


class TaskMetric(NamedTuple):
    task: str
    metric: str

    @property
    def title(self) -> str:
        return f"{self.task}, {self.metric}"


@dataclass(frozen=True)
class ScorePoint:
    step: int
    value: float
    stderr: float | None
    examples: int | None


@dataclass(frozen=True)
class ScoreHistory:
    points: dict[TaskMetric, list[ScorePoint]]  # in the order of the steps
    failure: str  # why scoring failed; empty if it has worked since

    def latest(self, metric: TaskMetric) -> ScorePoint | None:
        """Return the score at the highest step, if there is one."""
        if metric not in self.points:
            return None
        return self.points[metric][-1]

    def curve(self, metric: TaskMetric, name: str, colour: int = 0) -> Curve:
        """Return the scores as a curve, which is empty if the run has none for this metric."""
        points = self.points.get(metric, [])
        steps = np.array([point.step for point in points], float)
        values = np.array([point.value for point in points], float)
        return Curve(name, steps, values, colour)


def read_scores(run: RunFolder) -> ScoreHistory:
    """Read a run's scores.jsonl. If a step was scored twice on a task, the later row counts."""
    rows = {}
    failure = ""
    for row in run.scores.rows():
        failure = ""
        if "error" in row:
            failure = f"Scoring step {row['step']} failed: {row['error']}"
        if "metrics" in row:
            rows[row["task"], row["step"]] = row

    points = defaultdict(list)
    for (task, step), row in sorted(rows.items()):
        for metric, value in row["metrics"].items():
            if isinstance(value, int | float):
                stderr = row.get("stderr", {}).get(metric)
                points[TaskMetric(task, metric)].append(ScorePoint(step, value, stderr, row.get("examples")))
    return ScoreHistory(dict(points), failure)
