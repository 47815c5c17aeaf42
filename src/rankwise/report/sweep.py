"""A sweep's ranking as text, and as CSV."""

import csv
import io
from typing import Any

from rankwise.core.console import printable
from rankwise.jobs.states import Ranking
from rankwise.report.terminal import runs_table, table


def ranking_text(ranking: Ranking) -> str:
    if not ranking.trials:
        return "No trial's folder is there."
    parts = [runs_table(ranking.trials)]
    if ranking.best and len(ranking.candidates) < len(ranking.trials):
        rows = [
            {key: str(value) for key, value in each.values.items()}
            | {"MEAN": f"{each.mean:.4f}", "SPREAD": "" if each.spread is None else f"{each.spread:.4f}"}
            | {"SEEDS": f"{each.finished} of {len(each.trials)}"}
            for each in ranking.candidates
            if each.mean is not None
        ]
        parts.append(table(rows))
    so_far = " so far" * (ranking.state in ("queued", "running"))
    best = f"Best{so_far}: {ranking.best}" if ranking.best else "No trial has finished."
    return "\n\n".join([*parts, "\n".join(map(printable, [best, *ranking.warnings]))])


def ranking_csv(ranking: Ranking) -> str:
    candidates = {name: each for each in ranking.candidates for name in each.trials}
    rows = [
        {"trial": trial.name, **trial.values}
        | {key: getattr(trial, key) for key in ("state", "reason", "step", "loss", "val_loss")}
        | {"mean": candidates[trial.name].mean, "spread": candidates[trial.name].spread}
        for trial in ranking.trials
    ]
    text = io.StringIO()
    csv.writer(text).writerows([list(rows[0]), *(map(_cell, row.values()) for row in rows)] if rows else [])
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet would take text that begins like a formula for one."""
    text = printable(value) if isinstance(value, str) else ""
    return f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") else text or value
