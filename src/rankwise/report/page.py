"""Writing the HTML report. The page has no script and loads nothing, so it can be mailed and opened anywhere.

Every string that a template prints first goes through `_Sanitizer.clean`, which removes secrets. Jinja then escapes it.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from rankwise import __version__
from rankwise.core import files, redact
from rankwise.core.console import format_clock, format_count, printable
from rankwise.doctor.logs.read import ESCAPES
from rankwise.errors import UserError
from rankwise.jobs.states import ACTIVE, Status
from rankwise.report import axis, heatmaps
from rankwise.report.compare_page import describe_ranking
from rankwise.report.comparison import compare, find_runs, is_one_sweep
from rankwise.report.run_page import describe_run
from rankwise.report.sweep import format_gpu_hours, shorten_paths
from rankwise.report.tables import used_headings
from rankwise.report.terminal import format_state
from rankwise.report.timeline import Activity
from rankwise.sweep.values import format_setting
from rankwise.verdict import CauseId

DEFAULT_NAME = "report.html"
MAX_TEXT_LENGTH = 2000


def write_report(folders: Sequence[Path], out: Path | None) -> Path:
    """Write one page about all the runs in these folders, and return its path."""
    runs = find_runs(folders)
    out = _choose_path(folders, out)
    files.check_page(out, "--out")
    page = _render_page(folders, runs)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomic(out, page)
    except OSError as error:
        raise UserError(f"The report cannot be written to {out}: {error.strerror}. Give another --out.") from None
    return out


def _choose_path(folders: Sequence[Path], out: Path | None) -> Path:
    if out is None:
        out = folders[0] if len(folders) == 1 else Path()
    if out.is_dir():
        return out / DEFAULT_NAME
    return out


def _render_page(folders: Sequence[Path], runs: list[Status]) -> str:
    """Render the page about a sweep, about one run, or about several runs."""
    title = f"{len(runs)} runs"
    if len(folders) == 1:
        title = folders[0].resolve().name
    if len(runs) == 1 and not is_one_sweep(folders):
        return _render("run.html", runs[0].path.resolve().name, describe_run(runs[0]))
    return _render("runs.html", title, describe_ranking(compare(folders, runs)))


class _Sanitizer:
    """Removes secrets and control characters from the text of a page."""

    def __init__(self) -> None:
        self._secrets = list(redact.in_environment().values())

    def clean(self, value: Any) -> Any:
        """Clean a string, and cut it if it is long. Numbers, and markup from our own templates, stay as they are."""
        if isinstance(value, Markup) or not isinstance(value, str):
            return value
        # Redact more than is kept, so that the cut cannot leave the first half of a secret.
        text = redact.without(printable(value[: 2 * MAX_TEXT_LENGTH]), self._secrets)
        if len(text) > MAX_TEXT_LENGTH:
            return f"{text[:MAX_TEXT_LENGTH]}…"
        return text

    def clean_job_output(self, text: str) -> str:
        """Clean text that a job printed. This also hides words that look random, since they may be unknown secrets."""
        return redact.without_random(self.clean(ESCAPES.sub("", text)))


def _render(template: str, title: str, variables: dict[str, Any]) -> str:
    sanitizer = _Sanitizer()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rankwise.report"),
        autoescape=True,
        finalize=sanitizer.clean,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "job_output": sanitizer.clean_job_output,
        "clock": format_clock,
        "loss": axis.format_loss,
        "setting": format_setting,
        "short_paths": shorten_paths,
        "state": format_state,
        "briefly": format_count,
        "gpu_hours": format_gpu_hours,
        "used_headings": used_headings,
    }
    environment.globals |= {"ACTIVE": ACTIVE, "Activity": Activity, "CauseId": CauseId}
    return environment.get_template(template).render(
        title=title,
        version=__version__,
        written=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        shades=", ".join(f"rgb{shade}" for shade in heatmaps.SHADES),
        **variables,
    )
