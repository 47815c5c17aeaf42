"""What there is to train on."""

import os

import psutil

from rankwise.core.hardware import Hardware
from rankwise.core.processes import DRIVEN, host_name
from rankwise.doctor.render import render
from rankwise.errors import JobFailed, UserError
from rankwise.verdict import CauseId, Verdict

PROCESS_BYTES = 2**28  # Python and torch, before any tensor
CPU_OPTION = "train.device=cpu"
SLURM_GPU_VARIABLES = [f"SLURM_{name}" for name in ("JOB_GPUS", "STEP_GPUS", "GPUS", "GPUS_PER_NODE")]


def find_hardware(wanted: str, ranks: int | None, tasks: int = 1, node_tasks: int = 1) -> Hardware:
    """`wanted` is train.device. The ranks are shared evenly among `tasks`, of which `node_tasks` are on this node."""
    if ranks is not None and ranks < 1:
        raise UserError(f"--ranks {ranks} should be 1 or more.")
    if ranks and ranks % tasks:
        raise UserError(f"--ranks {ranks} does not divide among srun's {tasks} tasks. Leave --ranks out.")
    if wanted != "cpu":
        from rankwise.core import device

        if gpus := device.count_gpus():
            device.check_build(CPU_OPTION)
            # Under --gpus-per-task each task is shown only its own.
            gpus *= node_tasks if gpus * node_tasks <= _given_gpus() else 1
            here = ranks // tasks * node_tasks if ranks else max(1, gpus // node_tasks) * node_tasks
            if here > gpus and DRIVEN not in os.environ:  # else the node has lost one, as its ranks will say
                raise UserError(
                    f"{here} ranks need a GPU each, and this machine shows {gpus}. Use fewer, or train.device=cpu."
                )
            return Hardware("cuda", here // node_tasks * tasks, here, device.gpu_memory(), device.gpu_has_bf16())
        if wanted == "cuda" or any(os.environ.get(name) for name in SLURM_GPU_VARIABLES):
            device.check_build(CPU_OPTION)
            raise _no_gpu(wanted)
        device.warn_of_unused_gpu()
    ranks = ranks or tasks
    here, total = ranks // tasks * node_tasks, psutil.virtual_memory().total
    if here * PROCESS_BYTES >= total:
        raise UserError(f"{here} ranks do not fit in this machine's {total / 2**30:.0f} GiB of memory. Use fewer.")
    return Hardware("cpu", ranks, here, total // here - PROCESS_BYTES)


def _given_gpus() -> int:
    return int(text) if (text := os.environ.get("SLURM_GPUS_ON_NODE", "")).isdecimal() else 0


def _no_gpu(wanted: str) -> Exception:
    from rankwise.core import device

    asked = "train.device=cuda" if wanted == "cuda" else "This job was given GPUs"
    problem = f"{asked}, but there is no GPU: {device.why_no_gpu()}."
    if _given_gpus() and not device.is_cpu_build():
        fix = "Run without that node, and tell the admins."
        found = Verdict(CauseId.GPU_HARDWARE, problem, fix, host=host_name())
        return JobFailed(render(found), found)
    return UserError(
        f"{problem} Run this where torch sees a GPU (in an allocation, under srun), or set train.device=cpu."
    )
