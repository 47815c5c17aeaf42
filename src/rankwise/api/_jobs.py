"""Planning, starting, following and ending jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rankwise.api._settings import Queueing, Submitted, Watching, read_queueing, read_watching, to_submitted
from rankwise.core.files import user_path as _path
from rankwise.errors import UserError
from rankwise.jobs.states import Ranking, Status
from rankwise.plan.results import Plan
from rankwise.verdict import Verdict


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
    from rankwise.plan.estimate import plan
    from rankwise.slurm.script import parse_limit
    from rankwise.slurm.site import load_site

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
    from rankwise.train.prepare import TrainRequest
    from rankwise.train.rendezvous import SrunTasks
    from rankwise.train.supervise import train_locally, train_under_srun

    request, options = TrainRequest(_path(out), recipe, overrides or {}, ranks), read_watching(watching)
    if rank.under_torchrun():
        if watching not in (None, Watching()):
            raise UserError(
                "Under torchrun nothing watches the ranks. Give those flags to `rankwise watch -- torchrun`."
            )
        outcome = rank.train_as_rank(request)
    elif tasks := SrunTasks.find():
        outcome = train_under_srun(request, tasks, options)
    else:
        outcome = train_locally(request, options)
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
    from rankwise.train.prepare import TrainRequest
    from rankwise.train.submit import submit_training

    request = TrainRequest(_path(out).resolve(), recipe, overrides or {}, ranks)
    return to_submitted(submit_training(request, read_queueing(queueing, watching)))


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
    from rankwise.sweep.start import SweepSpec, start

    asked = SweepSpec(
        _path(out).resolve(), recipe, overrides or {}, grid, ranks, max_parallel, prune, read_watching(watching)
    )
    submit_options = read_queueing(queueing, watching) if queueing else None
    return [to_submitted(result) for result in start(asked, submit_options)]


def ranking(folder: str | Path, *, wait: bool = False) -> Ranking:
    """Of a sweep's trials, by validation loss; with `wait`, once none is queued or running."""
    from rankwise.jobs.wait import wait_for_trials
    from rankwise.store.sweep import SweepFolder
    from rankwise.sweep.ranking import rank

    if wait:
        wait_for_trials(SweepFolder(_path(folder)))
    return rank(_path(folder))


def watch(command: Sequence[str | Path], *, out: str | Path, watching: Watching | None = None) -> Watched:
    """Run anybody's PyTorch job, given as its words, and say why if it hangs or dies."""
    from rankwise.jobs.third_party import watch
    from rankwise.store.run import RunFolder

    status, verdict = watch(_words(command), RunFolder(_path(out).absolute()), read_watching(watching))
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
    from rankwise.jobs.submit_third_party import submit_program
    from rankwise.store.run import RunFolder

    run = RunFolder(_path(out).resolve())
    options = read_queueing(queueing, watching)
    return to_submitted(submit_program(run, _words(command), options, ranks=ranks, tasks=tasks, attempts=attempts))


def status(folder: str | Path = ".") -> list[Status]:
    """Of the run, lens fit or tokenizing in `folder`, or of each under it."""
    from rankwise.jobs.status import statuses

    return statuses(_path(folder))


def wait(run: str | Path) -> Status:
    """Wait until a run, a lens fit or tokenizing is neither queued nor running. A run's Slurm log goes to stderr."""
    from rankwise.jobs.wait import wait_for_job
    from rankwise.store.kinds import open_job

    return wait_for_job(open_job(_path(run)))


def stop(run: str | Path, *, wait: bool = True) -> bool:
    """Make a job of any kind save and end, or leave the queue. This works from any machine that sees its folder.

    Returns False if the job was neither running nor queued.
    """
    from rankwise.jobs.stop import stop
    from rankwise.store.kinds import open_job

    return stop(open_job(_path(run)), wait=wait)


def report(runs: str | Path | Sequence[str | Path], *, out: str | Path | None = None) -> Path:
    """Write one HTML page about runs, watched jobs or a sweep. By default it is report.html, in a lone folder."""
    from rankwise.report.page import write_report

    folders = [_path(run) for run in ([runs] if isinstance(runs, str | Path) else runs)]
    return write_report(folders, None if out is None else _path(out))


def doctor(target: str | Path) -> Verdict:
    """The one cause of a failure.

    `target` is a log, a folder of logs, a run, a lens fit, a token folder, an sbatch script or a Slurm job id.
    """
    from rankwise.doctor.diagnose import diagnose

    return diagnose(str(target))


def _words(command: Sequence[str | Path]) -> list[str]:
    if isinstance(command, str):
        raise UserError(f"The command {command!r} is one string. Give a list of its words.")
    return [str(word) for word in command]
