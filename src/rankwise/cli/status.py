"""Show the state of a run, a sweep, a lens fit or tokenizing, or of all jobs under some folders."""

import json
import math
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rankwise import api
from rankwise.core import files
from rankwise.errors import UserError
from rankwise.jobs.states import ACTIVE
from rankwise.store.folder import JobFolder
from rankwise.store.sweep import SweepFolder

# The state of a folder of jobs is the first of these that one of its jobs has.
STATE_PRIORITY = ("running", "queued", "failed", "stopped", "finished")
REDRAW_SECONDS = 2
PRINT_SECONDS = 10  # between two tables, if the output is not a terminal

StatusReader = Callable[[], list[api.Status]]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="*", default=["."], metavar="DIR", help="a job's folder, or a folder of jobs (default: .)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--csv", metavar="FILE", help="write a sweep's trials to FILE (- for standard output)")
    parser.add_argument(
        "--follow", action="store_true", help="keep updating, with the ranks, until all jobs have ended"
    )


def run(args: Namespace) -> None:
    if args.json and args.follow:
        raise UserError("--json prints once, and --follow keeps printing. Give only one of them.")
    folders = [files.user_path(folder) for folder in args.folder]
    if args.csv and len(folders) > 1:
        raise UserError("--csv takes one sweep. For a table of several runs or sweeps, use `rankwise compare --csv`.")
    if args.csv or (len(folders) == 1 and SweepFolder(folders[0]).is_job()):
        _show_sweep(folders[0], args)
    else:
        _show_jobs(folders, args)


def _show_jobs(folders: list[Path], args: Namespace) -> None:
    from rankwise.jobs.status import statuses_of
    from rankwise.report.terminal import format_runs

    read = _make_reader(folders)
    runs = read() if args.follow else statuses_of(_find_jobs(folders))
    if not runs:
        raise UserError(
            f"There is no run in {' or '.join(map(str, folders))}, or up to three folders below it. "
            "Give the folder that holds your runs."
        )
    if args.json:
        print(json.dumps(_to_json(folders, runs)))
        return
    if args.follow:
        runs = _follow(read, runs)
    print(format_runs(runs) + _format_obstacles(runs))


def _show_sweep(folder: Path, args: Namespace) -> None:
    from rankwise.report.sweep import format_ranking, ranking_csv
    from rankwise.report.tables import CSV_ENCODING

    if args.follow:
        read = _make_reader([folder])
        _follow(read, read())
    ranking = api.ranking(folder)
    if args.csv == "-":
        print(ranking_csv(ranking), end="")
        return
    if args.csv:
        files.write_atomic(Path(args.csv), ranking_csv(ranking).encode(CSV_ENCODING))
    if args.json:
        print(json.dumps(asdict(ranking) | {"step": None, "job_id": None}, default=str))
    else:
        print(format_ranking(ranking) + _format_obstacles(ranking.trials))


def _to_json(folders: list[Path], runs: list[api.Status]) -> dict[str, Any]:
    """Return the status of the folder's own job, or else a summary with a list of the jobs below it."""
    rows = [asdict(run) | {"path": str(run.path)} for run in runs]
    if [runs[0].path] == folders:
        return rows[0]
    state = min((run.state for run in runs), key=STATE_PRIORITY.index)
    return {"state": state, "step": None, "job_id": None, "runs": rows}


def _follow(read: StatusReader, runs: list[api.Status]) -> list[api.Status]:
    """Show the jobs until all have ended: in place on a terminal, otherwise one table after another."""
    from rich.live import Live
    from rich.text import Text

    if not sys.stdout.isatty():
        return _poll(read, runs, lambda text: print(text, end="\n\n", flush=True), PRINT_SECONDS)

    with Live(auto_refresh=False, transient=True) as live:

        def redraw(text: str) -> None:
            live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)

        return _poll(read, runs, redraw, REDRAW_SECONDS)


def _poll(read: StatusReader, runs: list[api.Status], draw: Callable[[str], None], pause: float) -> list[api.Status]:
    """Draw the jobs every `pause` seconds until they have ended or the user presses Ctrl-C. Return their statuses."""
    from rankwise.report.terminal import format_runs_with_ranks

    drawn_at = -math.inf
    while any(run.state in ACTIVE for run in runs):
        if time.monotonic() - drawn_at >= pause:
            drawn_at = time.monotonic()
            draw(format_runs_with_ranks(runs) + _format_obstacles(runs))
        try:
            time.sleep(REDRAW_SECONDS)
            runs = read()
        except KeyboardInterrupt:
            break
    return runs


def _format_obstacles(runs: Sequence[api.Status]) -> str:
    """Return the lines below a table that say which jobs will not start. Each of Slurm's reasons is explained once."""
    first_with_reason = {run.reason: run for run in reversed(runs) if run.obstacle}
    return "".join(f"\n{run.obstacle}" for run in first_with_reason.values())


def _make_reader(folders: list[Path]) -> StatusReader:
    """Return a function that can be called again and again for the jobs' statuses, and seldom asks Slurm."""
    from rankwise.jobs.poller import QueuePoller

    poller = QueuePoller()
    return lambda: poller.statuses(_find_jobs(folders))


def _find_jobs(folders: list[Path]) -> list[JobFolder]:
    """List the jobs in these folders. One that is found twice is listed once."""
    from rankwise.jobs.status import jobs_in

    jobs = {job.path.resolve(): job for folder in folders for job in jobs_in(folder)}
    return list(jobs.values())
