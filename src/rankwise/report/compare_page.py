"""The content of the page about a sweep, or about any several runs."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from rankwise.report import axis
from rankwise.report.axis import Axis
from rankwise.report.charts import COLOURS, Chart, Curve, Dot, DrawnCurve, chart_over_steps, draw_curve, style_for
from rankwise.report.ladder_chart import chart_ladder
from rankwise.report.overlays import Overlays
from rankwise.report.run_page import find_verdict
from rankwise.report.scores import MAX_SCORE_CHARTS, ScoreHistory, TaskMetric, read_scores
from rankwise.report.settings import group_settings
from rankwise.report.sweep import list_candidate_rows, list_ladder_rows, shorten_paths, write_headline
from rankwise.store.run import RunFolder
from rankwise.sweep.choices import is_within
from rankwise.sweep.facts import is_incidental, read_facts
from rankwise.sweep.results import Ranking, Trial
from rankwise.sweep.values import FORK, format_setting, is_plain_number
from rankwise.verdict import Verdict

MAX_CURVES = 2 * COLOURS  # each colour once solid, and once dashed
MAX_VERDICTS = 10
MAX_SETTING_CHARTS = 8
MAX_SCORE_COLUMNS = 6
MAX_LABEL_LENGTH = 24
MIN_LABEL_DISTANCE = 10  # in percent of the axis
MIN_SETTING_LOG_RATIO = 3  # swept values usually grow by a factor, so their axis becomes logarithmic early

BEST_LINE_NAME = "The best mean over seeds"


def describe_ranking(ranking: Ranking) -> dict[str, Any]:
    """Return the variables of the template runs.html."""
    trials = ranking.trials
    swept_keys = list(trials[0].values)
    started = [trial for trial in trials if trial.step]
    drawn = started[:MAX_CURVES]
    last_step = max((trial.step or 1 for trial in drawn), default=1)
    scores = {trial.name: read_scores(RunFolder(trial.path)) for trial in trials}
    task_metrics = sorted({metric for history in scores.values() for metric in history.points})
    setting_charts = [_chart_against_setting(key, ranking) for key in _choose_charted_keys(ranking)]
    overlays = Overlays(drawn)
    return {
        "ranking": ranking,
        "swept_keys": swept_keys,
        "styles": {trial.name: style_for(colour) for colour, trial in enumerate(drawn)},
        "undrawn_count": len(started) - len(drawn),
        "verdicts": _find_verdicts(trials),
        "headline": write_headline(ranking),
        "candidate_rows": list_candidate_rows(ranking),
        "ladder_rows": list_ladder_rows(ranking.ladder),
        "ladder_chart": chart_ladder(ranking.ladder),
        "loss_charts": overlays.chart_losses(),
        "other_charts": overlays.chart_others(),
        "setting_charts": [chart for chart in setting_charts if chart],
        "score_charts": _score_charts(drawn, scores, task_metrics[:MAX_SCORE_CHARTS], last_step),
        "task_metrics": task_metrics[:MAX_SCORE_COLUMNS],
        "scores": scores,
        "settings": _shared_settings(trials, swept_keys),
    }


def _choose_charted_keys(ranking: Ranking) -> list[str]:
    """Choose the settings against which the final loss is drawn. If no run can be the best, that would mislead."""
    if ranking.best is None:
        return []
    return [key for key in ranking.candidates[0].values if not is_incidental(key)][:MAX_SETTING_CHARTS]


def _shared_settings(trials: list[Trial], swept_keys: list[str]) -> dict[str, dict[str, Any]]:
    """Return the settings that are the same in all runs on which they have an effect, by section."""
    values = defaultdict(list)
    for trial in trials:
        for key, value in read_facts(trial.path).settings.items():
            if not any(is_within(key, swept) for swept in [*swept_keys, FORK]):
                values[key].append(value)
    return group_settings({key: first for key, (first, *others) in values.items() if others == [first] * len(others)})


def _find_verdicts(trials: list[Trial]) -> list[tuple[Trial, Verdict]]:
    """Diagnose the first trials that have failed or seem to hang."""
    troubled = [trial for trial in trials if trial.state == "failed" or (trial.state == "running" and trial.reason)]
    verdicts = []
    for trial in troubled[:MAX_VERDICTS]:
        verdict = find_verdict(trial)
        if verdict:
            verdicts.append((trial, verdict))
    return verdicts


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
    set_apart = {name for each in ranking.candidates if each.is_set_apart for name in each.trials}
    trials = [trial for trial in trials if trial.name not in set_apart]
    results = [(trial, trial.final_loss) for trial in trials if trial.final_loss is not None]
    values = {format_setting(trial.values[key], key): trial.values[key] for trial in trials}
    if not results or len(values) < 2:
        return None

    is_numeric = all(map(is_plain_number, values.values()))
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
    curve = DrawnCurve(BEST_LINE_NAME, style_for(0), line, "", dots)
    chart = Chart(f"Final loss against {key}", x, y, [curve], x_label=key, y_label="Final loss")

    missing = len(ranking.trials) - len(results)
    if missing:
        chart.caption = f"Only ranked runs have a dot. {missing} of {len(ranking.trials)} have none."
    return chart


def _numeric_axis(values: dict[str, float]) -> tuple[Axis, dict[str, float]]:
    """Return an axis for numbers, and the x value of each formatted setting."""
    x_values = {text: float(value) for text, value in values.items()}
    labels = {value: axis.format_number(value) for value in sorted(x_values.values())}
    x = axis.for_values(np.array(list(labels)), log_ratio=MIN_SETTING_LOG_RATIO)
    return axis.with_labels(x, labels, MIN_LABEL_DISTANCE), x_values


def _categorical_axis(texts: list[str]) -> tuple[Axis, dict[str, float]]:
    """Return an axis with evenly spaced values, and the x value of each formatted setting."""
    x_values = {text: float(index) for index, text in enumerate(texts)}
    labels = {value: shorten_paths(text)[-MAX_LABEL_LENGTH:] for text, value in x_values.items()}
    x = Axis(-0.5, len(texts) - 0.5)
    return axis.with_labels(x, labels, MIN_LABEL_DISTANCE), x_values


def _best_means(key: str, ranking: Ranking, x_values: dict[str, float]) -> Curve:
    """Return the lowest mean loss over seeds for each value of a setting."""
    best: dict[float, float] = {}
    for candidate in ranking.candidates:
        x_value = x_values.get(format_setting(candidate.values.get(key), key))
        if x_value is not None and candidate.mean is not None and not candidate.is_set_apart:
            best[x_value] = min(best.get(x_value, math.inf), candidate.mean)
    ascending = sorted(best)
    return Curve(BEST_LINE_NAME, np.array(ascending), np.array([best[x_value] for x_value in ascending]))
