"""Show where each run under a folder stands, with its loss curve."""

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rankwise import api
from rankwise.core import files
from rankwise.core.files import user_path
from rankwise.errors import UserError
from rankwise.store import sweep as sweepdir

URGENCY = ("running", "queued", "failed", "stopped", "finished")
REDRAW_SECONDS, ASK_SECONDS = 2, 10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default=".", metavar="DIR", help="a run, or a folder of runs (default: .)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--csv", metavar="FILE", help="write a sweep's trials to FILE, or with - to stdout")
    parser.add_argument("--follow", action="store_true", help="keep showing it, with the ranks, until all have ended")


def run(args: Namespace) -> None:
    from rankwise.report.terminal import runs_text

    if args.json and args.follow:
        raise UserError("--json prints once, and --follow goes on. Give one of them.")
    if args.csv or (user_path(args.folder) / sweepdir.FILE).is_file():
        _show_sweep(args)
        return
    runs = api.status(args.folder)
    if not runs:
        raise UserError(f"There is no run in {args.folder}, or three folders down. Give the folder that holds them.")
    if args.json:
        print(json.dumps(_as_json(user_path(args.folder), runs)))
    elif args.follow:
        print(runs_text(_follow(args.folder, runs)))
    else:
        print(runs_text(runs))


def _show_sweep(args: Namespace) -> None:
    from rankwise.report.sweep import ranking_csv, ranking_text

    if args.follow:
        _follow(args.folder, api.status(args.folder))
    ranking = api.ranking(args.folder)
    if args.csv == "-":
        return print(ranking_csv(ranking), end="")
    if args.csv:
        files.write_atomic(Path(args.csv), ranking_csv(ranking).encode("utf-8-sig"))  # or Excel misreads UTF-8
    if args.json:
        return print(json.dumps(asdict(ranking) | {"step": None, "job_id": None}, default=str))
    return print(ranking_text(ranking))


def _as_json(folder: Path, runs: list[api.Status]) -> dict[str, Any]:
    rows = [asdict(run) | {"path": str(run.path)} for run in runs]
    if runs[0].path == folder:
        return rows[0]
    return {"state": min((run.state for run in runs), key=URGENCY.index), "step": None, "job_id": None, "runs": rows}


def _follow(folder: str, runs: list[api.Status]) -> list[api.Status]:
    from rich.live import Live
    from rich.text import Text

    from rankwise.report.terminal import ranks_table, runs_text

    def view() -> str:
        return "\n\n".join([runs_text(runs), *filter(None, (ranks_table(r) for r in runs if r.state == "running"))])

    asked = time.monotonic()
    with Live(auto_refresh=False, transient=True) if sys.stdout.isatty() else nullcontext() as live:
        while any(run.state in ("queued", "running") for run in runs):
            if live:
                live.update(Text(view(), no_wrap=True, overflow="ellipsis"), refresh=True)
            else:
                print(view(), end="\n\n", flush=True)
            try:
                time.sleep(REDRAW_SECONDS if live else ASK_SECONDS)
            except KeyboardInterrupt:
                break
            if time.monotonic() - asked >= ASK_SECONDS or not any(run.job_id for run in runs):
                runs, asked = api.status(folder), time.monotonic()
    return runs
