"""Adapting a third-party command to a Slurm job: how many tasks each node needs, and what tells the ranks their place.

A launcher such as torchrun needs one task on each node, and starts the ranks itself. A plain program needs one task
for each GPU.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from rankwise.core import redact
from rankwise.core.console import log
from rankwise.doctor.launch_command import LaunchCommand, Launcher, parse_launch
from rankwise.errors import UserError, ignore
from rankwise.watch.probe.nsys import SPAWNS_RANKS

TaskLayout = Literal["per-node", "per-gpu"]

TASK_STARTERS = ("srun", "sbatch", "mpirun", "mpiexec")
# These flags say how many ranks there are and where they meet. The job sets them instead.
PLACEMENT_FLAGS = {
    Launcher.TORCHRUN: re.compile(r"standalone|nnodes|nproc-per-node|node-rank|master-(addr|port)|rdzv-.*"),
    Launcher.ACCELERATE: re.compile(
        r"num-(processes|machines)|machine-rank|main-process-(ip|port)|rdzv-.*|same-network|gpu-ids|multi-gpu"
        r"|deepspeed-(multinode-launcher|hostfile|\w+-filter)"
    ),
    Launcher.DEEPSPEED: re.compile(
        r"num-(gpus|nodes)|include|exclude|hostfile|node-rank|master-(addr|port)|no-ssh|launcher.*|force-multi"
    ),
}
ACCELERATE_MODES = ("use-deepspeed", "use-fsdp", "use-megatron-lm", "tpu", "cpu")
# Each node fills in these flags with one of its variables. Stored scripts hold them, so they may never change.
NODE_FLAGS = {
    "--machine_rank=@NODE_RANK",
    "--main_process_ip=@MASTER_ADDR",
    "--main_process_port=@MASTER_PORT",
    "--node_rank=@NODE_RANK",
    "--master_addr=@MASTER_ADDR",
    "--master_port=@MASTER_PORT",
}

# Lines of a shell script.
SRUN_LINE = re.compile(r"^\s*(\w+=\S* +)*srun ", re.MULTILINE)
LAUNCHER_LINE = re.compile(
    r"^[^#\n]*\b(torchrun|torch\.distributed\.(run|launch)|accelerate launch|deepspeed) ", re.MULTILINE
)
SINGLE_NODE_FLAG = re.compile(
    r"^[^#\n]*(--standalone|--nnodes[= ]1\b|--(master.addr|rdzv.endpoint)[= ](localhost|127\.0\.0\.1))", re.MULTILINE
)
PLACES_NODES = re.compile(r"machine.rank|node.rank|hostfile")
OTHER_LAUNCHER_LINE = re.compile(r"^\s*(?:\w+=\S* +|exec )*(accelerate launch|deepspeed) ", re.MULTILINE)
MAX_SCRIPT_CHARACTERS = 2**20


def requested_ranks(command: Sequence[str]) -> int | None:
    """Return the number of ranks that a launcher's command asks for. Return None for any other command."""
    launch = parse_launch(command)
    if launch is None:
        return None
    return launch.count_ranks()


def adapt_command(
    command: Sequence[str],
    nodes: int,
    ranks_per_node: int,
    tasks: str | None,
    *,
    hostfile: Path = Path("hostfile"),
    has_gpus: bool = True,
) -> tuple[list[str], TaskLayout]:
    """Return the command to run under srun, and the tasks that it needs. `tasks` is the value of --tasks.

    A launcher loses its placement flags. torchrun gets the job's values from the PET_* variables of rank_variables.py,
    and the others get new flags. If those name `hostfile`, the caller must write it with `list_hosts`.
    """
    if tasks not in (None, "per-node", "per-gpu"):
        raise UserError(f"--tasks {tasks} is unknown. Choose per-node or per-gpu.")
    program = Path(command[0]).name
    script = _read_script(command)
    if program in TASK_STARTERS or SRUN_LINE.search(script):
        raise UserError(
            f"{' '.join(command[:2])} starts its own tasks, but `rankwise submit` already does that. Give only the "
            "command that follows srun or mpirun. Or keep your own sbatch script, and write in it: "
            "srun rankwise watch --out RUN -- COMMAND."
        )
    launch = parse_launch(command)
    if launch is None:
        if nodes > 1:
            _refuse_single_node_script(script, nodes)
        return list(command), _choose_task_layout(script, tasks)
    if launch.launcher is not Launcher.TORCHRUN and tasks == "per-gpu":  # the user has placed the ranks
        return list(command), "per-gpu"

    _check_launch(launch, nodes * ranks_per_node, tasks)
    layout: TaskLayout = "per-node"
    placement = []
    if launch.launcher is Launcher.ACCELERATE:
        placement = _place_accelerate(launch, nodes, ranks_per_node)
        if _runs_on_cpus(launch):  # accelerate then starts only one process
            layout = "per-gpu"
    elif launch.launcher is Launcher.DEEPSPEED:
        placement = _place_deepspeed(nodes, ranks_per_node, hostfile, has_gpus)
    kept = [flag for flag in launch.flags if not PLACEMENT_FLAGS[launch.launcher].fullmatch(flag.name)]
    return [*launch.start, *placement, *(word for flag in kept for word in flag.words), *launch.program], layout


def list_hosts(nodes: int, ranks_per_node: int) -> str:
    """Return a hostfile for deepspeed. Without ssh it only counts the hosts, so their names do not matter."""
    return "".join(f"node{number} slots={ranks_per_node}\n" for number in range(nodes))


def fill_in_node_flags(words: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Give the flags of NODE_FLAGS their values on this node."""
    values = {}
    for word in NODE_FLAGS:
        flag, _, name = word.partition("@")
        values[word] = flag + variables[name]
    return [values.get(word, word) for word in words]


def refuse_secrets(script: str) -> None:
    """Refuse a job script with a secret in it. It is stored in the job's folder and by Slurm, where others can read."""
    secrets = redact.find(script)
    if secrets:
        raise UserError(
            f"The job script would contain a secret ({secrets[0].name}). Remove it from the command or the site file, "
            "and export it in your shell instead: the job inherits your environment. "
            "If it is no secret, move that command to a shell script of your own."
        )


def _check_launch(launch: LaunchCommand, ranks: int, tasks: str | None) -> None:
    if tasks == "per-gpu":
        raise UserError("torchrun starts a node's ranks itself, so it needs one task per node. Leave out --tasks.")
    if launch.count_ranks() not in (None, ranks):
        log.info(f"--ranks {ranks} replaces the {launch.count_ranks()} that {launch.launcher}'s own settings ask for.")


def _place_accelerate(launch: LaunchCommand, nodes: int, ranks_per_node: int) -> list[str]:
    """Return the flags that place accelerate's ranks. They also override the values in its config file."""
    ranks = nodes * ranks_per_node
    flags = [f"--num_processes={ranks}", f"--num_machines={nodes}", "--machine_rank=@NODE_RANK"]
    flags += ["--main_process_ip=@MASTER_ADDR", "--main_process_port=@MASTER_PORT", "--gpu_ids=all"]
    if nodes > 1:
        flags += ["--rdzv_backend=static", "--deepspeed_multinode_launcher=standard"]  # its default needs ssh
    has_mode = launch.has(*ACCELERATE_MODES) or launch.setting("distributed-type") not in (None, "NO")
    if ranks > 1 and (launch.has("multi-gpu") or not has_mode):  # without a mode, it may start only one process
        flags.append("--multi_gpu")
    return flags


def _runs_on_cpus(launch: LaunchCommand) -> bool:
    if launch.has("multi-gpu", *ACCELERATE_MODES):
        return launch.has("cpu")
    return launch.setting("distributed-type") == "MULTI_CPU"


def _place_deepspeed(nodes: int, ranks_per_node: int, hostfile: Path, has_gpus: bool) -> list[str]:
    flags = ["--master_addr=@MASTER_ADDR", "--master_port=@MASTER_PORT"]
    if nodes > 1:
        return [*flags, f"--hostfile={hostfile}", "--no_ssh", "--node_rank=@NODE_RANK"]
    if has_gpus:  # with --num_gpus it would take the node's first GPUs, and not those that Slurm gave to the job
        return flags
    return [*flags, f"--num_gpus={ranks_per_node}"]


def _refuse_single_node_script(script: str, nodes: int) -> None:
    flag = SINGLE_NODE_FLAG.search(script)
    if flag:
        raise UserError(
            f"The script says {flag[1]}, so each of the {nodes} nodes would train by itself. Remove torchrun's flags "
            "for nodes, processes and rendezvous from the script: the job sets them."
        )
    launcher = OTHER_LAUNCHER_LINE.search(script)
    if launcher and not PLACES_NODES.search(script):
        raise UserError(
            f"The script runs {launcher[1]} without a node's rank, so each of the {nodes} nodes would train by itself. "
            f"Give the {launcher[1]} command itself to `rankwise submit`, which then sets its flags."
        )


def _choose_task_layout(script: str, tasks: str | None) -> TaskLayout:
    """Choose the tasks for a command that is not a launcher's."""
    if tasks == "per-node":
        return "per-node"
    if tasks == "per-gpu":
        return "per-gpu"
    if SPAWNS_RANKS.search(script) or LAUNCHER_LINE.search(script):
        return "per-node"
    return "per-gpu"


def _read_script(command: Sequence[str]) -> str:
    """Return the text of the first script in the command, which shows whether the command starts ranks itself.

    Of a Python file, return only the calls that start ranks, so that its other text is not taken for shell commands.
    """
    if Path(command[0]).name in ("bash", "sh") and "-c" in command[1:3]:
        return "\n".join(command[2:])
    for word in command:
        with ignore(OSError, ValueError), Path(word).open(errors="replace") as file:
            text = file.read(MAX_SCRIPT_CHARACTERS)
            if word.endswith(".py"):
                return "\n".join(match[0] for match in SPAWNS_RANKS.finditer(text))
            if word.endswith(".sh") or re.match(r"#!.*sh\b", text):
                return text
    return ""
