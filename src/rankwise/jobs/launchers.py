"""Adapting a third-party command to a Slurm job: how many tasks each node needs, and what tells the ranks their place.

A launcher such as torchrun needs one task on each node, and starts the ranks itself. A plain program needs one task
for each GPU.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rankwise.core import redact
from rankwise.core.console import log
from rankwise.errors import UserError, ignore
from rankwise.watch.probe.nsys import SPAWNS_RANKS

TaskLayout = Literal["per-node", "per-gpu"]

TASK_STARTERS = ("srun", "sbatch", "mpirun", "mpiexec")
SINGLE_NODE_LAUNCHERS = ("accelerate", "deepspeed")  # on several nodes, each node would need different arguments
TORCHRUN_MODULES = ("torch.distributed.run", "torch.distributed.launch")
TORCHRUN_FLAGS_WITHOUT_VALUE = {"standalone", "m", "module", "no-python", "run-path", "use-env", "virtual-local-rank"}
# These flags of torchrun say how many ranks there are and where they meet. The job sets them instead.
PLACEMENT_FLAG = re.compile(r"standalone|nnodes|nproc-per-node|node-rank|master-(addr|port)|rdzv-.*")

# Lines of a shell script.
SRUN_LINE = re.compile(r"^\s*(\w+=\S* +)*srun ", re.MULTILINE)
LAUNCHER_LINE = re.compile(
    r"^[^#\n]*\b(torchrun|torch\.distributed\.(run|launch)|accelerate launch|deepspeed) ", re.MULTILINE
)
SINGLE_NODE_FLAG = re.compile(
    r"^[^#\n]*(--standalone|--nnodes[= ]1\b|--(master.addr|rdzv.endpoint)[= ](localhost|127\.0\.0\.1))", re.MULTILINE
)
MAX_SCRIPT_CHARACTERS = 2**20


@dataclass(frozen=True)
class TorchrunCommand:
    """A torchrun command, split into its placement flags and everything else."""

    words: list[str]  # the command without its placement flags
    placement: dict[str, str]  # the values of those flags, by name

    @property
    def ranks(self) -> int | None:
        """The number of ranks that the flags ask for, if they give plain numbers."""
        nodes = self.placement.get("nnodes", "1")
        ranks_per_node = self.placement.get("nproc-per-node", "")
        if nodes.isdecimal() and ranks_per_node.isdecimal():
            return int(nodes) * int(ranks_per_node)
        return None


def requested_ranks(command: Sequence[str]) -> int | None:
    """Return the number of ranks that a torchrun command asks for. Return None for any other command."""
    torchrun = _parse_torchrun(command)
    if torchrun is None:
        return None
    return torchrun.ranks


def adapt_command(
    command: Sequence[str], nodes: int, ranks_per_node: int, tasks: str | None
) -> tuple[list[str], TaskLayout]:
    """Return the command to run under srun, and the tasks that it needs. `tasks` is the value of --tasks.

    torchrun loses its placement flags. It gets the job's values from the PET_* variables of rank_variables.py.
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
    torchrun = _parse_torchrun(command)
    if torchrun is not None:
        _check_torchrun(torchrun, nodes * ranks_per_node, tasks)
        return torchrun.words, "per-node"
    if nodes > 1:
        _refuse_single_node_script(script, nodes)
    return list(command), _choose_task_layout(program, script, nodes, tasks)


def refuse_secrets(script: str) -> None:
    """Refuse a job script with a secret in it. It is stored in the job's folder and by Slurm, where others can read."""
    secrets = redact.surely_in(script)
    if secrets:
        raise UserError(
            f"The job script would contain a secret ({secrets[0]}). Remove it from the command or the site file, and "
            "export it in your shell instead: the job inherits your environment."
        )


def _check_torchrun(torchrun: TorchrunCommand, ranks: int, tasks: str | None) -> None:
    if tasks == "per-gpu":
        raise UserError("torchrun starts a node's ranks itself, so it needs one task per node. Leave out --tasks.")
    if torchrun.ranks not in (None, ranks):
        log.info(f"--ranks {ranks} replaces the {torchrun.ranks} that torchrun's own flags ask for.")


def _refuse_single_node_script(script: str, nodes: int) -> None:
    flag = SINGLE_NODE_FLAG.search(script)
    if flag:
        raise UserError(
            f"The script says {flag[1]}, so each of the {nodes} nodes would train by itself. Remove torchrun's flags "
            "for nodes, processes and rendezvous from the script: the job sets them."
        )


def _choose_task_layout(program: str, script: str, nodes: int, tasks: str | None) -> TaskLayout:
    """Choose the tasks for a command that is not torchrun."""
    if tasks == "per-node":
        return "per-node"
    if tasks == "per-gpu":
        return "per-gpu"
    if program in SINGLE_NODE_LAUNCHERS:
        if nodes > 1:
            raise UserError(
                f"{program} would need different arguments on each node. Give `python SCRIPT` without {program}: "
                "each rank then finds its place in RANK, WORLD_SIZE and MASTER_ADDR."
            )
        return "per-node"
    if SPAWNS_RANKS.search(script) or LAUNCHER_LINE.search(script):
        return "per-node"
    return "per-gpu"


def _parse_torchrun(command: Sequence[str]) -> TorchrunCommand | None:
    """Split a torchrun command. Return None if the command does not run torchrun."""
    index = _find_torchrun_arguments(command)
    if index is None:
        return None
    kept = list(command[:index])
    placement = {}
    # torchrun's own flags end at the script's name.
    while index < len(command) and command[index].startswith("-"):
        name, has_value, value = command[index].lstrip("-").partition("=")
        name = name.replace("_", "-")
        if name == "nproc":  # a common abbreviation
            name = "nproc-per-node"
        if has_value or name in TORCHRUN_FLAGS_WITHOUT_VALUE:
            flag_words = command[index : index + 1]
        else:
            flag_words = command[index : index + 2]
            value = flag_words[-1]
        if PLACEMENT_FLAG.fullmatch(name):
            placement[name] = value
        else:
            kept += flag_words
        index += len(flag_words)
    return TorchrunCommand([*kept, *command[index:]], placement)


def _find_torchrun_arguments(command: Sequence[str]) -> int | None:
    """Return the index at which torchrun's arguments begin. `env A=1`, `uv run` or an interpreter may come first."""
    for index, word in enumerate(command):
        if Path(word).name == "torchrun" or word in TORCHRUN_MODULES:
            return index + 1
        if word.endswith((".py", ".sh")):  # the remaining words are this script's own arguments
            break
    return None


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
