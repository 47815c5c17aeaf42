"""The public functions that plan, start, follow and stop jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rankwise.api._settings import (
    Queueing,
    Submitted,
    Watching,
    as_list,
    optional_path,
    read_queueing,
    read_watching,
    to_submitted,
)
from rankwise.core.files import user_path
from rankwise.errors import UserError
from rankwise.jobs.states import Status, plain_status
from rankwise.plan.results import Plan
from rankwise.sweep.results import Ranking
from rankwise.verdict import Verdict


@dataclass(frozen=True, kw_only=True)
class Trained:
    """How a call of `train` ended."""

    state: Literal["finished", "stopped"]
    step: int


@dataclass(frozen=True, kw_only=True)
class Watched:
    """How a command under `watch` ended."""

    status: int  # the command's exit status, or 1 if the watcher had to end it
    verdict: Verdict | None  # None unless it failed


def plan(
    recipe: str | Path | None = None,
    overrides: Mapping[str, object] | None = None,
    *,
    site: str | Path | None = None,
    gpu: str | None = None,
    ranks: int = 1,
    time: str | None = None,
    data_size: str | None = None,
    mfu: float | None = None,
    like: str | Path | None = None,
    trust_code: bool = False,
) -> Plan:
    """Estimate a run's memory, time and cost, on a `site` or on a kind of `gpu` such as "a100-80gb".

    `data_size` is an amount such as "10B" (tokens) or "80M words". `like` is an earlier run whose MFU is used.
    A user's own code runs in another process. `trust_code` allows that for the config.toml of somebody else's run.
    """
    from rankwise.plan.estimate import plan
    from rankwise.slurm.script import parse_limit
    from rankwise.slurm.site import load_site
    from rankwise.train.trial.launch import try_out

    return plan(
        recipe,
        overrides or {},
        None if site is None else load_site(user_path(site)),
        gpu_name=gpu,
        ranks=ranks,
        seconds=parse_limit(time),
        data_size=data_size,
        mfu=mfu,
        like=optional_path(like),
        trust_code=trust_code,
        try_out=try_out,
    )


def train(
    recipe: str | Path | None = None,
    overrides: Mapping[str, object] | None = None,
    *,
    out: str | Path,
    ranks: int | None = None,
    watching: Watching | None = None,
    trust_code: bool = False,
    from_run: str | Path | None = None,
    from_step: int | None = None,
) -> Trained:
    """Start or resume the run in `out`, and return when it has finished or was stopped.

    `recipe` is a TOML file or a packaged name. Without one, an existing run keeps its own settings, and a new run
    uses "tiny". `overrides` has dotted keys, as in {"optim.lr": 3e-4}. `trust_code` allows the code of a run that
    somebody else made to run.

    With `from_run`, a new run is a branch. It goes on from that run's checkpoint of `from_step`, or from its newest
    one, and has that run's settings if there is no recipe.

    Under torchrun or srun, call this function in every process.
    """
    from rankwise.train import rank
    from rankwise.train.fork_point import read_fork_request
    from rankwise.train.job import TrainRequest
    from rankwise.train.rendezvous import SrunTasks
    from rankwise.train.supervise import train_locally, train_under_srun

    fork = read_fork_request(from_run, from_step)
    request = TrainRequest(user_path(out), recipe, overrides or {}, ranks, trust_code=trust_code, fork=fork)
    options = read_watching(watching)
    if rank.under_torchrun():
        if watching not in (None, Watching()):
            raise UserError(
                "rankwise does not watch ranks that torchrun has started. "
                "Give the flags for watching to `rankwise watch -- torchrun ...` instead."
            )
        outcome = rank.train_as_rank(request)
    else:
        srun_tasks = SrunTasks.find()
        if srun_tasks:
            outcome = train_under_srun(request, srun_tasks, options)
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
    trust_code: bool = False,
    from_run: str | Path | None = None,
    from_step: int | None = None,
) -> Submitted:
    """Check a run as `train` does, and queue it on Slurm. There it resumes after time limits and failures."""
    from rankwise.train.fork_point import read_fork_request
    from rankwise.train.job import TrainRequest
    from rankwise.train.submit import submit_training

    fork = read_fork_request(from_run, from_step)
    request = TrainRequest(user_path(out).resolve(), recipe, overrides or {}, ranks, trust_code=trust_code, fork=fork)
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
    trust_code: bool = False,
    from_run: str | Path | None = None,
    from_step: int | None = None,
) -> list[Submitted]:
    """Train each combination of the values in `grid` that has not finished yet.

    With `queueing`, return the job arrays that were queued. Without it, train locally and return an empty list.
    """
    from rankwise.sweep.start import SweepSpec, start
    from rankwise.train.fork_point import read_fork_request

    folder = user_path(out).resolve()
    options = read_watching(watching)
    fork = read_fork_request(from_run, from_step)
    spec = SweepSpec(folder, recipe, overrides or {}, grid, ranks, max_parallel, prune, options, trust_code, fork)
    submit_options = None
    if queueing:
        submit_options = read_queueing(queueing, watching)
    return [to_submitted(result) for result in start(spec, submit_options)]


def ranking(folder: str | Path, *, wait: bool = False) -> Ranking:
    """Rank a sweep's trials by validation loss. With `wait`, first wait until no trial is queued or running."""
    from rankwise.jobs.wait import wait_for_trials
    from rankwise.store.sweep import SweepFolder
    from rankwise.sweep.ranking import rank

    if wait:
        wait_for_trials(SweepFolder(user_path(folder)))
    return rank(user_path(folder))


def watch(command: Sequence[str | Path], *, out: str | Path, watching: Watching | None = None) -> Watched:
    """Run your own PyTorch program, given as a list of words, and diagnose it if it hangs or fails."""
    from rankwise.jobs.third_party import watch
    from rankwise.store.run import RunFolder

    run = RunFolder(user_path(out).absolute())
    status, verdict = watch(_words(command), run, read_watching(watching))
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
    check: bool = True,
) -> Submitted:
    """Queue your own PyTorch program on Slurm, where it runs as under `watch`.

    With `check`, refuse a command that needs a file, a program, a module or a package that the login node lacks.
    """
    from rankwise.jobs.submit_third_party import submit_program
    from rankwise.store.run import RunFolder

    run = RunFolder(user_path(out).resolve())
    options = read_queueing(queueing, watching)
    result = submit_program(
        run, _words(command), options, ranks=ranks, tasks=tasks, attempts=attempts, checks_command=check
    )
    return to_submitted(result)


def status(folder: str | Path = ".") -> list[Status]:
    """Return the status of the job in `folder`, or of each job below it. A sweep has one status per trial."""
    from rankwise.jobs.status import statuses

    return statuses(user_path(folder))


def wait(run: str | Path) -> Status:
    """Wait until a run, a sweep, a lens fit or tokenizing is neither queued nor running, and return its status.

    A run's Slurm log is copied to stderr meanwhile. A sweep's status has only its state.
    """
    from rankwise.jobs.wait import wait_for_job
    from rankwise.store.kinds import open_job
    from rankwise.store.sweep import SweepFolder

    job = open_job(user_path(run))
    if isinstance(job, SweepFolder):
        return plain_status(job.path, "sweep", ranking(job.path, wait=True).state, "")
    return wait_for_job(job)


def stop(run: str | Path, *, wait: bool = True) -> bool:
    """Stop a run, a sweep, a lens fit or tokenizing. A running job saves its work, and a queued job is withdrawn.

    This works from any machine that sees the job's folder. Return False if the job was neither running nor queued.
    """
    from rankwise.jobs.stop import stop
    from rankwise.store.kinds import open_job

    return stop(open_job(user_path(run)), wait=wait)


def report(runs: str | Path | Sequence[str | Path], *, out: str | Path | None = None) -> Path:
    """Write one HTML page about runs, watched jobs or a sweep, and return its path.

    By default the page is report.html: in the given folder, or in the working directory if several are given.
    """
    from rankwise.report.page import write_report

    folders = [user_path(run) for run in as_list(runs)]
    return write_report(folders, optional_path(out))


def doctor(target: str | Path) -> Verdict:
    """Find the cause of a failure.

    `target` is a log, a folder of logs, the folder of a job of any kind, an sbatch script or a Slurm job id.
    """
    from rankwise.doctor.diagnose import diagnose

    return diagnose(str(target))


def _words(command: Sequence[str | Path]) -> list[str]:
    """Return a command's words as strings. Refuse a single string, which would be split into characters."""
    if isinstance(command, str):
        raise UserError(f"The command {command!r} is one string. Give a list of its words.")
    return [str(word) for word in command]
