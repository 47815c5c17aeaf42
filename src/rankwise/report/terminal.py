"""Jobs and their ranks as plain text, for `rankwise status`."""

import itertools
import shutil
import sys
import time
from collections.abc import Sequence
from typing import Any

from rankwise.core.console import format_bytes, format_clock, format_duration, printable
from rankwise.jobs.states import Status
from rankwise.report.sparkline import sparkline
from rankwise.report.tables import Row, format_cell, format_table
from rankwise.store.run import RunFolder
from rankwise.sweep.results import Trial

MAX_RANKS = 32
MAX_ENDINGS = 4
MAX_READING_AGE_SECONDS = 600  # a reading this much older than the newest one is from an earlier attempt


def format_runs(runs: Sequence[Status]) -> str:
    """Write a table of jobs. A single job also gets its loss curve."""
    table = format_runs_table(runs)
    if len(runs) > 1 or not runs[0].steps:
        return table

    from rankwise.report.terminal_curve import loss_curve  # it imports numpy, which is slow

    metrics_file = RunFolder(runs[0].path).metrics_file
    curve = loss_curve(metrics_file, shutil.get_terminal_size().columns, unicode=_has_unicode())
    return f"{table}\n\n{curve}".rstrip()


def format_runs_with_ranks(runs: Sequence[Status]) -> str:
    """Write what `format_runs` does, followed by a table of ranks for each running job."""
    parts = [format_runs(runs)]
    for run in runs:
        if run.state == "running":
            parts.append(_format_ranks(run))
    return "\n\n".join(part for part in parts if part)


def format_runs_table(runs: Sequence[Status]) -> str:
    """Write a table with one row for each job."""
    with_sparklines = len(runs) > 1 and _has_unicode()
    return format_table([_run_row(run, with_sparklines) for run in runs])


def format_state(run: Status) -> str:
    """Write a job's state and its reason, as in "failed (host-oom)"."""
    if run.reason:
        return f"{run.state} ({run.reason})"
    return run.state


def _run_row(run: Status, with_sparkline: bool) -> Row:
    row = {
        "RUN": str(run.path),
        "STATE": format_state(run),
        "STEP": format_cell(run.step, "{:,}".format) + format_cell(run.steps, "/{:,}".format),
        "LOSS": format_cell(run.loss, "{:.3f}".format),
        "VAL": format_cell(run.val_loss, "{:.3f}".format),
        "CURVE": "",
        "LEFT": format_cell(run.seconds_left, format_clock),
        "JOB": run.job_id or "",
        "LIMIT IN": format_cell(run.job_seconds_left, format_clock),
        "ATTEMPTS": "",
    }
    if isinstance(run, Trial):
        row["RUN"] = run.name
    if with_sparkline:
        row["CURVE"] = sparkline(RunFolder(run.path).metrics_file)
    if run.kind == "run":
        row["ATTEMPTS"] = _format_attempts(run.attempts)
    return row


def _format_attempts(endings: list[str]) -> str:
    """Write the number of attempts and how they ended, as in "5: time-limit x3, preempted, running"."""
    if len(endings) <= 1:
        return str(len(endings))
    words = []
    for ending, repeats in itertools.groupby(endings):
        count = len(list(repeats))
        words.append(f"{ending} x{count}" if count > 1 else ending)
    if len(words) > MAX_ENDINGS:
        words = ["...", *words[-MAX_ENDINGS:]]
    return f"{len(endings)}: {', '.join(words)}"


def _format_ranks(run: Status) -> str:
    """Write a table of a job's ranks. Of many ranks, show those that wait least, because the others wait for them."""
    readings = RunFolder(run.path).newest_telemetry()
    if not readings:
        return ""
    newest_time = max(reading["time"] for reading in readings.values())
    ranks = [rank for rank, reading in readings.items() if reading["time"] > newest_time - MAX_READING_AGE_SECONDS]
    ranks.sort(key=lambda rank: readings[rank].get("waiting", 0))

    title = printable(str(run.path))
    if len(ranks) > MAX_RANKS:
        title += f": the {MAX_RANKS} of {len(ranks)} ranks that wait least"
    rows = [_rank_row(rank, readings[rank]) for rank in sorted(ranks[:MAX_RANKS])]
    return f"{title}\n{format_table(rows)}"


def _rank_row(rank: int, reading: dict[str, Any]) -> Row:
    gpu = reading.get("gpu", {})
    share_of_limit = None
    if "job_memory" in reading:
        share_of_limit = reading["job_memory"] / reading["memory_limit"]
    age = max(0, time.time() - reading["time"])
    return {
        "RANK": str(rank),
        "HOST": reading.get("host", ""),
        "COLLECTIVES": f"{reading['collectives']:,}",
        "WAITING": format_cell(reading.get("waiting"), "{:.0%}".format),
        "CPU": format_cell(reading.get("cpu"), "{:.0%}".format),
        "MEMORY": format_cell(reading.get("memory"), format_bytes),
        "WORKERS": format_cell(reading.get("worker_memory") or None, format_bytes),
        "OF LIMIT": format_cell(share_of_limit, "{:.0%}".format),
        "GPU": format_cell(gpu.get("utilisation"), "{}%".format),
        "GPU MEMORY": format_cell(gpu.get("memory"), format_bytes),
        "POWER": format_cell(gpu.get("power"), "{:.0f} W".format),
        "TEMP": format_cell(gpu.get("temperature"), "{} C".format),
        "THROTTLED": ", ".join(gpu.get("throttled", ())),
        "SEEN": f"{format_duration(age)} ago",
    }


def _has_unicode() -> bool:
    encoding = sys.stdout.encoding or ""
    return encoding.lower().startswith("utf")
