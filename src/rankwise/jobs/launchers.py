"""Fitting somebody's command to an allocation: how many tasks a node, and who tells the ranks where they are."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rankwise.core import redact
from rankwise.core.console import log
from rankwise.errors import UserError, ignore
from rankwise.watch.probe.nsys import SPAWNS_RANKS

TaskLayout = Literal["per-node", "per-gpu"]
TORCHRUN_MODULES = ("torch.distributed.run", "torch.distributed.launch")
SWITCHES = {"standalone", "m", "module", "no-python", "run-path", "use-env", "virtual-local-rank"}  # take no value
PLACEMENT = re.compile(r"standalone|nnodes|nproc(-per-node)?|node-rank|master-(addr|port)|rdzv-.*")
LAUNCHERS = re.compile(r"^[^#\n]*\b(torchrun|torch\.distributed\.(run|launch)|accelerate launch|deepspeed) ", re.M)
OWN_PLACEMENT = re.compile(
    r"^[^#\n]*(--standalone|--nnodes[= ]1\b|--(master.addr|rdzv.endpoint)[= ](localhost|127\.0\.0\.1))", re.M
)
SRUN = re.compile(r"^\s*(\w+=\S* +)*srun ", re.M)


def own_ranks(command: Sequence[str]) -> int | None:
    """The number that a torchrun command asks for."""
    asked = _split_torchrun(command)[1] if _torchrun_end(command) else {}
    nodes, each = asked.get("nnodes", "1"), asked.get("nproc-per-node", "")
    return int(nodes) * int(each) if nodes.isdecimal() and each.isdecimal() else None


def fit(command: Sequence[str], nodes: int, per_node: int, tasks: str | None) -> tuple[list[str], TaskLayout]:
    """torchrun loses its own placement, and takes the job's from the PET_* variables that `task` sets."""
    if tasks not in (None, "per-node", "per-gpu"):
        raise UserError(f"--tasks {tasks} is unknown. Choose per-node or per-gpu.")
    program, script = Path(command[0]).name, _script_text(command)
    if program in ("srun", "sbatch", "mpirun", "mpiexec") or SRUN.search(script):
        raise UserError(
            f"{' '.join(command[:2])} starts its own tasks, and submit does that. Give the command that follows "
            "srun or mpirun; or keep your script, and write in it: srun rankwise watch --out RUN -- COMMAND."
        )
    if _torchrun_end(command):
        if tasks == "per-gpu":
            raise UserError("torchrun starts a node's ranks itself, so it takes one task a node. Leave --tasks out.")
        if (asked := own_ranks(command)) not in (None, nodes * per_node):
            log.info(f"torchrun's own count of {asked} gives way to --ranks {nodes * per_node}.")
        return _split_torchrun(command)[0], "per-node"
    if nodes > 1 and (own := OWN_PLACEMENT.search(script)):
        raise UserError(
            f"The script says {own[1]}, so each of the {nodes} nodes would train by itself. Take torchrun's flags for "
            "nodes, processes and rendezvous out of it: the job sets them."
        )
    if tasks:
        return list(command), "per-node" if tasks == "per-node" else "per-gpu"
    if program in ("accelerate", "deepspeed") and nodes > 1:
        raise UserError(
            f"{program} would need each node's place in its arguments. Give `python SCRIPT` without it: each rank "
            "then finds its place in RANK, WORLD_SIZE and MASTER_ADDR."
        )
    spawns = program in ("accelerate", "deepspeed") or SPAWNS_RANKS.search(script) or LAUNCHERS.search(script)
    return list(command), "per-node" if spawns else "per-gpu"


def refuse_secrets(script: str) -> None:
    """A script lies in the run folder, which others may read, and in Slurm's spool."""
    if names := redact.surely_in(script):
        raise UserError(
            f"The job script would hold a secret ({names[0]}). Take it out of the command or the site file, and "
            "export it in your shell: the job inherits your environment."
        )


def _torchrun_end(command: Sequence[str]) -> int:
    """Where torchrun's arguments begin, or 0. `env A=1`, `uv run` or an interpreter may stand before it."""
    for at, word in enumerate(command):
        if Path(word).name == "torchrun" or word in TORCHRUN_MODULES:
            return at + 1
        if word.endswith((".py", ".sh")):
            break
    return 0


def _split_torchrun(command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The command without its placement, and that placement."""
    at = _torchrun_end(command)
    kept, placement = list(command[:at]), {}
    while at < len(command) and command[at].startswith("-"):
        name, equals, value = command[at].lstrip("-").partition("=")
        name = name.replace("_", "-")
        words = command[at : at + (1 if equals or name in SWITCHES else 2)]
        at += len(words)
        if PLACEMENT.fullmatch(name):
            placement["nproc-per-node" if name == "nproc" else name] = value or words[-1]
        else:
            kept += words
    return [*kept, *command[at:]], placement


def _script_text(command: Sequence[str]) -> str:
    """Of the first script in the command, which shows whether it starts ranks of its own."""
    if "-c" in command[1:3] and Path(command[0]).name in ("bash", "sh"):
        return "\n".join(command[2:])
    for word in command:
        with ignore(OSError, ValueError), Path(word).open(errors="replace") as file:
            text = file.read(2**20)
            if word.endswith(".py"):
                return "\n".join(found[0] for found in SPAWNS_RANKS.finditer(text))
            if word.endswith(".sh") or re.match(r"#!.*sh\b", text):
                return text
    return ""
