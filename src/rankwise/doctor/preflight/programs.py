"""Checking one command that starts a program: the program, its script, its imports, its inputs and its processes."""

import re
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from rankwise.core.console import plural
from rankwise.doctor.launch_command import LaunchCommand, Launcher, parse_launch
from rankwise.doctor.preflight.imports import PYTHON, check_imports, find_interpreter
from rankwise.doctor.preflight.problem import Problem
from rankwise.doctor.preflight.shell import UNKNOWN, Shell
from rankwise.verdict import CauseId

# These come with a Python environment, which the login node sees too. Other programs may be on compute nodes only.
PYTHON_TOOLS = ("python", "python3", "torchrun", "accelerate", "deepspeed")
PROGRAM_NAME = re.compile(r"[A-Za-z][\w.+-]*")
ONLY_ON_NODES = re.compile(
    r"nvidia-.*|nvcc|rocm.*|ib[a-z_\d]+|dcgmi|nsys|ncu|s(run|batch|control|queue|acct|info|stat)"
)
SIMPLE_PYTHON_OPTION = re.compile(r"-[uBOq]+|-[WX].+")
INPUT_FLAG = re.compile(r"--(deepspeed|(ds_|deepspeed_)?config(_file)?|(train|validation|eval|data|input)_(file|path))")
INPUT_FILE = re.compile(r"[^:,*\s]+\.(json|jsonl|ya?ml|toml|csv|txt|parquet)")


@dataclass(frozen=True)
class JobSize:
    nodes: int
    gpus_per_node: int


def check_program(shell: Shell, words: list[str], size: JobSize | None) -> list[Problem]:
    """Return the problems of a command. `size` is None if the job's GPUs are not known."""
    problems = [_check_exists(shell, words[0])]
    launch = parse_launch(words)
    target = None
    if launch and _starts_with_launcher(launch):
        target = _find_launched(launch)
        problems.append(_check_gpus(shell, launch, size))
        if launch.launcher is Launcher.ACCELERATE:
            problems.append(shell.check_path(launch.value("config-file") or UNKNOWN, "config file"))
    elif PYTHON.fullmatch(Path(words[0]).name):
        target = _find_python_target(words[1:])
    if target:
        problems.append(_check_target(shell, words[0], *target))
        problems += _check_inputs(shell, words)
    return [problem for problem in problems if problem]


def _starts_with_launcher(launch: LaunchCommand) -> bool:
    """Tell whether nothing comes before the launcher that may change its environment, such as a container."""
    first = Path(launch.start[0]).name
    return len(launch.start) == 1 or first == "accelerate" or bool(PYTHON.fullmatch(first))


def _check_exists(shell: Shell, name: str) -> Problem | None:
    program = shell.find_program(name)
    if "/" in name and not program:
        return shell.check_path(name, "program")
    if "/" not in name and not shell.knows_python:
        return None
    if program:
        interpreter = find_interpreter(program)
        if interpreter is None or shell.find(str(interpreter)):
            return None
        summary = f"{program} starts with {interpreter}, which does not exist."
        fix = "An environment cannot be moved or renamed. Create it again."
        return Problem(CauseId.ENVIRONMENT, summary, fix, is_certain=False)

    if not PROGRAM_NAME.fullmatch(name) or ONLY_ON_NODES.fullmatch(name) or name in shell.written:
        return None
    is_known = not shell.has_unread_setup and not shell.has_run_programs
    summary = f"There is no program {name} on the job's PATH, as far as this node shows."
    fix = "Load its module or activate its environment in the job, or install it on the login node."
    nearest = get_close_matches(name, PYTHON_TOOLS, n=1, cutoff=0.8)
    if shell.find(name):
        interpreter_name = "python" if name.endswith(".py") else "bash"
        fix = f"Write `{interpreter_name} {name}`."
    elif not nearest:
        return Problem(CauseId.ENVIRONMENT, summary, fix, is_certain=False) if is_known else None
    elif nearest != [name]:
        fix = f"Did you mean {nearest[0]}? {fix}"
    return Problem(CauseId.ENVIRONMENT, summary, fix, is_known)


def _find_launched(launch: LaunchCommand) -> tuple[str, bool] | None:
    """Return what a launcher starts, and whether that is a module."""
    if not launch.program or launch.has("no-python"):
        return None
    is_module = launch.has("m", "module")
    if is_module or launch.program[0].endswith(".py"):  # otherwise we may have misread an unknown flag
        return launch.program[0], is_module
    return None


def _find_python_target(arguments: list[str]) -> tuple[str, bool] | None:
    for index, word in enumerate(arguments):
        if word == "-m" and arguments[index + 1 :]:
            return arguments[index + 1], True
        if not word.startswith("-"):
            return word, False
        if not SIMPLE_PYTHON_OPTION.fullmatch(word):
            break
    return None


def _check_target(shell: Shell, program_name: str, target: str, is_module: bool) -> Problem | None:
    if target == UNKNOWN:
        return None
    if not is_module and not shell.find(target):
        return shell.check_path(target, "file")
    program = shell.find_program(program_name)
    if program is None or not (shell.knows_python or "/" in program_name):
        return None
    python = find_interpreter(program)
    if python is None or (not is_module and Path(target).name in shell.written):
        return None
    return check_imports(shell, python, target, is_module=is_module)


def _check_inputs(shell: Shell, words: list[str]) -> list[Problem]:
    """Warn of missing files after flags such as --train_file. Only the program knows where it looks for them."""
    parts = [part for word in words for part in word.split("=", 1)]
    program = next((index for index, part in enumerate(parts) if part.endswith(".py")), len(parts))
    problems = []
    for flag, value in zip(parts[program:], parts[program + 1 :], strict=False):
        if INPUT_FLAG.fullmatch("--" + flag[2:].replace("-", "_")) and INPUT_FILE.fullmatch(value):
            problem = shell.check_path(value, "file")
            if problem and not shell.has_run_programs:
                problems.append(replace(problem, is_certain=False))
    return problems


def _check_gpus(shell: Shell, launch: LaunchCommand, size: JobSize | None) -> Problem | None:
    if size is None or launch.has("cpu"):
        return None
    if launch.launcher is not Launcher.ACCELERATE:
        processes = launch.count_ranks_per_node()
        gpus = size.gpus_per_node
        where = "on a node with"
    elif shell.folders and UNKNOWN not in [*launch.program[:1], launch.value("config-file")]:
        processes = launch.count_ranks(shell.folders[0])
        gpus = size.nodes * size.gpus_per_node
        where = "in a job with"
    else:
        return None
    if processes is None or processes <= gpus:
        return None
    summary = f"{launch.launcher} starts {processes} processes {where} {plural(gpus, 'GPU')}."
    is_from_default_config = launch.launcher is Launcher.ACCELERATE and not launch.has("num-processes", "config-file")
    fix = "Each process needs its own GPU. Ask for more GPUs, or start fewer processes."
    return Problem(CauseId.TASK_COUNT_MISMATCH, summary, fix, is_certain=not is_from_default_config)
