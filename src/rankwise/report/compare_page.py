"""What the page shows of a sweep, or of any several runs."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rankwise.jobs.states import Ranking, Status, Trial
from rankwise.report import axis
from rankwise.report.charts import COLOURS, Chart, Curve, Line, line, over_steps, style
from rankwise.report.run_page import verdict_of
from rankwise.report.scores import MOST_CHARTS, read_scores
from rankwise.report.series import read_metrics
from rankwise.store.run import RunFolder
from rankwise.sweep.ranking import rank_trials
from rankwise.verdict import CauseId

MOST_CURVES = 2 * COLOURS
MOST_VERDICTS, MOST_SWEPT, MOST_VALUE_LABELS, MOST_SCORE_COLUMNS = 10, 8, 8, 6
CURVES = {"val_loss": "Validation loss", "loss": "Training loss", "grad_norm": "Gradient norm"}
FROM_ZERO = {"lr": "Learning rate", "tokens_per_s": "Tokens a second"}


def rank_runs(runs: list[Status]) -> Ranking:
    """As if they were a sweep over the settings in which they differ."""
    settings = [_settings(run.path) for run in runs]
    trained = [each for each in settings if each]
    differing = [key for key in next(iter(trained), {}) if any(each[key] != trained[0][key] for each in trained)]
    paths = [Path(os.path.abspath(run.path)) for run in runs]  # noqa: PTH100 (a link keeps the name it was given)
    common = os.path.commonpath([path.parent for path in paths])
    return rank_trials(
        [
            Trial(**vars(run), name=str(path.relative_to(common)), values={key: each.get(key) for key in differing})
            for run, path, each in zip(runs, paths, settings, strict=True)
        ]
    )


def compare(ranking: Ranking) -> dict[str, Any]:
    """The variables of runs.html."""
    trials = ranking.trials
    drawn = [trial for trial in trials if trial.step][:MOST_CURVES]
    swept = list(trials[0].values)
    scores = {trial.name: read_scores(RunFolder(trial.path)) for trial in trials}
    measures = sorted({measure for each in scores.values() for measure in each.by_measure})
    last_step = max((trial.step or 1 for trial in drawn), default=1)
    score_charts = [
        over_steps(
            ", ".join(measure),
            [scores[trial.name].curve(measure, trial.name, colour) for colour, trial in enumerate(drawn)],
            last_step,
        )
        for measure in measures[:MOST_CHARTS]
    ]
    troubled = [trial for trial in trials if trial.state == "failed" or (trial.state == "running" and trial.reason)]
    shared: dict[str, dict[str, Any]] = {}
    for key, value in next(filter(None, (_settings(trial.path) for trial in trials)), {}).items():
        if key not in swept and value is not None:
            shared.setdefault(key.partition(".")[0], {})[key.partition(".")[2]] = value
    return {
        "ranking": ranking,
        "swept": swept,
        "styles": {trial.name: style(colour) for colour, trial in enumerate(drawn)},
        "undrawn": sum(bool(trial.step) for trial in trials) - len(drawn),
        "verdicts": [(trial, found) for trial in troubled[:MOST_VERDICTS] if (found := verdict_of(trial))],
        "charts": _overlays(drawn, last_step),
        "against": [chart for key in swept[:MOST_SWEPT] if (chart := _against(key, ranking))],
        "score_charts": [chart for chart in score_charts if chart],
        "measures": measures[:MOST_SCORE_COLUMNS],
        "scores": scores,
        "settings": shared,
    }


def spell_setting(value: Any) -> str:
    """As it is typed on the command line."""
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _settings(path: Path) -> dict[str, Any]:
    return RunFolder(path).manifest().config.flat() if RunFolder(path).is_training_run() else {}


def _overlays(trials: list[Trial], last_step: float) -> list[Chart]:
    keys = CURVES | FROM_ZERO
    read = [read_metrics(RunFolder(trial.path).metrics_file, ("step", *keys)) for trial in trials]
    charts = []
    for key, title in keys.items():
        curves = [
            Curve(trial.name, metrics["step"], metrics[key], colour, sets_scale=trial.reason != CauseId.LOSS_DIVERGED)
            for colour, (trial, metrics) in enumerate(zip(trials, read, strict=True))
        ]
        chart = over_steps(title, curves[::-1], last_step, from_zero=key in FROM_ZERO, skip_start="loss" in key)
        charts += [replace(chart, tips=[])] if chart else []
    return charts


def _against(key: str, ranking: Ranking) -> Chart | None:
    """A dot for each finished trial, since losses compare only at the end, and a line through each value's best."""
    done = [trial for trial in ranking.trials if trial.state == "finished" and _final(trial) is not None]
    values = list({spell_setting(trial.values[key]): trial.values[key] for trial in ranking.trials}.values())
    values = [value for value in values if value is not None]
    done = [trial for trial in done if trial.values[key] is not None]
    if not done or len(values) < 2:
        return None
    is_numeric = all(type(value) in (int, float) for value in values)
    values.sort(key=None if is_numeric else spell_setting)
    at = {spell_setting(value): float(value if is_numeric else index) for index, value in enumerate(values)}
    names = {position: axis.number(position) if is_numeric else name[-24:] for name, position in at.items()}
    x = axis.around(np.array(list(names)), log_ratio=3) if is_numeric else axis.Axis(-0.5, len(values) - 0.5)
    x = replace(x, spell=names.__getitem__, marked=_apart(list(names), x))
    y = axis.around(np.array([_final(trial) for trial in done]))
    best: dict[float, float] = {}
    for candidate in ranking.candidates:
        if candidate.mean is not None and (value := spell_setting(candidate.values.get(key))) in at:
            best[at[value]] = min(best.get(at[value], np.inf), candidate.mean)
    through = Curve("The best mean over seeds", *np.array(sorted(best.items())).reshape(-1, 2).T)
    dots = [
        (float(x.place(at[spell_setting(trial.values[key])])), 100 - float(y.place(loss)), f"{trial.name}: {loss:.4f}")
        for trial in done
        if (loss := _final(trial)) is not None
    ]
    left_out = len(ranking.trials) - len(done)
    note = f"{left_out} of {len(ranking.trials)} did not finish or have yet to, and have no dot." * bool(left_out)
    drawn = Line(through.name, style(0), line(through, x, y).points if is_numeric else "", "", dots)
    return Chart(f"Final loss against {key}", x, y, [drawn], note)


def _final(trial: Trial) -> float | None:
    return trial.loss if trial.val_loss is None else trial.val_loss


def _apart(values: list[float], x: axis.Axis) -> list[float]:
    kept = values[:1]
    for value in values[1:]:
        if x.place(value) - x.place(kept[-1]) >= 80 / MOST_VALUE_LABELS:
            kept.append(value)
    return kept
