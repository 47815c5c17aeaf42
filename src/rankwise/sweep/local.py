"""A sweep on this machine: each trial is a `rankwise train` on GPUs that nobody else is using."""

import os
import signal
import subprocess
import time

import psutil

from rankwise import children
from rankwise.cluster.status import statuses_of
from rankwise.console import log
from rankwise.errors import UserError
from rankwise.rundir import RunDir
from rankwise.signals import handling
from rankwise.sweep.visible import visible_devices
from rankwise.train.hardware import Hardware, cpu_threads
from rankwise.train.job import STOP_SIGNALS
from rankwise.watch.options import Options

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


def run_here(sweep: RunDir, waiting: list[RunDir], ranks: int, slots: list[Slot], options: Options) -> None:
    """A signal, or `rankwise stop`, makes the trials in hand save, and starts no more."""
    running: dict[subprocess.Popen[bytes], tuple[RunDir, Slot]] = {}
    waiting, free, stopping, total = list(waiting), list(slots), [], len(waiting)

    def stop(number: int) -> None:
        stopping.append(number)
        for process in list(running):
            process.send_signal(number)

    sweep.stop_file.unlink(missing_ok=True)
    with handling(STOP_SIGNALS, stop):
        while running or (waiting and not stopping):
            if not stopping and sweep.stop_file.exists():
                stop(signal.SIGTERM)
            while waiting and free and not stopping:
                if not (run := waiting.pop(0)).hold_file.exists():
                    slot = free.pop(0)
                    running[_start(run, ranks, slot, options)] = run, slot
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                run, slot = running.pop(process)
                free.append(slot)
                log.info(f"[{total - len(waiting) - len(running)}/{total}] {_outcome(run, process.returncode)}")
    sweep.stop_file.unlink(missing_ok=True)


def _start(run: RunDir, ranks: int, slot: Slot, options: Options) -> subprocess.Popen[bytes]:
    run.logs.mkdir(exist_ok=True)
    words = children.python("rankwise", "train", "--out", run.path, f"--ranks={ranks}", *options.flags())
    with (run.logs / "sweep.log").open("ab") as output:
        return children.start(words, os.environ | slot, stdout=output, stderr=output)


def _outcome(run: RunDir, exit_status: int) -> str:
    (status,) = statuses_of([run])
    loss = "" if status.val_loss is None else f", validation loss {status.val_loss:.4f}"
    where = f"; see {run.logs / 'sweep.log'}" if exit_status else ""
    return f"{run.path.name}: {status.reason or status.state} at step {status.step}{loss}{where}"
