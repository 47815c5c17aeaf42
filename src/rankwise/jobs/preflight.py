"""Refusing a third-party command that would fail in its first minute."""

from collections.abc import Sequence
from pathlib import Path

from rankwise.core.console import log
from rankwise.doctor.preflight.programs import JobSize
from rankwise.doctor.preflight.shell import Shell
from rankwise.doctor.preflight.walk import Walk
from rankwise.errors import UserError
from rankwise.slurm import script
from rankwise.slurm.site import Site
from rankwise.verdict import CauseId


def check_command(site: Site, command: Sequence[str], ranks: int) -> None:
    """Follow the site's set-up and the command as the job would. Refuse what is sure to fail, and warn of the rest."""
    nodes, ranks_per_node = script.place_ranks(site, ranks)
    walk = Walk(JobSize(nodes, ranks_per_node) if site.gpus_per_node else None)
    shell = Shell.start([Path.cwd()])
    shell.apply_options(" ".join(site.sbatch))
    walk.read_script(shell, "\n".join(site.setup), "the site's setup")
    walk.read_script(shell, "\n".join(script.export_lines(site.env)), "the site's env")
    shell.folders = [Path.cwd()]
    if site.python or site.srun:  # a container has its own software, and maybe its own files
        shell.enter_container()
    walk.read_words(shell, list(command))

    for problem in sorted(walk.problems, key=lambda problem: problem.is_certain):
        text = f"{problem.summary} {problem.fix}"
        if problem.cause is CauseId.TASK_COUNT_MISMATCH:
            text += " --ranks gives the number of GPUs."
        if problem.place:
            text += f"\n  {problem.place}"
        if problem.is_certain:
            raise UserError(f"{text}\nIf the job is right as it is, add --no-check.", cause=problem.cause)
        log.warning(text)
