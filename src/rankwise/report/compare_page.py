"""The content of the page about a sweep, or about any several runs."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from rankwise.jobs.states import Ranking, Status, Trial
from rankwise.report import axis
from rankwise.report.axis import Axis
from rankwise.report.charts import COLOURS, Chart, Curve, Dot, DrawnCurve, chart_over_steps, draw_curve, style_for
from rankwise.report.run_page import find_verdict
from rankwise.report.scores import MAX_SCORE_CHARTS, ScoreHistory, TaskMetric, read_scores
from rankwise.report.series import MAX_FIGURES, list_figures, read_metrics
from rankwise.report.settings import group_settings, read_settings
from rankwise.report.tables import format_setting
from rankwise.store.run import RunFolder
from rankwise.store.sweep import CHOICE_KEYS
from rankwise.sweep.choices import applies, is_within
from rankwise.sweep.ranking import rank_trials
from rankwise.verdict import CauseId, Verdict

MAX_CURVES = 2 * COLOURS  # each colour once solid, and once dashed
MAX_VERDICTS = 10
MAX_SETTING_CHARTS = 8
MAX_SCORE_COLUMNS = 6
MAX_LABEL_LENGTH = 24
MIN_LABEL_DISTANCE = 10  # in percent of the axis
MIN_SETTING_LOG_RATIO = 3  # swept values usually grow by a factor, so their axis becomes logarithmic early

CHART_TITLES = {
    "val_loss": "Validation loss",
    "loss": "Training loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_s": "Tokens per second",
}
LOSSES = ("val_loss", "loss")
CHARTED_FROM_ZERO = ("lr", "tokens_per_s")
BEST_LINE_NAME = "The best mean over seeds"


def rank_runs(runs: list[Status]) -> Ranking:
    """Rank any runs as if they were a sweep over the settings in which they differ."""
    all_settings = [read_settings(run.path) for run in runs]
    differing_keys = _find_differing_keys([settings for settings in all_settings if settings])
    paths = [Path(os.path.abspath(run.path)) for run in runs]  # noqa: PTH100 (a link keeps the name it was given)
    common_folder = os.path.commonpath([path.parent for path in paths])
    trials = []
    for run, path, settings in zip(runs, paths, all_settings, strict=True):
        values = {key: settings.get(key) for key in differing_keys}
        trials.append(Trial(**vars(run), name=str(path.relative_to(common_folder)), values=values))
    return rank_trials(trials)


def describe_ranking(ranking: Ranking) -> dict[str, Any]:
    """Return the variables of the template runs.html."""
    trials = ranking.trials
    swept_keys = list(trials[0].values)
    started = [trial for trial in trials if trial.step]
    drawn = started[:MAX_CURVES]
    last_step = max((trial.step or 1 for trial in drawn), default=1)
    scores = {trial.name: read_scores(RunFolder(trial.path)) for trial in trials}
    task_metrics = sorted({metric for history in scores.values() for metric in history.points})
    setting_charts = [_chart_against_setting(key, ranking) for key in swept_keys[:MAX_SETTING_CHARTS]]
    return {
        "ranking": ranking,
        "swept_keys": swept_keys,
        "styles": {trial.name: style_for(colour) for colour, trial in enumerate(drawn)},
        "undrawn_count": len(started) - len(drawn),
        "verdicts": _find_verdicts(trials),
        "charts": _overlay_charts(drawn, last_step),
        "setting_charts": [chart for chart in setting_charts if chart],
        "score_charts": _score_charts(drawn, scores, task_metrics[:MAX_SCORE_CHARTS], last_step),
        "task_metrics": task_metrics[:MAX_SCORE_COLUMNS],
        "scores": scores,
        "settings": _shared_settings(trials, swept_keys),
    }


def _find_differing_keys(all_settings: list[dict[str, Any]]) -> list[str]:
    """List the settings that differ among the runs on which they have an effect."""
    differing = []
    for key in dict.fromkeys(key for settings in all_settings for key in settings):
        values = [settings.get(key) for settings in all_settings if applies(key, settings)]
        if any(value != values[0] for value in values):
            differing.append(key)
    return differing


def _shared_settings(trials: list[Trial], swept_keys: list[str]) -> dict[str, dict[str, Any]]:
    """Return the settings that were not swept, by section. They are read from one trial of each kind."""
    runs = [trial for trial in trials if RunFolder(trial.path).is_training_run()]
    kinds = {repr([trial.values.get(key) for key in CHOICE_KEYS]): trial for trial in reversed(runs)}
    settings: dict[str, Any] = {}
    for trial in kinds.values():
        settings |= read_settings(trial.path)
    shared = [key for key in settings if not any(is_within(key, swept) for swept in swept_keys)]
    return group_settings({key: settings[key] for key in shared})


def _find_verdicts(trials: list[Trial]) -> list[tuple[Trial, Verdict]]:
    """Diagnose the first trials that have failed or seem to hang."""
    troubled = [trial for trial in trials if trial.state == "failed" or (trial.state == "running" and trial.reason)]
    verdicts = []
    for trial in troubled[:MAX_VERDICTS]:
        verdict = find_verdict(trial)
        if verdict:
            verdicts.append((trial, verdict))
    return verdicts


def _overlay_charts(trials: list[Trial], last_step: float) -> list[Chart]:
    """Return a chart for each metric, with a curve for each trial."""
    paths = [RunFolder(trial.path).metrics_file for trial in trials]
    loss_figures = list(dict.fromkeys(name for path in paths for name in list_figures(path)))[:MAX_FIGURES]
    titles = CHART_TITLES | {name: name for name in loss_figures}
    all_metrics = [read_metrics(path, ("step", *titles)) for path in paths]
    charts = []
    for key, title in titles.items():
        curves = []
        for colour, (trial, metrics) in enumerate(zip(trials, all_metrics, strict=True)):
            has_diverged = trial.reason == CauseId.LOSS_DIVERGED
            curves.append(Curve(trial.name, metrics["step"], metrics[key], colour, sets_scale=not has_diverged))
        curves.reverse()  # the best trial is drawn last, on top
        chart = chart_over_steps(title, curves, last_step, from_zero=key in CHARTED_FROM_ZERO, skip_start=key in LOSSES)
        if chart:
            chart.tooltips = []  # they would describe only one trial
            charts.append(chart)
    return charts


def _score_charts(
    trials: list[Trial], scores: dict[str, ScoreHistory], task_metrics: list[TaskMetric], last_step: float
) -> list[Chart]:
    """Return a chart for each metric of each task, with a curve for each trial."""
    charts = []
    for metric in task_metrics:
        curves = [scores[trial.name].curve(metric, trial.name, colour) for colour, trial in enumerate(trials)]
        chart = chart_over_steps(metric.title, curves, last_step)
        if chart:
            charts.append(chart)
    return charts


def _chart_against_setting(key: str, ranking: Ranking) -> Chart | None:
    """Draw the final loss against one swept setting. Return None if there is nothing to compare.

    Only finished trials get a dot, because losses can be compared only at the end. If the setting is a number, a line
    joins the best result for each value.
    """
    trials = [trial for trial in ranking.trials if format_setting(trial.values[key], key)]
    values = {format_setting(trial.values[key], key): trial.values[key] for trial in trials}
    results = _list_final_losses(trials)
    if not results or len(values) < 2:
        return None

    is_numeric = all(type(value) in (int, float) for value in values.values())  # a bool is not a number here
    if is_numeric:
        x, x_values = _numeric_axis(values)
    else:
        x, x_values = _categorical_axis(sorted(values))
    y = axis.for_values(np.array([loss for _, loss in results]))

    dots = []
    for trial, loss in results:
        x_value = x_values[format_setting(trial.values[key], key)]
        dots.append(Dot(x.position(x_value), 100 - y.position(loss), f"{trial.name}: {loss:.4f}"))
    line = ""
    if is_numeric:
        line = draw_curve(_best_means(key, ranking, x_values), x, y).points
    chart = Chart(f"Final loss against {key}", x, y, [DrawnCurve(BEST_LINE_NAME, style_for(0), line, "", dots)])

    missing = len(ranking.trials) - len(results)
    if missing:
        chart.caption = f"Only finished runs have a dot. {missing} of {len(ranking.trials)} have none."
    return chart


def _list_final_losses(trials: list[Trial]) -> list[tuple[Trial, float]]:
    """Pair each finished trial with its validation loss, or with its training loss if it has none."""
    results = []
    for trial in trials:
        loss = trial.loss if trial.val_loss is None else trial.val_loss
        if trial.state == "finished" and loss is not None:
            results.append((trial, loss))
    return results


def _numeric_axis(values: dict[str, float]) -> tuple[Axis, dict[str, float]]:
    """Return an axis for numbers, and the x value of each formatted setting."""
    x_values = {text: float(value) for text, value in values.items()}
    labels = {value: axis.format_number(value) for value in sorted(x_values.values())}
    x = axis.for_values(np.array(list(labels)), log_ratio=MIN_SETTING_LOG_RATIO)
    return axis.with_labels(x, labels, MIN_LABEL_DISTANCE), x_values


def _categorical_axis(texts: list[str]) -> tuple[Axis, dict[str, float]]:
    """Return an axis with evenly spaced values, and the x value of each formatted setting."""
    x_values = {text: float(index) for index, text in enumerate(texts)}
    labels = {value: text[-MAX_LABEL_LENGTH:] for text, value in x_values.items()}
    x = Axis(-0.5, len(texts) - 0.5)
    return axis.with_labels(x, labels, MIN_LABEL_DISTANCE), x_values


def _best_means(key: str, ranking: Ranking, x_values: dict[str, float]) -> Curve:
    """Return the lowest mean loss over seeds for each value of a setting."""
    best: dict[float, float] = {}
    for candidate in ranking.candidates:
        x_value = x_values.get(format_setting(candidate.values.get(key), key))
        if x_value is not None and candidate.mean is not None:
            best[x_value] = min(best.get(x_value, math.inf), candidate.mean)
    ascending = sorted(best)
    return Curve(BEST_LINE_NAME, np.array(ascending), np.array([best[x_value] for x_value in ascending]))
