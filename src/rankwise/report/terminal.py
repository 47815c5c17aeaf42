"""Runs and their ranks as tables of plain text."""

import itertools
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from rankwise.core.console import format_bytes, format_clock, format_duration, printable
from rankwise.jobs.states import Status, Trial
from rankwise.report.curve import loss_curve, sparkline
from rankwise.store.run import RunFolder

MOST_RANKS = 32
SHOWN_ENDINGS = 4


def runs_text(runs: Sequence[Status]) -> str:
    """A lone run has its loss curve below it."""
    if len(runs) > 1:
        return runs_table(runs)
    columns = shutil.get_terminal_size().columns
    curve = loss_curve(RunFolder(runs[0].path).metrics_file, columns, unicode=_has_unicode()) if runs[0].steps else ""
    return f"{runs_table(runs)}\n\n{curve}".rstrip()


def runs_table(runs: Sequence[Status]) -> str:
    has_curves = len(runs) > 1 and _has_unicode()
    rows = [
        {
            "RUN": run.name if isinstance(run, Trial) else str(run.path),
            "STATE": run.state + f" ({run.reason})" * bool(run.reason),
            "STEP": _cell(run.step, "{:,}".format) + _cell(run.steps, "/{:,}".format),
            "LOSS": _cell(run.loss, "{:.3f}".format),
            "VAL": _cell(run.val_loss, "{:.3f}".format),
            "CURVE": sparkline(RunFolder(run.path).metrics_file) if has_curves else "",
            "LEFT": _cell(run.seconds_left, format_clock),
            "JOB": run.job_id or "",
            "LIMIT IN": _cell(run.job_seconds_left, format_clock),
            "ATTEMPTS": _attempts(run.attempts) if run.kind == "run" else "",
        }
        for run in runs
    ]
    return table(rows)


def ranks_table(run: Status) -> str:
    """Of many ranks, those that wait least, since the others are waiting for them."""
    newest = RunFolder(run.path).newest_telemetry()
    latest = max((row["time"] for row in newest.values()), default=0)
    newest = {rank: row for rank, row in newest.items() if row["time"] > latest - 600}  # else an earlier attempt's
    shown = sorted(sorted(newest, key=lambda rank: newest[rank].get("waiting", 0))[:MOST_RANKS])
    title = printable(str(run.path))
    title += f": the {len(shown)} of {len(newest)} ranks that wait least" * (len(shown) < len(newest))
    return f"{title}\n{table([_rank_row(rank, newest[rank]) for rank in shown])}" if shown else ""


def _rank_row(rank: int, row: dict[str, Any]) -> dict[str, str]:
    gpu = row.get("gpu", {})
    return {
        "RANK": str(rank),
        "HOST": row.get("host", ""),
        "COLLECTIVES": f"{row['collectives']:,}",
        "WAITING": _cell(row.get("waiting"), "{:.0%}".format),
        "CPU": _cell(row.get("cpu"), "{:.0%}".format),
        "MEMORY": _cell(row.get("memory"), format_bytes),
        "WORKERS": _cell(row.get("worker_memory") or None, format_bytes),
        "OF LIMIT": f"{row['job_memory'] / row['memory_limit']:.0%}" if "job_memory" in row else "",
        "GPU": _cell(gpu.get("utilisation"), "{}%".format),
        "GPU MEMORY": _cell(gpu.get("memory"), format_bytes),
        "POWER": _cell(gpu.get("power"), "{:.0f} W".format),
        "TEMP": _cell(gpu.get("temperature"), "{} C".format),
        "THROTTLED": ", ".join(gpu.get("throttled", ())),
        "SEEN": f"{format_duration(max(0, time.time() - row['time']))} ago",
    }


def _has_unicode() -> bool:
    return (sys.stdout.encoding or "").lower().startswith("utf")


def _attempts(endings: list[str]) -> str:
    """As in "5: time-limit x3, preempted, running"."""
    counted = [(ending, len(list(same))) for ending, same in itertools.groupby(endings)]
    words = [ending + f" x{count}" * (count > 1) for ending, count in counted]
    shown = ["..."] * (len(words) > SHOWN_ENDINGS) + words[-SHOWN_ENDINGS:]
    return f"{len(endings)}: {', '.join(shown)}" if len(endings) > 1 else str(len(endings))


def _cell(value: Any, spell: Callable[[Any], str]) -> str:
    return "" if value is None else spell(value)


def table(rows: list[dict[str, str]]) -> str:
    """Without the columns that are empty in every row."""
    columns = [[name, *(printable(row[name]) for row in rows)] for name in rows[0] if any(row[name] for row in rows)]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
