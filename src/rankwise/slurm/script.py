"""The sbatch script for a job: what to ask the site for, its set-up, and then one command.

Three programs read its text, each with its own quoting: sbatch the directives, slurmstepd the log's name, and bash
the rest. Nothing here reads the environment or the disk, so no secret can end up in a script.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rankwise.errors import UserError
from rankwise.slurm import caches, format_memory, format_time, parse_time
from rankwise.slurm.site import Site

MAX_WARNING = 65535  # the most that --signal takes
SCRIPT_FAILED = "the job script failed at"  # `status` and `doctor` read this back, so it is a stored format
# Words of a command that the script fills in. No real argument can hold a null character.
CHOSEN = "\0chosen"
TASK_INDEX = "\0index"
SPECIAL_WORDS = {"--": "-- \\\n   ", CHOSEN: '"$chosen"', TASK_INDEX: '"$SLURM_ARRAY_TASK_ID"'}


@dataclass(frozen=True)
class SbatchArray:
    """Tasks numbered from 0. With `folders`, all in one parent, each task's own stands in the command as CHOSEN."""

    tasks: int
    most_parallel: int | None = None
    folders: Sequence[Path] = ()


@dataclass(frozen=True)
class SbatchSpec:
    name: str
    ranks: int
    log: Path  # its folder must exist at submission, and stays text; its name may hold Slurm's patterns, such as %j
    workdir: Path
    command: Sequence[str]
    tasks: Literal["per-node", "per-gpu"] = "per-node"
    seconds: int | None = None  # the time limit; None for the site's max_time
    warning: int = 0  # seconds before the limit at which the command gets SIGUSR1; at most half the limit is used
    cpu_only: bool = False  # on the site's cpu_partition, without GPUs
    array: SbatchArray | None = None


def place(site: Site, ranks: int) -> tuple[int, int]:
    """The fewest nodes that hold `ranks`, and the ranks on each."""
    if ranks < 1:
        raise UserError(f"--ranks is {ranks}. Give 1 or more.")
    per_node = min(ranks, site.gpus_per_node or site.ranks_per_node or ranks)
    nodes, over = divmod(ranks, per_node)
    if over:
        raise UserError(
            f"{ranks} ranks do not fill whole nodes of {per_node} {'GPUs' if site.gpus_per_node else 'ranks'} in "
            f"partition {site.partition}. Give --ranks {nodes * per_node} or {(nodes + 1) * per_node}."
        )
    return nodes, per_node


def parse_limit(text: str | None) -> int | None:
    try:
        return None if text is None else parse_time(text)
    except ValueError as error:
        raise UserError(f"--time {text} {error}.") from None


def time_limit(site: Site, seconds: int | None) -> int | None:
    """None leaves it to the partition's default."""
    if seconds is None:
        return site.max_time
    if seconds < 1:  # which Slurm reads as no limit
        raise UserError(f"--time is {seconds}. Give a longer time, or leave it out to get the site's max_time.")
    if site.max_time and seconds > site.max_time:
        raise UserError(
            f"--time {format_time(seconds)} is above the site's max_time of {format_time(site.max_time)}. "
            "Give a shorter time, or leave it out to get that much."
        )
    return seconds


def render(site: Site, request: SbatchSpec) -> str:
    nodes, per_node = (1, request.ranks) if request.cpu_only else place(site, request.ranks)
    tasks = per_node if request.tasks == "per-gpu" else 1
    cpus = site.cpus_per_gpu * per_node // tasks
    gpus = 0 if request.cpu_only or not site.gpus_per_node else per_node
    seconds = time_limit(site, request.seconds)
    warning = min(request.warning, MAX_WARNING, seconds // 2 if seconds else MAX_WARNING)
    # memory_per_gpu describes the GPU nodes, and is more than a CPU partition's nodes may have.
    memory = None if request.cpu_only and site.cpu_partition else site.memory_per_gpu
    array = request.array
    options = {
        "job-name": request.name,
        "partition": (request.cpu_only and site.cpu_partition) or site.partition,
        "array": array and f"0-{array.tasks - 1}{f'%{array.most_parallel}' if array.most_parallel else ''}",
        "account": site.account,
        "qos": site.qos,
        "nodes": nodes,
        "ntasks-per-node": tasks,
        # Never per task: that hides the node's other GPUs from a rank, and NCCL needs to see them.
        "gres" if site.gres else "gpus-per-node": f"{site.gres}:{gpus}" if site.gres and gpus else gpus,
        "cpus-per-task": cpus,
        "mem": memory and format_memory(memory * per_node),
        "time": seconds and format_time(seconds),
        "signal": warning > 0 and f"B:USR1@{warning}",
        "chdir": request.workdir,
        "output": _log_pattern(request.workdir / request.log),
        "open-mode": "append",
    }
    variables = {
        "SRUN_CPUS_PER_TASK": str(cpus),  # srun in 22.05 and 23.02 does not inherit it
        "SLURM_EXPORT_ENV": "ALL",  # or under --export=NONE the ranks would not see the set-up
        "OMP_NUM_THREADS": str(site.cpus_per_gpu),
    }
    if site.scratch:
        variables[caches.SCRATCH] = site.scratch
    lines = [
        "#!/bin/bash",
        *(_directive(option, str(value)) for option, value in options.items() if value),
        "#SBATCH --requeue" if site.requeue else "#SBATCH --no-requeue",
        *(f"#SBATCH {option}" for option in site.sbatch),
        "",
        "set -e",
        f"""trap 'echo "rankwise: {SCRIPT_FAILED}: $BASH_COMMAND" >&2' ERR""",
        *(
            ["trap '' USR1  # the warning must not kill the job before the command can handle it"]
            if warning > 0
            else []
        ),
        # `set -e` overlooks a failure to the left of &&, but not that of an eval around it.
        *(f"eval {_word(line)}" if "&&" in line else line.rstrip("\n") for line in site.setup),
        "",
        *(f"export {name}={_expanding(value)}" for name, value in (variables | site.env).items()),
        *(_choosing(array.folders) if array and array.folders else ()),
        f"cd {_word(str(request.workdir))}",
        "exec " + " ".join(SPECIAL_WORDS.get(word) or _word(word) for word in request.command),
    ]
    return "\n".join(lines) + "\n"


def _choosing(folders: Sequence[Path]) -> list[str]:
    choice = f'chosen={_word(str(folders[0].parent))}/"${{folders[SLURM_ARRAY_TASK_ID]}}"'
    return ["folders=(", *(f"    {_word(folder.name)}" for folder in folders), ")", choice]


def _directive(option: str, value: str) -> str:
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", value):
        raise UserError(f"{value!r} has a control character or is not UTF-8, so it cannot be --{option}. Rename it.")
    if not re.fullmatch(r"[\w%+,./:=@-]+", value, re.ASCII):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    # Anywhere in a directive, even in quotes, sbatch takes these words to separate the parts of a heterogeneous job.
    return f"#SBATCH --{option}=" + re.sub(r"(?i)(het|pack)(job)", r"\1\\\2", value)


def _log_pattern(log: Path) -> str:
    if "\\" in str(log):
        raise UserError(f"{log} has a backslash, which Slurm drops from a log's path. Rename the folder.")
    return str(Path(str(log.parent).replace("%", "%%"), log.name))


def _word(text: str) -> str:
    """For bash, on one line: sbatch refuses a script with a carriage return, and the file must be valid UTF-8."""
    if "\0" in text:
        raise UserError(f"{text!r} has a null character, which no argument can hold. Remove it.")
    if text.isprintable():
        return shlex.quote(text)
    raw = text.encode(errors="surrogateescape")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in raw) + "'"


def _expanding(text: str) -> str:
    """For bash, with $NAME, ${NAME} and a leading ~/ filled in on the node, and all else as it is."""
    pieces = re.split(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", re.sub("^~/", "$HOME/", text), flags=re.ASCII)
    if len(pieces) == 1:
        return _word(text)
    return '"' + "".join(p if i % 2 else re.sub(r'["\\$`]', r"\\\g<0>", p) for i, p in enumerate(pieces)) + '"'
