"""`rankwise submit`: queueing a third-party program, under `rankwise watch`."""

from collections.abc import Sequence

from rankwise.core import files
from rankwise.core.console import log
from rankwise.errors import UserError
from rankwise.jobs import launchers, roles
from rankwise.jobs.preflight import check_command
from rankwise.jobs.scripts import SubmitOptions, render_job
from rankwise.jobs.submit import JobSpec, SubmitResult, submit
from rankwise.jobs.third_party import check_program
from rankwise.slurm import script
from rankwise.store.run import RunFolder


def submit_program(
    run: RunFolder,
    command: Sequence[str],
    options: SubmitOptions,
    *,
    ranks: int | None,
    tasks: str | None,
    attempts: int,
    checks_command: bool = True,
) -> SubmitResult:
    if attempts < 1:
        raise UserError(f"--attempts {attempts} should be 1 or more.")
    site = options.site
    may_change_path = bool(site.setup or site.python or site.srun) or "PATH" in site.env
    check_program(command, must_exist=checks_command and not may_change_path, through="submit")
    ranks_of_command = launchers.requested_ranks(command)
    if ranks is None:
        ranks = ranks_of_command or run.submitted_ranks() or 1
    nodes, ranks_per_node = script.place_ranks(site, ranks)
    hostfile = run.path / "hostfile"
    fitted, task_layout = launchers.adapt_command(
        command, nodes, ranks_per_node, tasks, hostfile=hostfile, has_gpus=bool(site.gpus_per_node)
    )
    check_metrics_nodes(options, ranks)

    def set_up() -> None:
        run.record_program(command)
        if f"--hostfile={hostfile}" in fitted:
            files.write_atomic(hostfile, launchers.list_hosts(nodes, ranks_per_node))

    def check() -> JobSpec:
        if run.is_training_run():
            raise UserError(f"{run.path} is a training run. Give another --out, or use `rankwise train --site`.")
        watch = roles.role_command(roles.RANK, ranks, "watch", "--out", run.path, *options.watch.flags())
        text = render_job(
            options,
            name=run.path.name,
            log=run.slurm_log("%j"),
            driver_flags=["--out", str(run.path), f"--attempts={attempts}"],
            command=[*watch, "--", *fitted],
            ranks=ranks,
            tasks=task_layout,
        )
        if checks_command:
            check_command(site, fitted, ranks)
        return JobSpec([text], set_up, ranks)

    return submit(run, options, check)


def check_metrics_nodes(options: SubmitOptions, ranks: int) -> None:
    """Say so if --gpu-metrics-nodes names a node that the job will not have."""
    nodes, _ = script.place_ranks(options.site, ranks)
    last = max(options.watch.gpu_metrics_nodes or [0])
    if last >= nodes:
        log.info(f"--gpu-metrics-nodes names node {last}, but the job's nodes count from 0 to {nodes - 1}.")
