"""What the page shows of one run, or of a job that was only watched."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankwise.core.console import format_clock, format_count
from rankwise.doctor.job_folder import diagnose_job_folder
from rankwise.errors import ignore
from rankwise.jobs.states import Status
from rankwise.report import axis
from rankwise.report.charts import Chart, Curve, over_steps
from rankwise.report.heatmaps import Values, heat_maps
from rankwise.report.scores import MOST_CHARTS, read_scores
from rankwise.report.series import read_metrics
from rankwise.report.telemetry import RunningTime, read_ranks
from rankwise.report.timeline import Timeline, timeline, when
from rankwise.store.events import ReadyEvent, StartEvent
from rankwise.store.history import Attempt, History
from rankwise.store.run import RunFolder
from rankwise.verdict import CauseId, Verdict

LOG_LINES, LOG_BYTES = 40, 2**14
MOST_ATTEMPTS, MOST_WARNINGS = 200, 20


@dataclass(frozen=True)
class Plotted:
    title: str
    spell: axis.Spelling = axis.number
    from_zero: bool = False


PLOTTED = {
    "grad_norm": Plotted("Gradient norm"),
    "lr": Plotted("Learning rate", from_zero=True),
    "tokens_per_s": Plotted("Tokens a second", from_zero=True),
    "mfu": Plotted("MFU", axis.percent, from_zero=True),
}


def describe(status: Status) -> dict[str, Any]:
    """The variables of run.html."""
    run = RunFolder(status.path)
    history, trained = run.history(), run.is_training_run()
    settings = run.manifest().config.model_dump(exclude_none=True) if trained else {}
    metrics, ranks, scores = read_metrics(run.metrics_file), read_ranks(run), read_scores(run)
    signs_of_life = np.concatenate([metrics["time"], *(each.values["time"] for each in ranks)])
    times = timeline(history, status.state, signs_of_life, time.time(), trained=trained)
    spent = times.seconds(_seconds_in_steps(metrics))
    last_step = metrics["step"].max(initial=1)
    return {
        "status": status,
        "verdict": verdict_of(status),
        "warnings": [text for attempt in history.attempts for text in attempt.warnings][-MOST_WARNINGS:],
        "figures": _figures(status, metrics, times, spent),
        "charts": _charts(metrics, history, last_step),
        "scores": scores,
        "score_charts": [
            over_steps(", ".join(measure), [scores.curve(measure, measure[1])], last_step)
            for measure in [measure for measure, each in scores.by_measure.items() if len(each) > 1][:MOST_CHARTS]
        ],
        "timeline": _bar(times, history) if times.stretches else None,
        "spent": [(kind, value, value / times.length) for kind, value in spent.items() if value],
        "attempts": [
            _attempt_row(number, *each)
            for number, each in enumerate(zip(history.attempts, times.spans, status.attempts, strict=False), 1)
        ][-MOST_ATTEMPTS:],
        "heat_maps": heat_maps(ranks, RunningTime(times.spans), metrics) if ranks and times.spans else [],
        "sampled": any(each.sampled for each in ranks),
        "log": _log_tail(run, history) if status.state == "failed" or not trained else [],
        "settings": settings,
        "provenance": _provenance(run, history),
    }


def verdict_of(status: Status) -> Verdict | None:
    """For a run that has failed, seems to hang, or was stopped by something other than its user."""
    if status.state != "failed" and (not status.reason or status.state not in ("running", "stopped")):
        return None
    found = diagnose_job_folder(RunFolder(status.path))
    return found if status.state == "failed" or found.cause not in (CauseId.HEALTHY, CauseId.UNKNOWN) else None


def _seconds_in_steps(metrics: Values) -> float:
    with np.errstate(all="ignore"):
        seconds = np.diff(metrics["tokens"], prepend=0) / metrics["tokens_per_s"]
    return float(seconds[np.isfinite(seconds)].sum())


def _figures(status: Status, metrics: Values, times: Timeline, spent: dict[str, float]) -> dict[str, str]:
    figures = {}
    if status.step is not None:
        figures["Step"] = f"{status.step:,}" + (f" of {status.steps:,}" if status.steps else "")
    for name, loss in (("Loss", status.loss), ("Validation loss", status.val_loss)):
        if loss is not None:
            figures[name] = f"{loss:.3f}" if loss < 1000 else axis.number(loss)
    for name, key, pick, spell in (
        ("Tokens", "tokens", np.max, format_count),
        ("Tokens a second", "tokens_per_s", np.median, format_count),
        ("MFU", "mfu", np.median, "{:.0%}".format),
    ):
        if len(known := metrics[key][np.isfinite(metrics[key])]):
            figures[name] = spell(float(pick(known)))
    if times.stretches:
        kind = "running" if status.step is None else "training"
        figures |= {"Wall time": format_clock(times.length), f"Spent {kind}": f"{spent[kind] / times.length:.0%}"}
    if status.seconds_left and status.state in ("queued", "running"):
        figures["Training left"] = format_clock(status.seconds_left)
    return figures


def _charts(metrics: Values, history: History, last_step: float) -> list[Chart]:
    steps = metrics["step"]
    curves = [Curve("training", steps, metrics["loss"]), Curve("validation", steps, metrics["val_loss"], 1)]
    loss = over_steps("Loss", curves, last_step, skip_start=True)
    if loss:
        resumed = {step for attempt in history.attempts[1:] if attempt.start and (step := attempt.start.step)}
        marks = [(step, "restart", f"resumed from step {step:,}") for step in sorted(resumed)]
        marks += [(step, "skip", f"step {step:,.0f} was not finite") for step in steps[metrics["skipped"] == 1]]
        apart = {(round(2 * float(loss.x.place(step))), kind): (step, kind, text) for step, kind, text in marks[-5000:]}
        loss.marks = [(float(loss.x.place(step)), kind, text) for step, kind, text in apart.values()]
        if metrics["loss"][0] > loss.y.high:
            loss.note = f"It began at {metrics['loss'][0]:.3f}, above the chart."
    others = [
        over_steps(
            each.title, [Curve(each.title, steps, metrics[key])], last_step, each.spell, from_zero=each.from_zero
        )
        for key, each in PLOTTED.items()
    ]
    return [chart for chart in (loss, *others) if chart]


def _bar(times: Timeline, history: History) -> dict[str, Any]:
    marks = axis.of_seconds(times.length)
    x = axis.Axis(0, times.length, marks.spell, marked=marks.marked)

    def place(moment: float) -> float:
        return min(100.0, float(x.place(moment - times.start)))

    saves = [event for attempt in history.attempts for event in attempt.checkpoints]
    apart = {round(4 * place(when(event))): event for event in saves}
    return {
        "x": x,
        "stretches": [
            (place(each.start), round(place(each.end) - place(each.start), 2), each.kind, each.end - each.start)
            for each in times.stretches
        ],
        "checkpoints": [(place(when(event)), event.step) for event in apart.values()],
        "endings": [
            (place(end), number, attempt.cause)
            for number, (attempt, (_, end)) in enumerate(zip(history.attempts, times.spans, strict=True), 1)
            if attempt.cause
        ],
    }


def _attempt_row(number: int, attempt: Attempt, span: tuple[float, float], ending: str) -> dict[str, str]:
    start = attempt.start or StartEvent()
    first, layout = start.step, start.layout
    last = attempt.checkpoints[-1].step if attempt.checkpoints else None
    if attempt.end and attempt.end.step is not None:
        last = attempt.end.step
    hosts = (attempt.ready or ReadyEvent()).hosts or [start.host or ""]
    return {
        "#": str(number),
        "Began (UTC)": time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(span[0])),
        "Lasted": format_clock(span[1] - span[0]),
        "Job": attempt.job_id or "",
        "Ranks": f"{layout['ranks']}" + f", {layout['parallel']}" * (layout["ranks"] > 1) if layout else "",
        "Hosts": ", ".join(hosts) if len(hosts) <= 4 else f"{hosts[0]} and {len(hosts) - 1} more",
        "Steps saved": "" if first is None or last in (None, first) else f"{first + 1:,} to {last:,}",
        "Ending": ending,
        "Why, and what followed": " ".join(
            filter(
                None,
                [
                    attempt.verdict.summary if attempt.verdict else "",
                    attempt.recovery.message if attempt.recovery else "",
                ],
            )
        ),
    }


def _log_tail(run: RunFolder, history: History) -> list[str]:
    start = history.last.start if history.last and history.last.start else StartEvent()
    paths = [run.slurm_log(history.job_id)] if history.job_id else []
    paths += [run.logs / (start.log or "train.log").rpartition("/")[2]]
    for path in paths:
        with ignore(OSError), path.open("rb") as file:
            is_cut = file.seek(max(0, path.stat().st_size - LOG_BYTES)) > 0
            lines = file.read(LOG_BYTES).decode(errors="replace").rstrip().split("\n")[is_cut:]
            return [line.rstrip().rpartition("\r")[2] for line in lines[-LOG_LINES:] if line]
    return []


def _provenance(run: RunFolder, history: History) -> dict[str, Any]:
    last = next((attempt for attempt in history.attempts[::-1] if attempt.start), Attempt(None))
    start, ready = last.start or StartEvent(), last.ready or ReadyEvent()
    facts = {
        "folder": str(run.path.resolve()),
        "program": None if run.is_training_run() else run.program(),
        "device": ready.device,
        "precision": ready.dtype,
        "compiled": ready.compiled,
        "hosts": ", ".join(ready.hosts) or start.host,
        "git commit": start.git_commit,
        **(start.versions or {}),
    }
    return {name: value for name, value in facts.items() if value is not None}
