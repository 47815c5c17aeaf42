"""The HTML report. It has no script and loads nothing, so it can be mailed, and opened anywhere.

Every value passes one gate on its way into a template, which takes out secrets; Jinja then escapes it.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from rankwise import __version__
from rankwise.core import files, redact
from rankwise.core.console import format_clock, printable
from rankwise.doctor.logs.read import ESCAPES
from rankwise.errors import UserError
from rankwise.jobs.states import Status
from rankwise.jobs.status import statuses
from rankwise.report import axis, heatmaps
from rankwise.report.compare_page import compare, rank_runs, spell_setting
from rankwise.report.run_page import describe
from rankwise.report.timeline import MEANINGS
from rankwise.store.run import RunFolder
from rankwise.store.sweep import SweepManifest
from rankwise.sweep.ranking import rank

NAME = "report.html"
MOST_RUNS = 1000
LONGEST_TEXT = 2000


def write_report(folders: Sequence[Path], out: Path | None) -> Path:
    if not folders:
        raise UserError("The list of runs is empty. Give one or more.")
    runs = list({run.path.resolve(): run for folder in folders for run in _runs_in(folder)}.values())
    if len(runs) > MOST_RUNS:
        raise UserError(f"That is {len(runs):,} runs, and a report takes {MOST_RUNS:,}. Give fewer folders.")
    out = out or (folders[0] if len(folders) == 1 else Path())
    out = out / NAME if out.is_dir() else out
    files.check_page(out, "--out")
    title = folders[0].resolve().name if len(folders) == 1 else f"{len(runs)} runs"
    if len(folders) == 1 and SweepManifest.read(folders[0]):
        page = _render("runs.html", title=title, **compare(rank(folders[0])))
    elif len(runs) == 1:
        page = _render("run.html", title=runs[0].path.resolve().name, **describe(runs[0]))
    else:
        page = _render("runs.html", title=title, **compare(rank_runs(runs)))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomic(out, page)
    except OSError as error:
        raise UserError(f"The report cannot be written to {out}: {error.strerror}. Give another --out.") from None
    return out


def _runs_in(folder: Path) -> list[Status]:
    if not folder.is_dir():
        hint = "`rankwise doctor` reads a log." if folder.is_file() else "Give the --out of train, sweep or watch."
        raise UserError(f"There is no folder {folder}. {hint}")
    if not (found := [run for run in statuses(folder) if RunFolder(run.path).is_job()]):
        raise UserError(f"There is no run in {folder}, or three folders down. Give the --out of train, sweep or watch.")
    return found


def _render(template: str, **variables: Any) -> str:
    secrets = list(redact.in_environment().values())

    def gate(value: Any) -> Any:
        if isinstance(value, Markup) or not isinstance(value, str):
            return value
        text = redact.without(printable(value[: 2 * LONGEST_TEXT]), secrets)
        return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…"

    def quoted(text: str) -> str:
        return redact.without_random(gate(ESCAPES.sub("", text)))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rankwise.report"),
        autoescape=True,
        finalize=gate,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"quoted": quoted, "clock": format_clock, "number": axis.number, "setting": spell_setting}
    environment.globals |= {"meanings": MEANINGS, "shades": ", ".join(f"rgb{shade}" for shade in heatmaps.SHADES)}
    written = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    return environment.get_template(template).render(version=__version__, written=written, **variables)
