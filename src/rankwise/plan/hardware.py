"""Finds out which devices this machine has for training, and how many ranks to start on them."""

from dataclasses import dataclass

import psutil

from rankwise.core.hardware import Hardware
from rankwise.core.processes import has_slurm_driver, host_name
from rankwise.doctor.render import render
from rankwise.errors import JobFailed, UserError
from rankwise.slurm import env
from rankwise.verdict import CauseId, Verdict

PROCESS_BYTES = 2**28  # Python and torch, before any tensor exists
CPU_OPTION = "train.device=cpu"
SLURM_GPU_VARIABLES = ("JOB_GPUS", "STEP_GPUS", "GPUS", "GPUS_PER_NODE")


@dataclass(frozen=True)
class _TaskPlacement:
    """The tasks that srun started. Without srun, there is one. Each task starts the same number of ranks."""

    total: int
    on_node: int

    def node_ranks(self, ranks: int) -> int:
        """Return how many of the job's ranks run on this node."""
        return ranks // self.total * self.on_node


def find_hardware(wanted: str, ranks: int | None, tasks: int = 1, node_tasks: int = 1) -> Hardware:
    """Describe the hardware for train.device=`wanted`. By default, there is one rank per GPU, or one per task.

    The ranks are shared evenly among `tasks`, of which `node_tasks` are on this node.
    """
    if ranks is not None and ranks < 1:
        raise UserError(f"--ranks {ranks} should be 1 or more.")
    if ranks and ranks % tasks:
        raise UserError(f"--ranks {ranks} does not divide among srun's {tasks} tasks. Leave --ranks out.")
    placement = _TaskPlacement(tasks, node_tasks)
    if wanted == "cpu":
        return _describe_cpu(ranks, placement)

    from rankwise.core import device

    if device.count_gpus():
        device.check_build(CPU_OPTION)
        return _describe_gpus(ranks, placement)
    job_has_gpus = any(env.text(name) for name in SLURM_GPU_VARIABLES)
    if wanted == "cuda" or job_has_gpus:
        device.check_build(CPU_OPTION)  # the driver may be too old for this torch
        raise _no_gpu_error(wanted)
    device.warn_of_unused_gpu()
    return _describe_cpu(ranks, placement)


def _describe_gpus(ranks: int | None, tasks: _TaskPlacement) -> Hardware:
    from rankwise.core import device

    node_gpus = device.count_gpus()
    if node_gpus * tasks.on_node <= env.number("GPUS_ON_NODE"):  # under --gpus-per-task, a task sees only its own GPUs
        node_gpus *= tasks.on_node
    if ranks is None:
        ranks = max(1, node_gpus // tasks.on_node) * tasks.total
    node_ranks = tasks.node_ranks(ranks)
    # In a job that rankwise submitted, too few GPUs mean that the node has lost one. The ranks will report that.
    if node_ranks > node_gpus and not has_slurm_driver():
        raise UserError(
            f"{node_ranks} ranks need a GPU each, and this machine shows {node_gpus}. "
            f"Use fewer ranks, or set {CPU_OPTION}."
        )
    return Hardware("cuda", ranks, node_ranks, device.gpu_memory(), device.gpu_has_bf16())


def _describe_cpu(ranks: int | None, tasks: _TaskPlacement) -> Hardware:
    if ranks is None:
        ranks = tasks.total
    node_ranks = tasks.node_ranks(ranks)
    memory = psutil.virtual_memory().total
    if node_ranks * PROCESS_BYTES >= memory:
        raise UserError(
            f"{node_ranks} ranks do not fit in this machine's {memory / 2**30:.0f} GiB of memory. Use fewer ranks."
        )
    return Hardware("cpu", ranks, node_ranks, memory // node_ranks - PROCESS_BYTES)


def _no_gpu_error(wanted: str) -> Exception:
    """Build the error for a missing GPU. It blames the node if Slurm says that the node has GPUs for this job."""
    from rankwise.core import device

    expectation = "train.device=cuda" if wanted == "cuda" else "This job was given GPUs"
    problem = f"{expectation}, but there is no GPU: {device.why_no_gpu()}."
    if env.number("GPUS_ON_NODE") and not device.is_cpu_build():
        fix = "Run without that node, and tell the admins."
        verdict = Verdict(CauseId.GPU_HARDWARE, problem, fix, host=host_name())
        return JobFailed(render(verdict), verdict)
    return UserError(f"{problem} Run this where torch sees a GPU (in an allocation, under srun), or set {CPU_OPTION}.")
