"""Charts with a curve for each run of a comparison, against steps, tokens or GPU hours."""

from typing import NamedTuple

import numpy as np

from rankwise.report.charts import MEASURES, Chart, Curve, Marker, chart_over_steps, style_for
from rankwise.report.series import MAX_FIGURES, Columns, list_figures, to_ordered_columns
from rankwise.store.fork import Fork
from rankwise.store.progress import GPU_HOURS, read_progress
from rankwise.store.run import RunFolder
from rankwise.sweep.facts import read_facts
from rankwise.sweep.results import Trial
from rankwise.verdict import CauseId

LOSS_TITLES = {"val_loss": "Validation loss", "loss": "Training loss"}
OTHER_TITLES = {"grad_norm": "Gradient norm", "lr": "Learning rate", "tokens_per_s": "Tokens per second"}
CHARTED_FROM_ZERO = ("lr", "tokens_per_s")


class DrawnRun(NamedTuple):
    trial: Trial
    colour: int
    metrics: Columns  # a branch's begin with its parent's
    fork: Fork | None
    first_step: float  # of the part that is drawn


class Overlays:
    """The curves of some runs. Each has the colour of its place in the list."""

    def __init__(self, trials: list[Trial]) -> None:
        folders = [RunFolder(trial.path) for trial in trials]
        figures = dict.fromkeys(name for run in folders for name in list_figures(run.metrics_file))
        self._other_titles = OTHER_TITLES | {name: name for name in list(figures)[:MAX_FIGURES]}
        keys = list(dict.fromkeys([*MEASURES, *LOSS_TITLES, *self._other_titles]))
        manifests = [read_facts(trial.path).manifest for trial in trials]
        self._runs: list[DrawnRun] = []
        drawn_until = {manifest.id: np.inf for manifest in manifests if manifest}
        for colour, (trial, run, manifest) in enumerate(zip(trials, folders, manifests, strict=True)):
            fork = manifest.fork if manifest else None
            first_step = 0.0
            if fork:  # the steps that branches share are drawn once
                first_step = min(fork.step, drawn_until.get(fork.run, 0))
                drawn_until[fork.run] = max(fork.step, drawn_until.get(fork.run, 0))
            self._runs.append(DrawnRun(trial, colour, to_ordered_columns(read_progress(run), keys), fork, first_step))
        devices = {each.ready.device for run in folders for each in run.history().attempts if each.ready}
        self._devices = sorted(filter(None, devices))

    def chart_losses(self) -> list[Chart]:
        """Chart both losses against each measure of a run's progress."""
        charts: list[Chart | None] = []
        for key, title in LOSS_TITLES.items():
            charts += [self._chart(key, title, measure_key) for measure_key in MEASURES]
        return [chart for chart in charts if chart]

    def chart_others(self) -> list[Chart]:
        """Chart the other metrics against the step."""
        charts = [self._chart(key, title, "step") for key, title in self._other_titles.items()]
        return [chart for chart in charts if chart]

    def _chart(self, key: str, title: str, measure_key: str) -> Chart | None:
        curves = [_make_curve(run, key, measure_key) for run in reversed(self._runs)]  # the best is drawn on top
        end = max((curve.steps.max(initial=0) for curve in curves), default=0)
        measure = MEASURES[measure_key]
        chart = chart_over_steps(
            title, curves, end, from_zero=key in CHARTED_FROM_ZERO, skip_start=key in LOSS_TITLES, measure=measure
        )
        if chart is None:
            return None
        chart.tooltips = []  # they would describe only one run
        chart.markers = self._mark_forks(measure_key, chart)
        if measure_key == GPU_HOURS:
            chart.caption = self._describe_devices()
        return chart

    def _mark_forks(self, measure_key: str, chart: Chart) -> list[Marker]:
        markers = {}  # of the branches of one checkpoint, the best gives the line its colour
        for run in reversed(self._runs):
            progress = run.metrics[measure_key]
            is_known = np.isfinite(progress)
            if run.fork and is_known.any():
                place = np.interp(run.fork.step, run.metrics["step"][is_known], progress[is_known])
                text = f"{run.trial.name} forked from {run.fork.path} at step {run.fork.step:,}"
                marker = Marker(chart.x.position(float(place)), "fork", text, style_for(run.colour))
                markers[run.fork.run, run.fork.step] = marker
        return list(markers.values())

    def _describe_devices(self) -> str:
        if len(self._devices) > 1:
            return f"The hardware differs: {', '.join(self._devices)}."
        if self._devices == ["CPU"]:
            return "Each CPU rank counts as a GPU."
        return ""


def _make_curve(run: DrawnRun, key: str, measure_key: str) -> Curve:
    """Return the part of a run's curve that is drawn. A branch's starts at its parent's last point before the fork."""
    is_known = np.isfinite(run.metrics[measure_key]) & np.isfinite(run.metrics[key])
    steps = run.metrics["step"][is_known]
    start = max(0, int(np.searchsorted(steps, run.first_step, side="right")) - 1)
    progress = run.metrics[measure_key][is_known][start:]
    values = run.metrics[key][is_known][start:]
    return Curve(run.trial.name, progress, values, run.colour, sets_scale=run.trial.reason != CauseId.LOSS_DIVERGED)
