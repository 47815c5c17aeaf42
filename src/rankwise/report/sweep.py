"""A ranking as text, and as CSV. The page shows the same sentences, and the same tables of candidates and sizes."""

import csv
import io
import re
from pathlib import Path
from typing import Any, NamedTuple

from rankwise.core import redact
from rankwise.core.console import format_count, printable
from rankwise.jobs.states import ACTIVE
from rankwise.report.tables import Row, escape_cell, format_cell, format_table
from rankwise.report.terminal import format_runs_table, format_state
from rankwise.sweep.results import Candidate, Ladder, LadderPoint, Ranking, Trial
from rankwise.sweep.values import format_setting, format_values

MAX_SETTING_COLUMNS = 4  # further settings would make a table too wide for a terminal


class Headline(NamedTuple):
    label: str
    text: str


def format_ranking(ranking: Ranking) -> str:
    """Write the state of a sweep's trials, and what they have shown."""
    if not ranking.trials:
        return "None of the sweep's trials has a folder."
    return _join_parts(format_runs_table(ranking.trials), *_format_findings(ranking))


def format_comparison(ranking: Ranking) -> str:
    """Write the runs with their cost and the settings in which they differ, and what they have shown."""
    keys = list(ranking.trials[0].values)
    setting_lines = []
    if len(keys) > MAX_SETTING_COLUMNS:
        keys = []
        setting_lines = [f"{_name_runs(each)}: {format_values(each.values)}" for each in ranking.candidates]
    table = format_table([_trial_row(trial, keys) for trial in ranking.trials])
    return _join_parts(table, _format_lines(setting_lines), *_format_findings(ranking))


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
        writer.writerow(escape_cell(value) for value in row.values())
    return text.getvalue()


def write_headline(ranking: Ranking) -> Headline:
    """Name the best setting, or say why there is none."""
    first = ranking.candidates[0]
    if first.mean is None:
        return Headline("Best", "none, since no run has finished")
    if ranking.ladder:
        return Headline("Scaling law", _format_law(ranking.ladder))
    if ranking.best is None:
        return Headline("Best", "none, since these losses measure different things")
    if len(ranking.candidates) == 1 and first.finished > 1:
        return Headline(f"Mean loss of {first.finished} seeds", f"{first.mean:.4f}")
    label = "Lowest loss, among unlike runs" if ranking.unlike else "Best"
    if ranking.state in ACTIVE:
        label += " so far"
    return Headline(label, first.name)


def list_candidate_rows(ranking: Ranking) -> list[Row]:
    """Return the table of means over seeds, which is empty if no candidate has several runs."""
    if len(ranking.candidates) == len(ranking.trials):
        return []
    return [_candidate_row(candidate) for candidate in ranking.candidates if candidate.mean is not None]


def list_ladder_rows(ladder: Ladder | None) -> list[Row]:
    """Return the table of a ladder's measured and predicted sizes."""
    if ladder is None:
        return []
    return [_ladder_row(point) for point in (*ladder.measured, *ladder.predicted)]


def format_gpu_hours(trial: Trial) -> str:
    """Write the GPU hours of a run's own steps, and for a branch those before its fork."""
    text = format_cell(trial.gpu_hours, _format_hours)
    if trial.parent_gpu_hours:
        text += f" after {_format_hours(trial.parent_gpu_hours)}"
    return text


def _format_hours(hours: float) -> str:
    if hours >= 100:
        return f"{hours:,.0f}"
    return f"{hours:.3g}" if hours >= 1 else f"{hours:.2g}"


def _join_parts(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def shorten_paths(text: str) -> str:
    """Write the paths below the working directory as they would be typed there."""
    return re.sub(rf"(?<![\w./-]){re.escape(str(Path.cwd()))}/", "", text)


def _format_findings(ranking: Ranking) -> list[str]:
    candidate_rows = list_candidate_rows(ranking)
    tables = [format_table(rows) for rows in (candidate_rows, list_ladder_rows(ranking.ladder)) if rows]
    label, text = write_headline(ranking)
    return [*tables, _format_lines([f"{label}: {text}", *ranking.warnings])]


def _format_lines(lines: list[str]) -> str:
    return "\n".join(shorten_paths(redact.without(printable(line))) for line in lines)


def _name_runs(candidate: Candidate) -> str:
    first, *others = sorted(candidate.trials)
    return f"{first} and {len(others)} more" if others else first


def _format_law(ladder: Ladder) -> str:
    if ladder.exponent is None:
        return "none"
    return f"loss = {ladder.floor:.3f} + {ladder.scale:.4g} * FLOPs^-{ladder.exponent:.4f}"


def _setting_cells(values: dict[str, Any], keys: list[str]) -> Row:
    values = redact.without_in(values)
    return {key: shorten_paths(format_setting(values[key], key)) or "-" for key in keys}


def _trial_row(trial: Trial, keys: list[str]) -> Row:
    return {
        "RUN": trial.name,
        **_setting_cells(trial.values, keys),
        "STATE": format_state(trial),
        "STEP": format_cell(trial.step, "{:,}".format),
        "TOKENS": format_cell(trial.tokens, format_count),
        "GPU HOURS": format_gpu_hours(trial),
        "LOSS": format_cell(trial.loss, "{:.4f}".format),
        "VAL": format_cell(trial.val_loss, "{:.4f}".format),
    }


def _candidate_row(candidate: Candidate) -> Row:
    row = _setting_cells(candidate.values, list(candidate.values))
    if len(row) > MAX_SETTING_COLUMNS:
        row = {"RUNS": _name_runs(candidate)}
    row["MEAN"] = f"{candidate.mean:.4f}"
    row["SPREAD"] = format_cell(candidate.spread, "{:.4f}".format)
    row["SEEDS"] = f"{candidate.finished} of {len(candidate.trials)}"
    row["BEHIND BEST"] = "not ranked" if candidate.is_set_apart else format_cell(candidate.difference, "{:+.4f}".format)
    row["95% INTERVAL"] = format_cell(candidate.interval, lambda ends: "{:+.4f} to {:+.4f}".format(*ends))
    row["PAIRS"] = format_cell(candidate.pairs or None, str)
    return row


def _ladder_row(point: LadderPoint) -> Row:
    return {
        "SIZE": format_count(point.size),
        "TOKENS": format_count(point.tokens),
        "FLOPS": f"{point.compute:.2e}",
        "LOSS": f"{point.loss:.4f}",
        "SOURCE": "predicted" if point.interval else "measured",
        "95% INTERVAL": format_cell(point.interval, lambda ends: "{:.3f} to {:.3f}".format(*ends)),
    }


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
