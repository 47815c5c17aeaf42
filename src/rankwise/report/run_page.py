"""The content of the page about one run, or about a third-party job that was watched."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.core import files
from rankwise.core.console import format_clock, format_count
from rankwise.doctor.job_folder import diagnose_job_folder
from rankwise.errors import ignore
from rankwise.jobs.states import ACTIVE, Status
from rankwise.own_code.kept import has_copy
from rankwise.report import axis
from rankwise.report.attempts import EXPLANATION_HEADING, draw_timeline, list_attempts, list_hosts
from rankwise.report.charts import MEASURES, Chart, Curve, Marker, chart_over_steps
from rankwise.report.heatmaps import make_heat_maps
from rankwise.report.scores import MAX_SCORE_CHARTS, ScoreHistory, read_scores
from rankwise.report.series import METRICS, Columns, finite, list_figures, to_ordered_columns
from rankwise.report.settings import group_settings, read_settings
from rankwise.report.tables import used_headings
from rankwise.report.telemetry import TimeGrid, read_ranks
from rankwise.report.timeline import Activity, Timeline, build_timeline
from rankwise.store.events import ReadyEvent, StartEvent
from rankwise.store.fork import Fork
from rankwise.store.history import Attempt, History
from rankwise.store.progress import GPU_HOURS, read_progress
from rankwise.store.run import RunFolder
from rankwise.verdict import CauseId, Verdict

LOG_TAIL_LINES = 40
LOG_TAIL_BYTES = 2**14
MAX_WARNINGS = 20
PARENT_COLOUR = 2  # a branch's own curves have the first two
MAX_SKIPPED_STEPS = 5000  # that are considered for a marker
MAX_MARKERS_PER_PERCENT = 2
MIN_LEGEND_SHARE = 0.005  # a smaller share of the time would be shown as 0%


@dataclass(frozen=True)
class MetricChart:
    title: str
    formatter: axis.Formatter = axis.format_number
    from_zero: bool = False


SMALL_CHARTS = {
    "grad_norm": MetricChart("Gradient norm"),
    "lr": MetricChart("Learning rate", from_zero=True),
    "tokens_per_s": MetricChart("Tokens per second", from_zero=True),
    "mfu": MetricChart("MFU", axis.format_percent, from_zero=True),
}


class BeforeFork(NamedTuple):
    """Where a branch forked, and what was logged up to there."""

    fork: Fork
    metrics: Columns


class TimeSpent(NamedTuple):
    activity: Activity
    seconds: float
    share: float


def describe_run(status: Status) -> dict[str, Any]:
    """Return the variables of the template run.html."""
    run = RunFolder(status.path)
    is_training = run.is_training_run()
    history = run.history()
    loss_figures = list_figures(run.metrics_file) if is_training else []
    all_metrics = to_ordered_columns(read_progress(run), (*METRICS, GPU_HOURS, *loss_figures))
    ranks = read_ranks(run)
    scores = read_scores(run)
    fork = run.manifest().fork if is_training else None
    is_own = all_metrics["step"] > (fork.step if fork else 0)
    metrics = _select_rows(all_metrics, is_own)
    before = BeforeFork(fork, _select_rows(all_metrics, ~is_own)) if fork else None
    last_step = metrics["step"].max(initial=fork.step if fork else 1)

    record_times = np.concatenate([metrics["time"], *(rank.values["time"] for rank in ranks)])
    timeline = build_timeline(history, status.state, record_times, time.time(), is_training=is_training)
    seconds = timeline.seconds_by_activity(_seconds_in_steps(metrics, fork))
    attempts = list_attempts(history, timeline, status.attempts)

    settings = {}
    if is_training:
        settings = group_settings(read_settings(run.path))
    heat_maps = []
    if ranks and timeline.attempt_spans:
        heat_maps = make_heat_maps(ranks, TimeGrid(timeline.attempt_spans), metrics)
    log_lines = []
    if status.state == "failed" or not is_training:
        log_lines = _read_log_tail(run, history)
    warnings = [text for attempt in history.attempts for text in attempt.warnings]

    return {
        "status": status,
        "verdict": find_verdict(status),
        "warnings": warnings[-MAX_WARNINGS:],
        "figures": _training_figures(status, metrics, fork) | _time_figures(status, timeline, seconds),
        "charts": _metric_charts(metrics, loss_figures, history, last_step, before) + _cost_charts(all_metrics),
        "scores": scores,
        "score_charts": _score_charts(scores, last_step),
        "timeline": draw_timeline(timeline, history),
        "time_spent": _list_time_spent(timeline, seconds),
        "attempts": attempts,
        "attempt_headings": used_headings(attempts),
        "explanation_heading": EXPLANATION_HEADING,
        "heat_maps": heat_maps,
        "is_sampled": any(rank.is_sampled for rank in ranks),
        "log": log_lines,
        "settings": settings,
        "provenance": _describe_provenance(run, history),
    }


def find_verdict(status: Status) -> Verdict | None:
    """Diagnose a run that has failed, seems to hang, or was stopped by something other than its user."""
    run = RunFolder(status.path)
    if status.state == "failed":
        return diagnose_job_folder(run)
    if status.state in ("running", "stopped") and status.reason:
        verdict = diagnose_job_folder(run)
        if verdict.cause not in (CauseId.HEALTHY, CauseId.UNKNOWN):
            return verdict
    return None


def _select_rows(metrics: Columns, is_chosen: NDArray[np.bool_]) -> Columns:
    return {key: values[is_chosen] for key, values in metrics.items()}


def _seconds_in_steps(metrics: Columns, fork: Fork | None) -> float:
    """Return the time that the logged steps took, without validating and saving."""
    with np.errstate(all="ignore"):
        seconds = np.diff(metrics["tokens"], prepend=fork.tokens if fork else 0) / metrics["tokens_per_s"]
    return float(finite(seconds).sum())


def _training_figures(status: Status, metrics: Columns, fork: Fork | None) -> dict[str, str]:
    """Return the headline figures about progress and speed, by their label."""
    figures = {}
    if status.step is not None:
        figures["Step"] = f"{status.step:,}"
        if status.steps:
            figures["Step"] += f" of {status.steps:,}"
    if fork:
        figures["Branch of"] = f"{Path(fork.path).name}@{fork.step}"
    if status.loss is not None:
        figures["Loss"] = axis.format_loss(status.loss, decimals=3)
    if status.val_loss is not None:
        figures["Validation loss"] = axis.format_loss(status.val_loss, decimals=3)

    tokens = finite(metrics["tokens"])
    if len(tokens):
        figures["Tokens"] = format_count(tokens.max())
    speeds = finite(metrics["tokens_per_s"])
    if len(speeds):
        figures["Tokens per second"] = format_count(float(np.median(speeds)))
    mfus = finite(metrics["mfu"])
    if len(mfus):
        figures["MFU"] = f"{np.median(mfus):.0%}"
    return figures


def _time_figures(status: Status, timeline: Timeline, seconds: dict[Activity, float]) -> dict[str, str]:
    """Return the headline figures about time, by their label."""
    figures = {}
    if timeline.periods:
        activity = Activity.RUNNING if status.step is None else Activity.TRAINING
        figures["Wall time"] = format_clock(timeline.length)
        figures[f"Spent {activity.label}"] = f"{seconds[activity] / timeline.length:.0%}"
    if status.seconds_left and status.state in ACTIVE:
        figures["Training left"] = format_clock(status.seconds_left)
    return figures


def _list_time_spent(timeline: Timeline, seconds: dict[Activity, float]) -> list[TimeSpent]:
    """Return the entries of the timeline's legend."""
    if not timeline.periods:
        return []
    entries = [TimeSpent(activity, total, total / timeline.length) for activity, total in seconds.items()]
    return [entry for entry in entries if entry.share >= MIN_LEGEND_SHARE]


def _metric_charts(
    metrics: Columns, loss_figures: list[str], history: History, last_step: float, before: BeforeFork | None
) -> list[Chart]:
    """Return the chart of the loss, followed by the charts of the other metrics that were logged."""
    charts = [_loss_chart(metrics, history, last_step, before)]
    figure_charts = {name: MetricChart(name) for name in loss_figures}
    for key, spec in (figure_charts | SMALL_CHARTS).items():
        curves = [Curve(spec.title, metrics["step"], metrics[key])]
        if before:
            curves.append(Curve("parent", before.metrics["step"], before.metrics[key], PARENT_COLOUR))
        charts.append(chart_over_steps(spec.title, curves, last_step, spec.formatter, from_zero=spec.from_zero))
    drawn = [chart for chart in charts if chart]
    if before:
        text = f"forked from {before.fork.path} at step {before.fork.step:,}"
        for chart in drawn:
            chart.markers.append(Marker(chart.x.position(before.fork.step), "fork", text))
    return drawn


def _loss_chart(metrics: Columns, history: History, last_step: float, before: BeforeFork | None) -> Chart | None:
    curves = [
        Curve("training", metrics["step"], metrics["loss"]),
        Curve("validation", metrics["step"], metrics["val_loss"], colour=1),
    ]
    first_losses = metrics["loss"][:1]
    if before:
        steps = before.metrics["step"]
        curves.append(Curve("parent's training", steps, before.metrics["loss"], PARENT_COLOUR))
        curves.append(Curve("parent's validation", steps, before.metrics["val_loss"], PARENT_COLOUR + 1))
        first_losses = before.metrics["loss"][:1]
    chart = chart_over_steps("Loss", curves, last_step, skip_start=True)
    if chart is None:
        return None
    chart.markers = _make_markers(metrics, history, chart.x)
    if (first_losses > chart.y.high).any():
        chart.caption = f"The loss began at {first_losses[0]:.3f}, above the chart."
    return chart


def _cost_charts(metrics: Columns) -> list[Chart]:
    """Return the charts of the loss against tokens and against GPU hours. A branch's include its parent's part."""
    charts = []
    for key in ("tokens", GPU_HOURS):
        known = _select_rows(metrics, np.isfinite(metrics[key]))
        curves = [
            Curve("training", known[key], known["loss"]),
            Curve("validation", known[key], known["val_loss"], colour=1),
        ]
        charts.append(
            chart_over_steps("Loss", curves, known[key].max(initial=0), skip_start=True, measure=MEASURES[key])
        )
    return [chart for chart in charts if chart]


def _make_markers(metrics: Columns, history: History, x: axis.Axis) -> list[Marker]:
    """Mark the steps that the run resumed from, and the steps that it skipped."""
    markers = {}  # of several that would be drawn in the same place, only the last is kept

    def add(step: float, kind: Literal["restart", "skip"], text: str) -> None:
        left = x.position(step)
        markers[round(MAX_MARKERS_PER_PERCENT * left), kind] = Marker(left, kind, text)

    resumed_steps = {attempt.start.step for attempt in history.attempts[1:] if attempt.start and attempt.start.step}
    for step in sorted(resumed_steps):
        add(step, "restart", f"resumed from step {step:,}")
    skipped_steps = metrics["step"][metrics["skipped"] == 1]
    for step in skipped_steps[-MAX_SKIPPED_STEPS:]:
        add(step, "skip", f"step {step:,.0f} was not finite")
    return list(markers.values())


def _score_charts(scores: ScoreHistory, last_step: float) -> list[Chart]:
    """Return a chart for each metric that was scored at more than one step."""
    metrics = [metric for metric, points in scores.points.items() if len(points) > 1]
    charts = []
    for metric in metrics[:MAX_SCORE_CHARTS]:
        chart = chart_over_steps(metric.title, [scores.curve(metric, metric.metric)], last_step)
        if chart:
            charts.append(chart)
    return charts


def _read_log_tail(run: RunFolder, history: History) -> list[str]:
    """Return the last lines of the job's Slurm log, or else of the last attempt's own log."""
    paths = []
    if history.job_id:
        paths.append(run.slurm_log(history.job_id))
    log_name = "train.log"
    if history.last and history.last.start and history.last.start.log:
        log_name = Path(history.last.start.log).name  # only the name, so that a report shows no file outside logs/
    paths.append(run.logs / log_name)

    for path in paths:
        with ignore(OSError):
            is_cut = path.stat().st_size > LOG_TAIL_BYTES
            lines = files.read_tail(path, LOG_TAIL_BYTES).rstrip().split("\n")
            if is_cut:
                lines = lines[1:]
            # A progress bar redraws its line after a carriage return. Keep only its last state.
            return [line.rstrip().rpartition("\r")[2] for line in lines[-LOG_TAIL_LINES:] if line]
    return []


def _describe_provenance(run: RunFolder, history: History) -> dict[str, Any]:
    """Return where and with what software the last attempt ran, by label."""
    started = [attempt for attempt in history.attempts if attempt.start]
    attempt = started[-1] if started else Attempt(job_id=None)
    start = attempt.start or StartEvent()
    ready = attempt.ready or ReadyEvent()
    facts = {
        "folder": str(run.path.resolve()),
        "program": None if run.is_training_run() else run.program(),
        "device": ready.device,
        "precision": ready.dtype,
        "compiled": ready.compiled,
        "hosts": ", ".join(list_hosts(attempt)) or None,
        "git commit": start.git_commit,
        "code": str(run.code.resolve()) if has_copy(run) else None,
        **(start.versions or {}),
    }
    return {name: value for name, value in facts.items() if value is not None}
