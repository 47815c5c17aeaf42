"""Writing a job's sbatch script: the directives, the site's set-up, the environment, and then one command.

Three programs read the script, and each has its own quoting rules: sbatch reads the directives, slurmstepd reads the
log's name, and bash reads the rest. This module reads neither the environment nor the disk, so it cannot put a secret
into a script.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rankwise.errors import UserError
from rankwise.slurm import caches
from rankwise.slurm.parse import format_memory, format_time, parse_time
from rankwise.slurm.site import Site

MAX_WARNING_SECONDS = 65535  # the largest value that --signal accepts
SCRIPT_FAILED = "the job script failed at"  # `status` and `doctor` read this from logs, so it is a stored format
SITE_PYTHON = "RANKWISE_SITE_PYTHON"  # set in a job whose tasks are started with the site's `python`

# Placeholders in a command, which the script fills in. No real argument can contain a null character.
TASK_FOLDER = "\0chosen"  # the folder of this task of an array
TASK_INDEX = "\0index"  # the index of this task of an array
SPECIAL_WORDS = {
    TASK_FOLDER: '"$chosen"',
    TASK_INDEX: '"$SLURM_ARRAY_TASK_ID"',
    "--": "-- \\\n   ",  # each nested command starts a new line
}
VARIABLE = re.compile(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", re.ASCII)


class SiteWord(str):
    """A word of a command that comes from the site file. The node fills in its variables, as it does in `env`."""


@dataclass(frozen=True)
class SbatchArray:
    """A job array, whose tasks are numbered from 0."""

    tasks: int
    max_parallel: int | None = None
    folders: Sequence[Path] = ()  # one for each task, all in the same parent; see TASK_FOLDER


@dataclass(frozen=True)
class SbatchSpec:
    """What a job needs and what it runs."""

    name: str
    ranks: int
    log: Path  # its folder must exist at submission; only its last part may use Slurm's patterns, such as %j
    workdir: Path
    command: Sequence[str]
    tasks: Literal["per-node", "per-gpu"] = "per-node"
    seconds: int | None = None  # the time limit; None for the site's max_time
    warning: int = 0  # the command gets SIGUSR1 this many seconds before the limit, but not before half of the limit
    cpu_only: bool = False  # run without GPUs, as the site's [cpu] says
    array: SbatchArray | None = None


@dataclass(frozen=True)
class _Resources:
    """What a job asks Slurm for."""

    nodes: int
    tasks_per_node: int
    cpus_per_task: int
    gpus_per_node: int
    mib_per_node: int | None
    seconds: int | None
    warning_seconds: int


def place_ranks(site: Site, ranks: int) -> tuple[int, int]:
    """Return the smallest number of nodes that holds `ranks`, and the number of ranks on each node."""
    if ranks < 1:
        raise UserError(f"--ranks is {ranks}. Give 1 or more.")
    ranks_per_node = site.ranks_on_each_node(ranks)
    nodes, remainder = divmod(ranks, ranks_per_node)
    if remainder:
        unit = "GPUs" if site.gpus_per_node else "ranks"
        raise UserError(
            f"{ranks} ranks do not fill whole nodes, which have {ranks_per_node} {unit} at this site. "
            f"Give --ranks {nodes * ranks_per_node} or {(nodes + 1) * ranks_per_node}."
        )
    return nodes, ranks_per_node


def parse_limit(text: str | None) -> int | None:
    """Return the seconds in the value of --time, or None if it was not given."""
    if text is None:
        return None
    try:
        return parse_time(text)
    except ValueError as error:
        raise UserError(f"--time {text} {error}.") from None


def time_limit(site: Site, seconds: int | None) -> int | None:
    """Return the time limit to ask for, or None to get the partition's default. Refuse one that the site forbids."""
    if seconds is None:
        return site.max_time
    if seconds < 1:  # Slurm would read this as "no limit"
        raise UserError(f"--time is {seconds}. Give a longer time, or leave it out to get the site's max_time.")
    if site.max_time and seconds > site.max_time:
        raise UserError(
            f"--time {format_time(seconds)} is above the site's max_time of {format_time(site.max_time)}. "
            "Give a shorter time, or leave it out to get the maximum."
        )
    return seconds


def short_time_limit(site: Site, seconds: int | None, enough: int, *, cpu_only: bool) -> int:
    """Return the time limit of a small job, such as a merge, that belongs to a job with the limit `seconds`."""
    if cpu_only:
        site = site.for_cpu_jobs()
    return min(enough, seconds or enough, site.max_time or enough)


def render(site: Site, spec: SbatchSpec) -> str:
    """Return the text of the job's sbatch script."""
    if spec.cpu_only:
        site = site.for_cpu_jobs()
    allocation = _plan_allocation(site, spec)
    lines = [
        "#!/bin/bash",
        *_directive_lines(site, spec, allocation),
        "",
        *_setup_lines(site, allocation),
        "",
        *_environment_lines(site, allocation),
        *_command_lines(spec),
    ]
    return "\n".join(lines) + "\n"


def _plan_allocation(site: Site, spec: SbatchSpec) -> _Resources:
    nodes, ranks_per_node = place_ranks(site, spec.ranks)
    tasks_per_node = 1
    if spec.tasks == "per-gpu":
        tasks_per_node = ranks_per_node
    gpus_per_node = 0
    if site.gpus_per_node:
        gpus_per_node = ranks_per_node
    mib_per_node = None
    if site.memory_per_gpu:
        mib_per_node = site.memory_per_gpu * ranks_per_node

    seconds = time_limit(site, spec.seconds)
    warning_seconds = min(spec.warning, MAX_WARNING_SECONDS)
    if seconds:
        warning_seconds = min(warning_seconds, seconds // 2)

    return _Resources(
        nodes=nodes,
        tasks_per_node=tasks_per_node,
        cpus_per_task=site.cpus_per_gpu * ranks_per_node // tasks_per_node,
        gpus_per_node=gpus_per_node,
        mib_per_node=mib_per_node,
        seconds=seconds,
        warning_seconds=warning_seconds,
    )


def _directive_lines(site: Site, spec: SbatchSpec, allocation: _Resources) -> list[str]:
    options: dict[str, object] = {}
    if spec.name:
        options["job-name"] = spec.name
    if site.partition:
        options["partition"] = site.partition
    if spec.array:
        options["array"] = _format_array(spec.array)
    if site.account:
        options["account"] = site.account
    if site.qos:
        options["qos"] = site.qos
    options["nodes"] = allocation.nodes
    options["ntasks-per-node"] = allocation.tasks_per_node
    # Never ask for GPUs per task. That hides the node's other GPUs from a rank, and NCCL needs to see them.
    if allocation.gpus_per_node and site.gres:
        options["gres"] = f"{site.gres}:{allocation.gpus_per_node}"
    elif allocation.gpus_per_node:
        options["gpus-per-node"] = allocation.gpus_per_node
    options["cpus-per-task"] = allocation.cpus_per_task
    if allocation.mib_per_node:
        options["mem"] = format_memory(allocation.mib_per_node)
    if allocation.seconds:
        options["time"] = format_time(allocation.seconds)
    if allocation.warning_seconds > 0:
        options["signal"] = f"B:USR1@{allocation.warning_seconds}"
    options["chdir"] = spec.workdir
    options["output"] = _escape_log_path(spec.workdir / spec.log)
    options["open-mode"] = "append"

    lines = [_format_directive(option, str(value)) for option, value in options.items()]
    if site.requeue:
        lines.append("#SBATCH --requeue")
    else:
        lines.append("#SBATCH --no-requeue")
    lines += [f"#SBATCH {option}" for option in site.sbatch]
    return lines


def _setup_lines(site: Site, allocation: _Resources) -> list[str]:
    # bash's own name for the failed command would be a line inside the function `module` or `conda`, and a trap for
    # ERR would miss a failure there. The trap for EXIT ends with the last line's `exec`.
    lines = [
        "set -e",
        f"""trap 'echo "rankwise: {SCRIPT_FAILED}: ${{rankwise_entry:-$BASH_COMMAND}}" >&2' EXIT""",
        "trap 'trap - EXIT TERM; kill $$' TERM  # a job that is cancelled has not failed",
    ]
    if allocation.warning_seconds > 0:
        lines.append("trap '' USR1  # the warning must not kill the job before the command can handle it")
    for command in site.setup:
        lines.append(f"rankwise_entry={_quote(_on_one_line(command))}")
        if "&&" in command:
            # `set -e` ignores a failure to the left of &&, but it notices when an eval around it fails.
            lines.append(f"eval {_quote(command)}")
        else:
            lines.append(command.rstrip("\n"))
    if site.setup:
        lines.append("rankwise_entry=")
    return lines


def _on_one_line(command: str) -> str:
    return "; ".join(line.strip() for line in command.split("\n") if line.strip())


def _environment_lines(site: Site, allocation: _Resources) -> list[str]:
    variables = {
        "SRUN_CPUS_PER_TASK": str(allocation.cpus_per_task),  # in Slurm 22.05 and 23.02, srun does not inherit it
        "SLURM_EXPORT_ENV": "ALL",  # otherwise, under --export=NONE, the ranks would not see the set-up
        "OMP_NUM_THREADS": str(site.cpus_per_gpu),
    }
    if site.scratch:
        variables[caches.SCRATCH] = site.scratch
    if site.python:
        variables[SITE_PYTHON] = "1"
    return export_lines(variables | site.env)


def export_lines(variables: Mapping[str, str]) -> list[str]:
    """Return the lines that export these variables."""
    return [f"export {name}={_quote_with_variables(value)}" for name, value in variables.items()]


def _command_lines(spec: SbatchSpec) -> list[str]:
    lines = []
    if spec.array and spec.array.folders:
        lines += _folder_choice_lines(spec.array.folders)
    lines.append(f"cd {_quote(str(spec.workdir))}")
    lines.append("exec " + " ".join(map(_format_word, spec.command)))
    return lines


def _format_word(word: str) -> str:
    if isinstance(word, SiteWord):
        return _quote_with_variables(word)
    return SPECIAL_WORDS.get(word) or _quote(word)


def _folder_choice_lines(folders: Sequence[Path]) -> list[str]:
    """Return the lines that set $chosen to the folder of this task of the array."""
    parent = _quote(str(folders[0].parent))
    return [
        "folders=(",
        *(f"    {_quote(folder.name)}" for folder in folders),
        ")",
        f'chosen={parent}/"${{folders[SLURM_ARRAY_TASK_ID]}}"',
    ]


def _format_array(array: SbatchArray) -> str:
    indices = f"0-{array.tasks - 1}"
    if array.max_parallel:
        return f"{indices}%{array.max_parallel}"
    return indices


def _format_directive(option: str, value: str) -> str:
    """Return an #SBATCH line, with the value quoted for sbatch."""
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", value):
        raise UserError(
            f"{value!r} has a control character or is not UTF-8, so it cannot be sbatch's --{option}. Rename it."
        )
    needs_quotes = not re.fullmatch(r"[\w%+,./:=@-]+", value, re.ASCII)
    if needs_quotes:
        value = '"' + _escape(value, '"\\') + '"'
    # sbatch takes the words hetjob and packjob to separate the parts of a heterogeneous job, even inside quotes.
    value = re.sub(r"(?i)(het|pack)(job)", r"\1\\\2", value)
    return f"#SBATCH --{option}={value}"


def _escape_log_path(log: Path) -> str:
    """Escape each % in the log's folder, so that Slurm fills in patterns only in the log's name."""
    if "\\" in str(log):
        raise UserError(f"{log} has a backslash, which Slurm drops from a log's path. Rename the folder.")
    folder = str(log.parent).replace("%", "%%")
    return str(Path(folder, log.name))


def _quote(text: str) -> str:
    """Quote a word for bash.

    The result is one line of valid UTF-8, whatever the word holds: sbatch refuses a script with a carriage return.
    """
    if "\0" in text:
        raise UserError(f"{text!r} has a null character, which an argument cannot contain. Remove it.")
    if text.isprintable():
        return shlex.quote(text)
    pieces = []
    for byte in text.encode(errors="surrogateescape"):
        is_printable_ascii = 32 <= byte < 127
        if is_printable_ascii and byte not in b"'\\":
            pieces.append(chr(byte))
        else:
            pieces.append(f"\\x{byte:02x}")
    return "$'" + "".join(pieces) + "'"


def _quote_with_variables(text: str) -> str:
    """Quote a word so that bash fills in $NAME, ${NAME} and a leading ~/ on the node, and nothing else."""
    with_home = re.sub("^~/", "$HOME/", text)
    if not VARIABLE.search(with_home):
        return _quote(text)
    pieces = []
    for piece in VARIABLE.split(with_home):
        if VARIABLE.fullmatch(piece):
            pieces.append(piece)
        else:
            pieces.append(_escape(piece, '"\\$`'))
    return '"' + "".join(pieces) + '"'


def _escape(text: str, characters: str) -> str:
    """Put a backslash before each of these characters."""
    return re.sub(f"[{re.escape(characters)}]", r"\\\g<0>", text)
