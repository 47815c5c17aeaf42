"""From a request to a queued job: every check that a login node can make, then the script, then sbatch."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from rankwise import children, files, lock, slurm
from rankwise.cluster import commands, script
from rankwise.cluster.site import Site
from rankwise.console import log
from rankwise.errors import UserError
from rankwise.queued import refuse_if_queued
from rankwise.rundir import RunDir
from rankwise.train import preflight
from rankwise.train.prepare import Request
from rankwise.watch.command import check_program, note_program
from rankwise.watch.options import Options

BACKSTOP_SECONDS = 60  # Slurm's own warning, in case the driver cannot learn the time limit
SCORING_SECONDS = 4 * 3600  # a short job finds a gap sooner


@dataclass(frozen=True)
class Order:
    run: RunDir
    site: Site
    ranks: int | None
    seconds: int | None
    options: Options
    dry_run: bool


class Sent(NamedTuple):
    script: str
    job_id: str | None  # None for a dry run, and for a run that has already finished


def submit_training(order: Order, request: Request) -> Sent:
    ranks = _ranks(order, None)
    script.place(order.site, ranks)

    def plan() -> tuple[str, Callable[[], None] | None]:
        checked = preflight.check(order.run, request, order.site.hardware(ranks))
        if checked is None:
            return training_script(order, ranks), None
        preflight.check_room([checked])
        checked.announce(f"{ranks} rank{'s' * (ranks > 1)}")

        def set_up() -> None:
            checked.write()
            write_scoring_script(order)

        return training_script(order, ranks), set_up

    return _send(order, ranks, plan)


def training_script(order: Order, ranks: int, array: Sequence[RunDir] = (), most_parallel: int | None = None) -> str:
    """With `array`, for those runs, which lie in the folder `order.run`."""
    out = script.CHOSEN if array else str(order.run.path)
    train = children.python("rankwise", "train", "--out", out, f"--ranks={ranks}", *order.options.flags())
    return _render(order, ranks, "per-node", _offline(), train, [run.path for run in array], most_parallel)


def write_scoring_script(order: Order) -> None:
    """For the driver to queue, if the run has eval.tasks."""
    run, config = order.run, order.run.manifest().config
    if not config.eval.tasks:
        run.scoring_script.unlink(missing_ok=True)
        return
    # Behind the user's other jobs, so that under a limit on those it does not take a requeued run's turn.
    site = order.site.model_copy(update={"sbatch": ["--nice", *order.site.sbatch]})
    request = script.Request(
        name=f"{run.path.name}-scoring",
        ranks=1,
        log=run.scoring_log,
        workdir=Path.cwd(),
        command=children.python("rankwise.train.scoring", str(run.path)),
        seconds=min(SCORING_SECONDS, script.time_limit(site, order.seconds) or SCORING_SECONDS),
        cpu_only=config.train.device == "cpu",
    )
    files.write_atomic(run.scoring_script, script.render(site, request))


def submit_command(order: Order, command: Sequence[str], *, tasks: str | None, attempts: int) -> Sent:
    if attempts < 1:
        raise UserError(f"--attempts {attempts} should be 1 or more.")
    check_program(command, must_exist=not order.site.setup and "PATH" not in order.site.env, through="submit")
    ranks = _ranks(order, commands.own_ranks(command))
    fitted, kind = commands.fit(command, *script.place(order.site, ranks), tasks)

    def plan() -> tuple[str, Callable[[], None] | None]:
        if order.run.exists():
            raise UserError(f"{order.run.path} is a training run. Give another --out, or use `rankwise train --site`.")
        watch = children.python("rankwise.cluster.task", str(ranks), "watch", "--out", str(order.run.path))
        text = _render(order, ranks, kind, [f"--attempts={attempts}"], [*watch, *order.options.flags(), "--", *fitted])
        return text, lambda: note_program(order.run, command)

    return _send(order, ranks, plan)


def _send(order: Order, ranks: int, plan: Callable[[], tuple[str, Callable[[], None] | None]]) -> Sent:
    """`plan` gives the script, and what sets up the run folder; None for that if there is nothing left to do."""
    run = order.run
    if order.dry_run:
        return Sent(plan()[0], None)
    known = run.history().job_id
    refuse_if_queued(run, slurm.queue())
    with lock.claim(run.path):  # the job's driver waits for this too, so it finds the run complete
        if run.history().job_id != known:  # another submission had the lock before us
            refuse_if_queued(run)
        text, set_up = plan()
        if set_up is None:
            return Sent(text, None)
        estimate = try_out(order.site, order.seconds, run.path, [text])
        set_up()
        files.write_atomic(run.script_file, text)
        run.logs.mkdir(exist_ok=True)
        run.hold_file.unlink(missing_ok=True)
        job_id = slurm.submit(run.script_file)
        run.note_submission(job_id, ranks)
    if estimate:
        log.info(f"Slurm expects it {estimate.partition(' using ')[0]}.")
    return Sent(text, job_id)


def _ranks(order: Order, fallback: int | None) -> int:
    if order.ranks is not None:
        return order.ranks
    earlier = [event["ranks"] for event in order.run.events() if event["event"] == "submitted"]
    return fallback or (earlier[-1] if earlier else 1)


def _render(
    order: Order,
    ranks: int,
    tasks: commands.Tasks,
    settings: list[str],
    task: list[str],
    array: Sequence[Path] = (),
    most_parallel: int | None = None,
) -> str:
    run, site = order.run, order.site
    nodes, _ = script.place(site, ranks)
    if (beyond := max(order.options.gpu_metrics_nodes or [0])) >= nodes:
        log.info(f"GPU metrics are asked of node {beyond}, and the job's nodes count from 0 to {nodes - 1}.")
    host = [f"--rendezvous-host={site.rendezvous_host}"] if site.rendezvous_host else []
    driver = children.python(
        "rankwise.cluster.driver", "--out", script.CHOSEN if array else str(run.path), *settings, *host
    )
    # Lightning takes a job called bash or interactive for a shell, and then ignores Slurm's tasks.
    name = f"{run.path.name}-job" if run.path.name in ("bash", "interactive") else run.path.name
    command = [*driver, "--", "srun", "--kill-on-bad-exit=1", *task]
    output = run.slurm_log("%A_%a" if array else "%j")
    request = script.Request(name, ranks, output, Path.cwd(), command, tasks, order.seconds, BACKSTOP_SECONDS)
    if array:
        request = replace(request, array=script.Array(len(array), most_parallel, array))
    text = script.render(site, request)
    commands.refuse_secrets(text)
    return text


def _offline() -> list[str]:
    """If the checks have needed the hub, the job reads the cache that they filled, whatever HF_HOME is on its nodes."""
    constants = sys.modules.get("huggingface_hub.constants")
    return [f"--hub-cache={constants.HF_HUB_CACHE}"] if constants else []


def try_out(site: Site, seconds: int | None, folder: Path, scripts: Sequence[str]) -> str:
    """Refuse what Slurm would, before anything in `folder` changes. Returns its estimate of the first one's start."""
    _check_partition(site, seconds, folder)
    trial, estimates = folder / ".trial.sbatch", []
    try:
        for text in scripts:
            files.write_atomic(trial, text)
            estimates.append(slurm.check(trial))
    finally:
        trial.unlink(missing_ok=True)
    return estimates[0]


def _check_partition(site: Site, seconds: int | None, folder: Path) -> None:
    """Most sites accept a job that is too long for its partition, and leave it pending for ever."""
    seconds = script.time_limit(site, seconds)
    with suppress(KeyError):  # a list of partitions, or one that sbatch will refuse
        partition = slurm.partitions()[site.partition]
        if seconds and partition.max_seconds and seconds > partition.max_seconds and not site.qos:
            raise UserError(
                f"Partition {partition.name} allows {slurm.format_time(partition.max_seconds)}, and the job asks for "
                f"{slurm.format_time(seconds)}. Lower --time or the site's max_time: the run goes on across the limit."
            )
        if not partition.up:
            log.warning(f"Partition {partition.name} is not up, so the job will wait until it is.")
    if folder.is_relative_to("/tmp") and "SLURM_CONF" not in os.environ:
        log.warning(f"{folder} is under /tmp, which compute nodes seldom share with this one.")
