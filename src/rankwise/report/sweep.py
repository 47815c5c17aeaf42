"""A sweep's ranking as text, and as CSV."""

import csv
import io
from typing import Any

from rankwise.core.console import printable
from rankwise.jobs.states import ACTIVE, Candidate, Ranking, Trial
from rankwise.report.tables import Row, format_cell, format_setting, format_table
from rankwise.report.terminal import format_runs_table

FORMULA_STARTS = ("=", "+", "-", "@")


def format_ranking(ranking: Ranking) -> str:
    """Write the table of trials, the means over seeds if seeds were swept, and the best trial."""
    if not ranking.trials:
        return "None of the sweep's trials has a folder."
    parts = [format_runs_table(ranking.trials)]
    has_several_seeds = len(ranking.candidates) < len(ranking.trials)
    if ranking.best and has_several_seeds:
        rows = [_candidate_row(candidate) for candidate in ranking.candidates if candidate.mean is not None]
        parts.append(format_table(rows))
    closing_lines = [_describe_best(ranking), *ranking.warnings]
    parts.append("\n".join(printable(line) for line in closing_lines))
    return "\n\n".join(parts)


def ranking_csv(ranking: Ranking) -> str:
    """Write one CSV row for each trial, below a header."""
    candidates = {}
    for candidate in ranking.candidates:
        for name in candidate.trials:
            candidates[name] = candidate
    rows = [_csv_row(trial, candidates[trial.name]) for trial in ranking.trials]
    if not rows:
        return ""

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0].keys())
    for row in rows:
        writer.writerow(_escape_cell(value) for value in row.values())
    return text.getvalue()


def _describe_best(ranking: Ranking) -> str:
    if not ranking.best:
        return "No trial has finished."
    if ranking.state in ACTIVE:
        return f"Best so far: {ranking.best}"
    return f"Best: {ranking.best}"


def _candidate_row(candidate: Candidate) -> Row:
    row = {key: format_setting(value, key) or "-" for key, value in candidate.values.items()}
    row["MEAN"] = f"{candidate.mean:.4f}"
    row["SPREAD"] = format_cell(candidate.spread, "{:.4f}".format)
    row["SEEDS"] = f"{candidate.finished} of {len(candidate.trials)}"
    return row


def _csv_row(trial: Trial, candidate: Candidate) -> dict[str, Any]:
    return {
        "trial": trial.name,
        **trial.values,
        "state": trial.state,
        "reason": trial.reason,
        "step": trial.step,
        "loss": trial.loss,
        "val_loss": trial.val_loss,
        "mean": candidate.mean,
        "spread": candidate.spread,
    }


def _escape_cell(value: Any) -> Any:
    """Put a quote before text that a spreadsheet would otherwise run as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    if text.lstrip().startswith(FORMULA_STARTS):
        return f"'{text}"
    return text
