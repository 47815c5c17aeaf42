"""Checking that the tasks which an sbatch script starts fit the GPUs that it asks for and the launcher that it uses.

A launcher such as torchrun needs one task on each node, and starts the ranks itself. A plain program usually needs one
task for each GPU.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from rankwise.core.console import plural
from rankwise.doctor.causes import verdict
from rankwise.doctor.script_text import SbatchOption, ScriptLine, parse_flags, read_commands, split_words
from rankwise.errors import ignore
from rankwise.verdict import CauseId, Verdict

# Options of sbatch and srun.
TASK_OPTIONS = ("ntasks", "ntasks-per-node", "tasks-per-node")
SIZE_OPTIONS = ("nodes", *TASK_OPTIONS, "gres", "gpus", "gpus-per-node", "gpus-per-task")
NUMERIC_OPTIONS = ("nodes", *TASK_OPTIONS, "ntasks-per-gpu", "gpus", "gpus-per-node", "gpus-per-task")
SRUN_SHORT_OPTIONS = {"N": "nodes", "n": "ntasks", "G": "gpus"}
GPU_GRES = re.compile(r"\bgpu(?::[\w.-]*[A-Za-z][\w.-]*)?(?::(?P<count>\w+))?(?:,|$)")  # gpu, gpu:4 or gpu:a100:4

# Commands.
SRUN = re.compile(
    r"\bsrun\b(?P<options>.*?)(?=\S*\b(?:torchrun|python|accelerate|deepspeed|bash|singularity|apptainer)|$)"
)
LAUNCHER = re.compile(r"\btorchrun\b|torch\.distributed\.(run|launch)|\baccelerate launch\b|(^|\s)deepspeed\s")
PYTHON_PROGRAM = re.compile(r"\bpython[\d.]*\s(?!-c|-m pip|--version|-V)")
REMOTE_START = re.compile(r"\b(ssh|pdsh|mpirun|mpiexec)\b")
SETUP_COMMAND = re.compile(r"hostname|nvidia-smi|mkdir")

# Hints in the script or in the program's source.
NEEDS_TASK_PER_GPU = re.compile(r"lightning|\bddp\b|SLURM_PROCID|SLURM_LOCALID", re.IGNORECASE)
USES_ALL_GPUS_ITSELF = re.compile(r"mp\.spawn|multiprocessing\.spawn|start_processes|nn\.DataParallel|device_map")

MAX_TASKS_ON_ONE_GPU_NODE = 16
MAX_SOURCE_CHARACTERS = 2**20
MAX_SHOWN_LENGTH = 300


@dataclass(frozen=True)
class TaskCounts:
    """The size of a job, or of one srun step."""

    nodes: int
    tasks: int | None  # on each node; None if the tasks do not divide evenly among the nodes
    gpus: int | None  # on each node


@dataclass(frozen=True)
class CommandPlacement:
    """A command of the script, and where it will run."""

    command: ScriptLine
    counts: TaskCounts
    uses_srun: bool
    has_own_size: bool  # its srun has options that take a part of the job


@dataclass(frozen=True)
class CountMismatch:
    """What is wrong with a command's counts."""

    summary: str
    is_certain: bool = True


def check(options: dict[str, SbatchOption], lines: list[ScriptLine], folders: list[Path]) -> Verdict | None:
    """Return a verdict for the first command whose counts do not fit. Its program is looked for in `folders`."""
    if not options:
        return None
    job_options = {name: option.value for name, option in options.items()}
    commands = read_commands(lines, _slurm_variables(job_options))
    if any(REMOTE_START.search(command.text) for command in commands):  # the script places its processes itself
        return None

    launchers = [command for command in commands if LAUNCHER.search(command.text)]
    for command in launchers or _main_programs(commands):
        placement = _find_placement(command, commands, job_options)
        if placement is None:
            continue
        if launchers:
            mismatch = _check_launcher(placement, is_only_launcher=len(launchers) == 1)
        else:
            mismatch = _check_program(placement, lines, folders)
        if mismatch:
            return _to_verdict(mismatch, command, options)
    return None


def count_job(options: dict[str, SbatchOption]) -> TaskCounts | None:
    """Return the size of the job that these directives ask for, or None if they leave it open."""
    return _count_tasks({name: option.value for name, option in options.items()})


def _main_programs(commands: list[ScriptLine]) -> list[ScriptLine]:
    """Return the Python programs that srun starts. If there are none, return the script's last Python program."""
    programs = [command for command in commands if PYTHON_PROGRAM.search(command.text)]
    under_srun = [program for program in programs if _is_srun_step(program)]
    return under_srun or programs[-1:]


def _is_srun_step(command: ScriptLine) -> bool:
    return bool(SRUN.search(command.text)) and not SETUP_COMMAND.search(command.text)


def _find_srun(command: ScriptLine, commands: list[ScriptLine]) -> ScriptLine | None:
    """Return the srun step that starts `command`, if there is one."""
    if _is_srun_step(command):
        return command
    # An srun that names no program may start this one through a function, a variable or a quoted script.
    for other in reversed(commands):
        names_program = LAUNCHER.search(other.text) or PYTHON_PROGRAM.search(other.text)
        if _is_srun_step(other) and not names_program:
            return other
    return None


def _find_placement(
    command: ScriptLine, commands: list[ScriptLine], job_options: dict[str, str]
) -> CommandPlacement | None:
    """Work out where a command runs. Return None if the script does not show that."""
    srun = _find_srun(command, commands)
    srun_options = {}
    if srun is not None:
        srun_words = split_words(SRUN.findall(srun.text)[0])
        srun_options = parse_flags(srun_words, SRUN_SHORT_OPTIONS)
    has_own_size = any(name in srun_options for name in SIZE_OPTIONS)
    # Commands that run side by side share the job's GPUs in a way that only their author knows.
    if command.text.endswith("&") and (has_own_size or srun is None):
        return None

    if any(name in srun_options for name in TASK_OPTIONS):  # srun's task count replaces all of the job's
        job_options = {name: value for name, value in job_options.items() if name not in TASK_OPTIONS}
    counts = _count_tasks(job_options | srun_options)
    if counts is None:
        return None
    return CommandPlacement(command, counts, uses_srun=srun is not None, has_own_size=has_own_size)


def _check_launcher(placement: CommandPlacement, *, is_only_launcher: bool) -> CountMismatch | None:
    text = placement.command.text
    counts = placement.counts
    launchers_per_node = counts.tasks or 1
    ranks_per_launcher = _find_argument(text, "nproc[-_]per[-_]node")
    if placement.uses_srun and launchers_per_node > 1 and ranks_per_launcher != 1 and "--no_ssh" not in text:
        return CountMismatch(
            f"srun starts {launchers_per_node} launchers on each node, and each of them starts its own ranks."
        )
    mismatch = _check_launcher_nodes(placement)
    if mismatch:
        return mismatch
    if not ranks_per_launcher or not counts.gpus:
        return None

    has_entire_job = is_only_launcher and not placement.has_own_size
    leaves_gpus_idle = has_entire_job and ranks_per_launcher * launchers_per_node < counts.gpus
    if ranks_per_launcher > counts.gpus or leaves_gpus_idle:
        return CountMismatch(f"The launcher starts {ranks_per_launcher} ranks on a node with {counts.gpus} GPUs.")
    return None


def _check_launcher_nodes(placement: CommandPlacement) -> CountMismatch | None:
    text = placement.command.text
    nodes = placement.counts.nodes
    expected_nodes = _find_argument(text, "nnodes|num[-_]machines|num[-_]nodes")
    reaches_other_nodes = placement.uses_srun or "deepspeed " in text  # deepspeed uses ssh
    if not reaches_other_nodes and max(nodes, expected_nodes or 1) > 1:
        return CountMismatch("Without srun the launcher runs on the first node only.")
    if expected_nodes is not None and expected_nodes != nodes:
        return CountMismatch(f"The launcher expects {expected_nodes} nodes, and the job has {nodes}.")
    return None


def _check_program(placement: CommandPlacement, lines: list[ScriptLine], folders: list[Path]) -> CountMismatch | None:
    text = placement.command.text
    # A step that takes a part of the job may use it in any way, and rankwise's commands adapt to their tasks.
    if placement.has_own_size or "rankwise" in text:
        return None
    hints = " ".join(line.text for line in lines) + _read_program(text, folders)
    if not placement.uses_srun:
        return _check_program_without_srun(placement.counts, hints)
    return _check_program_arguments(text, placement.counts) or _check_tasks_per_gpu(placement.counts, hints)


def _check_program_without_srun(counts: TaskCounts, hints: str) -> CountMismatch | None:
    total_gpus = (counts.gpus or 0) * counts.nodes
    total_tasks = (counts.tasks or 1) * counts.nodes
    if total_gpus > 1 and total_tasks > 1 and not USES_ALL_GPUS_ITSELF.search(hints):
        return CountMismatch(f"Without srun only one of the {total_tasks} tasks is started.")
    return None


def _check_program_arguments(text: str, counts: TaskCounts) -> CountMismatch | None:
    """Compare the counts with arguments such as Lightning's --devices and --num_nodes."""
    expected_nodes = _find_argument(text, "num[-_]nodes")
    if expected_nodes is not None and expected_nodes != counts.nodes:
        return CountMismatch(f"The program expects {expected_nodes} nodes, and the job has {counts.nodes}.")
    devices = _find_argument(text, "devices")
    if not devices:
        return None
    if counts.tasks and devices != counts.tasks:
        return CountMismatch(
            f"The program expects {devices} tasks on each node, one for each device, and srun starts {counts.tasks}."
        )
    if counts.gpus and devices > counts.gpus:
        return CountMismatch(f"The program expects {devices} devices on a node that has {counts.gpus}.")
    return None


def _check_tasks_per_gpu(counts: TaskCounts, hints: str) -> CountMismatch | None:
    if not counts.tasks or not counts.gpus:
        return None
    if counts.tasks == counts.gpus or USES_ALL_GPUS_ITSELF.search(hints):
        return None
    summary = f"srun starts {plural(counts.tasks, 'task')} on a node with {plural(counts.gpus, 'GPU')}."
    if counts.tasks == 1 and not NEEDS_TASK_PER_GPU.search(hints):
        return CountMismatch(f"{summary} That is right only if the program starts its own processes.", is_certain=False)
    return CountMismatch(summary)


def _to_verdict(mismatch: CountMismatch, command: ScriptLine, options: dict[str, SbatchOption]) -> Verdict:
    evidence = []
    for name in SIZE_OPTIONS:
        if name in options and options[name].evidence not in evidence:  # one directive may have several options
            evidence.append(options[name].evidence)
    evidence.append(f"line {command.number}: {command.text[:MAX_SHOWN_LENGTH]}")
    if mismatch.is_certain:
        return verdict(CauseId.TASK_COUNT_MISMATCH, summary=mismatch.summary, evidence=evidence)
    return verdict(CauseId.UNKNOWN, summary=mismatch.summary, evidence=evidence, suspects=[CauseId.TASK_COUNT_MISMATCH])


def _slurm_variables(job_options: dict[str, str]) -> dict[str, str]:
    """Return those of Slurm's variables whose values follow from the job's options."""
    counts = _count_tasks(job_options)
    if counts is None:
        return {}
    variables = {"SLURM_NNODES": str(counts.nodes), "SLURM_JOB_NUM_NODES": str(counts.nodes)}
    if counts.gpus:
        variables["SLURM_GPUS_ON_NODE"] = str(counts.gpus)
        variables["SLURM_GPUS_PER_NODE"] = str(counts.gpus)
    return variables


def _count_tasks(options: dict[str, str]) -> TaskCounts | None:
    """Work out what Slurm allocates for these options. Return None if they leave that open."""
    numbers = _numeric_options(options)
    if numbers is None:
        return None
    nodes = _count_nodes(numbers)
    if nodes is None:
        return None
    gpus = numbers.get("gpus-per-node") or numbers.get("gpus", 0) // nodes
    tasks = _count_tasks_per_node(numbers, nodes, gpus)
    if not gpus and tasks:
        gpus = tasks * numbers.get("gpus-per-task", 0)
    return TaskCounts(nodes, tasks, gpus or None)


def _numeric_options(options: dict[str, str]) -> dict[str, int] | None:
    """Return the options that are counts. Return None if one of them is a range or a shell variable."""
    gres = GPU_GRES.search(options.get("gres", ""))
    if gres:
        options = options | {"gpus-per-node": gres["count"] or "1"}
    numbers = {}
    for name, value in options.items():
        if name not in NUMERIC_OPTIONS:
            continue
        count = value.rpartition(":")[2]  # a GPU type may come first, as in a100:4
        if not re.fullmatch(r"[0-9]{1,6}", count):
            return None
        if name == "tasks-per-node":  # another name for the same option
            numbers["ntasks-per-node"] = int(count)
        else:
            numbers[name] = int(count)
    return numbers


def _count_nodes(numbers: dict[str, int]) -> int | None:
    """Return the number of nodes, or None if Slurm is free to choose it."""
    if numbers.get("nodes"):
        return numbers["nodes"]
    total_tasks = numbers.get("ntasks") or 1
    if numbers.get("ntasks-per-node"):
        return math.ceil(total_tasks / numbers["ntasks-per-node"])
    if total_tasks == 1:
        return 1
    # With GPUs per node and a few tasks, the author almost always means a single node.
    if "gpus-per-node" in numbers and total_tasks <= MAX_TASKS_ON_ONE_GPU_NODE:
        return 1
    return None


def _count_tasks_per_node(numbers: dict[str, int], nodes: int, gpus: int) -> int | None:
    """Return the tasks on each node, or None if they do not divide evenly."""
    if numbers.get("ntasks"):
        tasks, remainder = divmod(numbers["ntasks"], nodes)
        if remainder:
            return None
        return tasks
    if numbers.get("ntasks-per-node"):
        return numbers["ntasks-per-node"]
    if gpus and numbers.get("ntasks-per-gpu"):
        return gpus * numbers["ntasks-per-gpu"]
    if numbers.get("gpus-per-task"):
        return max(gpus // numbers["gpus-per-task"], 1)
    return 1


def _find_argument(command: str, name_pattern: str) -> int | None:
    """Return the number in an argument such as `--nnodes 2` or `trainer.devices=4`."""
    match = re.search(rf"[\s.-](?:{name_pattern})[= ]+['\"]?([0-9]{{1,6}})['\"]?(?:\s|$)", command)
    if match is None:
        return None
    return int(match[1])


def _read_program(command: str, folders: list[Path]) -> str:
    """Return the source of the Python file that a command runs, or "" if it cannot be found."""
    file_name = re.search(r"[\w./-]+\.py\b", command)
    if file_name is None:
        return ""
    for folder in folders:
        path = folder / file_name[0]
        with ignore(OSError):
            if path.is_file():
                with path.open(errors="replace") as file:
                    return file.read(MAX_SOURCE_CHARACTERS)
    return ""
