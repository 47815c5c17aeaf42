"""The sbatch script of a job: the Slurm driver, which runs the job's command under srun for each attempt."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rankwise.jobs import launchers, roles
from rankwise.jobs.own_folder import SUBMISSION_FLAG
from rankwise.slurm import script
from rankwise.slurm.site import Site
from rankwise.store.task import TaskFolder
from rankwise.watch.options import WatchOptions

BACKSTOP_SECONDS = 60  # Slurm's own warning of the time limit, in case the driver cannot find the limit out
SRUN = ("srun", "--kill-on-bad-exit=1")


@dataclass(frozen=True)
class SubmitOptions:
    """How the user wants a job to be queued."""

    site: Site
    seconds: int | None = None  # the time limit; None for the site's max_time
    dry_run: bool = False
    watch: WatchOptions = field(default_factory=WatchOptions)
    submission: str = field(default_factory=lambda: uuid.uuid4().hex[:16])  # by this, a job knows its folder


def render_job(
    options: SubmitOptions,
    *,
    name: str,
    log: Path,
    driver_flags: Sequence[str],
    command: Sequence[str],
    ranks: int = 1,
    tasks: launchers.TaskLayout = "per-node",
    cpu_only: bool = False,
    array: script.SbatchArray | None = None,
) -> str:
    """Write the script of any kind of job. `command` is that of its tasks, and starts with this interpreter."""
    if name in ("bash", "interactive"):  # Lightning takes such a job for a shell, and then ignores Slurm's tasks
        name += "-job"
    driver = roles.role_command(roles.DRIVER, *driver_flags)
    if options.site.rendezvous_host:
        driver.append(f"--rendezvous-host={options.site.rendezvous_host}")
    if not options.dry_run:
        driver.append(f"{SUBMISSION_FLAG}={options.submission}")
    spec = script.SbatchSpec(
        name=name,
        ranks=ranks,
        log=log,
        workdir=Path.cwd(),
        command=[*driver, "--", *srun_command(options.site, command)],
        tasks=tasks,
        seconds=options.seconds,
        warning=BACKSTOP_SECONDS,
        cpu_only=cpu_only,
        array=array,
    )
    text = script.render(options.site, spec)
    launchers.refuse_secrets(text)
    return text


def srun_command(site: Site, command: Sequence[str]) -> list[str]:
    """Return the command that starts a Python command as the job's tasks, with the site's `srun` and `python`.

    The driver never uses the site's `python`: it calls Slurm's programs, which a container does not have.
    """
    interpreter, *arguments = command
    python: list[str] = [script.SiteWord(word) for word in site.python] or [interpreter]
    return [*SRUN, *map(script.SiteWord, site.srun_words()), *python, *arguments]


def render_task(options: SubmitOptions, task: TaskFolder, *, cpu_only: bool, array_size: int | None = None) -> str:
    """Write the script of a task. With `array_size`, it is the script of an array of so many numbered tasks."""
    owner = task.owner
    out = owner.path.absolute()
    if array_size is None:
        name = f"{out.name}-{task.name}"
        key = task.key
        log = task.log
        array = None
    else:
        name = out.name
        key = script.TASK_INDEX
        log = owner.task("%a").log
        array = script.SbatchArray(array_size)
    flags = ["--out", str(out), "--task", key]
    command = roles.role_command(roles.TASK, *flags, *options.watch.flags())
    return render_job(
        options, name=name, log=log.absolute(), driver_flags=flags, command=command, cpu_only=cpu_only, array=array
    )
