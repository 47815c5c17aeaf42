"""A local sweep: each trial is a `rankwise train` on GPUs that nobody else is using."""

import itertools

import psutil

from rankwise.core import processes
from rankwise.core.console import log
from rankwise.core.hardware import Hardware
from rankwise.errors import UserError
from rankwise.jobs.local import LocalJob, Slot, run_jobs, thread_limit
from rankwise.jobs.status import statuses_of
from rankwise.store.run import RunFolder
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.sweep import SweepFolder
from rankwise.sweep.visible import Device, visible_devices
from rankwise.watch.options import WatchOptions

IDLE_BYTES = 2**30  # what a desktop, or the driver itself, may hold of a free GPU


def find_slots(ranks: int, max_parallel: int | None, *, on_cpu: bool) -> tuple[Hardware, list[Slot]]:
    """Share this machine among trials of `ranks` ranks. Return what one trial gets, and a slot for each."""
    gpus = [] if on_cpu else visible_devices()
    if not gpus:
        count = max_parallel or 1
        memory = psutil.virtual_memory().total // (count * ranks)
        return Hardware("cpu", ranks, ranks, memory), [thread_limit(count * ranks)] * count

    free = _free_gpus(gpus, ranks)
    groups = [free[first : first + ranks] for first in range(0, len(free) - ranks + 1, ranks)][:max_parallel]
    slots: list[Slot] = []
    for group in groups:
        uuids = ",".join(gpu.uuid for gpu in group)
        slots.append({"CUDA_VISIBLE_DEVICES": uuids, **thread_limit(len(groups) * ranks)})
    memory = min(gpu.memory for gpu in free)
    return Hardware("cuda", ranks, ranks, memory, bf16=all(gpu.bf16 for gpu in free)), slots


def _free_gpus(gpus: list[Device], ranks: int) -> list[Device]:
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
    return free


def run_trials(
    sweep: SweepFolder, trials: list[RunFolder], ranks: int, slots: list[Slot], options: WatchOptions
) -> None:
    """Train each trial in a free slot. After a signal or `rankwise stop`, those that run save, and no more start."""
    jobs = []
    for trial in trials:
        command = processes.python("rankwise", "train", "--out", trial.path, f"--ranks={ranks}", *options.flags())
        command.append("--trust-code")  # the sweep has just checked the trial and written its code
        jobs.append(LocalJob(trial, command, trial.logs / "sweep.log"))
    ended = itertools.count(1)

    def report(job: LocalJob, exit_status: int) -> None:
        log.info(f"[{next(ended)}/{len(jobs)}] {_outcome(job.folder, exit_status)}")

    run_jobs(sweep, jobs, slots, on_exit=report)
    sweep.stop_file.unlink(missing_ok=True)


def _outcome(run: SingleJobFolder, exit_status: int) -> str:
    (status,) = statuses_of([run])
    line = f"{run.path.name}: {status.reason or status.state} at step {status.step}"
    if status.val_loss is not None:
        line += f", validation loss {status.val_loss:.4f}"
    if exit_status:
        line += f"; see {run.logs / 'sweep.log'}"
    return line
