"""Finding the runs in some folders, and ranking them with what they have cost."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rankwise.core import files
from rankwise.errors import UserError
from rankwise.jobs.states import Status
from rankwise.jobs.status import jobs_in, statuses_of
from rankwise.store.progress import GPU_HOURS, read_progress
from rankwise.store.run import RunFolder
from rankwise.store.sweep import SweepFolder
from rankwise.sweep.ranking import rank, rank_runs
from rankwise.sweep.results import Ranking, Trial

MAX_RUNS = 1000
FOLDER_HINT = "Give the --out folder of train, sweep or watch."


def find_runs(folders: Sequence[Path]) -> list[Status]:
    """Return the status of each run in these folders. A run that is found twice is listed once."""
    if not folders:
        raise UserError("The list of runs is empty. Give one or more.")
    runs = {}
    for folder in folders:
        for run in _find_runs_in(folder):
            runs[run.path.resolve()] = run
    if len(runs) > MAX_RUNS:
        raise UserError(f"There are {len(runs):,} runs, but at most {MAX_RUNS:,} are compared. Give fewer folders.")
    statuses = statuses_of(list(runs.values()))
    if not statuses:
        raise UserError(f"None of the runs in {folders[0]} can be read. Check the warnings above.")
    return statuses


def is_one_sweep(folders: Sequence[Path]) -> bool:
    """Tell whether the user has named a sweep, and nothing else."""
    return len(folders) == 1 and SweepFolder(folders[0]).is_job()


def compare(folders: Sequence[Path], runs: list[Status], predict: Sequence[int] = ()) -> Ranking:
    """Rank the runs that were found in these folders."""
    if is_one_sweep(folders):
        ranking = rank(folders[0], predict)
    else:
        ranking = rank_runs(runs, predict)
    return replace(ranking, trials=[_add_cost(trial) for trial in ranking.trials])


def _find_runs_in(folder: Path) -> list[RunFolder]:
    if folder.is_file():
        raise UserError(f"{folder} is a file, not a folder. To diagnose a log, use `rankwise doctor`.")
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}. {FOLDER_HINT}")
    runs = [job for job in jobs_in(folder) if isinstance(job, RunFolder)]
    if not runs:
        raise UserError(f"There is no run in {folder}, or up to three folders below it. {FOLDER_HINT}")
    return runs


def _add_cost(trial: Trial) -> Trial:
    run = RunFolder(trial.path)
    last = None
    for row in read_progress(run):
        if GPU_HOURS in row:
            last = row
    if last is None:
        return trial
    parent_rows = files.tail_jsonl(run.parent_metrics_file)
    parent_hours = parent_rows[-1].get(GPU_HOURS) if parent_rows else None
    own_hours = last[GPU_HOURS] - (parent_hours or 0)
    return replace(trial, tokens=last["tokens"], gpu_hours=own_hours, parent_gpu_hours=parent_hours)
