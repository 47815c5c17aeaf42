"""The curves of all runs in a comparison, as one table in CSV."""

import csv
import io
from pathlib import Path
from typing import Any, TextIO

from rankwise.core import files, redact
from rankwise.errors import UserError
from rankwise.report.series import list_figures
from rankwise.report.tables import CSV_ENCODING, escape_cell
from rankwise.store.progress import GPU_HOURS, read_progress
from rankwise.store.run import RunFolder
from rankwise.store.sweep import SEED
from rankwise.sweep.facts import read_facts
from rankwise.sweep.results import Ranking
from rankwise.sweep.values import format_setting, is_plain_number

CURVE_COLUMNS = ("step", "tokens", GPU_HOURS, "loss", "val_loss", "lr", "grad_norm", "tokens_per_s", "mfu")


def check_csv_path(path: Path) -> None:
    """Refuse a path at which the table would overwrite something other than a table."""
    if path.exists() and (path.is_dir() or path.suffix.lower() != ".csv"):
        raise UserError(f"--csv {path} exists and is not a table. Give a name that ends in .csv.")


def save_curves(ranking: Ranking, path: Path) -> None:
    """Write the table of `write_curves` to a file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as file, io.TextIOWrapper(file, CSV_ENCODING, newline="") as text:
            write_curves(ranking, text)
    except OSError as error:
        raise UserError(f"The table cannot be written to {path}: {error.strerror}. Give another --csv.") from None


def write_curves(ranking: Ranking, file: TextIO) -> None:
    """Write one row for each logged step of each run, with the run's seed and the settings in which the runs differ."""
    runs = [RunFolder(trial.path) for trial in ranking.trials]
    figures = [name for run in runs for name in list_figures(run.metrics_file)]
    metrics = list(dict.fromkeys([*CURVE_COLUMNS, *figures]))
    keys = list(dict.fromkeys([*(key for trial in ranking.trials for key in trial.values), SEED]))
    writer = csv.writer(file)
    writer.writerow(map(escape_cell, ["run", *keys, *metrics]))
    for trial, run in zip(ranking.trials, runs, strict=True):
        values = {SEED: read_facts(run.path).settings.get(SEED)} | redact.without_in(trial.values)
        first_cells = [escape_cell(trial.name), *(_setting_cell(key, values[key]) for key in keys)]
        for row in read_progress(run):
            writer.writerow([*first_cells, *(escape_cell(row.get(name)) for name in metrics)])


def _setting_cell(key: str, value: Any) -> Any:
    if is_plain_number(value):
        return value
    return escape_cell(format_setting(value, key))
