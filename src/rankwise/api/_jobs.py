"""Planning, starting, following and ending jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rankwise.api._settings import Queueing, Submitted, Watching
from rankwise.errors import UserError
from rankwise.files import user_path as _path
from rankwise.planned import Plan
from rankwise.standing import Ranking, Status
from rankwise.verdict import Verdict
from rankwise.watch.options import Options, check_options

if TYPE_CHECKING:
    from rankwise.cluster.submit import Order, Sent


@dataclass(frozen=True, kw_only=True)
class Trained:
    state: Literal["finished", "stopped"]
    step: int


@dataclass(frozen=True, kw_only=True)
class Watched:
    status: int  # the command's exit status, or 1 if the watcher had to end it
    verdict: Verdict | None  # None unless it failed


def plan(
    recipe: str | Path | None = None,
    overrides: Mapping[str, object] | None = None,
    *,
    site: str | Path,
    ranks: int = 1,
    time: str | None = None,
    data_size: str | None = None,
    mfu: float | None = None,
    like: str | Path | None = None,
) -> Plan:
    """Estimate a run's memory, time and cost. `data_size` is as in "10B" or "80M words"; `like` is an earlier run."""
    from rankwise.cluster.plan import plan
    from rankwise.cluster.script import parse_limit
    from rankwise.cluster.site import load_site

    return plan(
        recipe,
        overrides or {},
        load_site(_path(site)),
        ranks=ranks,
        seconds=parse_limit(time),
        data_size=data_size,
        mfu=mfu,
        like=None if like is None else _path(like),
    )


def train(
    recipe: str | Path | None = None,
    overrides: Mapping[str, object] | None = None,
    *,
    out: str | Path,
    ranks: int | None = None,
    watching: Watching | None = None,
) -> Trained:
    """Start or continue the run in `out`, and return when it has finished or was stopped.

    `recipe` is a TOML file or a packaged name; without one, a run's own settings continue, and a new run is "tiny".
    `overrides` has dotted keys, as in {"optim.lr": 3e-4}. Under torchrun or srun, call this in every process.
    """
    from rankwise.train import rank
    from rankwise.train.meeting import Tasks
    from rankwise.train.prepare import Request
    from rankwise.train.supervise import supervise, supervise_task

    request, options = Request(_path(out), recipe, overrides or {}, ranks), _options(watching)
    if rank.under_torchrun():
        if watching not in (None, Watching()):
            raise UserError(
                "Under torchrun nothing watches the ranks. Give those flags to `rankwise watch -- torchrun`."
            )
        outcome = rank.train_as_rank(request)
    elif tasks := Tasks.find():
        outcome = supervise_task(request, tasks, options)
    else:
        outcome = supervise(request, options)
    return Trained(state=outcome.state, step=outcome.step)


def submit_training(
    recipe: str | Path | None = None,
    overrides: Mapping[str, object] | None = None,
    *,
    out: str | Path,
    queueing: Queueing,
    ranks: int | None = None,
    watching: Watching | None = None,
) -> Submitted:
    """As `train`, but checked here and queued on Slurm, where it goes on across time limits and failures."""
    from rankwise.cluster.submit import submit_training
    from rankwise.train.prepare import Request

    order = _order(out, queueing, ranks, watching)
    return _submitted(submit_training(order, Request(order.run.path, recipe, overrides or {}, ranks)))


def sweep(
    recipe: str | Path | None = None,
    overrides: Mapping[str, object] | None = None,
    *,
    grid: Mapping[str, Sequence[object]],
    out: str | Path,
    ranks: int = 1,
    max_parallel: int | None = None,
    prune: bool = False,
    queueing: Queueing | None = None,
    watching: Watching | None = None,
) -> list[Submitted]:
    """Train each unfinished combination in `grid`: here, until all have ended, or as the job arrays returned."""
    from rankwise.sweep.start import Asked, start

    asked = Asked(_path(out).resolve(), recipe, overrides or {}, grid, ranks, max_parallel, prune, _options(watching))
    order = _order(out, queueing, ranks, watching) if queueing else None
    return [_submitted(sent) for sent in start(asked, order)]


def ranking(folder: str | Path, *, wait: bool = False) -> Ranking:
    """Of a sweep's trials, by validation loss; with `wait`, once none is queued or running."""
    from rankwise.sweep.ranking import rank, wait_for_all

    return (wait_for_all if wait else rank)(_path(folder))


def watch(command: Sequence[str | Path], *, out: str | Path, watching: Watching | None = None) -> Watched:
    """Run anybody's PyTorch job, given as its words, and say why if it hangs or dies."""
    from rankwise.rundir import RunDir
    from rankwise.watch.command import watch

    status, verdict = watch(_words(command), RunDir(_path(out).absolute()), _options(watching))
    return Watched(status=status, verdict=verdict)


def submit(
    command: Sequence[str | Path],
    *,
    out: str | Path,
    queueing: Queueing,
    ranks: int | None = None,
    tasks: Literal["per-node", "per-gpu"] | None = None,
    attempts: int = 3,
    watching: Watching | None = None,
) -> Submitted:
    """As `watch`, but queued on Slurm."""
    from rankwise.cluster.submit import submit_command

    order = _order(out, queueing, ranks, watching)
    return _submitted(submit_command(order, _words(command), tasks=tasks, attempts=attempts))


def status(folder: str | Path = ".") -> list[Status]:
    """Of the run, lens fit or tokenizing in `folder`, or of each under it."""
    from rankwise.cluster.status import statuses

    return statuses(_path(folder))


def wait(run: str | Path) -> Status:
    """Until a run is neither queued nor running. Its Slurm log goes to stderr meanwhile."""
    from rankwise.cluster.control import wait_for
    from rankwise.rundir import RunDir

    return wait_for(RunDir(_path(run)))


def stop(run: str | Path, *, wait: bool = True) -> bool:
    """Make a run, a sweep or a lens fit save and end, or leave the queue, from any machine that sees its folder.

    It also ends queued tokenizing. False if the folder was idle.
    """
    from rankwise.cluster.control import stop_folder
    from rankwise.sweep.ranking import stop_all
    from rankwise.sweepdir import Sweep

    return (stop_all if Sweep.read(_path(run)) else stop_folder)(_path(run), wait=wait)


def report(runs: str | Path | Sequence[str | Path], *, out: str | Path | None = None) -> Path:
    """Write one HTML page about runs, watched jobs or a sweep. By default it is report.html, in a lone folder."""
    from rankwise.report.page import write_report

    folders = [_path(run) for run in ([runs] if isinstance(runs, str | Path) else runs)]
    return write_report(folders, None if out is None else _path(out))


def doctor(target: str | Path) -> Verdict:
    """The one cause of a failure.

    `target` is a log, a folder of logs, a run, a lens fit, a token folder, an sbatch script or a Slurm job id.
    """
    from rankwise.doctor.examine import examine

    return examine(str(target))


def _options(watching: Watching | None) -> Options:
    return check_options(**vars(watching or Watching()))


def _order(out: str | Path, queueing: Queueing, ranks: int | None, watching: Watching | None) -> "Order":
    from rankwise.cluster.script import parse_limit
    from rankwise.cluster.site import load_site
    from rankwise.cluster.submit import Order
    from rankwise.rundir import RunDir

    site, seconds = load_site(_path(queueing.site)), parse_limit(queueing.time)
    return Order(RunDir(_path(out).resolve()), site, ranks, seconds, _options(watching), queueing.dry_run)


def _submitted(sent: "Sent") -> Submitted:
    return Submitted(script=sent.script, job_id=sent.job_id)


def _words(command: Sequence[str | Path]) -> list[str]:
    if isinstance(command, str):
        raise UserError(f"The command {command!r} is one string. Give a list of its words.")
    return [str(word) for word in command]
