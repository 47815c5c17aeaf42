"""A sweep on this machine: each trial is a `rankwise train` on GPUs that nobody else is using."""

import itertools
import os

import psutil

from rankwise.core import processes
from rankwise.core.console import log
from rankwise.core.hardware import Hardware
from rankwise.core.processes import cpu_threads
from rankwise.errors import UserError
from rankwise.jobs.local import LocalJob, run_jobs
from rankwise.jobs.status import statuses_of
from rankwise.store.run import RunFolder
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.sweep import SweepFolder
from rankwise.sweep.visible import visible_devices
from rankwise.watch.options import WatchOptions

Slot = dict[str, str]  # the variables that give a trial its share of the machine
IDLE_BYTES = 2**30  # what a desktop, or the driver itself, may hold of a free GPU


def find_slots(ranks: int, most: int | None, *, on_cpu: bool) -> tuple[Hardware, list[Slot]]:
    gpus = [] if on_cpu else visible_devices()
    if not gpus:
        count = most or 1
        threads = os.environ.get("OMP_NUM_THREADS", str(cpu_threads(count * ranks)))
        memory = psutil.virtual_memory().total // (count * ranks)
        return Hardware("cpu", ranks, ranks, memory), [{"OMP_NUM_THREADS": threads}] * count
    if ranks > 1:
        gpus = [gpu for gpu in gpus if not gpu.is_mig]
        if not gpus:
            raise UserError(f"--ranks {ranks} needs whole GPUs, and this machine shows MIG instances. Use --ranks 1.")
    free = [gpu for gpu in gpus if gpu.used_memory < IDLE_BYTES]
    if len(free) < ranks:
        raise UserError(
            f"A trial needs {ranks} of this machine's {len(gpus)} GPUs, and {len(free)} are free. "
            "Wait, lower --ranks, or add --site."
        )
    groups = [free[first : first + ranks] for first in range(0, len(free) - ranks + 1, ranks)][:most]
    threads = os.environ.get("OMP_NUM_THREADS", str(cpu_threads(len(groups) * ranks)))
    slots = [
        {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in group), "OMP_NUM_THREADS": threads} for group in groups
    ]
    return Hardware("cuda", ranks, ranks, min(gpu.memory for gpu in free), all(gpu.bf16 for gpu in free)), slots


def run_trials(
    sweep: SweepFolder, trials: list[RunFolder], ranks: int, slots: list[Slot], options: WatchOptions
) -> None:
    """Train each trial in a free slot. After a signal or `rankwise stop`, those that run save, and no more start."""
    jobs = []
    for trial in trials:
        command = processes.python("rankwise", "train", "--out", trial.path, f"--ranks={ranks}", *options.flags())
        jobs.append(LocalJob(trial, command, trial.logs / "sweep.log"))
    ended = itertools.count(1)

    def report(job: LocalJob, exit_status: int) -> None:
        log.info(f"[{next(ended)}/{len(jobs)}] {_outcome(job.folder, exit_status)}")

    sweep.stop_file.unlink(missing_ok=True)
    run_jobs(sweep, jobs, slots, on_exit=report)
    sweep.stop_file.unlink(missing_ok=True)


def _outcome(run: SingleJobFolder, exit_status: int) -> str:
    (status,) = statuses_of([run])
    loss = "" if status.val_loss is None else f", validation loss {status.val_loss:.4f}"
    where = f"; see {run.logs / 'sweep.log'}" if exit_status else ""
    return f"{run.path.name}: {status.reason or status.state} at step {status.step}{loss}{where}"
