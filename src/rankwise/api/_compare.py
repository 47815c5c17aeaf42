"""The public function that compares runs."""

from collections.abc import Sequence
from pathlib import Path

from rankwise.api._settings import as_list, optional_path
from rankwise.core.files import user_path
from rankwise.sweep.results import Ranking


def compare(
    runs: str | Path | Sequence[str | Path], *, csv: str | Path | None = None, predict: Sequence[str] = ()
) -> Ranking:
    """Rank any runs and sweeps by their validation loss. None of their code is executed.

    `csv` names a file that gets all their curves, with the settings in which they differ. For runs of several values of
    model.size, `predict` lists the sizes whose loss is to be predicted, such as ["135M"].
    """
    from rankwise.recipe import validate
    from rankwise.report.comparison import compare, find_runs
    from rankwise.report.curve_table import check_csv_path, save_curves

    folders = [user_path(run) for run in as_list(runs)]
    table = optional_path(csv)
    if table:
        check_csv_path(table)
    sizes = [validate({"model.size": size}).model.size for size in as_list(predict)]
    ranking = compare(folders, find_runs(folders), list(filter(None, sizes)))
    if table:
        save_curves(ranking, table)
    return ranking
